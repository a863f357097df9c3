"""What jobs cost, and the cap that what is spent and what is reserved never pass together.

Charges are numbered, and each is published only if its number is free. So whoever adds one has seen all
before it, however many callers there are and whenever they crash.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from prefect_training.errors import InvalidInput, TransientError
from prefect_training.jobs.backend import Backend, Submission
from prefect_training.jobs.files import Files
from prefect_training.jobs.records import Attempt, Record
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobStatus
from prefect_training.jobs.work import Work

_HOUR = 3600
# Sums of floats that fit a cap exactly must not be refused.
_ROUNDING = 1e-9


def format_money(amount: float) -> str:
    """In no currency, since a block's price has none."""
    return (
        f"{amount:,.2f}"
        if not amount or amount >= 0.1
        else f"{amount:.{1 - math.floor(math.log10(amount))}f}"
    )


class OverTheCap(InvalidInput):
    """What is left of `max_cost` cannot pay for a job's worst case."""


class Charge(Record):
    """The most that an attempt can cost, reserved before it is submitted."""

    attempt: Attempt
    compute: str
    # For all of its nodes.
    hourly_price: float
    worst_case: float


class Bill(Record):
    """What the attempt of the charge with the same number did cost."""

    cost: float


class Spending:
    """The charges and bills of a job or a search, as far as they have been read."""

    def __init__(self, files: Files, folder: str) -> None:
        self.files, self.folder = files, f"{folder}/costs"
        self.charges: list[Charge] = []
        self.bills: dict[int, float] = {}
        self.open: dict[int, Charge] = {}
        # What is spent, by the jobs' identities.
        self.by_job = defaultdict[str, float](float)
        self._charged: set[str] = set()

    @property
    def spent(self) -> float:
        return math.fsum(self.bills.values())

    @property
    def reserved(self) -> float:
        return math.fsum(charge.worst_case for charge in self.open.values())

    def covers(self, attempt: Attempt) -> bool:
        return attempt.job_name in self._charged

    def read(self) -> None:
        """Take in what is new."""
        names = set(self.files.names(self.folder))
        count = len(self.charges)
        while f"charge-{count}.json" in names:
            count += 1
        for charge in Charge.read(
            self.files, [self._path("charge", n) for n in range(len(self.charges), count)]
        ):
            if not charge:
                break
            self._take_in(charge)
        billed = [number for number in self.open if f"bill-{number}.json" in names]
        for number, bill in zip(
            billed, Bill.read(self.files, [self._path("bill", n) for n in billed]), strict=True
        ):
            if bill:
                self._close(number, bill)

    def offer(self, charge: Charge) -> None:
        """It is the next charge, unless another caller's was there first."""
        (standing,) = Charge.publish(self.files, {self._path("charge", len(self.charges)): charge})
        self._take_in(standing)

    def settle(self, number: int, cost: float) -> None:
        (standing,) = Bill.publish(self.files, {self._path("bill", number): Bill(cost=cost)})
        self._close(number, standing)

    def _take_in(self, charge: Charge) -> None:
        self.open[len(self.charges)] = charge
        self.charges.append(charge)
        self._charged.add(charge.attempt.job_name)

    def _close(self, number: int, bill: Bill) -> None:
        self.bills[number] = bill.cost
        self.by_job[self.open.pop(number).attempt.identity] += bill.cost

    def _path(self, kind: str, number: int) -> str:
        return f"{self.folder}/{kind}-{number}.json"


