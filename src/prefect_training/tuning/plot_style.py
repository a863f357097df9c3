"""What a search's plots share: their width, colours, labels and the objective's scale."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import seaborn
from matplotlib.axes import Axes

from prefect_training.tuning.space import describe_value

# Inches. Text stays readable when a phone shrinks the plot to its width, and two fit side by side on a desk.
WIDTH = 4.6
BLUE, ORANGE, GREEN, RED = seaborn.color_palette("colorblind", 4)
GREY = (0.6, 0.6, 0.6)
# Losses that differ by more than this factor would lie flat on a linear axis.
_LOG_SPREAD = 100
# Matplotlib's ticks overflow near the largest float, where a diverged trial may end.
_LARGEST = 1e100


def label(text: str, length: int = 34) -> str:
    """On one line. A long one loses its middle, since names often differ at either end."""
    plain = "".join(letter if letter.isprintable() else " " for letter in text)
    return plain if len(plain) <= length else f"{plain[: length // 2]}…{plain[-((length - 1) // 2) :]}"


def choice_labels(choices: Sequence[str], most: int, length: int) -> dict[int, str]:
    """By place, for at most `most` of the choices."""
    places = range(0, len(choices), -(-len(choices) // most))
    return {place: label(describe_value(json.loads(choices[place])), length) for place in places}


@dataclass(frozen=True)
class Scale:
    """The part of an objective's values that a plot shows."""

    low: float
    high: float
    log: bool

    @classmethod
    def around(cls, main: Sequence[float], others: Sequence[float] = ()) -> "Scale":
        """All of `main`, and as much of the others as leaves it half of the room or more."""
        if len(set(main)) < 2:
            main = [*main, *others] or [0]
        low, high = (min(max(at, -_LARGEST), _LARGEST) for at in (min(main), max(main)))
        log = 1 / _LARGEST < low * _LOG_SPREAD < high
        least, most = (low / 3, high * 3) if log else (low - (high - low) / 2, high + (high - low) / 2)
        near = [at for at in others if least <= at <= most]
        return cls(min([low, *near]), max([high, *near]), log)

    def clamp(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    def at(self, share: float) -> float:
        if self.log:
            return float(self.low ** (1 - share) * self.high**share)
        return self.low + share * ((self.high - self.low) or abs(self.low) or 1)

    def ticks(self, whole: bool = False) -> dict[float, str]:
        """Both ends, and a round number between them."""
        middle = round(self.at(0.5)) if whole else float(f"{self.at(0.5):.{1 if self.log else 2}g}")
        has_room = self.at(0.35) < middle < self.at(0.65)
        return {at: f"{at:.{6 if whole else 4}g}" for at in (self.low, *[middle] * has_room, self.high)}

    def set_y(self, axes: Axes, margin: float) -> None:
        axes.set_yscale("log" if self.log else "linear")
        axes.set_ylim(self.at(-margin), self.at(1 + margin) if self.low < self.high else self.at(margin))
