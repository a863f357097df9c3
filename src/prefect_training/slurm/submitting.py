"""Starting each attempt exactly once: submit it held, claim it for that id, release it, note the release.

Any step may be the last that a process takes, and any number of processes may be taking them.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from prefect_training.errors import InvalidInput, TrainingError, TransientError
from prefect_training.jobs.files import Files
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.states import JobState
from prefect_training.slurm import ledger, strays
from prefect_training.slurm.admission import QueueAdmission
from prefect_training.slurm.batch import Batch, name_in
from prefect_training.slurm.client import Client, SbatchRefused, SubmitLimit
from prefect_training.slurm.ledger import Claim
from prefect_training.slurm.replies import JobRow, base_id
from prefect_training.slurm.request import Request
from prefect_training.slurm.strays import cancel_strays


class Submitter:
    """Submits and cancels attempts, and finishes what a dead submitter left half done."""

    def __init__(self, files: Files, client: Client) -> None:
        self._files = files
        self._client = client
        # To throttle across several sbatch calls: for each job that may run at once, the latest id in line.
        self._lanes: deque[str] = deque()
        self._admission = QueueAdmission(client)
        self._site_takes_holds = True
        # The attempts for which an sbatch may have left a job that no claim names, and on which clusters.
        self._in_doubt: dict[Attempt, list[str]] = {}

    def submit(
        self,
        requests: Mapping[Attempt, Request],
        scripts: Mapping[Attempt, bytes],
        max_parallel: int | None,
        to_come: int = 0,
    ) -> None:
        """`to_come` counts the attempts that will follow under the same `max_parallel`."""
        tried_before = ledger.having(self._files, requests, "sh")
        if new := [attempt for attempt in requests if attempt not in tried_before]:
            # A network file system that is asked for a log before it exists denies it for a minute.
            ledger.mark(self._files, new, "log")
            self._files.publish({attempt.path("sh"): scripts[attempt] for attempt in new}, private=True)
        requests = self._with_slots_owed(requests)
        claims = self._resume({attempt: requests[attempt] for attempt in requests if attempt in tried_before})
        alike = defaultdict(list)
        for attempt, request in requests.items():
            if attempt not in claims:
                alike[request if request.fits_an_array else attempt].append(attempt)
        if max_parallel and len(requests) + to_come > max_parallel and not self._lanes:
            self._lanes.extend([""] * max_parallel)
        for sent, attempts in enumerate(alike.values()):
            claims |= self._send_all(attempts, requests[attempts[0]], rivals=len(alike) - sent + to_come)
        if not to_come:
            self._lanes.clear()
        if tried_before:
            # The controller has answered a later sbatch, so by now it has dealt with any earlier one.
            with suppress(TransientError):
                for cluster in {claim.cluster for claim in claims.values()}:
                    cancel_strays(self._files, self._client, cluster, self._client.queue(cluster))

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        claims = ledger.read_claims(self._files, attempts)
        self._refuse_hidden(claims.values(), TrainingError, "cancel it")
        ledger.mark(self._files, attempts, "cancel")
        # Once fenced it counts as cancelled, and nobody would come back for a job that sbatch left held.
        if begun := {at.path("") for at in ledger.having(self._files, attempts, "sh") if at not in claims}:
            held = strays.held_jobs(self._files, self._client.queue(""), self._client)
            self._client.cancel("", [id for id, prefix in held.items() if prefix in begun])
        fences = {attempt.path("slurm.json"): Claim() for attempt in attempts}
        claims = dict(zip(attempts, Claim.publish(self._files, fences), strict=True))
        sent = ledger.having(self._files, attempts, "sh")
        for cluster in {claims[attempt].cluster for attempt in sent}:
            queue = self._client.queue(cluster)
            rows = _rows(queue, (claim for claim in claims.values() if claim.cluster == cluster))
            self._client.cancel(cluster, [id for id, row in rows.items() if not row.state.ended])
            cancel_strays(self._files, self._client, cluster, queue)
        ledger.mark(self._files, sent, "events")

    def tidy_after(self, cancelled: Iterable[Attempt]) -> None:
        """Another process may have cancelled an attempt while our sbatch was under way, and seen no job."""
        doubted = [attempt for attempt in cancelled if attempt in self._in_doubt]
        for cluster in {cluster for attempt in doubted for cluster in self._in_doubt[attempt]}:
            cancel_strays(self._files, self._client, cluster, self._client.queue(cluster))
        for attempt in doubted:
            del self._in_doubt[attempt]

    def _refuse_hidden(self, claims: Iterable[Claim], error: type[Exception], step: str) -> None:
        for claim in claims:
            self._client.submitters.add(claim.user)
            hidden = claim.user in self._client.hidden_users(claim.cluster)
            # The site's operators see it all the same.
            if hidden and not _rows(self._client.queue(claim.cluster), [claim]):
                raise error(
                    f"Slurm job {claim.job_id} belongs to user {claim.user} and is not visible to you "
                    f"(PrivateData). Ask them to {step}."
                )

    def _with_slots_owed(self, requests: Mapping[Attempt, Request]) -> dict[Attempt, Request]:
        """An attempt that follows a shortened chain gets the rest of its slots."""
        before = {
            attempt: attempt.model_copy(update={"number": attempt.number - 1})
            for attempt in requests
            if attempt.retried[-1:] == (JobState.TIMED_OUT,)
        }
        claims = ledger.read_claims(self._files, before.values())
        owed = {attempt: claims[last].slots_owed for attempt, last in before.items() if last in claims}
        return {a: replace(request, slots=owed.get(a) or request.slots) for a, request in requests.items()}

    def _resume(self, requests: Mapping[Attempt, Request]) -> dict[Attempt, Claim]:
        """Finish what earlier calls began, and return the claims that there are now."""
        claims = ledger.read_claims(self._files, requests)
        unclaimed = [attempt for attempt in requests if attempt not in claims]
        for cluster in sorted({cluster for attempt in unclaimed for cluster in requests[attempt].clusters}):
            claims |= self._claim(self._find_held({a: requests[a] for a in unclaimed}, cluster))
        # Once the release is noted, a hold is a person's.
        released = ledger.having(self._files, claims, "events")
        unreleased = {a: claim for a, claim in claims.items() if claim.job_id and a not in released}
        self._refuse_hidden(unreleased.values(), TransientError, "run again, which releases it")
        for cluster in {claim.cluster for claim in unreleased.values()}:
            ours = [c for a, c in unreleased.items() if c.cluster == cluster and not requests[a].stays_held]
            rows = _rows(self._client.queue(cluster), ours)
            held = [id for id, row in rows.items() if row.held and row.reason != "JobHeldAdmin"]
            self._release(next(iter(unreleased)).name, cluster, held)
        ledger.mark(self._files, unreleased, "events")
        return claims

    def _find_held(self, requests: Mapping[Attempt, Request], cluster: str) -> dict[Attempt, Claim]:
        """Jobs that an earlier sbatch did create. One may be using the last place that a limit allows."""
        queue, wanted = self._client.queue(cluster), {a.path(""): a for a in requests}
        jobs: dict[str, dict[str, Attempt]] = defaultdict(dict)
        for id, prefix in strays.held_jobs(self._files, queue, self._client, cluster).items():
            if prefix in wanted:
                jobs[base_id(id)][id] = wanted[prefix]
        found: dict[Attempt, Claim] = {}
        for job_id, parts in jobs.items():
            id, attempt = next(iter(parts.items()))
            request, row = requests[attempt], queue[id]
            is_chain = len(parts) > len(set(parts.values()))
            batch = Batch(self._files.root, [attempt], replace(request, slots=len(parts) if is_chain else 1))
            name = name_in(self._client.script_of(cluster, job_id, row.submit_time)) or row.name
            offer = self._admission.claim_for(batch, job_id, cluster, request.slots).model_copy(
                update={"name": name}
            )
            for id, attempt in parts.items():
                found.setdefault(attempt, offer if is_chain else offer.model_copy(update={"job_id": id}))
        return found

    def _send_all(self, attempts: Sequence[Attempt], request: Request, rivals: int) -> dict[Attempt, Claim]:
        """`rivals` counts the requests, with this one, that still need room."""
        cluster = request.clusters[0]
        size = self._client.largest_array(cluster) if len(attempts) > 1 or request.slots > 1 else 1
        chains, has_shrunk = self._chains_before(request), False
        claims: dict[Attempt, Claim] = {}
        while rest := attempts[len(claims) :]:
            batch = Batch(self._files.root, rest, request, chains=chains, held=self._site_takes_holds).cut(
                size
            )
            try:
                claims |= self._send(batch, request.slots)
                has_shrunk = False
            except (SubmitLimit, SbatchRefused) as refusal:
                if (
                    batch.held
                    and isinstance(refusal, SbatchRefused)
                    and re.search(r"(?i)\bh[eo]ld", str(refusal))
                ):
                    # The job's own look at its claim keeps it to once.
                    self._site_takes_holds = False
                elif not has_shrunk and (room := self._admission.room(batch)):
                    shared = request.slots > 1 and isinstance(refusal, SubmitLimit)
                    size, has_shrunk = max(1, room // rivals) if shared else room, True
                else:
                    if isinstance(refusal, SubmitLimit):
                        # They may be all that fills the queue, and then no watcher looks at it.
                        cancel_strays(self._files, self._client, cluster, self._client.queue(cluster))
                    raise self._admission.explain(refusal, batch) from None
        return claims

    def _chains_before(self, request: Request) -> dict[str, str]:
        """The chains of this work folder that must complete first: by id, where their files are."""
        dependency, cluster = str(request.options.get("dependency", "")), request.clusters[0]
        ids = {id for ids in re.findall(r"afterok:([^,]+)", dependency) for id in ids.split(":")}
        if not ids or "?" in dependency:
            return {}
        rows = {base_id(id): row for id, row in self._client.queue(cluster).items() if "_" in id}
        arrays = {id: row for id, row in rows.items() if id in ids}
        return strays.prefixes(self._files, self._client, cluster, arrays)

    def _send(self, batch: Batch, slots_wanted: int) -> dict[Attempt, Claim]:
        attempts = batch.attempts
        lanes = list(self._lanes)[: len(attempts)]
        batch = replace(batch, throttle=len(lanes), behind=sorted(set(lanes) - {""}))
        if len(attempts) > 1:
            ledger.publish_array(self._files, attempts)
        self._in_doubt |= dict.fromkeys(attempts, batch.request.clusters)
        job_id, cluster = self._client.submit(batch.arguments(), batch.script())
        offer = self._admission.claim_for(batch, job_id, cluster, slots_wanted)
        for _ in lanes:
            self._lanes.popleft()
            self._lanes.append(job_id)
        ids = [f"{job_id}_{n + 1}" for n in range(len(attempts))] if len(attempts) > 1 else [job_id]
        offers = {a: offer.model_copy(update={"job_id": id}) for a, id in zip(attempts, ids, strict=True)}
        claims = self._claim(offers)
        won = [attempt for attempt in attempts if claims[attempt].job_id == offers[attempt].job_id]
        self._client.cancel(cluster, set(ids) - {claims[attempt].job_id for attempt in won})
        for attempt in attempts:
            del self._in_doubt[attempt]
        if batch.held and not batch.request.stays_held:
            self._release(attempts[0].name, cluster, [claims[attempt].job_id for attempt in won])
        ledger.mark(self._files, won, "events")
        return claims

    def _release(self, name: str, cluster: str, ids: Sequence[str]) -> None:
        try:
            self._client.release(cluster, ids)
        except SbatchRefused as refusal:
            self._client.cancel(cluster, ids)
            raise InvalidInput(
                f"Slurm refused to release {name}, which was submitted held so that it runs only once: "
                f"{refusal}. The job is cancelled. Ask the site to let you use `scontrol release`."
            ) from None

    def _claim(self, offers: Mapping[Attempt, Claim]) -> dict[Attempt, Claim]:
        user = {"user": self._client.user}
        records = {a.path("slurm.json"): claim.model_copy(update=user) for a, claim in offers.items()}
        return dict(zip(offers, Claim.publish(self._files, records), strict=True))


def _rows(queue: Mapping[str, JobRow], claims: Iterable[Claim]) -> dict[str, JobRow]:
    """An old id may by now be another job's."""
    return {
        part: row for claim in claims for part in claim.parts if (row := queue.get(part)) and claim.owns(row)
    }
