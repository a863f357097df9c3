"""Deciding which attempt at a job is the current one."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.identity import kind_of
from prefect_training.jobs.nodes import AvoidedNodes
from prefect_training.jobs.records import Attempt, job_folder, latest_attempts, verdicts_of_others
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobState
from prefect_training.jobs.tracked import Tracked
from prefect_training.jobs.work import Work

_LOUD_AFTER_SECONDS = 5


def first_attempt(
    backend: Backend, work: Work, identity: str, scope: str, fingerprint: Fingerprint
) -> Attempt:
    return Attempt(
        name=work.name,
        kind=kind_of(work),
        identity=identity,
        number=1,
        scope=scope,
        folder=job_folder(backend.files.root, work.name, identity),
        fingerprint=fingerprint.id,
    )


class Attempts:
    """Finds and records attempts. New ones keep off bad and suspect nodes, where they have a choice."""

    def __init__(
        self,
        backend: Backend,
        run: Run,
        is_useful: Callable[[Attempt], bool] = lambda attempt: True,
        keeps_old_checkpoints: bool = True,
    ) -> None:
        self._keeps_old_checkpoints = keeps_old_checkpoints
        self._is_useful = is_useful
        self._backend = backend
        self._run = run
        self._published_fingerprints: set[str] = set()
        self.nodes = AvoidedNodes(run)

    def current(self, works: Mapping[str, Work]) -> list[Tracked]:
        """For each identity the attempt to go on with: the one that is there, or a newly recorded one."""
        jobs = []
        for identity, work in works.items():
            fingerprint = self._backend.check(work)
            attempt = first_attempt(self._backend, work, identity, self._run.scope, fingerprint)
            jobs.append(Tracked(work, attempt, fingerprint))
        found = latest_attempts(self._backend.files, [job.attempt.folder for job in jobs])
        known = [job for job in jobs if job.attempt.folder in found]
        for job in known:
            job.attempt = found[job.attempt.folder]
        # A run that comes back to its jobs takes them as they are, as if it had been waiting all along.
        replayed = {job for job in jobs if self._run.notes.is_replay(f"job {job.attempt.identity}")}
        known = [job for job in known if job not in replayed]
        written_off = self._written_off(known)
        outdated = self._review_changes([job for job in known if job not in written_off])
        self._record({job: job.attempt for job in jobs if job.attempt.folder not in found})
        self.advance(dict.fromkeys((*written_off, *outdated), ()))
        return jobs

    def advance(self, retried: Mapping[Tracked, tuple[JobState, ...]]) -> None:
        """Move jobs that have stopped on to their next attempt."""
        following = {}
        for job, endings in retried.items():
            job.fingerprint = job.fingerprint or self._backend.check(job.work)
            fresh = first_attempt(
                self._backend, job.work, job.attempt.identity, job.attempt.scope, job.fingerprint
            )
            number, since = job.attempt.number + 1, job.attempt.checkpoints_from
            if not self._keeps_old_checkpoints:
                changes = job.fingerprint.changes_since(job.attempt.fingerprint, self._backend.files)
                since = number if changes and not changes.harmless else since
            # Retries stay with their checkpoints, and a new execution begins at home.
            elsewhere = job.withdrawal.to if job.withdrawal else job.attempt.elsewhere if endings else None
            since = since if elsewhere == job.attempt.elsewhere else number
            following[job] = fresh.model_copy(
                update={
                    "number": number,
                    "retried": endings,
                    "checkpoints_from": since,
                    "elsewhere": elsewhere,
                }
            )
        self._record(following)

    def _record(self, attempts: Mapping[Tracked, Attempt]) -> None:
        for job in attempts:
            if job.fingerprint and job.fingerprint.id not in self._published_fingerprints:
                job.fingerprint.publish(self._backend.files)
                self._published_fingerprints.add(job.fingerprint.id)
        now: dict[str, object] = {"created": self._run.clock.now()}
        records = {
            at.path("attempt.json"): at.model_copy(update=now | self._placement(job, at))
            for job, at in attempts.items()
        }
        for job, standing in zip(attempts, Attempt.publish(self._backend.files, records), strict=True):
            job.attempt, job.status, job.stream, job.changed_since = standing, None, None, ""
            job.result, job.withdrawal, job.leaves = None, None, ""

    def _placement(self, job: Tracked, attempt: Attempt) -> dict[str, object]:
        """A job that was moved does not go back when it is interrupted."""
        earlier = job.attempt.moved_from if attempt.retried else ""
        node, left = job.leaves or earlier, {job.leaves, earlier} - {""}
        bad = self.nodes.bad
        for nodes in (left | bad | self.nodes.suspect, left | bad, bad):
            if nodes and self._backend.can_avoid(job.work, nodes):
                return {"avoids": tuple(sorted(nodes)), "moved_from": node if node in nodes else ""}
        return {}

    def _written_off(self, jobs: Sequence[Tracked]) -> set[Tracked]:
        """The jobs that another execution gave up on, once they have really stopped."""
        verdicts = verdicts_of_others(self._backend.files, [job.attempt for job in jobs], self._run.execution)
        # A cancel may have come too late to stop the job from completing.
        completed = self._stop(attempt for attempt, verdict in verdicts.items() if verdict.state is None)
        return {job for job in jobs if job.attempt in verdicts and job.attempt not in completed}

    def _review_changes(self, jobs: Sequence[Tracked]) -> list[Tracked]:
        """Refuse or warn where source or inputs have changed. Return the jobs with nothing to keep."""
        changed = {
            job: changes
            for job in jobs
            if job.fingerprint
            and (changes := job.fingerprint.changes_since(job.attempt.fingerprint, self._backend.files))
        }
        if not changed:
            return []
        ended_badly = []
        for job, status in zip(changed, self._backend.poll([job.attempt for job in changed]), strict=True):
            job.status, job.changed_since = status, changed[job].words
            title = job.title(self._backend.label)
            if status and status.state is JobState.COMPLETED and self._is_useful(job.attempt):
                changed[job].refuse_or_warn(title, job.work, self._run)
            elif status and status.state.ended:
                self._run.log.info(
                    f"{title} came to nothing, and since then {job.changed_since}. Trying again."
                )
                ended_badly.append(job)
            elif status:
                self._run.log.warning(
                    f"{title} is still under way with its old source and inputs, though {job.changed_since}. "
                    "Waiting for it; cancel it and run again to use the new ones."
                )
        unstarted = [job for job in changed if job.status is None]
        completed = self._stop(job.attempt for job in unstarted)
        return [*ended_badly, *(job for job in unstarted if job.attempt not in completed)]

    def _stop(self, attempts: Iterable[Attempt]) -> set[Attempt]:
        """Cancel, wait until none is alive, and return those that completed all the same."""
        completed: set[Attempt] = set()
        if alive := list(attempts):
            self._backend.cancel(alive)
        loud_from = self._run.clock.seconds() + _LOUD_AFTER_SECONDS
        while alive:
            states = {a: s.state for a, s in zip(alive, self._backend.poll(alive), strict=True) if s}
            completed |= {attempt for attempt, state in states.items() if state is JobState.COMPLETED}
            if alive := [attempt for attempt, state in states.items() if not state.ended]:
                if self._run.clock.seconds() > loud_from:
                    self._run.log.info(f"Waiting for {alive[0].job_name} to stop before it is tried again.")
                    loud_from = float("inf")
                self._run.sleep(self._backend.poll_interval)
        return completed
