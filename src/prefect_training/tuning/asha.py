"""Asynchronous successive halving, with a model that learns from every trial, however far it got."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefect_training.tuning.cube import Cube, Points
from prefect_training.tuning.space import Params
from prefect_training.tuning.surrogate import Surrogate, Values

_TRIALS_BEFORE_THE_MODEL = 6
# A rung before this share of a whole run says too little, as when a loss is printed at each iteration.
_EARLIEST = 1 / 128
# After this share of a whole run, stopping saves too little.
_LATEST = 3 / 4
# The model tells apart this share of the trials. The others count as equally bad.
_LEADING = 0.04
# People put the values that they trust in the middle of a range. The pull fades as trials add up.
_PULL_TO_CENTRE = 180


class _Reading(NamedTuple):
    """A curve at one step. What is not finite is infinite."""

    loss: float = math.inf
    # Smoothed: at this step, and at half of it.
    level: float = math.inf
    before: float = math.inf


@dataclass
class _Trial:
    """What is kept of a trial's curve."""

    point: Points
    state: str = "running"
    steps: int = 0
    first: float = math.inf
    # How far the curve moved at its start, and the lowest level that it has had at a rung.
    move: float = math.inf
    lowest: float = math.inf
    latest: _Reading = field(default_factory=_Reading)
    rungs: dict[int, _Reading] = field(default_factory=dict)

    @property
    def is_lost(self) -> bool:
        return self.state in ("failed", "diverged")


