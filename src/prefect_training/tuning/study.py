"""Drives a search whose trials are jobs: resumes it, keeps it within its budget and records each trial."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from pydantic import JsonValue

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.causes import last_error
from prefect_training.jobs.identity import identify, identify_part, label
from prefect_training.jobs.logs import quote_log
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.jobs.secrets import redact
from prefect_training.jobs.states import JobState
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.jobs.tracked import Tracked
from prefect_training.training.description import Training
from prefect_training.training.metric_reader import MetricReader
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.ledger import Ledger, Told
from prefect_training.tuning.result import Trial, TuningFailed, TuningResult
from prefect_training.tuning.search import Search
from prefect_training.tuning.wording import quote_failures

# So many trials that fail before any works point to a fault in the script, not to unlucky parameters.
_FAILURES_TO_GIVE_UP = 5


@dataclass
class _Running:
    number: int
    params: dict[str, JsonValue]
    job: Tracked
    metrics: MetricReader


class Study:
    """One search, on any back end that runs trainings."""

    def __init__(self, tuning: Tuning, backend: Backend, run: Run) -> None:
        self._tuning = tuning
        self._backend = backend
        self._run = run
        self._parallel = tuning.max_parallel or backend.default_parallel(tuning.training.resources)
        self._identity = identify(tuning, run.scope, backend.place)
        self._id = label(tuning.title, self._identity)
        self._supervisor = Supervisor(backend, run, narrate=False, is_useful=self._has_a_value)
        self._ledger = Ledger(backend.files, self._id)
        self._search = Search(tuning, self._identity)
        self._params: list[dict[str, JsonValue]] = []
        self._jobs: dict[int, Tracked] = {}
        self._running: dict[int, _Running] = {}
        self._told: dict[int, Told] = {}
        self._saved: set[int] = set()
        self._to_cancel: list[Tracked] = []
        self._shown_reasons: set[str] = set()
        self._deadline = math.inf

    def plan(self) -> str:
        return self._supervisor.plan(self._training(0, self._search.suggest(0)), self._identity_of(0))

    def drive(self, on_progress: Callable[[TuningResult], None]) -> TuningResult:
        fingerprint = self._backend.check(self._tuning)
        with self._sole_driver(), self._supervisor.guard():
            self._ledger.open(self._result())
            self._resume()
            scored = {
                told.attempt.fingerprint for told in self._told.values() if told.trial.value is not None
            }
            for earlier in sorted(scored):
                if changes := fingerprint.changes_since(earlier, self._backend.files):
                    changes.refuse_or_warn(f"Part of the study {self._id}", self._tuning, self._run)
            self._supervisor.repeat(lambda: self._step(on_progress))
        result = self._result()
        if result.best is None:
            # Nothing was saved, so that a rerun tries these trials again once the cause is fixed.
            self._supervisor.write_off(self._jobs.values(), "rejected")
            raise TuningFailed(self._why_nothing_worked(), result)
        return result

    @contextmanager
    def _sole_driver(self) -> Iterator[None]:
        waiting = False
        while True:
            with self._backend.files.try_lock(f"{self._ledger.folder}/driver.lock") as free:
                if free:
                    yield
                    return
            if not waiting:
                self._run.log.info(f"Another process is driving the study {self._id}. Waiting for it.")
            waiting = True
            self._run.sleep(1)

    def _resume(self) -> None:
        self._told = self._ledger.told()
        self._saved = set(self._told)
        for number, asked in enumerate(self._ledger.asked()):
            self._params.append(self._search.replay(number, asked.params))
            if told := self._told.get(number):
                self._search.tell(told.trial, told.history)
        ended_early = [
            told.attempt for told in self._told.values() if told.trial.state in ("pruned", "stopped")
        ]
        if ended_early:
            self._backend.cancel(ended_early)
        if self._params:
            self._run.log.info(
                f"Resuming the study {self._id}: {len(self._told)} trials are kept, "
                f"and {len(self._params) - len(self._told)} unfinished are picked up."
            )
        if self._tuning.max_time:
            spent = _busy_seconds([told.trial for told in self._told.values()])
            self._deadline = self._run.clock.seconds() + self._tuning.max_time.total_seconds() - spent

    def _step(self, on_progress: Callable[[TuningResult], None]) -> bool:
        """Safe to repeat from the top after an outage at any point."""
        self._start_trials()
        self._supervisor.refresh()
        finished = len(self._told)
        for running in list(self._running.values()):
            self._look_at(running)
        # Saved first, so that a crash here cannot make a pruned trial look interrupted and run again.
        self._save()
        self._supervisor.cancel(self._to_cancel)
        self._to_cancel.clear()
        if len(self._told) > finished:
            if self._start_trials():
                self._supervisor.refresh()
            on_progress(self._result())
        stopping = [job for job in self._jobs.values() if not job.result]
        return len(self._told) == len(self._params) and not stopping and not self._wants_more()

    def _wants_more(self) -> bool:
        hopeless = len(self._told) >= _FAILURES_TO_GIVE_UP and all(
            told.trial.state == "failed" for told in self._told.values()
        )
        return (
            len(self._params) < self._tuning.trial_budget
            and self._run.clock.seconds() < self._deadline
            and not hopeless
        )

    def _start_trials(self) -> bool:
        while len(self._params) - len(self._told) < self._parallel and self._wants_more():
            self._params.append(self._search.suggest(len(self._params)))
        numbers = [n for n in range(len(self._params)) if n not in self._told and n not in self._jobs]
        if not numbers:
            return False
        for number in numbers:
            self._params[number] = self._ledger.ask(number, self._params[number])
        jobs = self._supervisor.attach(
            [self._training(number, self._params[number]) for number in numbers],
            [self._identity_of(number) for number in numbers],
            max_parallel=self._parallel,
        )
        for number, job in zip(numbers, jobs, strict=True):
            self._running[number] = self._follow(number, job)
            self._jobs[number] = job
        return True

    def _identity_of(self, number: int) -> str:
        return identify_part({"study": self._identity, "trial": number})

    def _training(self, number: int, params: dict[str, JsonValue]) -> Training:
        training = self._tuning.trial(number).with_hyperparameters(params)
        # Names are cut to fit a scheduler, and the number must survive that.
        return training.model_copy(update={"name": f"{self._tuning.name[:28]}-trial-{number}"})

    def _follow(self, number: int, job: Tracked) -> _Running:
        metrics = MetricReader(self._tuning.program, self._backend, job.attempt)
        return _Running(number, self._params[number], job, metrics)

    def _look_at(self, trial: _Running) -> None:
        job = trial.job
        if trial.metrics.attempt != job.attempt:
            trial = self._running[trial.number] = self._follow(trial.number, job)
        out_of_time = self._run.clock.seconds() > self._deadline
        if job.result or out_of_time or self._search.prunes:
            trial.metrics.read(job.result.state if job.result else JobState.RUNNING)
        history = trial.metrics.history[self._tuning.objective]
        if job.result:
            error = job.result.error or self._unusable(trial)
            self._finish(trial, "failed" if error else "completed", error)
        elif out_of_time or self._search.should_prune(trial.number, history):
            self._finish(trial, "stopped" if out_of_time else "pruned", "")
            self._to_cancel.append(job)
        elif (
            job.status
            and job.status.state is JobState.PENDING
            and job.status.reason not in self._shown_reasons
        ):
            self._shown_reasons.add(job.status.reason)
            if job.status.reason:
                self._run.log.info(f"{job.title(self._backend.label)} is pending: {job.status.reason}")

    def _has_a_value(self, attempt: Attempt) -> bool:
        metrics = MetricReader(self._tuning.program, self._backend, attempt)
        metrics.read(JobState.COMPLETED)
        return math.isfinite(metrics.values.get(self._tuning.objective, math.nan))

    def _unusable(self, trial: _Running) -> str:
        objective, training = self._tuning.objective, self._tuning.training
        value = trial.metrics.values.get(objective)
        if value is None:
            own = training.metric_sources.get(objective)
            sought = f": no line matches {own.pattern}" if own and own.pattern else ""
            verb = "reported" if own and own.file else "printed"
            cause = f"{verb} no {objective}{sought}. {redact(trial.metrics.names_seen(), training.env)}"
        elif math.isfinite(value):
            return ""
        else:
            cause = f"ended with {objective} = {value}"
        log = quote_log(self._backend, trial.job.attempt, training.env)
        return f"{trial.job.title(self._backend.label)} {cause}\n{log}"

    def _finish(
        self, running: _Running, state: Literal["completed", "failed", "pruned", "stopped"], error: str
    ) -> None:
        job, history = running.job, running.metrics.history
        metrics = {name: value for name, value in running.metrics.values.items() if math.isfinite(value)}
        crashed = job.result and job.result.state is JobState.FAILED
        ran_for = job.result and job.result.seconds
        age = self._run.clock.now() - job.attempt.created
        trial = Trial(
            number=running.number,
            state=state,
            params=running.params,
            value=None if state == "failed" else metrics.get(self._tuning.objective),
            metrics=metrics,
            job_id=job.status.job_id if job.status else "",
            started=job.attempt.created,
            seconds=age.total_seconds() if ran_for is None else ran_for,
            log=self._backend.log_location(job.attempt),
            model=self._backend.model_location(job.attempt),
            error=error,
            cause=last_error(self._backend.log_tail(job.attempt), job.work.program.env) if crashed else "",
        )
        told = Told(trial=trial, history=history[self._tuning.objective], attempt=job.attempt)
        self._told[trial.number] = told
        self._search.tell(trial, told.history)
        del self._running[trial.number]

    def _save(self) -> None:
        unsaved = [told for number, told in self._told.items() if number not in self._saved]
        if unsaved and any(told.trial.state == "completed" for told in self._told.values()):
            self._ledger.tell(unsaved)
            self._saved = set(self._told)

    def _result(self) -> TuningResult:
        tuning = self._tuning
        return TuningResult(
            name=tuning.name,
            id=self._id,
            objective=tuning.objective,
            direction=tuning.direction,
            strategy=tuning.strategy,
            space=tuning.space,
            trials=[told.trial for _, told in sorted(self._told.items())],
        )

    def _why_nothing_worked(self) -> str:
        errors = [told.trial for _, told in sorted(self._told.items()) if told.trial.error]
        if len(errors) < len(self._told) or not errors:
            cause = "No trial completed within max_time. Raise it"
        elif len(errors) < self._tuning.trial_budget:
            cause = f"The first {len(errors)} trials all failed, so the search stopped early. Fix the cause"
        else:
            cause = (
                f"All {len(errors)} trials failed. Fix the cause"
                if errors[1:]
                else "The trial failed. Fix the cause"
            )
        return "\n\n".join([f"{cause} and run it again.", *quote_failures(errors)])


def _busy_seconds(trials: list[Trial]) -> float:
    """For how long at least one of the trials was under way. Time between runs does not count."""
    spans = sorted((trial.started.timestamp(), trial.seconds or 0) for trial in trials if trial.started)
    busy, counted_until = 0.0, 0.0
    for start, seconds in spans:
        busy += max(0.0, start + seconds - max(start, counted_until))
        counted_until = max(counted_until, start + seconds)
    return busy
