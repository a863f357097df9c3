"""Whether a site takes a job, how much of it, and in what form."""

from dataclasses import replace
from functools import cache, partial

from prefect_training.errors import InvalidInput, TrainingError
from prefect_training.slurm.batch import Batch
from prefect_training.slurm.client import Client, SbatchRefused, SubmitLimit
from prefect_training.slurm.ledger import Claim
from prefect_training.slurm.limits import Fields, SiteLimits
from prefect_training.slurm.replies import base_id, moment, seconds
from prefect_training.slurm.request import Request

# After this many refusals in a row for a submit limit, it is asked whether there can ever be room.
_REFUSALS_BETWEEN_DOUBTS = 4


class QueueAdmission:
    """Makes sense of what sbatch has accepted or refused."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._limits = cache(partial(SiteLimits, client))
        self._refusals = 0

    def claim_for(self, batch: Batch, job_id: str, cluster: str, slots_wanted: int) -> Claim:
        """The claim for a held job as Slurm has taken it. One that could never start is cancelled."""
        request, parts = batch.request, self._client.show(cluster, "JobId", "job", job_id)
        job = parts[0] if parts else self._as_queued(job_id, cluster)
        for part in [] if request.stays_held else parts[: len(request.components)]:
            excess, lack = self._limits(cluster).objections(part)
            trial = replace(batch.cut(1), held=False)
            if lack and not excess and (objection := self._client.try_out(trial.arguments(), trial.script())):
                excess = f"{objection} ({lack})" if isinstance(objection, SbatchRefused) else lack
            if excess:
                self._client.cancel(cluster, [job_id])
                raise request.explain_refusal(batch.attempts[0].name, excess)
        self._refusals = 0
        return Claim(
            job_id=job_id,
            cluster=cluster,
            name=batch.name,
            shown_name=job.get("JobName", ""),
            submit_time=moment(job.get("SubmitTime", "")),
            partition=job.get("Partition", ""),
            has_least_time=job.get("TimeMin", "N/A") != "N/A",
            slots=request.slots,
            slots_owed=max(0, slots_wanted - request.slots),
            demands=request.demands,
            notice=_notice(request, job, slots_wanted),
        )

    def _as_queued(self, job_id: str, cluster: str) -> Fields:
        """Enough to know the job by, where a site forbids `scontrol show job`."""
        for id, row in self._client.queue(cluster).items():
            if base_id(id) == job_id:
                return {"JobName": row.name, "SubmitTime": str(row.submit_time)}
        return {}

    def room(self, batch: Batch) -> int:
        """The most, short of all, that the site would take of an array or a chain."""
        room, step = 0, 1
        while step:
            if room + step < batch.size and not self._objection(batch.cut(room + step)):
                room, step = room + step, step * 2
            else:
                step //= 2
        return room

    def _objection(self, batch: Batch) -> Exception | None:
        objection = self._client.try_out(replace(batch, held=False).arguments(), batch.script())
        return None if "node configuration" in str(objection) else objection

    def explain(self, refusal: Exception, batch: Batch) -> TrainingError:
        request, name = batch.request, batch.attempts[0].name
        if not isinstance(refusal, SubmitLimit):
            return request.explain_refusal(name, str(refusal))
        self._refusals += 1
        limits, account = self._limits(request.clusters[0]), str(request.options.get("account", ""))
        # The last question is there because a job may have ended between the refusal and the look.
        if (
            self._refusals % _REFUSALS_BETWEEN_DOUBTS == 0
            and limits.allows_no_job(str(refusal), account)
            and isinstance(self._objection(batch.cut(1)), SubmitLimit)
        ):
            return InvalidInput(
                f"Slurm refused {name}: {refusal}. This limit lets you queue no job at all. "
                "Choose another account or qos, or ask the site to raise it."
            )
        return SubmitLimit(
            f"Slurm takes no more jobs for now ({refusal}). Waiting for one in the queue to end; "
            "each slot of a training counts as a job."
        )


def _notice(request: Request, job: Fields, slots_wanted: int) -> str:
    notices = []
    if request.slots < slots_wanted:
        notices.append(
            f"the site took only {request.slots} of its {slots_wanted} slots, "
            "and the rest follow as further attempts while a run waits for it"
        )
    asked, given = str(request.options.get("partition", "")), job.get("Partition", "")
    if asked and given and set(asked.split(",")) != set(given.split(",")):
        notices.append(f"the site changed its partition from {asked} to {given}")
    asked, given = str(request.options.get("time", "")), job.get("TimeLimit", "")
    # Slurm rounds up to a minute.
    if (wanted := seconds(asked)) and not 0 <= (seconds(given) or wanted) - wanted < 60:
        notices.append(f"the site changed its time limit from {asked} to {given}")
    return "; ".join(notices)
