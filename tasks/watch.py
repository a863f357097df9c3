"""Following one execution of a flow run from a thread, so that no wait ever depends on the Prefect server."""

import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.context import FlowRunContext, get_settings_context
from prefect.exceptions import Abort, TerminationSignal
from prefect.settings import get_current_settings, temporary_settings
from prefect.states import Cancelled

from prefect_training.blocks.compute import Compute
from prefect_training.errors import TrainingError
from prefect_training.jobs.failures import RunCancelled
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.tasks.cancelling import note_of, send_note, stop_jobs_of
from prefect_training.tasks.last_words import last_words
from prefect_training.tasks.lost_signals import repeat_lost_signals
from prefect_training.tasks.waking import tell_automations

# How `serve` ends its runs on SIGTERM. They are Cancelled, though nobody wished their jobs to stop.
SHUTDOWN_MESSAGE = "Runner is shutting down."
_CANCELLED = "The flow run was cancelled."
_TICK_SECONDS = 0.2
_SECONDS_BETWEEN_LOOKS = 2.0
# Prefect Cloud limits requests. There as anywhere, a worker's SIGTERM brings a Cancel at once.
_SECONDS_BETWEEN_LOOKS_AT_CLOUD = 15.0
_ANSWER_SECONDS = 8.0
# A worker or `serve` ends a cancelled run itself and runs its hooks. We step in only if it does not.
_RUNNER_GRACE_SECONDS = 8.0
_EXIT_WAIT_SECONDS = 25.0
# Ignored unless handled, and of no use to training code.
_WAKE_SIGNAL = signal.SIGURG

# A flow run's id, then those of the runs that called it in this process. The last is the top one.
Lineage = tuple[UUID, ...]


class FlowCancelled(SystemExit, Abort):
    """Prefect lets an `Abort` through without calling it a failure, and Python shows no traceback for it."""

    def __init__(self) -> None:
        super().__init__(_CANCELLED)
        self.state: State[None] = Cancelled(message=_CANCELLED)


@contextmanager
def hasty_client() -> Iterator[SyncPrefectClient]:
    """One that tries once, and not for long."""
    with (
        temporary_settings({"client.max_retries": 0}),
        get_client(sync_client=True, httpx_settings={"timeout": _ANSWER_SECONDS}) as client,
    ):
        yield client


