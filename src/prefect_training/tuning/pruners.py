"""Rules that stop trials. They follow Optuna's, but keep sorted rungs, so that replaying a search is quick.

Lower is better throughout.
"""

import itertools
import math
import zlib
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

_REDUCTION = 3
# The median rule judges each of the first 2**5 steps, and 2**4 in each later doubling.
_SIGNIFICANT_BITS = 5


class Pruner(Protocol):
    """Its verdicts must not depend on the order in which it was told things."""

    def observe(self, number: int, losses: Sequence[float]) -> None:
        """A trial's whole curve so far."""

    def is_rung(self, step: int) -> bool:
        """Whether trials are judged at this step, counting from 1. Each verdict costs a small file."""

    def is_behind(self, number: int, step: int) -> bool:
        """The verdict at a rung that the trial has reached."""

    def end(self, number: int, state: str, loss: float | None) -> None:
        """`state` is a trial's, or "diverged" for one that failed by ending on NaN."""


class Median:
    """Stops a trial whose best value so far is worse than the completed trials' median at that step."""

    def __init__(self) -> None:
        self._curves: dict[int, Sequence[float]] = {}
        self._rungs = defaultdict[int, list[float]](list)

    def observe(self, number: int, losses: Sequence[float]) -> None:
        self._curves[number] = losses

    def is_rung(self, step: int) -> bool:
        return step % (1 << max(0, step.bit_length() - _SIGNIFICANT_BITS)) == 0

    def is_behind(self, number: int, step: int) -> bool:
        best = min((loss for loss in self._curves[number][:step] if not math.isnan(loss)), default=math.inf)
        rung = self._rungs[step]
        return bool(rung) and best > (rung[len(rung) // 2] + rung[(len(rung) - 1) // 2]) / 2

    def end(self, number: int, state: str, loss: float | None) -> None:
        for step, value in enumerate(self._curves.pop(number, ()), 1):
            if state == "completed" and self.is_rung(step) and not math.isnan(value):
                insort(self._rungs[step], value)


class Hyperband:
    """Deals trials into brackets that begin to judge ever later. Each keeps a third at each of its rungs."""

    def __init__(self, seed: str, min_steps: int, max_steps: int | None) -> None:
        self._seed, self._min_steps, self._max_steps = seed, min_steps, max_steps
        self._losses = defaultdict[int, dict[int, float]](dict)
        self._lengths: dict[int, int] = {}
        # The lowest number that completed, and its steps.
        self._first_whole: tuple[int, int] | None = None
        # Sorted losses by step and bracket, dealt when the brackets are known.
        self._rungs: defaultdict[tuple[int, int], list[float]] | None = None

    def observe(self, number: int, losses: Sequence[float]) -> None:
        self._lengths[number], step = len(losses), self._min_steps
        while step <= len(losses):
            if number not in self._losses[step]:
                loss = self._losses[step][number] = math.inf if math.isnan(at := losses[step - 1]) else at
                if self._rungs is not None:
                    insort(self._rungs[step, self._bracket(number)], loss)
            step *= _REDUCTION

    def is_rung(self, step: int) -> bool:
        rung = self._min_steps
        while rung < step:
            rung *= _REDUCTION
        return rung == step

    def is_behind(self, number: int, step: int) -> bool:
        # Until a trial has completed, the script may be broken, and its failures must be seen.
        if not self._first_whole or step < self._min_steps * _REDUCTION ** (bracket := self._bracket(number)):
            return False
        if self._rungs is None:
            self._rungs = defaultdict(list)
            for at, losses in self._losses.items():
                for other, loss in sorted(losses.items(), key=lambda pair: pair[1]):
                    self._rungs[at, self._bracket(other)].append(loss)
        rung, loss = self._rungs[step, bracket], self._losses[step][number]
        return loss == math.inf or bisect_left(rung, loss) >= max(1, len(rung) // _REDUCTION)

    def end(self, number: int, state: str, loss: float | None) -> None:
        if state == "completed" and (not self._first_whole or number < self._first_whole[0]):
            self._first_whole, self._rungs = (number, self._lengths.get(number, 1)), None

    def _bracket(self, number: int) -> int:
        assert self._first_whole
        whole = self._max_steps or self._first_whole[1] + 1
        count = int(math.log(max(1, whole / self._min_steps), _REDUCTION)) + 1
        shares = (math.ceil(count * _REDUCTION**left / (left + 1)) for left in reversed(range(count)))
        bounds = list(itertools.accumulate(shares))
        return bisect_left(bounds, zlib.crc32(f"{self._seed}_{number}".encode()) % bounds[-1] + 1)
