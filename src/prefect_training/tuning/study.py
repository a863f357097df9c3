"""Drives a search whose trials are jobs, step by step: within its budget, and recording each trial."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prefect_training.errors import TrainingError
from prefect_training.jobs import stopping
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.records import Attempt, read_verdicts
from prefect_training.jobs.routing import Routed
from prefect_training.jobs.run import Run
from prefect_training.jobs.spending import Purse
from prefect_training.jobs.states import JobState
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.jobs.tracked import Tracked
from prefect_training.training.metric_reader import MetricReader
from prefect_training.tuning.bad_nodes import BadNodes
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.ledger import STOPPING, Carried, Told, TrialRecords, trial_identity
from prefect_training.tuning.opening import Opened, Opener, was_stopped
from prefect_training.tuning.placement import Placement
from prefect_training.tuning.result import TuningFailed, TuningResult
from prefect_training.tuning.search import Search
from prefect_training.tuning.stored import StoredSearch
from prefect_training.tuning.time_budget import TimeBudget, spans_of
from prefect_training.tuning.trials import LiveTrial, State, trial_training
from prefect_training.tuning.wording import why_nothing_worked

# So many trials that fail before any works point to a fault in the script, not to unlucky parameters.
_FAILURES_TO_GIVE_UP = 5
# How often running trials are shown, and a wish to stop the search is looked for.
_SECONDS_BETWEEN_LOOKS = 5.0


class Study:
    """One search, on any back end that runs trainings."""

    def __init__(self, tuning: Tuning, backend: Backend, run: Run) -> None:
        opener = self._opener = Opener(tuning, backend, run)
        self._identity, self._ledger = opener.identity, opener.ledger
        self._tuning, self._backend, self._run = tuning, backend, run
        self._parallel = tuning.max_parallel or backend.default_parallel(tuning.training.resources)
        purse = self._purse = Purse(backend, self._ledger.spending, tuning.max_cost)
        self._supervisor = Supervisor(
            backend, run, narrate=False, is_useful=self._has_a_value, keeps_old_checkpoints=False, purse=purse
        )
        overflow = backend.overflow if isinstance(backend, Routed) else None
        self._placement = Placement(tuning, self._supervisor, purse, overflow)
        self._nodes = BadNodes(self._supervisor, self._ledger)
        self._search = Search(tuning, self._identity)
        self._time = TimeBudget(tuning.max_time, self._ledger, run.clock)
        self._budget, self._opening = tuning.trial_budget, 0
        self._entries: list[TrialRecords] = []
        self._told: dict[int, Told] = {}
        self._unattached: list[int] = []
        self._running: dict[int, LiveTrial] = {}
        # Jobs that have no result yet or whose trial is not saved.
        self._jobs: dict[int, Tracked] = {}
        self._unsaved: dict[int, Told] = {}
        self._passed: dict[int, TrialRecords] = {}
        self._to_cancel: list[Tracked] = []
        # Whether a trial that this search ran itself has completed, and whether any has.
        self._has_completed = self._has_best = False
        self._shown_reasons: set[str] = set()
        self._shown, self._next_look = (0, 0), -math.inf

    def plan(self) -> str:
        self._opener.warn_of_the_budget()
        self._opener.refuse_edit()
        self._check_placement()
        if carried := self._opener.to_carry():
            self._search.follow(carried.source, carried.again)
        training = trial_training(self._tuning, 0, self._search.suggest(0))
        return self._supervisor.plan(training, trial_identity(self._identity, 0))

    @property
    def stored(self) -> StoredSearch:
        return StoredSearch(self._backend, self._ledger.id, self._run.scope, self._run)

    def open(self) -> None:
        """All that `drive` does before its first trial, for a search that a job is to drive."""
        self._open(*self._check())

    def drive(self, on_progress: Callable[[TuningResult], None]) -> TuningResult:
        fingerprint, offer = self._check()
        with self._opener.sole_driver(), self._releasing(), self._supervisor.guard():
            self._open(fingerprint, offer)
            self._supervisor.repeat(lambda: self._step(on_progress))
            if self._has_best and not self._is_hopeless():
                self._supervisor.insist(lambda: self._save(all_is_final=True))
        ran = [told.attempt for told in self._told.values() if not told.trial.learned_from]
        result = self._result()
        with suppress(TrainingError):
            result = result.model_copy(update={"usage": self._backend.usage(ran)})
        if self._placement.is_at_the_cap and len(self._entries) < self._budget:
            self._run.log.warning(
                f"The search ends after {len(self._entries)} of {self._budget} trials: {result.cost:.4g} of "
                f"max_cost {result.max_cost:g} is spent, and one more could pass it. Raise max_cost to go on."
            )
        if result.best is None or self._is_hopeless():
            # Their trials were not saved, so that a rerun tries them again once the cause is fixed.
            rejected = list(filter(None, map(self._rejected, self._unsaved)))
            self._supervisor.insist(lambda: self._supervisor.write_off(rejected, "rejected"))
            self._supervisor.insist(self._time.give_back)
            raise TuningFailed(why_nothing_worked(result), result)
        return result

    def _rejected(self, number: int) -> Tracked | None:
        """A trial's job, unless it completed while it was being stopped: then the rerun takes its value."""
        job, is_stopped = self._jobs[number], self._unsaved[number].trial.state == "stopped"
        return None if is_stopped and job.result and job.result.state is JobState.COMPLETED else job

    def _check(self) -> tuple[Fingerprint, Carried | None]:
        fingerprint = self._backend.check(self._tuning)
        self._opener.refuse_edit()
        self._check_placement()
        self._opener.warn_of_the_budget()
        return fingerprint, self._opener.to_carry()

    def _check_placement(self) -> None:
        self._placement.check(self._supervisor.first_submission(self._tuning.program, self._identity))

    def _open(self, fingerprint: Fingerprint, offer: Carried | None) -> None:
        self._ledger.open(self._result())
        self._resume(self._opener.open(fingerprint, offer, self._supervisor))

    @contextmanager
    def _releasing(self) -> Iterator[None]:
        """Machines that are kept warm for a next trial are billed, though not for ever."""
        try:
            yield
        finally:
            with suppress(TrainingError):
                if self._backend.release():
                    self._purse.settle({})

    def _resume(self, opened: Opened) -> None:
        self._opening, self._tuning, self._entries, carried, self._budget = opened
        if carried:
            self._search.follow(carried.source, carried.again)
        for number, entry in enumerate(self._entries):
            self._search.replay(number, entry.params)
            if entry.told:
                self._take_in(entry.told)
            else:
                self._search.let_pass(number, entry.passed)
                self._unattached.append(number)
        own = [told for told in self._told.values() if not told.trial.learned_from]
        self._nodes.resume(has_worked=any(told.trial.state in ("completed", "pruned") for told in own))
        self._opener.cancel_leftovers([told for told in own if told.trial.state != "completed"])
        if len(self._entries) > (len(carried.told) if carried else 0):
            self._run.log.info(
                f"Resuming the study {self._ledger.id}: {len(self._told)} trials are kept, "
                f"and {len(self._unattached)} unfinished are picked up."
            )

    def _step(self, on_progress: Callable[[TuningResult], None]) -> bool:
        """Safe to repeat from the top after an outage at any point."""
        if self._to_cancel:
            # Or `refresh` might give a trial that has been ended another attempt.
            self._save_and_cancel()
        self._attach()
        self._refresh()
        is_due = self._run.clock.seconds() >= self._next_look
        if is_due or any(trial.job.result for trial in self._running.values()):
            self._stop_if_asked()
        if not self._time.has_started:
            self._start_the_clock()
        self._judge(reads_all=is_due)
        self._settle_failures()
        self._save_and_cancel()
        self._placement.move([trial.job for trial in self._running.values()])
        while self._room() and self._wants_more() and self._can_pay_for_another():
            self._unattached.append(number := len(self._entries))
            self._entries.append(TrialRecords(self._search.suggest(number)))
        if self._attach():
            self._refresh()
        self._show(on_progress, is_due)
        self._jobs = {
            n: job
            for n, job in self._jobs.items()
            if not job.result or n in self._unsaved or n not in self._told
        }
        is_stopping = not all(job.result for job in self._jobs.values())
        return len(self._told) == len(self._entries) and not is_stopping and not self._wants_more()

    def _refresh(self) -> None:
        """Where there are no locks, another driver may have ended a trial that is about to run again."""
        jobs = {number: trial.job for number, trial in self._running.items()}
        again = [number for number, job in jobs.items() if job.attempt.number > 1 and not job.status]
        if again and (ended := self._ledger.read_told({n: self._entries[n].round for n in again})):
            for told in ended:
                self._take_in(told)
                self._to_cancel.append(self._running.pop(told.trial.number).job)
            self._save_and_cancel()
        self._supervisor.refresh()

    def _save_and_cancel(self) -> None:
        # Saved first, so that a crash here cannot make a pruned trial look interrupted and run again.
        self._save()
        self._supervisor.cancel(self._to_cancel)
        self._to_cancel.clear()

    def _room(self) -> int:
        return max(0, self._parallel - len(self._entries) + len(self._told) + len(self._nodes.held))

    def _can_pay_for_another(self) -> bool:
        return self._placement.can_pay_for(
            len(self._unattached) + 1, [at.job for at in self._running.values()]
        )

    def _is_idle(self) -> bool:
        return not (self._running or self._unattached or self._wants_more())

    def _settle_failures(self) -> None:
        """Run again those that a node may have caused, and end those that are the script's."""
        if not (out_of_time := self._time.is_used_up):
            for trial in self._nodes.run_again(self._room(), is_idle=self._is_idle()):
                self._running[trial.number] = trial
        if out_of_time or self._is_idle():
            self._nodes.release_all()
        while released := self._nodes.released:
            self._finish(released[0], "failed", released[0].fault())
            del released[0]

    def _stop_if_asked(self) -> None:
        # The lock cannot say so: it may not span nodes, and a laptop that sleeps gives it up.
        if self._ledger.has_mark("detached", self._opening):
            raise TrainingError(
                f"The search {self._ledger.id} was detached, and a job drives it now. "
                f"Wait for it with `prefect-training searches attach {self._ledger.id}`."
            )
        cancelled = [at.job for at in self._running.values() if _was_cancelled(at.job)]
        self._supervisor.write_off(cancelled, "failed")
        # A cache may hide the mark for a minute, but not the verdicts that have just been written to.
        verdicts = read_verdicts(self._backend.files, [job.attempt for job in cancelled]).values()
        if STOPPING in (at.execution for at in verdicts) or self._ledger.has_mark("stop", self._opening):
            # In the canceller's name, or a second driver would take these trials for failed.
            alive = [job.attempt for job in self._jobs.values() if not job.result]
            stopping.cancel(self._backend, Run(self._run.scope, STOPPING), alive)
            self._supervisor.stop_all()
            raise was_stopped(self._ledger, self._result())

    def _start_the_clock(self) -> None:
        """Once the jobs that were left running have been found."""
        spans, now = spans_of(self._told.values()), self._run.clock.now()
        self._time.start([*spans, *(span for trial in self._running.values() for span in trial.spans(now))])

    def _wants_more(self) -> bool:
        is_spent = self._time.is_used_up or self._placement.is_at_the_cap
        return len(self._entries) < self._budget and not is_spent and not self._is_hopeless()

    def _is_hopeless(self) -> bool:
        if self._has_completed:
            return False
        ended = [told for told in self._told.values() if not told.trial.learned_from]
        failed = [len(told.history) for told in ended if told.trial.state == "failed"]
        steps = [*(len(told.history) for told in ended), *(len(at.history) for at in self._running.values())]
        doubted = [len(trial.history) for trial in self._nodes.telling]
        # Where trials are pruned, only those that get furthest can show a fault at the script's end.
        telling = (
            len(failed + doubted)
            if len(failed) == len(ended)
            else (failed + doubted).count(max(steps + doubted))
        )
        return telling >= _FAILURES_TO_GIVE_UP

    def _attach(self) -> bool:
        """Find or record the jobs of asked trials. Those that are run again wait for their turn."""
        again = [number for number in self._unattached if self._entries[number].round > 1]
        numbers = sorted({*self._unattached} - {*again})
        if not (numbers := numbers + again[: max(0, self._parallel - len(self._running) - len(numbers))]):
            return False
        entries = [self._entries[number] for number in numbers]
        for number, entry in zip(numbers, entries, strict=True):
            entry.params = self._ledger.ask(number, entry.params)
        jobs = self._supervisor.attach(
            [
                trial_training(self._tuning, n, entry.params)
                for n, entry in zip(numbers, entries, strict=True)
            ],
            [trial_identity(self._identity, number) for number in numbers],
            max_parallel=self._parallel,
        )
        for number, entry, job in zip(numbers, entries, jobs, strict=True):
            self._running[number] = LiveTrial(self._tuning, self._backend, number, entry.params, job)
            self._nodes.meet(self._running[number])
            self._jobs[number] = job
            self._unattached.remove(number)
        return True

    def _judge(self, reads_all: bool) -> None:
        out_of_time = self._time.is_used_up
        for trial in list(self._running.values()):
            if trial.job.result or reads_all or out_of_time or self._search.prunes:
                trial.read()
            if trial.job.result and self._nodes.holds(trial):
                del self._running[trial.number]
            elif trial.job.result:
                self._finish(trial, "failed" if (fault := trial.fault()) else "completed", fault)
            elif out_of_time:
                self._finish(trial, "stopped")
            elif why := self._placement.why_it_cannot_go_on(trial.job):
                self._finish(trial, "stopped", why)
            else:
                self._search.observe(trial.number, trial.history, trial.metrics)
                self._say_why_it_waits(trial.job)
        # Only when all have been read, so that no verdict depends on the order of reading.
        rungs = {number: rung for number in self._running if (rung := self._search.rung_reached(number))}
        behind = {number for number, rung in rungs.items() if self._search.is_behind(number, rung)}
        if behind == self._running.keys() and not (self._has_best or self._unattached or self._wants_more()):
            # Whatever they are behind has not completed, and the search must have a result.
            behind.clear()
        for number, rung in rungs.items():
            if number in behind:
                self._nodes.holds(self._running[number])
                self._finish(self._running[number], "pruned")
            else:
                self._search.let_pass(number, rung)
                self._entries[number].passed = rung
                self._passed[number] = self._entries[number]

    def _say_why_it_waits(self, job: Tracked) -> None:
        if job.status and (reason := job.status.reason) and reason not in self._shown_reasons:
            self._shown_reasons.add(reason)
            self._run.log.info(f"{job.title(self._backend.label)} is {job.status.state}: {reason}")

    def _has_a_value(self, attempt: Attempt) -> bool:
        metrics = MetricReader(self._tuning.program, self._backend, attempt)
        metrics.read(JobState.COMPLETED)
        return all(math.isfinite(metrics.values.get(name, math.nan)) for name in self._tuning.objectives)

    def _finish(self, trial: LiveTrial, state: State, error: str = "") -> None:
        told = self._unsaved[trial.number] = trial.told(state, self._run.clock.now(), error)
        self._take_in(told)
        self._running.pop(trial.number, None)
        self._to_cancel += [] if trial.job.result else [trial.job]

    def _take_in(self, told: Told) -> None:
        self._told[told.trial.number] = told
        self._has_best |= told.trial.state == "completed"
        self._has_completed |= told.trial.state == "completed" and not told.trial.learned_from
        self._search.tell(told.trial, told.history)

    def _save(self, all_is_final: bool = False) -> None:
        """Until a trial has completed, the script may be at fault, so only verdicts are final."""
        self._ledger.let_pass(self._passed)
        self._passed.clear()
        final = {
            n: told
            for n, told in self._unsaved.items()
            if all_is_final or self._has_completed or told.trial.state == "pruned"
        }
        rounds = {number: self._entries[number].round for number in final}
        # Where there are no locks, another driver may have been first.
        self._told |= zip(final, self._ledger.tell(list(final.values()), rounds), strict=True)
        self._unsaved = {number: told for number, told in self._unsaved.items() if number not in final}
        self._time.note()
        self._nodes.save()

    def _show(self, on_progress: Callable[[TuningResult], None], is_due: bool) -> None:
        now = (len(self._told), sum(len(trial.history) for trial in self._running.values()))
        if is_due:
            self._next_look = self._run.clock.seconds() + _SECONDS_BETWEEN_LOOKS
        if now[0] != self._shown[0] or (is_due and now != self._shown):
            self._shown = now
            running = [trial.trial("running", self._run.clock.now()) for trial in self._running.values()]
            on_progress(self._result().model_copy(update={"running": running}))

    def _result(self) -> TuningResult:
        tuning = self._tuning
        (objective, direction), *others = tuning.objectives.items()
        return TuningResult(
            name=tuning.name,
            id=self._ledger.id,
            objective=objective,
            direction=direction,
            other_objectives=dict(others),
            strategy=tuning.strategy,
            space=tuning.space,
            trials=[],
            budget=self._budget,
            max_cost=tuning.max_cost,
        ).model_copy(update=self._ledger.billed(self._told[number] for number in sorted(self._told)))


def _was_cancelled(job: Tracked) -> bool:
    return bool(job.result and job.result.state is JobState.CANCELLED)