class Watch:
    """Learns of a cancel, stops the jobs that nobody is waiting for, and sees that the run ends Cancelled."""

    def __init__(self, top: FlowRun) -> None:
        self.deployed = bool(top.deployment_id)
        self.is_suspended = False
        at_cloud = get_current_settings().connected_to_cloud
        self._look_interval = _SECONDS_BETWEEN_LOOKS_AT_CLOUD if at_cloud else _SECONDS_BETWEEN_LOOKS
        self._runs: dict[UUID, Run] = {}
        self._computes: dict[str, Compute] = {}
        self._notes_sent: dict[tuple[UUID, str], bool] = {}
        # The folders of the jobs that their own supervisor stops. It would take our cancel for a failure.
        self._attended: set[str] = set()
        # How often a supervisor has left jobs, and what that count was when each run's were last stopped.
        self._leavings = 0
        self._stopped_at: dict[UUID, int] = {}
        self._top = top
        self._run_count = top.run_count
        # The engine's own objects, whose state says whether the flow's code is still running here.
        self._in_process: dict[Lineage, FlowRun] = {}
        self._cancelled: dict[UUID, float] = {}
        self._closed: set[UUID] = set()
        self._superseded = False
        self._raised_in: set[threading.Thread] = set()
        self._news = threading.Condition()
        self._look_wanted_since = 0.0
        self._last_look_began = time.monotonic()
        self._exiting = False
        # The thread gets the run's settings but not its client, which closes when the flow ends.
        self._settings = get_settings_context().model_copy()
        self._thread = threading.Thread(target=Context().run, args=(self._follow,), daemon=True)

    def meet(self, run: Run, lineage: Lineage, compute: Compute | None) -> None:
        if compute:
            self._computes[note := note_of(compute)] = compute
        for run_id in lineage:
            self._runs.setdefault(run_id, run)
            if compute and (run_id, note) not in self._notes_sent:
                with self._news:
                    self._notes_sent[run_id, note] = False
                    # So that the server has it before a kill can come between.
                    self._look_wanted_since = time.monotonic()
                    self._news.notify_all()

    def attend(self, attempts: Sequence[Attempt]) -> None:
        self._attended.update([attempt.folder for attempt in attempts])

    def leave(self, attempts: Sequence[Attempt]) -> None:
        with self._news:
            self._attended.difference_update(attempt.folder for attempt in attempts)
            self._leavings += bool(attempts)

    def raise_if_stopping(self, lineage: Lineage) -> None:
        if self._superseded and self.deployed:
            raise Abort("The server has given this run up or started it again elsewhere.")
        if self._is_ours_to_end():
            self._raised_in.add(threading.current_thread())
            raise FlowCancelled
        if any(run_id in self._cancelled for run_id in lineage[:-1]):
            raise RunCancelled(_CANCELLED)

    def can_be_cancelled_from_outside(self) -> bool:
        """Whether the server has heard of every compute."""
        return all(self._notes_sent.copy().values())

    def confirms_cancel(self, lineage: Lineage) -> bool:
        """Asks the server now. One that does not answer soon has cancelled nothing."""
        asked = time.monotonic()
        with self._news:
            if not self._is_cancelled(lineage) and self._thread.is_alive():
                self._look_wanted_since = asked
                self._news.notify_all()
                self._news.wait_for(lambda: self._last_look_began >= asked, _ANSWER_SECONDS)
        return self._is_cancelled(lineage)

    def _is_cancelled(self, lineage: Lineage) -> bool:
        return any(run_id in self._cancelled for run_id in lineage)

    def _is_ours_to_end(self) -> bool:
        since = self._cancelled.get(self._top.id)
        return since is not None and time.monotonic() >= since + _RUNNER_GRACE_SECONDS * self.deployed

    def _follow(self) -> None:
        try:
            with self._settings, hasty_client() as client:
                while not self._step(client):
                    with self._news:
                        self._news.wait_for(
                            lambda: self._exiting or self._look_wanted_since > self._last_look_began,
                            _TICK_SECONDS,
                        )
        finally:
            _watches.pop((self._top.id, self._run_count), None)
            with self._news:
                self._last_look_began = float("inf")
                self._news.notify_all()

    def _step(self, client: SyncPrefectClient) -> bool:
        """True when there is nothing more to follow."""
        own = self._in_process.get((self._top.id,))
        if own and own.state_type in (StateType.COMPLETED, StateType.FAILED) and not self._cancelled:
            self._send_notes(client)
            return True
        over = self._exiting or self._superseded or (_has_left(own) if own else self._seems_over())
        due = time.monotonic() > self._last_look_began + self._look_interval
        if over or due or self._look_wanted_since > self._last_look_began:
            self._look(client)
        if self._is_ours_to_end() and not over and threading.main_thread() not in self._raised_in:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)
        ctrl_c = not self.deployed and (
            isinstance(main_thread_signal(), KeyboardInterrupt) or _was_interrupted(own or self._top)
        )
        for run_id in [self._top.id] if ctrl_c else list(self._cancelled):
            self._stop_unattended_jobs(client, run_id)
        self._close_cancelled_runs(client, over)
        if over and self.is_suspended:
            # After a last heartbeat that trailed the suspension, the silence would count as a crash.
            with suppress(Exception):
                tell_automations(client, "prefect.flow-run.process-left", self._top)
        return over

    def _stop_unattended_jobs(self, client: SyncPrefectClient, run_id: UUID) -> None:
        """Once, and again whenever a supervisor has left more."""
        if self._stopped_at.get(run_id) == self._leavings or run_id not in self._runs:
            return
        self._stopped_at[run_id] = self._leavings
        with last_words(self._runs[run_id], run_id, client) as run:
            try:
                stop_jobs_of(run_id, run, list(self._computes.values()), self._attended)
            except TrainingError as error:
                # This runs beside the flow, where nobody could catch it.
                run.log.error(str(error))

    def _send_notes(self, client: SyncPrefectClient) -> None:
        # One that does not get through is sent at the next look.
        with suppress(Exception):
            for (run_id, note), sent in self._notes_sent.copy().items():
                if not sent:
                    send_note(client, run_id, note)
                    self._notes_sent[run_id, note] = True

    def _seems_over(self) -> bool:
        """For a top run that calls our tasks only from its subflows."""
        stopped = self._top.id in self._cancelled and bool(self._raised_in) and not self._running_subflows()
        return stopped or _has_ended(self._top)

    def _look(self, client: SyncPrefectClient) -> None:
        began = time.monotonic()
        # A state that cannot be read is no cancel.
        with suppress(Exception):
            self._top = client.read_flow_run(self._top.id)
            self._judge_top()
            if subflows := self._running_subflows():
                wanted = {"id": {"any_": list(subflows)}, "state": {"type": {"any_": ["CANCELLING"]}}}
                cancelling = client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(wanted))
                # While it unwinds from a restart's SIGTERM, Prefect itself marks subflows Cancelling.
                if main_thread_signal() is None:
                    for run_id in {run.id for run in cancelling} & self._running_subflows():
                        self._cancelled.setdefault(run_id, began)
        with self._news:
            self._last_look_began = began
            self._news.notify_all()
        self._send_notes(client)

    def _judge_top(self) -> None:
        state = self._top.state
        if self._top.run_count > self._run_count:
            self._superseded = True
        elif state and (
            state.is_cancelling() or (state.is_cancelled() and state.message != SHUTDOWN_MESSAGE)
        ):
            self._cancelled.setdefault(self._top.id, time.monotonic())
        elif state and self.deployed and (state.is_crashed() or state.is_scheduled() or state.is_pending()):
            self._superseded = True

    def _running_subflows(self) -> set[UUID]:
        running = [lineage for lineage, run in self._in_process.copy().items() if not _has_left(run)]
        return {run_id for lineage in running for run_id in lineage[:-1]}

    def _close_cancelled_runs(self, client: SyncPrefectClient, over: bool) -> None:
        """Nobody else moves an ad-hoc run or a subflow on from Cancelling."""
        for run_id in self._cancelled.keys() - self._closed:
            if run_id == self._top.id:
                ready = over and not self._superseded and (bool(self._raised_in) or not self.deployed)
            else:
                ready = over or run_id not in self._running_subflows()
            if ready:
                with suppress(Exception):
                    if client.read_flow_run(run_id).state_type is StateType.CANCELLING:
                        client.set_flow_run_state(run_id, Cancelled(message=_CANCELLED))
                    self._closed.add(run_id)

    def _delay_the_exit(self) -> None:
        """The process may end by a Cancel or Ctrl-C that struck in the flow's own code."""
        while self._thread.is_alive() and threading.main_thread().is_alive():
            threading.main_thread().join(_SECONDS_BETWEEN_LOOKS)
        if self.deployed and not (
            self._leavings or self._run_count > 1 or self._cancelled or self.is_suspended
        ):
            return
        with self._news:
            self._exiting = True
            self._news.notify_all()
        self._thread.join(_ANSWER_SECONDS)
        if self._cancelled or self._stopped_at:
            self._thread.join(_EXIT_WAIT_SECONDS)


