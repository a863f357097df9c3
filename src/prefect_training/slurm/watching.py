"""Following attempts: by their files at a pace that spares the file server, and by the shared poller."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

from prefect_training.errors import TransientError
from prefect_training.jobs.files import PosixFiles
from prefect_training.jobs.job import Driver
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.states import IN_DOUBT, JobState, JobStatus
from prefect_training.jobs.units import format_duration
from prefect_training.slurm import judging, lagging, ledger
from prefect_training.slurm.controller import Controller
from prefect_training.slurm.ledger import Claim, Event, FinalStatus
from prefect_training.slurm.pace import Pace
from prefect_training.slurm.poller import LONGEST_PAUSE_SECONDS, Snapshot
from prefect_training.slurm.settings import SlurmSettings
from prefect_training.slurm.strays import cancel_strays

# A job that has not started is looked at this much as often as one that runs.
_WAITING_WEIGHT = 0.1
# Each job is a line of the controller's answer, so with thousands it is asked less often.
_ROWS_A_SECOND = 200
_LOG_TAIL_BYTES = 4096
_OWN_WAITS = ("JobArrayTaskLimit", "Dependency ")


@dataclass(eq=False)
class _Watched:
    """A claimed attempt, and what is known of it so far."""

    attempt: Attempt
    claim: Claim
    status: JobStatus
    events: list[Event] = field(default_factory=list)
    content: bytes = b""
    # Snapshots from before this moment may not know what the events do.
    news: float = field(default_factory=time.monotonic)
    judged: float | None = None
    doubted: float | None = None
    log_is_followed: bool = False
    is_being_cancelled: bool = False
    # What it left that the file system does not show yet; None until it has ended and that was looked for.
    hidden: dict[str, int] | None = None
    awaited_until: float = 0.0
    # Otherwise its folders may have been cleaned since.
    was_seen_alive: bool = False

    @property
    def weight(self) -> float:
        return _WAITING_WEIGHT if self.status.state is JobState.PENDING else 1.0

    @property
    def told(self) -> JobStatus:
        if not self.hidden:
            return self.status
        reason = f"{IN_DOUBT} (the file system does not show all of {next(iter(self.hidden))} yet)"
        return replace(self.status, state=JobState.RUNNING, exit_code=None, reason=reason)


def _is_news(job: _Watched, snapshot: Snapshot) -> bool:
    """Whether the snapshot can tell of this job, and has not yet."""
    if not job.news < snapshot.taken != job.judged:
        return False
    return (part := judging.current_part(job.claim, job.events)) in snapshot.queue or part in snapshot.asked


def _has_turned(job: _Watched, snapshot: Snapshot) -> bool:
    """If Slurm knows of a turn that the events as last read do not, they are read before it is believed."""
    return _is_news(job, snapshot) and (
        judging.judge(job.claim, job.events, snapshot).state is not job.status.state
    )


class Watcher:
    """Tells each attempt's status from its own events and from what Slurm says."""

    def __init__(self, files: PosixFiles, controller: Controller, settings: SlurmSettings) -> None:
        self._files = files
        self._controller = controller
        self._settings = settings
        self._floor = settings.poll_interval.total_seconds()
        self._watched: dict[str, _Watched] = {}
        self._last_polled: list[_Watched | None] = []
        # Attempts that still needed submitting when they were last looked for.
        self._unsent: set[str] = set()
        self._pace = Pace()
        self._cache_seconds = max(settings.lost_after.total_seconds(), lagging.CACHE_SECONDS)

    @property
    def clusters(self) -> set[str]:
        return {job.claim.cluster for job in self._watched.values()}

    def poll(self, attempts: Sequence[Attempt]) -> list[JobStatus | None]:
        keys = [attempt.path("") for attempt in attempts]
        new = {
            key: attempt
            for attempt, key in zip(attempts, keys, strict=True)
            if key not in self._watched
            and (key not in self._unsent or self._pace.is_due(key, _WAITING_WEIGHT))
        }
        self._meet([*new.values()])
        self._unsent = {key for key in (*self._unsent, *new) if key not in self._watched}
        jobs = self._last_polled = [self._watched.get(key) for key in keys]
        by_cluster = defaultdict(list)
        for job in jobs:
            if job and not job.status.state.ended:
                job.was_seen_alive = True
                by_cluster[job.claim.cluster].append(job)
        for cluster, unfinished in by_cluster.items():
            self._update(cluster, unfinished)
        self._await_files([job for job in jobs if job and job.status.state.ended and job.hidden != {}])
        self._pace.load = _WAITING_WEIGHT * len(self._unsent) + sum(
            job.weight * (1 + job.log_is_followed) for job in self._watched.values() if job.hidden != {}
        )
        return [job.told if job else None for job in jobs]

    def expect(self, attempts: Sequence[Attempt]) -> None:
        """These are being submitted or cancelled, so the next poll looks for them."""
        self._unsent -= (keys := {attempt.path("") for attempt in attempts})
        for key in keys & self._watched.keys():
            self._watched[key].is_being_cancelled = True

    def is_log_due(self, attempt: Attempt) -> bool:
        if not (job := self._watched.get(key := attempt.path(""))) or job.hidden == {}:
            return key not in self._unsent
        job.log_is_followed = job.status.state is not JobState.PENDING
        return job.log_is_followed and self._pace.is_due(attempt.path("log"))

    def has_heard_from_slurm(self) -> bool:
        """Whether each status of the last poll rests on more than files, or cannot for now."""
        return all(
            job.status.state.ended or job.judged or self._controller.poller(job.claim.cluster).trouble
            for job in self._last_polled
            if job
        )

    def _meet(self, attempts: Sequence[Attempt]) -> None:
        """An attempt is watched from the moment at which its submission is whole."""
        claims = ledger.read_claims(self._files, attempts)
        self._files.has_jobs |= bool(claims)
        contents = self._files.read([attempt.path("events") for attempt in claims])
        endings = FinalStatus.read(self._files, [attempt.path("end.json") for attempt in claims])
        for (attempt, claim), content, ending in zip(claims.items(), contents, endings, strict=True):
            if not claim.job_id:
                status = JobStatus(attempt.job_name, JobState.CANCELLED, "it had not been submitted")
                self._watched[attempt.path("")] = _Watched(attempt, claim, status)
            elif content is not None:
                self._controller.client.submitters.add(claim.user)
                events = ledger.parse_events(content)
                status = ending.status if ending else judging.from_events(claim, events)
                self._watched[attempt.path("")] = _Watched(attempt, claim, status, events, content)
                self._controller.poller(claim.cluster).expect_news()
                self._pace.stir()

    def _update(self, cluster: str, jobs: Sequence[_Watched]) -> None:
        poller = self._controller.poller(cluster)
        # Taken before the files are read, so that a job which ends in between is not thought lost.
        snapshot = poller.latest
        if self._read_events([job for job in jobs if self._is_due(job) or _has_turned(job, snapshot)]):
            poller.expect_news()

        parts = {
            job: judging.current_part(job.claim, job.events) for job in jobs if not job.status.state.ended
        }
        verdicts = {
            job: self._confirmed(job, judging.judge(job.claim, job.events, snapshot), snapshot)
            for job in parts
            if _is_news(job, snapshot)
        }
        self._conclude({job: status for job, status in verdicts.items() if status.state.ended}, snapshot)
        for job, status in verdicts.items():
            job.judged = snapshot.taken
            if not status.state.ended:
                job.status = status
        if any(job.doubted for job in verdicts):
            poller.expect_news()
        running = [job for job in verdicts if job.status.state is JobState.RUNNING]
        # A job that cannot note its end cannot say so either.
        if running and (complaint := self._files.why_full()):
            for job in running:
                job.status = replace(job.status, reason=complaint)
        if poller.trouble:
            for job in parts:
                if not job.status.state.ended:
                    job.status = replace(job.status, reason=f"{poller.trouble}. Still waiting.")
        if self._files.root not in snapshot.swept:
            snapshot.swept.add(self._files.root)
            with suppress(TransientError):
                cancel_strays(self._files, self._controller.client, cluster, snapshot.queue)
        if waiting := {job: part for job, part in parts.items() if not job.status.state.ended}:
            rows = sum(not job.is_being_cancelled for job in waiting)
            poller.watch(
                waiting.values(), max(self._floor, min(rows / _ROWS_A_SECOND, LONGEST_PAUSE_SECONDS))
            )

    def _is_due(self, job: _Watched) -> bool:
        return self._pace.is_due(job.attempt.path(""), job.weight)

    def _read_events(self, jobs: Sequence[_Watched]) -> bool:
        """Whether Slurm should be asked soon."""
        urgent = False
        contents = self._files.read([job.attempt.path("events") for job in jobs])
        for job, content in zip(jobs, contents, strict=True):
            if content and content != job.content:
                job.content, job.events, job.news = content, ledger.parse_events(content), time.monotonic()
                job.status = judging.from_events(job.claim, job.events)
                urgent |= any(event.kind not in ("started", "completed") for event in job.events[-1:])
                self._pace.stir()
        return urgent

    def _await_files(self, ended: Sequence[_Watched]) -> None:
        """An end is told only once what the job left can be read, or no cache can be hiding it any more."""
        now, left = time.monotonic(), {}
        for job in ended:
            if job.hidden is None:
                job.awaited_until = now + self._cache_seconds
                left[job] = lagging.left_by(
                    job.attempt, job.content, self._cache_seconds, folders=job.was_seen_alive
                )
            elif now > job.awaited_until:
                job.hidden = {}
            elif self._is_due(job):
                left[job] = job.hidden
        for job, hidden in zip(left, lagging.still_hidden(self._files, [*left.values()]), strict=True):
            job.hidden = hidden

    @cached_property
    def _has_caches(self) -> bool:
        return self._files.file_system() not in lagging.OWN_DISKS

    def _may_hide_its_end(self, job: _Watched, status: JobStatus, snapshot: Snapshot) -> bool:
        """A job notes its own end before it exits, unless its script never ran or was killed."""
        row = snapshot.queue.get(judging.current_part(job.claim, job.events))
        if row and not row.state.ended:
            return False
        if job.events and job.events[-1].kind not in ("started", "warned"):
            # The cause of a failure is read from the log's end.
            log = lagging.left_by(job.attempt, job.content, self._cache_seconds, folders=False)
            return status.state is JobState.FAILED and any(lagging.still_hidden(self._files, [log]))
        return status.state is JobState.COMPLETED or (
            status.state in (JobState.FAILED, JobState.LOST) and self._has_caches
        )

    def _confirmed(self, job: _Watched, status: JobStatus, snapshot: Snapshot) -> JobStatus:
        """Slurm may yet requeue a job that lost its node, and files or sacct may yet show a lost one."""
        if job.claim.user in snapshot.hidden_users and not status.state.ended:
            # Its owner's run writes the ending down.
            (ending,) = FinalStatus.read(self._files, [job.attempt.path("end.json")])
            return ending.status if ending else status
        graces = {
            JobState.LOST: self._settings.lost_after.total_seconds(),
            JobState.NODE_FAILED: 2 * self._floor,
            JobState.PREEMPTED: 2 * self._floor,
        }
        if self._may_hide_its_end(job, status, snapshot):
            graces[status.state] = self._cache_seconds
        if status.state not in graces:
            job.doubted = None
            return self._unless_overdue(job, status)
        if status.state is JobState.LOST and ledger.having(self._files, [job.attempt], "cancel"):
            return status
        if job.doubted is None or (status.state is JobState.LOST and snapshot.history_failed):
            job.doubted = snapshot.taken
        if snapshot.taken - job.doubted >= graces[status.state]:
            return status
        return replace(job.status, reason=f"{IN_DOUBT} ({status.reason or status.state})")

    def _unless_overdue(self, job: _Watched, status: JobStatus) -> JobStatus:
        limit = self._settings.pending_timeout
        if (
            not limit
            or status.state is not JobState.PENDING
            or job.events
            or status.reason.startswith(_OWN_WAITS)
            # It was queued long before its turn.
            or job.attempt.kind == Driver.__name__
        ):
            return status
        if datetime.now(UTC) - job.claim.submitted < limit:
            return status
        reason = f"it was still pending after the block's pending_timeout of {format_duration(limit)}"
        return JobStatus(
            status.job_id, JobState.CANCELLED, f"{reason}, for {status.reason or 'no reason given'}"
        )

    def _conclude(self, ended: dict[_Watched, JobStatus], snapshot: Snapshot) -> None:
        """Write the endings down, and take what is left of those jobs out of the queue."""
        if not ended:
            return
        leftovers = [
            part
            for job in ended
            for part in job.claim.parts
            if (row := snapshot.queue.get(part)) and job.claim.owns(row) and not row.state.ended
        ]
        asked_to_stop = ledger.having(self._files, [job.attempt for job in ended], "cancel")
        endings = {}
        for job, status in ended.items():
            gone_or_refused = status.state is JobState.LOST or (
                status.state is JobState.FAILED and not job.events
            )
            if job.attempt in asked_to_stop and gone_or_refused:
                status = replace(status, state=JobState.CANCELLED, reason="", exit_code=None)
            elif status.state is JobState.FAILED:
                tail = self._files.read_part(job.attempt.path("log"), -_LOG_TAIL_BYTES, _LOG_TAIL_BYTES)
                status = judging.with_sruns_account(status, tail.decode(errors="replace"))
            endings[job.attempt.path("end.json")] = FinalStatus(status=status)
        standing = FinalStatus.publish(self._files, endings)
        # Only now, or a lost reply would turn the ending into a cancel.
        self._controller.client.cancel(next(iter(ended)).claim.cluster, leftovers)
        for job, ending in zip(ended, standing, strict=True):
            job.status = ending.status
