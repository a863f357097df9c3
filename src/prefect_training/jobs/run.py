"""Who is asking for the jobs. The tasks fill this in from Prefect; nothing below them knows Prefect."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar
from uuid import uuid4

from prefect_training.jobs.clock import Clock
from prefect_training.jobs.failures import RunCancelled
from prefect_training.jobs.files import Files
from prefect_training.jobs.notes import Notes
from prefect_training.jobs.records import Attempt

T = TypeVar("T")

_SLICE_SECONDS = 0.5
_QUIET_SECONDS = 1.5


class Suspending(BaseException):
    """Ends a wait, as the run gives up its process. It comes back later, within the same execution."""


@dataclass(frozen=True)
class Wait:
    """A wait in which the jobs need nothing from the run."""

    # Since it began, in whichever process that was.
    seconds: float
    # Until it times out.
    seconds_left: float


@dataclass
class Run:
    """All that a supervisor knows of its caller. Tasks subclass it to bring in Prefect."""

    # Equal descriptions in one scope are one job.
    scope: str
    # One go at a flow run. A failure is final within it, and tried again by the next.
    execution: str = field(default_factory=lambda: uuid4().hex)
    log: "logging.Logger | logging.LoggerAdapter[Any]" = field(default=logging.getLogger("prefect_training"))
    clock: Clock = field(default_factory=Clock, kw_only=True)
    # The searches that this go at the topmost flow has come to. None unless a key was given.
    searches: set[str] | None = field(default=None, kw_only=True)
    notes: Notes = field(default_factory=Notes, kw_only=True)

    def raise_if_stopping(self) -> None:
        """Called often while waiting, as a waiting thread is told of a cancel in no other way."""

    def wants_jobs_stopped(self, error: BaseException) -> bool:
        """Whether what ended a wait is a person's wish to stop, rather than a restart or a fault."""
        return isinstance(error, KeyboardInterrupt | RunCancelled)

    def attend(self, files: Files, attempts: Sequence[Attempt]) -> None:
        """These jobs are the run's from now on, and a supervisor is waiting for them."""

    def leave(self, attempts: Sequence[Attempt]) -> None:
        """These jobs go on with no supervisor, and should still stop if the run is cancelled."""

    def only_waits(self, wait: Wait | None) -> None:
        """Says whether this thread has nothing to do but wait. If so, it may raise `Suspending`."""

    def how_to_resume(self) -> str:
        return f"Run again with the key {self.scope!r} to re-attach"

    def wait_for(self, call: Callable[[], T], what: str) -> T:
        """Make a call that may be long, without becoming deaf to a cancel. If it is, say `what` it does."""
        outcome = Future[T]()

        def settle() -> None:
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=settle, daemon=True).start()
        if wait([outcome], _QUIET_SECONDS).not_done:
            self.log.info(what)
        while wait([outcome], _SLICE_SECONDS).not_done:
            self.raise_if_stopping()
        return outcome.result()

    def sleep(self, seconds: float) -> None:
        deadline = self.clock.seconds() + seconds
        self.raise_if_stopping()
        while (left := deadline - self.clock.seconds()) > 0:
            self.clock.nap(left)
            self.raise_if_stopping()