_watches: dict[tuple[UUID, int], Watch] = {}
_starting = threading.Lock()


def watch_over(flow_run: FlowRun, lineage: Lineage, top: FlowRun) -> Watch:
    """The one watch of the top run's execution, which from now on also follows `flow_run`."""
    with _starting:
        known = _watches.get((top.id, top.run_count))
        watch = known or _watches.setdefault((top.id, top.run_count), Watch(top))
        watch._in_process[lineage] = flow_run
        if not known:
            watch._thread.start()
            # Python waits for such a thread even in the processes of `Flow.serve`, which skip `atexit`.
            threading.Thread(target=watch._delay_the_exit, daemon=False).start()
            repeat_lost_signals()
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(_WAKE_SIGNAL) is signal.SIG_DFL:
        signal.signal(_WAKE_SIGNAL, _end_cancelled_flow)
    return watch


def is_being_cancelled(flow_run_id: UUID) -> bool:
    """False for a run that has called none of our tasks."""
    return any(
        watch.confirms_cancel(lineage)
        for watch in list(_watches.values())
        for lineage in watch._in_process.copy()
        if lineage[0] == flow_run_id
    )


def main_thread_signal() -> BaseException | None:
    """Ctrl-C and SIGTERM reach only the main thread, which then waits for the threads of mapped tasks."""
    # No signal handler can do this. A mapped task's thread may not install one, and Prefect takes a Cancel
    # for a crash unless SIGTERM's handler is its very own.
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled
    return error if isinstance(error, KeyboardInterrupt | TerminationSignal) else None


def _has_ended(run: FlowRun) -> bool:
    return bool(run.state and run.state.is_final())


def _has_left(own: FlowRun) -> bool:
    """The engine's object turns Cancelling when the server refuses the state that the flow ended in."""
    return _has_ended(own) or own.state_type is StateType.CANCELLING


def _was_interrupted(run: FlowRun) -> bool:
    return bool(run.state and run.state.is_crashed() and "interrupt signal" in (run.state.message or ""))


def _end_cancelled_flow(*_: object) -> None:
    """Breaks into the flow's own code, as Ctrl-C would, unless that is on its way out already."""
    context = FlowRunContext.get()
    if not (context and context.flow_run) or not isinstance(sys.exc_info()[1], Exception | None):
        return
    for watch in list(_watches.values()):
        if any(context.flow_run.id in lineage for lineage in watch._in_process.copy()):
            watch.raise_if_stopping(())