class Asha:
    """Lower is better. Answers depend on what is known, and never on the order in which it came."""

    def __init__(self, space: Cube, min_steps: int = 1) -> None:
        self._cube, self._min_steps = space, min_steps
        self._trials: dict[int, _Trial] = {}
        self._tried: set[bytes] = set()

    def begin(self, number: int, params: Params) -> None:
        self._trials[number] = _Trial(self._cube.point(params))
        self._tried.update(_keys(self._trials[number].point[None]))

    def observe(self, number: int, losses: Sequence[float]) -> None:
        if not losses:
            return
        trial = self._trials[number]
        trial.steps, trial.first, trial.latest = len(losses), _level(losses, 1), _read(losses, len(losses))
        while (step := self._min_steps << len(trial.rungs)) <= len(losses):
            trial.rungs[step] = _read(losses, step)
            trial.lowest = min(trial.lowest, trial.rungs[step].level)
        if second := trial.rungs.get(max(self._min_steps, 2)):
            trial.move = abs(trial.first - second.level)

    def end(self, number: int, state: str, loss: float | None) -> None:
        trial = self._trials[number]
        trial.state = state
        if state == "completed" and loss is not None:
            trial.latest = _Reading(loss, loss, loss)

    def is_rung(self, step: int) -> bool:
        return step % self._min_steps == 0 and (step // self._min_steps).bit_count() == 1

    @np.errstate(all="ignore")
    def is_behind(self, number: int, step: int) -> bool:
        """Whether it is among the worse of the trials that have reached this rung, or has stalled."""
        own, trials = self._trials[number], self._in_order()
        here = [trial for trial in trials if step in trial.rungs and (trial is own or not trial.is_lost)]
        if len(here) < 2 or not self._is_worth_judging(step, trials):
            return False
        at = [trial is own for trial in here].index(True)
        readings = np.array([trial.rungs[step] for trial in here])
        is_ahead = _is_ahead(_outlook(readings, trials), at)
        # Someone must be left to complete.
        has_heir = any(trial.state == "completed" for trial in trials) or any(
            trial.state == "running" and (ahead or 2 * step in trial.rungs)
            for trial, ahead in zip(here, is_ahead, strict=True)
        )
        if not (has_heir and is_ahead.any() and _is_ahead(readings[:, 0], at).any()):
            return False
        is_stalled = _is_stalled(here, trials)
        if math.isinf(own.rungs[step].level) or (is_stalled[at] and step >= 4 * self._min_steps):
            return True
        # A run that collapses to a constant prediction leads at first, and would keep out those that learn.
        is_stalled[at] = False
        rivals = is_ahead[~is_stalled]
        # The first rung sees no slope, and the best in the end are often slow to start.
        kept = 0.65 if step == self._min_steps else 0.5
        return bool(rivals.any() and rivals.sum() + 1 > kept * len(rivals))

    @np.errstate(all="ignore")
    def choose(self, random: np.random.Generator) -> Params:
        trials = self._in_order()
        values = _values(trials)
        if np.isfinite(values).any() and (~np.isnan(values)).sum() >= _TRIALS_BEFORE_THE_MODEL:
            candidates = self._by_promise(trials, values, random)
        else:
            one, other = random.random((2, 16, self._cube.size))
            candidates = self._cube.snap(np.where(self._cube.is_choice, one, (one + other) / 2), random)
        for _ in range(16):
            for point, key in zip(candidates, _keys(candidates), strict=True):
                if key not in self._tried:
                    return self._cube.params(point)
            candidates = self._cube.sample(random, 64 + len(trials))
        return self._cube.params(candidates[0])

    def _in_order(self) -> list[_Trial]:
        return [self._trials[number] for number in sorted(self._trials)]

    def _is_worth_judging(self, step: int, trials: list[_Trial]) -> bool:
        longest = max(trial.steps for trial in trials)
        if any(trial.state == "completed" for trial in trials):
            return _EARLIEST * longest <= step <= _LATEST * longest
        # The length is unknown. It may be one step; and if it is long, it may be far longer.
        return longest > 1 and (_EARLIEST * longest <= self._min_steps or 4 * step >= longest)

    def _by_promise(self, trials: list[_Trial], values: Values, random: np.random.Generator) -> Points:
        points, order = np.array([trial.point for trial in trials]), np.argsort(values, kind="stable")
        # Silent trials first, so that thinning keeps them.
        told = np.roll(order, np.isnan(values).sum())
        model = Surrogate(points[told], _targets(trials, values)[told], self._cube.is_choice)
        # Early steps mislead, so the search closes in only as far as its trials run to the end.
        trust = sum(trial.state == "completed" for trial in trials) / len(trials)
        closes_in = random.random() < min(trust**1.5, 0.75)
        candidates = self._cube.sample(random, 320)
        if closes_in:
            candidates[128:] = self._near(points[order[:3]], random)
        else:
            candidates = candidates[np.argsort(model.mean(candidates), kind="stable")[:32]]
        off_centre = np.nansum((candidates[:, ~self._cube.is_choice] - 0.5) ** 2, axis=1)
        cost = model.hope(candidates) + off_centre * (1 - trust) * _PULL_TO_CENTRE / len(trials) ** 1.5
        if not closes_in:
            # Of the best tenth, one far from all others, even in what the model takes for unimportant.
            cost -= 3 * model.remoteness(candidates)
        return candidates[np.argsort(cost, kind="stable")]

    def _near(self, points: Points, random: np.random.Generator) -> Points:
        near = random.choice(points, 192)
        moved = near + random.normal(size=near.shape) * random.choice([0.03, 0.1, 0.2], (len(near), 1))
        redrawn = np.where(random.random(near.shape) < 0.2, random.random(near.shape), near)
        return self._cube.snap(np.where(self._cube.is_choice, redrawn, moved), random)


def _keys(points: Points) -> list[bytes]:
    return [point.tobytes() for point in np.nan_to_num(points, nan=-1).round(12)]


def _level(losses: Sequence[float], step: int) -> float:
    """The median of the last eighth of the curve, so that a spike or a NaN does not decide."""
    recent = losses[step - 1 - min(step // 8, 255) : step]
    return sorted(loss if math.isfinite(loss) else math.inf for loss in recent)[(len(recent) - 1) // 2]


def _read(losses: Sequence[float], step: int) -> _Reading:
    loss = losses[step - 1] if math.isfinite(losses[step - 1]) else math.inf
    return _Reading(loss, _level(losses, step), _level(losses, max(step // 2, 1)))


def _typical(values: list[float], share: float = 0.5) -> float:
    finite = sorted(filter(math.isfinite, values))
    return finite[int(share * (len(finite) - 1))] if finite else math.nan


def _is_ahead(losses: Values, at: int) -> NDArray[np.bool_]:
    """A tie goes to the earlier trial, or a plateau would stop nobody."""
    is_ahead: NDArray[np.bool_] = losses < losses[at]
    is_ahead[:at] |= (losses[:at] == losses[at]) & np.isfinite(losses[:at])
    return is_ahead


def _outlook(readings: Values, trials: list[_Trial]) -> Values:
    """Where each curve is heading: its level, less half of what it gained in the latter half of its steps."""
    _, level, before = readings.T
    # Coming down from a bad start is no sign of more to come.
    before = np.fmin(before, np.fmax(level, _typical([trial.first for trial in trials], 0.3)))
    outlook: Values = level - (before - level) / 2
    return np.where(np.isfinite(outlook), outlook, level)


def _is_stalled(these: list[_Trial], trials: list[_Trial]) -> NDArray[np.bool_]:
    """Whether each has gained little, beside the usual first move and beside its distance from the lead."""
    first, lowest, move = np.array([(trial.first, trial.lowest, trial.move) for trial in these]).T
    little = np.full(len(these), 0.15 * _typical([trial.move for trial in trials if trial.move]))
    if any(trial.state == "completed" for trial in trials):
        little = np.minimum(little, (lowest - min(trial.lowest for trial in trials if not trial.is_lost)) / 2)
    is_open = np.array([trial.state != "completed" for trial in these])
    is_stalled: NDArray[np.bool_] = is_open & np.isfinite(move) & (first - lowest < little)
    return is_stalled


def _values(trials: list[_Trial]) -> Values:
    """What each trial is worth so far: infinite if it is lost, and NaN if it has printed nothing."""
    if not trials:
        return np.empty(0)
    values = _outlook(np.array([trial.latest for trial in trials]), trials)
    is_stalled = _is_stalled(trials, trials)
    values[is_stalled] = np.fmax(values[is_stalled], _typical([trial.first for trial in trials]))
    values[[not trial.steps and trial.state != "completed" for trial in trials]] = np.nan
    values[[trial.is_lost for trial in trials]] = np.inf
    return values


def _targets(trials: list[_Trial], values: Values) -> Values:
    """From 0 for the best to 1 for all behind the leaders, so that noise on a plateau attracts nothing."""
    finite = np.sort(values[np.isfinite(values)])
    completed = sum(trial.state == "completed" for trial in trials)
    leaders = max(int(_LEADING * len(trials)), 3 * completed // 4, 10)
    best, bar = finite[0], finite[min(leaders, 3 * len(finite) // 4)]
    targets: Values = np.fmin((values - best) / (bar - best), values > best)
    # A stall is worse than a slow start: its neighbours also look good at first.
    targets[_is_stalled(trials, trials)] = 1.3
    # A trial that has printed nothing yet is taken for an average one, which keeps the next away from it.
    targets[np.isnan(values)] = targets[~np.isnan(values)].mean()
    return targets
