"""Where a search's trials run, and whether there is money for one more."""

import math
from collections.abc import Collection

from prefect_training.jobs.backend import Submission
from prefect_training.jobs.routing import Overflow, Routed
from prefect_training.jobs.run import Run
from prefect_training.jobs.secrets import redact
from prefect_training.jobs.spending import Purse, Spending, format_money
from prefect_training.jobs.states import JobState
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.jobs.tracked import Tracked
from prefect_training.jobs.units import format_duration
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.search import Search
from prefect_training.tuning.trials import trial_training


def forecast(tuning: Tuning, backend: Routed, run: Run) -> dict[str, str]:
    """Where trials may run and the most that they can cost, in words. Refuses as the search would."""
    supervisor, overflow, facts = Supervisor(backend, run), backend.overflow, {}
    purse = Purse(backend, Spending(backend.files, backend.files.root), tuning.max_cost)
    placement = Placement(tuning, supervisor, purse, overflow)
    placement.check(supervisor.first_submission(tuning.program))
    names = [backend.name, *([overflow.elsewhere.name] if overflow else [])]
    if overflow:
        facts["Overflow"] = (
            f"{names[1]}, for trials that have waited {format_duration(tuning.overflow_after)}"
        )
    if worst := max(placement.worst_cases):
        each = [
            f"a trial on {name}: " + (f"at most {format_money(most)}" if math.isfinite(most) else "no bound")
            for name, most in zip(names, placement.worst_cases, strict=True)
            if most
        ]
        if before := placement.worst_before:
            each.append(f"installing the requirements: at most {format_money(before)}")
        whole = purse.forecast(before + worst * tuning.trial_budget)
        facts["Cost"] = "\n".join([*each, f"the search: {whole}"])
    return facts


def plan_a_move(tuning: Tuning, backend: Routed, run: Run) -> str:
    """What the overflow would be sent."""
    if not (overflow := backend.overflow):
        return ""
    trial = Supervisor(backend, run).first_submission(
        trial_training(tuning, 0, Search(tuning, "").suggest(0))
    )
    plan = redact(backend.plan(_moved(trial, overflow)), tuning.training.env)
    return f"\n\nA trial that moves to {overflow.elsewhere.name}:\n{plan}"


def _moved(trial: Submission, overflow: Overflow) -> Submission:
    return Submission(trial.attempt.model_copy(update={"elsewhere": overflow.elsewhere}), trial.work)


class Placement:
    """Moves trials that have waited too long to the overflow, as far as the purse can pay for them."""

    def __init__(
        self, tuning: Tuning, supervisor: Supervisor, purse: Purse, overflow: Overflow | None
    ) -> None:
        self._patience, self._cap = tuning.overflow_after, tuning.max_cost
        self._supervisor, self._purse, self._overflow = supervisor, purse, overflow
        # The most that a trial can cost on the first compute, and then on the overflow.
        self.worst_cases = [0.0]
        # The most that can be spent before the first trial, on installing its requirements.
        self.worst_before = 0.0
        self._stay: set[str] = set()

    def check(self, trial: Submission) -> None:
        """Refuse what either compute cannot run, or the cap cannot pay for."""
        choices = [trial]
        if overflow := self._overflow:
            there = overflow.planned(trial.work).model_copy(update={"max_cost": self._cap})
            (overflow.planner or overflow.backend).check(there)
            choices.append(_moved(trial, overflow))
        for choice in choices:
            self._purse.check(choice)
        self.worst_cases = [self._purse.worst_case(choice) for choice in choices]
        self.worst_before = sum(map(self._purse.worst_before, choices))

    @property
    def is_at_the_cap(self) -> bool:
        return not any(map(self._purse.may_get, self.worst_cases))

    def can_pay_for(self, new: int, jobs: Collection[Tracked]) -> bool:
        """So many more trials, besides those that are yet to be submitted."""
        return any(not worst or self._purse.has(self._owed(jobs) + new * worst) for worst in self.worst_cases)

    def move(self, jobs: Collection[Tracked]) -> None:
        if not self._overflow:
            return
        for job in jobs:
            if not (self._can_move(job) and self._has_waited_enough(job)):
                continue
            # What it holds where it waits comes free as it leaves.
            held = self.worst_cases[0] if self._purse.spending.covers(job.attempt) else 0
            if (worst := self.worst_cases[1]) and not self._purse.has(self._owed(jobs, job) + worst - held):
                return
            if not self._supervisor.withdraw(job, self._overflow.elsewhere):
                self._stay.add(job.attempt.job_name)

    def why_it_cannot_go_on(self, job: Tracked) -> str:
        """Empty unless the cap leaves the trial no place to run."""
        if job.status or (self._can_move(job) and self._purse.may_get(self.worst_cases[1])):
            return ""
        return self._purse.shortfall(job.submission)

    def _can_move(self, job: Tracked) -> bool:
        """One that has begun stays with its checkpoints."""
        attempt, is_waiting = job.attempt, not job.status or job.status.state is JobState.PENDING
        is_new = not (attempt.retried or attempt.elsewhere or attempt.job_name in self._stay)
        return bool(self._overflow and is_waiting and is_new and not (job.withdrawal or job.is_cancelled))

    def _has_waited_enough(self, job: Tracked) -> bool:
        waited = self._supervisor.run.clock.now() - job.attempt.created
        return waited >= self._patience or not (job.status or self._purse.may_get(self.worst_cases[0]))

    def _owed(self, jobs: Collection[Tracked], besides: Tracked | None = None) -> float:
        """What is yet to be reserved for jobs that are moving or not submitted."""
        owed = [
            self.worst_cases[-1 if job.withdrawal or job.attempt.elsewhere else 0]
            for job in jobs
            if job is not besides
            and (job.withdrawal or not (job.status or self._purse.spending.covers(job.attempt)))
        ]
        return sum(filter(self._purse.may_get, owed))
