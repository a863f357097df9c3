"""Runs each job once on any back end: attaches, submits, waits, retries by cause and cancels."""

import math
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from prefect_training.errors import InvalidInput
from prefect_training.jobs import stopping
from prefect_training.jobs.attempts import Attempts, first_attempt
from prefect_training.jobs.backend import Backend, Submission
from prefect_training.jobs.failures import JobFailed, WaitTimedOut, explain
from prefect_training.jobs.identity import identify
from prefect_training.jobs.logs import quote_log
from prefect_training.jobs.narrator import Narrator
from prefect_training.jobs.nodes import diagnose
from prefect_training.jobs.records import Attempt, Elsewhere, Withdrawal, WriteOff, latest_attempts, write_off
from prefect_training.jobs.run import Run, Suspending, Wait
from prefect_training.jobs.secrets import redact
from prefect_training.jobs.spending import OverTheCap, Purse, format_money, is_billed, open_purse
from prefect_training.jobs.states import IN_DOUBT, JobResult, JobState, JobStatus
from prefect_training.jobs.stuck import Backoff, Stuck
from prefect_training.jobs.tracked import JobHandle, Tracked
from prefect_training.jobs.work import Work


class Supervisor:
    """Looks after the jobs of one task call."""

    def __init__(
        self,
        backend: Backend,
        run: Run,
        *,
        narrate: bool = True,
        is_useful: Callable[[Attempt], bool] = lambda attempt: True,
        keeps_old_checkpoints: bool = True,
        purse: Purse | None = None,
    ) -> None:
        """`is_useful` says whether an attempt that completed left a result that is worth protecting.
        Unless it `keeps_old_checkpoints`, an attempt whose source or inputs have changed starts with none.
        Without a `purse`, trainings are paid from one in the first one's folder."""
        self.backend = backend
        self.run = run
        self._purse = purse
        self._attempts = Attempts(backend, run, is_useful, keeps_old_checkpoints)
        self.nodes = self._attempts.nodes
        self._submitting, self._stuck = Backoff(run), Stuck(run)
        self._jobs: dict[str, Tracked] = {}
        self._narrator = Narrator(backend, run, self._jobs.values() if narrate else ())

    def plan(self, work: Work, identity: str = "") -> str:
        """What would be sent for a first attempt. Starts nothing."""
        submission = self.first_submission(work, identity)
        cost, purse = "", self._purse or open_purse(self.backend, [submission])
        if purse and (worst := purse.worst_case(submission)):
            once = f"at most {format_money(worst)} for one attempt, and " * (purse.cap is not None)
            cost = f"Cost: {once}{purse.forecast(worst + purse.worst_before(submission))}.\n\n"
        words = self.backend.arguments(submission)
        starts = f"Your program is started as:\n  {shlex.join(words)}\n" if words else ""
        return redact(cost + starts + self.backend.plan(submission), work.program.env)

    def first_submission(self, work: Work, identity: str = "") -> Submission:
        identity = identity or identify(work, self.run.scope, self.backend.place)
        return Submission(
            first_attempt(self.backend, work, identity, self.run.scope, self.backend.check(work)), work
        )

    def run_all(
        self, works: Sequence[Work], *, max_parallel: int | None = None, timeout: float | None = None
    ) -> list[Tracked]:
        """Wait for every job, then raise `JobFailed` if any did not complete."""
        with self.guard():
            jobs = self.attach(works, max_parallel=max_parallel)
            self.wait(jobs, timeout)
        return jobs

    def attach(
        self, works: Sequence[Work], identities: Sequence[str] = (), max_parallel: int | None = None
    ) -> list[Tracked]:
        """Find or record each job's current attempt. `refresh` then submits what needs it."""
        identities = identities or [identify(work, self.run.scope, self.backend.place) for work in works]
        folders: dict[str, str | None] = {}
        for identity, work in zip(identities, works, strict=True):
            if folders.setdefault(identity, work.program.base_dir) != work.program.base_dir:
                raise InvalidInput(f"Two jobs named {work.name!r} differ only in base_dir. Name them apart.")
        new = {key: work for key, work in zip(identities, works, strict=True) if key not in self._jobs}
        if not self._purse:
            billed = [self.first_submission(work, key) for key, work in new.items() if is_billed(work)]
            self._purse = open_purse(self.backend, billed)
        for job in self._attempts.current(new):
            job.max_parallel = max_parallel
            self._jobs[job.attempt.identity] = job
        jobs = [self._jobs[identity] for identity in identities]
        self.run.attend(self.backend.files, [job.attempt for job in jobs])
        return jobs

    def adopt(self, handle: JobHandle) -> Tracked:
        folder = handle.attempt.folder
        latest = folder.startswith(f"{self.backend.files.root}/") and latest_attempts(
            self.backend.files, [folder]
        )
        if not latest:
            raise InvalidInput(f"{handle} is not on this compute. Pass the block that it was submitted to.")
        job = self._jobs.setdefault(handle.attempt.identity, Tracked(handle.work, latest[folder]))
        self._purse = self._purse or open_purse(self.backend, [job.submission])
        self.run.attend(self.backend.files, [job.attempt])
        return job

    def start(self, work: Work) -> JobHandle:
        with self.guard():
            (job,) = self.attach([work])
            self.repeat(lambda: self._refresh_within_the_cap() or job.status is not None)
        assert job.status
        return JobHandle(job.status.job_id, work, job.attempt)

    def wait(self, jobs: Sequence[Tracked], timeout: float | None = None) -> None:
        if not self.repeat(self._refresh_within_the_cap, timeout, only_waits=True):
            raise WaitTimedOut(f"Gave up waiting after {timeout:g} s. Nothing was cancelled.")
        if failed := [job for job in jobs if job.result and job.result.state is not JobState.COMPLETED]:
            self.insist(lambda: self.write_off(failed, "failed"))
            raise JobFailed([job.result for job in jobs if job.result])

    def repeat(
        self, step: Callable[[], bool], timeout: float | None = None, *, only_waits: bool = False
    ) -> bool:
        """Call `step` at the back end's pace until it is true, riding out outages. False on time-out.

        If it `only_waits`, the work goes on without `step`, and so the run may give up its process.
        """
        clock, backoff = self.run.clock, Backoff(self.run)
        now = clock.now().timestamp()
        first = self.run.notes.as_before(f"wait {sorted(self._jobs)}", now) if only_waits else now
        began = clock.seconds() - (now - first)
        deadline = began + (math.inf if timeout is None else timeout)
        try:
            while True:
                started, settled = time.thread_time(), False
                with backoff.trying():
                    if step():
                        return True
                    settled = only_waits and self._can_be_left()
                if (left := deadline - clock.seconds()) <= 0:
                    return False
                # Watching thousands of jobs must not take the processor from them.
                under_way = sum(bool(job.status) for job in self._unfinished())
                busy = max(min(4 * (time.thread_time() - started), 0.25), min(under_way / 1000, 5))
                self.run.only_waits(Wait(clock.seconds() - began, left) if settled else None)
                self.run.sleep(min(max(self.backend.poll_interval, backoff.seconds_left, busy), left))
        finally:
            self.run.only_waits(None)

    def insist(self, write: Callable[[], object]) -> None:
        """Write a record, however long an outage or a full disk keeps it from being written."""
        self.repeat(lambda: bool(write()) or True)

    def _can_be_left(self) -> bool:
        """Every job is submitted, and another process would have nothing to learn that this one has not."""
        return self.backend.is_up_to_date() and all(
            job.status and not job.status.reason.startswith(IN_DOUBT) for job in self._unfinished()
        )

    def refresh(self) -> bool:
        """Bring every unfinished job one step on. True when all have their result."""
        if (
            unsubmitted := self._paid_for(self._poll(self._unfinished()))
        ) and not self._submitting.seconds_left:
            # While a site takes no more jobs, those that it has taken must still be followed.
            with self._submitting.trying():
                self._submit(unsubmitted)
            self._poll(unsubmitted)
        if self._purse and self._purse.spending.open:
            self._purse.settle({job.attempt.job_name: job.status for job in self._unfinished()})
        ended = {
            job: diagnose(self.backend, self.nodes, job, job.status)
            for job in self._unfinished()
            if job.status and job.status.state.ended
        }
        if ended:
            # A site that took no more jobs may have room now.
            self._submitting.start_over()
        retried = {}
        for job, status in ended.items():
            is_due = status.goes_on or job.work.program.retry.allows(status.state, job.attempt.retried)
            job.withdrawal = self._withdrawal(job, status)
            if job.withdrawal:
                retried[job] = (*job.attempt.retried, JobState.CANCELLED)
                to = (job.withdrawal.to or self.backend).name
                self.run.log.info(f"{job.title(self.backend.label)} had not started. It moves to {to}.")
            elif is_due and not job.is_cancelled:
                retried[job] = (*job.attempt.retried, status.state)
                cause = self._explain(job, status).splitlines()[0]
                self.run.log.warning(f"{cause} Starting attempt {job.attempt.number + 1}.")
            else:
                job.result = self._result(job, status)
        self._attempts.advance(retried)
        self._narrator.tell_counts()
        self._stuck.saw((job.attempt, job.status) for job in self._unfinished())
        return not self._unfinished()

    def can_move(self, job: Tracked, node: str) -> bool:
        """Whether a job that failed on this node could have another attempt on another."""
        allowed = job.work.program.retry.allows(JobState.NODE_FAILED, job.attempt.retried)
        return allowed and self.backend.can_avoid(job.work, {node, *self.nodes.bad})

    def move(self, job: Tracked, node: str) -> None:
        """Put a job's failure down to its node, and give it another attempt elsewhere."""
        title, job.leaves = job.title(self.backend.label), node
        self._attempts.advance({job: (*job.attempt.retried, JobState.NODE_FAILED)})
        self.run.log.info(f"{title} failed on {node}. Starting attempt {job.attempt.number} elsewhere.")

    def withdraw(self, job: Tracked, to: Elsewhere) -> bool:
        """Unless the job has started, end its attempt here. The next is on the other compute."""
        (wish,) = Withdrawal.publish(
            self.backend.files, {job.attempt.path("withdrawal.json"): Withdrawal(to=to)}
        )
        job.withdrawal = wish if self.backend.withdraw(job.attempt) else None
        return bool(job.withdrawal)

    def cancel(self, jobs: Iterable[Tracked]) -> None:
        """Ask the jobs to stop, without waiting until they have."""
        alive = [job for job in jobs if not job.result]
        for job in alive:
            job.is_cancelled = True
        stopping.cancel(self.backend, self.run, [job.attempt for job in alive])

    def write_off(self, jobs: Iterable[Tracked], reason: Literal["failed", "refused", "rejected"]) -> None:
        """Let the next execution give these jobs a new attempt."""
        execution = self.run.execution
        verdicts = {
            job.attempt: WriteOff(execution=execution, reason=reason, state=job.result and job.result.state)
            for job in jobs
        }
        write_off(self.backend.files, verdicts)

    def stop_all(self) -> None:
        self.stop(self._unfinished())

    def stop(self, alive: Sequence[Tracked]) -> None:
        """Cancel the jobs, and stay a little to see them stop."""
        if alive:
            stopping.stop(self.backend, self.run, [job.attempt for job in alive], self._narrator.names(alive))
        for job in alive:
            job.is_cancelled = True

    @contextmanager
    def guard(self) -> Iterator[None]:
        """However the block is left, jobs stop only if a person wished it."""
        self.run.raise_if_stopping()
        stopped = False
        try:
            yield
        except Suspending:
            raise
        except BaseException as error:
            if self._unfinished() and self.run.wants_jobs_stopped(error):
                self.stop_all()
                stopped = True
            elif alive := [job for job in self._unfinished() if job.status and not job.is_cancelled]:
                self.run.log.warning(
                    f"Left running: {self._narrator.names(alive)}. {self.run.how_to_resume()}, "
                    f"or stop with `prefect-training jobs cancel {alive[0].attempt.job_name}`."
                )
            raise
        finally:
            # Also when a signal cuts the stopping short.
            if not stopped:
                self.run.leave([job.attempt for job in self._unfinished()])

    def _unfinished(self) -> list[Tracked]:
        return [job for job in self._jobs.values() if not job.result]

    def _poll(self, jobs: Sequence[Tracked]) -> list[Tracked]:
        """Note each job's status, and return the jobs that still need submitting."""
        statuses = self.backend.poll([job.attempt for job in jobs]) if jobs else []
        for job, status in zip(jobs, statuses, strict=True):
            before, job.status = job.status, status
            self._narrator.tell_story(job, before)
        return [job for job in jobs if job.status is None]

    def _withdrawal(self, job: Tracked, status: JobStatus) -> Withdrawal | None:
        """If that is why its attempt has ended, whether this run withdrew it or another."""
        if job.is_cancelled or status.state is JobState.COMPLETED:
            return None
        (wish,) = Withdrawal.read(self.backend.files, [job.attempt.path("withdrawal.json")])
        return wish if wish and self.backend.withdraw(job.attempt) else None

    def _refresh_within_the_cap(self) -> bool:
        """Jobs that are under way are seen to their end before the cap's is reported."""
        is_done, left = self.refresh(), self._unfinished()
        if self._purse and left and not any(job.status for job in left):
            causes = [self._purse.shortfall(job.submission) for job in left]
            if all(causes):
                raise OverTheCap(f"max_cost: {causes[0]}")
        return is_done

    def _paid_for(self, jobs: Sequence[Tracked]) -> list[Tracked]:
        if not (purse := self._purse):
            return list(jobs)
        for job in jobs:
            purse.lay_groundwork(job.submission, self.run)
        return [job for job in jobs if purse.reserve(job.submission)]

    def _submit(self, jobs: Sequence[Tracked]) -> None:
        batches = defaultdict(list)
        for job in jobs:
            batches[job.max_parallel].append(job.submission)
        try:
            for job in jobs:
                self.backend.prepare(job.work, self.run)
            for max_parallel, submissions in batches.items():
                self.backend.submit(submissions, max_parallel)
        except InvalidInput:
            self.write_off(self._poll(jobs), "refused")
            raise

    def _explain(self, job: Tracked, status: JobStatus) -> str:
        program = job.work.program
        words = explain(job.title(self.backend.label), status, program.resources_after(job.attempt.retried))
        return redact(words, program.env)

    def _result(self, job: Tracked, status: JobStatus) -> JobResult:
        error = ""
        if status.state is not JobState.COMPLETED:
            error = (
                f"{self._explain(job, status)} {quote_log(self.backend, job.attempt, job.work.program.env)}"
            )
        return JobResult(
            name=job.work.name,
            job_id=status.job_id,
            state=status.state,
            exit_code=status.exit_code,
            attempt=job.attempt.number,
            node=status.node,
            seconds=status.seconds,
            log=self.backend.log_location(job.attempt),
            output=self.backend.output_location(job.attempt),
            changed_since=job.changed_since,
            error=error,
            cost=self._purse.spending.by_job.get(job.attempt.identity, 0) if self._purse else 0,
        )
