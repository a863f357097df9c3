"""Finds the nodes and links that are slower than their peers in the same run.

It works on log speed, so that higher is always better and a difference is a ratio.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prefect_training.benchmarks.noise import Values, deviations, log_threshold, spread
from prefect_training.benchmarks.table import Matrix
from prefect_training.benchmarks.units import number_label

FEWEST_PEERS = 3


@dataclass(frozen=True)
class Slow:
    """A slow node, GPU or rank, or a slow link between two. `value` and `peers` are medians in `unit`."""

    kind: str
    name: str
    destination: str | None
    when: str
    value: float
    peers: float
    unit: str
    measurement: str

    @property
    def subject(self) -> str:
        if self.destination is None:
            return f"{self.kind} {self.name}"
        return f"The link from {self.kind} {self.name} to {self.destination}"

    def __str__(self) -> str:
        values = f"{number_label(self.value)} {self.unit} against {number_label(self.peers)}"
        return f"{self.subject} is slow{self.when and ' '}{self.when}: {values} ({self.measurement})."


def can_judge(matrix: Matrix) -> bool:
    ends = {*matrix.rows["source"].dropna(), *matrix.rows["destination"].dropna()}
    return matrix.among_peers and matrix.direction != 0 and len(ends) >= FEWEST_PEERS


def find_slow(matrix: Matrix, threshold: float) -> list[Slow]:
    grid = matrix.grid()
    values = grid.to_numpy(copy=True)
    np.fill_diagonal(values, np.nan)
    if not (values > 0).any():
        return []
    # A dead link has no logarithm; a thousandth of the others is slow enough.
    speed = matrix.direction * np.log(np.maximum(values, np.median(values[values > 0]) / 1000))
    own_noise = np.nan_to_num(matrix.grid("noise").to_numpy() / np.where(values > 0, values, np.inf))
    margin = log_threshold(threshold, matrix.direction)
    names = list(grid.index)

    def slow(name: str, destination: str | None, when: str, value: float, peers: Values) -> Slow:
        kind, unit = matrix["source_kind"], matrix["unit"]
        return Slow(kind, name, destination, when, value, _median(peers), unit, matrix.title)

    nodes = list(_slow_nodes(speed, own_noise, margin))
    for node, _, _ in nodes:
        speed[node, :] = speed[:, node] = np.nan
    healthy = values[np.isfinite(speed)]
    return [
        *(slow(names[node], None, when, _median(values[links]), healthy) for node, when, links in nodes),
        *(
            slow(names[source], names[destination], "", float(values[source, destination]), healthy)
            for source, destination in _slow_links(speed, own_noise, margin)
        ),
    ]


def _slow_nodes(speed: Values, own_noise: Values, margin: float) -> Iterator[tuple[int, str, np.ndarray]]:
    """A node is slow when even its best links are, which a distant rack or one bad cable does not cause."""
    sending, receiving = _behind(speed, margin), _behind(speed.T, margin)
    measured = np.isfinite(speed)
    suspects = sending | receiving
    others = speed[measured & ~(suspects[:, None] | suspects)]
    if suspects.mean() > 0.5 or not len(others):  # Then there are no peers to speak of.
        return
    for node in np.flatnonzero(suspects):
        links = np.zeros_like(measured)
        links[node, :], links[:, node] = sending[node], receiving[node]
        links &= measured
        own = speed[links]
        residuals = np.concatenate([own - np.median(own), others - np.median(others)])
        # Few values cannot afford a robust estimate.
        scatter = spread(residuals) if len(residuals) > 20 else float(np.std(residuals, ddof=2))
        # A median is a quarter noisier than a mean, unless it is of two values.
        weight = math.sqrt(sum((1.57 if len(group) > 2 else 1) / len(group) for group in (own, others)))
        by_chance = weight * max(
            scatter * deviations(len(speed), len(residuals) - 2),
            _median(own_noise[links]) * deviations(len(speed)),
        )
        if np.median(others) - np.median(own) > by_chance:
            when = "" if sending[node] and receiving[node] else "to send" if sending[node] else "to receive"
            yield int(node), when, links


def _behind(speed: Values, margin: float) -> np.ndarray:
    """Which rows have a best link that is `margin` below the other rows' best links."""
    best = np.full(len(speed), np.nan)
    counts = np.isfinite(speed).sum(axis=1)
    for row in np.flatnonzero(counts):
        # With many links, one may be a fluke.
        best[row] = np.sort(speed[row][np.isfinite(speed[row])])[-2 if counts[row] >= 6 else -1]
    peers = np.array([_median(np.delete(best, row)) for row in range(len(best))])
    return np.asarray((counts >= 2) & (peers - best > margin))


def _slow_links(speed: Values, own_noise: Values, margin: float) -> Iterator[tuple[int, int]]:
    """A link is slow when it is far below what is usual, even for slower links, at one of its ends.

    So a whole class of slower links, like those between racks or over PCIe, is not named.
    """
    count = int(np.isfinite(speed).sum())
    usual = np.fmax(_lower_quartiles(speed)[:, None], _lower_quartiles(speed.T)[None, :])
    shortfall = usual - speed
    suspects = np.argwhere(shortfall > margin)
    rest = speed[np.isfinite(speed) & ~(shortfall > margin)]
    if len(rest) < 3:
        return
    scatter = spread(speed.ravel()) if count > 20 else float(np.std(rest, ddof=1))
    by_chance = scatter * deviations(count, min(len(rest) - 1, count // 2 + 1))
    for source, destination in suspects:
        if shortfall[source, destination] > max(
            by_chance, own_noise[source, destination] * deviations(count)
        ):
            yield int(source), int(destination)


def _lower_quartiles(speed: Values) -> Values:
    rows = [np.sort(row[np.isfinite(row)]) for row in speed]
    return np.array([row[max(1, len(row) // 4)] if len(row) > 1 else np.nan for row in rows])


def _median(values: Values) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else math.nan
