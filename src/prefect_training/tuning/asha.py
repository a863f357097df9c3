"""Asynchronous successive halving."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from prefect_training.tuning.cube import Cube
from prefect_training.tuning.space import Params


class Asha:
    """Chooses trials at random, and stops the worse half at each doubling of the steps."""

    def __init__(self, space: Cube, min_steps: int = 1) -> None:
        self._cube, self._min_steps = space, min_steps
        self._rungs = defaultdict[int, dict[int, float]](dict)

    def choose(self, random: np.random.Generator) -> Params:
        return self._cube.params(self._cube.sample(random, 1)[0])

    def begin(self, number: int, params: Params) -> None:
        pass

    def observe(self, number: int, losses: Sequence[float]) -> None:
        step = self._min_steps
        while step <= len(losses):
            self._rungs[step][number] = losses[step - 1] if math.isfinite(losses[step - 1]) else math.inf
            step *= 2

    def is_rung(self, step: int) -> bool:
        return step % self._min_steps == 0 and (step // self._min_steps).bit_count() == 1

    def is_behind(self, number: int, step: int) -> bool:
        rung = self._rungs[step]
        return 2 * sum(loss < rung[number] for loss in rung.values()) >= len(rung)

    def end(self, number: int, state: str, loss: float | None) -> None:
        for rung in self._rungs.values() if state == "failed" else ():
            rung.pop(number, None)
