"""Starting each attempt exactly once: submit it held, claim it for that id, release it, note the release.

Any step may be the last that a process takes, and any number of processes may be taking them.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from prefect_training.errors import TransientError
from prefect_training.jobs.files import Files
from prefect_training.jobs.records import Attempt
from prefect_training.slurm import ledger
from prefect_training.slurm.batch import Batch
from prefect_training.slurm.client import Client, SbatchRefused, SubmitLimit
from prefect_training.slurm.ledger import Claim
from prefect_training.slurm.replies import JobRow, base_id
from prefect_training.slurm.request import Request
from prefect_training.slurm.strays import cancel_strays, held_jobs


class Submitter:
    """Submits and cancels attempts, and finishes what a dead submitter left half done."""

    def __init__(self, files: Files, client: Client) -> None:
        self._files = files
        self._client = client
        # To throttle across several sbatch calls: for each job that may run at once, the latest id in line.
        self._lanes: deque[str] = deque()

    def submit(
        self, requests: Mapping[Attempt, Request], scripts: Mapping[Attempt, bytes], max_parallel: int | None
    ) -> None:
        tried_before = ledger.having(self._files, requests, "sh")
        self._files.publish({attempt.path("sh"): script for attempt, script in scripts.items()}, private=True)
        claims = self._resume({attempt: requests[attempt] for attempt in requests if attempt in tried_before})
        alike = defaultdict(list)
        for attempt, request in requests.items():
            if attempt not in claims:
                alike[request if request.fits_an_array else attempt].append(attempt)
        if max_parallel and len(requests) > max_parallel and not self._lanes:
            self._lanes.extend([""] * max_parallel)
        for attempts in alike.values():
            claims |= self._send_all(attempts, requests[attempts[0]])
        self._lanes.clear()
        if tried_before:
            # The controller has answered a later sbatch, so by now it has dealt with any earlier one.
            with suppress(TransientError):
                for cluster in {claim.cluster for claim in claims.values()}:
                    cancel_strays(self._files, self._client, cluster, self._client.queue(cluster))

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        ledger.mark(self._files, attempts, "cancel")
        fences = {attempt.path("slurm.json"): Claim() for attempt in attempts}
        claims = dict(zip(attempts, Claim.publish(self._files, fences), strict=True))
        sent = ledger.having(self._files, attempts, "sh")
        for cluster in {claims[attempt].cluster for attempt in sent}:
            queue = self._client.queue(cluster)
            rows = _rows(queue, (claim for claim in claims.values() if claim.cluster == cluster))
            self._client.cancel(cluster, [id for id, row in rows.items() if not row.state.ended])
            cancel_strays(self._files, self._client, cluster, queue)
        ledger.mark(self._files, sent, "events")

    def _resume(self, requests: Mapping[Attempt, Request]) -> dict[Attempt, Claim]:
        """Finish what earlier calls began, and return the claims that there are now."""
        claims = ledger.read_claims(self._files, requests)
        unclaimed = [attempt for attempt in requests if attempt not in claims]
        for cluster in sorted({cluster for attempt in unclaimed for cluster in requests[attempt].clusters}):
            claims |= self._claim(self._find_held(unclaimed, cluster))
        # Once the release is noted, a hold is a person's.
        released = ledger.having(self._files, claims, "events")
        unreleased = {a: claim for a, claim in claims.items() if claim.job_id and a not in released}
        for cluster in {claim.cluster for claim in unreleased.values()}:
            ours = [c for a, c in unreleased.items() if c.cluster == cluster and not requests[a].stays_held]
            rows = _rows(self._client.queue(cluster), ours)
            held = [id for id, row in rows.items() if row.held and row.reason != "JobHeldAdmin"]
            self._client.release(cluster, held)
        ledger.mark(self._files, unreleased, "events")
        return claims

    def _find_held(self, attempts: Sequence[Attempt], cluster: str) -> dict[Attempt, Claim]:
        """Jobs that an earlier sbatch did create. One may be using the last place that a limit allows."""
        queue, wanted = self._client.queue(cluster), {attempt.path(""): attempt for attempt in attempts}
        found = {}
        for job_id, prefix in held_jobs(self._files, queue).items():
            if (attempt := wanted.get(prefix)) and attempt not in found:
                name, slots = queue[job_id].name, 1
                if name == attempt.job_name:
                    job_id = base_id(job_id)
                    slots = sum(base_id(id) == job_id for id in queue)
                found[attempt] = Claim(job_id=job_id, cluster=cluster, name=name, slots=slots)
        return found

    def _send_all(self, attempts: Sequence[Attempt], request: Request) -> dict[Attempt, Claim]:
        size = 1
        if len(attempts) > 1 or request.slots > 1:
            size = self._client.largest_array(request.clusters[0])
            request = replace(request, slots=min(request.slots, size))
        claims: dict[Attempt, Claim] = {}
        while rest := attempts[len(claims) :]:
            try:
                claims |= self._send(rest[:size], request)
            except SubmitLimit:
                # An array or a chain that is larger than the limit itself would never get in.
                if request.slots > 1 and self._nothing_is_queued(request.clusters[0]):
                    request = replace(request, slots=request.slots // 2)
                elif not (size := min(size, len(rest)) // 2):
                    raise
        return claims

    def _nothing_is_queued(self, cluster: str) -> bool:
        return all(row.state.ended for row in self._client.queue(cluster).values())

    def _send(self, attempts: Sequence[Attempt], request: Request) -> dict[Attempt, Claim]:
        lanes = list(self._lanes)[: len(attempts)]
        batch = Batch(self._files.root, attempts, request, len(lanes), sorted(set(lanes) - {""}))
        if len(attempts) > 1:
            ledger.publish_array(self._files, attempts)
        try:
            job_id, cluster = self._client.submit(batch.arguments(), batch.script())
        except SbatchRefused as refusal:
            raise request.explain_refusal(attempts[0].name, str(refusal)) from None
        for _ in lanes:
            self._lanes.popleft()
            self._lanes.append(job_id)
        ids = [f"{job_id}_{n + 1}" for n in range(len(attempts))] if len(attempts) > 1 else [job_id]
        demands = request.demands
        offers = {
            attempt: Claim(job_id=id, cluster=cluster, name=batch.name, slots=request.slots, demands=demands)
            for attempt, id in zip(attempts, ids, strict=True)
        }
        claims = self._claim(offers)
        won = [attempt for attempt in attempts if claims[attempt].job_id == offers[attempt].job_id]
        self._client.cancel(cluster, set(ids) - {claims[attempt].job_id for attempt in won})
        if not request.stays_held:
            self._client.release(cluster, [claims[attempt].job_id for attempt in won])
        ledger.mark(self._files, won, "events")
        return claims

    def _claim(self, offers: Mapping[Attempt, Claim]) -> dict[Attempt, Claim]:
        user = {"user": self._client.user}
        records = {a.path("slurm.json"): claim.model_copy(update=user) for a, claim in offers.items()}
        return dict(zip(offers, Claim.publish(self._files, records), strict=True))


def _rows(queue: Mapping[str, JobRow], claims: Iterable[Claim]) -> dict[str, JobRow]:
    """An old id may by now be another job's, so the name must match too."""
    return {
        part: row
        for claim in claims
        for part in claim.parts
        if (row := queue.get(part)) and row.name == claim.name
    }