class Purse:
    """Pays for a supervisor's attempts, within `cap`. Free ones leave no record."""

    def __init__(self, backend: Backend, spending: Spending, cap: float | None) -> None:
        self._backend, self.spending, self.cap = backend, spending, cap

    def worst_case(self, submission: Submission) -> float:
        """Infinite where there is no time limit. Under a cap, that and an unknown price are refused."""
        price = self._backend.hourly_price(submission)
        seconds = self._backend.most_seconds(submission) if price else 0
        where = (submission.attempt.elsewhere or self._backend).name
        if self.cap is not None and price is None:
            raise InvalidInput(
                f"max_cost: the price of {where} is not known. Set the block's price_per_hour."
            )
        if self.cap is not None and seconds is None:
            raise InvalidInput(
                f"max_cost: nothing bounds what a job on {where} can cost. Set resources.time_limit."
            )
        return math.inf if seconds is None else (price or 0) * seconds / _HOUR

    def worst_before(self, submission: Submission) -> float:
        """The worst case of its groundwork."""
        found = self._backend.groundwork(submission)
        return self.worst_case(found.submission) if found else 0

    def check(self, submission: Submission) -> None:
        """Refuse a cap that could not pay for this one job."""
        before = self.worst_before(submission)
        if (worst := before + self.worst_case(submission)) - _ROUNDING > (cap := self._limit):
            installing = f", with {before:.4g} for installing its requirements" * bool(before)
            raise OverTheCap(
                f"max_cost: {cap:g} is less than the {worst:.4g} that one job can cost on "
                f"{(submission.attempt.elsewhere or self._backend).name} if it runs to its time limit"
                f"{installing}. "
                "Raise max_cost, or lower resources.time_limit."
            )

    def forecast(self, worst: float) -> str:
        """The most that the work can cost, in words."""
        if self.cap is not None:
            return f"never more than {self.cap:g} (max_cost)"
        if math.isinf(worst):
            return "no bound: set resources.time_limit and max_cost"
        return f"at most {format_money(worst)} without retries; set max_cost to bound those too"

    def has(self, amount: float) -> bool:
        """Whether so much can be reserved now."""
        return not amount or self.spending.spent + self.spending.reserved + amount <= self._limit + _ROUNDING

    def may_get(self, amount: float) -> bool:
        """Whether it could be, if the jobs that are under way turned out to cost nothing."""
        return not amount or self.spending.spent + amount <= self._limit + _ROUNDING

    def reserve(self, submission: Submission) -> bool:
        """Whether the attempt may be submitted. Safe to repeat."""
        attempt, worst = submission.attempt, self.worst_case(submission)
        while worst and not self.spending.covers(attempt):
            if not self.has(worst):
                return False
            self.spending.offer(
                Charge(
                    attempt=attempt,
                    compute=(attempt.elsewhere or self._backend).name,
                    hourly_price=self._backend.hourly_price(submission) or 0,
                    worst_case=worst,
                )
            )
        return True

    def lay_groundwork(self, submission: Submission, run: Run) -> None:
        """Call before `reserve`, or the job might take the money that its own groundwork needs."""
        if (found := self._backend.groundwork(submission)) and not self.shortfall(submission):
            found.do(run, self._insist_on)
            self.settle({})

    def _insist_on(self, submission: Submission) -> None:
        self.spending.read()
        self.settle({})
        if self.reserve(submission):
            return
        words = (
            f"max_cost: {self.spending.spent + self.spending.reserved:.4g} of {self.cap:g} is spent or "
            f"reserved, and {submission.work.name} could cost {self.worst_case(submission):.4g} more."
        )
        if any(self._backend.poll([charge.attempt for charge in self.spending.open.values()])):
            raise TransientError(f"{words} It waits for other jobs to end.")
        raise OverTheCap(f"{words} Raise max_cost to go on.")

    def settle(self, known: Mapping[str, JobStatus | None]) -> None:
        """Put bills in the place of ended attempts' charges. `known` has statuses by `Attempt.job_name`."""
        charges = dict(self.spending.open)
        unknown = [charge.attempt for charge in charges.values() if charge.attempt.job_name not in known]
        polled = zip(unknown, self._backend.poll(unknown) if unknown else [], strict=True)
        statuses = {**known, **{attempt.job_name: status for attempt, status in polled}}
        for number, charge in charges.items():
            status = statuses[charge.attempt.job_name]
            if not (status and status.state.ended):
                continue
            if (seconds := self._backend.billed_seconds(charge.attempt, status)) is not None:
                cost = charge.hourly_price * seconds / _HOUR
                # A job that vanished is taken to have run to its limit.
                self.spending.settle(number, cost if math.isfinite(cost) else _finite(charge.worst_case))

    def shortfall(self, submission: Submission) -> str:
        """Why the attempt will never be paid for, if it will not."""
        if (
            self.cap is None
            or self.spending.covers(submission.attempt)
            or self.may_get(worst := self.worst_case(submission))
        ):
            return ""
        return (
            f"{self.spending.spent:.4g} of max_cost {self.cap:g} is spent, and {submission.work.name} "
            f"could cost {worst:.4g} more. Raise max_cost to go on."
        )

    @property
    def _limit(self) -> float:
        return math.inf if self.cap is None else self.cap


def is_billed(work: Work) -> bool:
    """A training, or a search that has a cap."""
    return hasattr(work, "max_cost") and bool(work is work.program or work.max_cost)


def open_purse(backend: Backend, submissions: Sequence[Submission]) -> Purse | None:
    """For trainings outside a search: in the first one's folder, and under the lowest of their caps."""
    if not (billed := [at for at in submissions if is_billed(at.work)]):
        return None
    cap = min(filter(None, (getattr(at.work, "max_cost", None) for at in billed)), default=None)
    if (work := billed[0].work) is not work.program:
        raise InvalidInput(
            f"max_cost: {backend.label}'s own tuning service cannot be held to a cap. "
            "Leave it out, and bound the search with max_trials and resources.time_limit."
        )
    purse = Purse(backend, Spending(backend.files, billed[0].attempt.folder), cap)
    for submission in billed:
        purse.check(submission)
    if any(map(purse.worst_case, billed)):
        purse.spending.read()
    return purse


def _finite(amount: float) -> float:
    return amount if math.isfinite(amount) else 0
