"""The verbs that a place to run offers. Identity, attempts and waiting are the supervisor's business."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from prefect_training.jobs.files import Files
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobState, JobStatus
from prefect_training.jobs.work import Work


@dataclass(frozen=True)
class Submission:
    """An attempt, and the work that it is to do."""

    attempt: Attempt
    work: Work


@dataclass(frozen=True)
class Groundwork:
    """A paid job that must complete before another can start, such as the one that builds its environment."""

    # Its first attempt, by which it is priced.
    submission: Submission
    # Runs it. Each attempt goes to the second argument, which pays or raises, before it is submitted.
    do: Callable[[Run, Callable[[Submission], None]], None]


class Backend(ABC):
    """One instance serves one task call, so it may remember a source snapshot for that long.

    Any verb may raise `TransientError`, and is then called again. A request that can never work raises
    `InvalidInput`.
    """

    # As in "Slurm job 4711".
    label: str
    # As in "slurm-cluster/elm". Its block sets this and the price, which is for one node and None if unknown.
    name: str = ""
    price_per_hour: float | None = None
    # How long past its time limit a job may hold its machines.
    seconds_to_stop: float = 60
    files: Files
    # Seconds between calls of `poll`. A back end that must ask less often keeps its own cache.
    poll_interval: float
    # Whether a data archive travels as one object and is unpacked by each job.
    unpacks_in_job: bool = False
    # Whether one job's machines may be the next one's, so that it pays to find the slow ones.
    keeps_its_nodes: bool = True

    @property
    def place(self) -> str:
        """Tells this compute from others in a job's identity."""
        return self.files.root

    @abstractmethod
    def check(self, work: Work) -> Fingerprint:
        """Refuse work that cannot run here, and say what its source and inputs are now. Writes nothing."""

    def default_parallel(self, resources: Resources) -> int:
        """How many such trials a search runs at once, unless it says."""
        return 1

    def can_avoid(self, work: Work, nodes: Collection[str]) -> bool:
        """Whether the work has somewhere else to run. If so, `submit` honours an attempt's `avoids`."""
        return False

    @abstractmethod
    def plan(self, submission: Submission) -> str:
        """The very script or request that `submit` would send. Writes nothing."""

    def arguments(self, submission: Submission) -> list[str]:
        """The words with which a training's own program would be started. None for other work."""
        return []

    def hourly_price(self, submission: Submission) -> float | None:
        """For all of the job's nodes. None if it is not known."""
        return self.price_per_hour and self.price_per_hour * submission.work.program.resources.node_count

    def most_seconds(self, submission: Submission) -> float | None:
        """For how long the attempt can be billed at worst. None if nothing limits that."""
        limit = submission.work.program.resources.time_limit
        return limit.total_seconds() + self.seconds_to_stop if limit else None

    def billed_seconds(self, attempt: Attempt, status: JobStatus) -> float | None:
        """For an attempt that has ended. None while its bill can still grow, and infinite if unknown."""
        is_untimed = status.seconds is None and status.state is not JobState.CANCELLED
        return math.inf if is_untimed or status.state is JobState.LOST else status.seconds or 0

    def release(self) -> bool:
        """Give back what ended attempts still take up, such as warm machines or places in a queue.
        True if that may have ended a bill."""
        return False

    def usage(self, attempts: Sequence[Attempt]) -> dict[str, float]:
        """Its own figures for attempts that have ended, by the name shown in a search's report."""
        return {}

    def groundwork(self, submission: Submission) -> Groundwork | None:
        """What `prepare` would be billed for, if anything. Writes nothing."""
        return None

    def prepare(self, work: Work, run: Run) -> None:  # noqa: B027
        """Build what the work needs before it is submitted, such as its environment, unless that is there."""

    @abstractmethod
    def submit(self, submissions: Sequence[Submission], max_parallel: int | None = None) -> None:
        """Start each attempt at most once, however often and from however many processes this is called,
        finishing whatever an earlier call left half done."""

    @abstractmethod
    def poll(self, attempts: Sequence[Attempt]) -> list[JobStatus | None]:
        """Find each attempt and say how it is; None if it still needs `submit`."""

    def is_up_to_date(self) -> bool:
        """False while `poll` still answers from its cache alone, for callers that will not poll for long."""
        return True

    def poll_afresh(
        self, attempts: Sequence[Attempt], sleep: Callable[[float], None]
    ) -> list[JobStatus | None]:
        """For a caller that looks only once: waits until the answer is not from a cache."""
        while (statuses := self.poll(attempts) if attempts else []) and not self.is_up_to_date():
            sleep(self.poll_interval)
        return statuses

    @abstractmethod
    def cancel(self, attempts: Sequence[Attempt]) -> None:
        """Ask each attempt to stop. One that has not started never will, and polls as cancelled.

        This and `poll` may be called while Python exits, when a `ThreadPoolExecutor` takes no work."""

    def withdraw(self, attempt: Attempt) -> bool:
        """Cancel the attempt unless it has started, and say whether it is cancelled so. Safe to repeat.

        This way may stop one that starts at that very moment. A back end that can tell for sure overrides it.
        """
        (status,) = self.poll([attempt])
        if status and status.state not in (JobState.PENDING, JobState.CANCELLED):
            return False
        self.cancel([attempt])
        return True

    def holding(self, attempt: Attempt) -> tuple["Backend", Attempt]:
        """The back end on which the attempt runs, and the attempt as that knows it."""
        return self, attempt

    @abstractmethod
    def read_log(self, attempt: Attempt, cursor: str | None) -> tuple[bytes, str | None]:
        """A bounded piece of the log from `cursor` on, and the next cursor. Empty at the end so far."""

    @abstractmethod
    def log_tail(self, attempt: Attempt) -> bytes:
        """The last few kilobytes of the log."""

    def metrics_beyond_log(self, attempt: Attempt) -> dict[str, float]:
        """Where an ended job's log is incomplete: the values that count, as the service itself read them."""
        return {}

    @abstractmethod
    def log_location(self, attempt: Attempt) -> str: ...

    @abstractmethod
    def output_location(self, attempt: Attempt) -> str: ...

    @abstractmethod
    def model_location(self, attempt: Attempt) -> str: ...

    def repeat_script(self, job_id: str, model_location: str) -> str:
        """A bash script, free of secrets, that runs a finished training again; empty if there is none."""
        return ""

    def fetch_model(self, location: str, destination: Path) -> None:
        """Put a model's files, unpacked, into an empty folder on the worker."""
        self.files.fetch(location, destination)
