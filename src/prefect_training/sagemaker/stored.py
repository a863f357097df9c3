"""A search that SageMaker's service drives, for those who look at it or stop it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from prefect_training.errors import TrainingError
from prefect_training.jobs import stopping
from prefect_training.jobs.files import Files
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.spending import Spending
from prefect_training.jobs.states import JobState
from prefect_training.sagemaker.backend import SageMakerBackend
from prefect_training.sagemaker.capping import with_costs, worst_trial
from prefect_training.sagemaker.names import BUDGET_TAG, is_tuning
from prefect_training.sagemaker.results import TuningJob, read_history
from prefect_training.sagemaker.statuses import trial_counts
from prefect_training.sagemaker.studies import tuning_attempt
from prefect_training.tuning.keys import keys_of
from prefect_training.tuning.ledger import Opening
from prefect_training.tuning.result import TuningResult
from prefect_training.tuning.stored import SearchState, Standing, StoredSearch


class StoredTuningJob(StoredSearch):
    """Its ledger holds only the key and the description. The service has the trials."""

    backend: SageMakerBackend
    # The last result, and the counts of trials that it was read for.
    _read: tuple[object, TuningResult] | None = None

    @classmethod
    def _keys(cls, files: Files) -> dict[str, str]:
        """Format 1 and raw requests began tuning jobs with no ledger."""
        keys = keys_of(files)
        jobs = sorted(set(files.names(f"{files.root}/jobs")) - keys.keys())
        records = files.read([f"{files.root}/jobs/{job}/1.attempt.json" for job in jobs])
        for job, record in zip(jobs, records, strict=True):
            with suppress(TrainingError):
                first = Attempt.decode(record, job) if record else None
                keys |= {job: first.scope} if first and is_tuning(first) else {}
        return keys

    def look(self, *, reads_logs: bool = True) -> Standing:
        attempt = tuning_attempt(self.ledger)
        status = attempt and self.backend.poll([attempt])[0]
        if not (attempt and status and (reply := self.backend.last_reply(attempt))):
            return Standing("stopped", self.ledger.heading(), False)
        news, job = (status.job_id, status.state, trial_counts(reply)), TuningJob(self.backend.aws, reply)
        if not self._read or self._read[0] != news:
            self._read = (news, self._presented(job, attempt))
        result = self._read[1]
        ending: SearchState = "finished" if status.state is JobState.COMPLETED and result.best else "stopped"
        if ending == "finished" and self._has_money_and_trials_left(job, result):
            ending = "waiting with no driver"
        return Standing(ending if status.state.ended else "running", result, not status.state.ended)

    def histories(self) -> Mapping[int, Sequence[float]]:
        return {}

    def living(self) -> list[Attempt]:
        attempt = tuning_attempt(self.ledger)
        status = attempt and self.backend.poll([attempt])[0]
        return [attempt] if attempt and status and not status.state.ended else []

    def cancel(self) -> list[Attempt]:
        stopping.cancel(self.backend, self.run, alive := self.living())
        return alive

    def _has_money_and_trials_left(self, job: TuningJob, result: TuningResult) -> bool:
        """A cap gives the service its trials in instalments, and only a caller asks for the next."""
        if not (result.max_cost and result.budget) or float(job.tags[BUDGET_TAG].split()[0]) >= result.budget:
            return False
        return result.cost + worst_trial(job) <= result.max_cost

    def _presented(self, job: TuningJob, attempt: Attempt) -> TuningResult:
        result, opening = read_history(job).result, self.ledger.latest(Opening)
        (spending := Spending(self.backend.files, attempt.folder)).read()
        update = {
            "name": attempt.name,
            "space": self.tuning.space if self.tuning else result.space,
            "trials": [trial for trial in result.trials if trial.state != "running"],
            "running": [trial for trial in result.trials if trial.state == "running"],
            "budget": opening and opening.budget,
        }
        return with_costs(
            result.model_copy(update=update), job, spending, opening.max_cost if opening else None
        )
