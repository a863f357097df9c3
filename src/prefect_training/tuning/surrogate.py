"""A Gaussian process that says how promising an untried point is.

BLAS starts threads for larger matrices and for `@`, and they wait ten times as long as they work on a machine
that is busy with trials. So products go through `einsum`, and nothing over `_CENTRES` wide is inverted.
"""

import numpy as np
from numpy.typing import NDArray

from prefect_training.tuning.cube import Points

Values = NDArray[np.float64]

_CENTRES = 96
_MOST_POINTS = 768
# What is believed before the fit: the length scale of each column, and the noise as a share of the signal.
_LENGTH, _NOISE = 0.8, 0.3
_FITTING_STEPS = 6


class Surrogate:
    """Exact for up to `_CENTRES` points, and projected on so many of them beyond. Lower is better."""

    def __init__(self, points: Points, values: Values, is_choice: NDArray[np.bool_]) -> None:
        """The points come best first."""
        self._is_choice = is_choice
        kept = _thinned(len(points), _MOST_POINTS)
        points, values = points[kept], (values[kept] - values[kept].mean()) / (values[kept].std() or 1)
        centres = _thinned(len(points), _CENTRES)
        self._points, self._centres = points, points[centres]
        gaps = self._gaps(points, self._centres)
        self._weights, noise = _fit(gaps[:, centres], values[centres])
        across, _ = _matern(gaps, self._weights)
        within = across[centres] + 1e-4 * np.eye(len(centres))
        posterior = np.linalg.inv(within + np.einsum("ni,nj->ij", across, across) / noise)
        self._mean = np.einsum("ij,j->i", posterior, np.einsum("nj,n->j", across, values)) / noise
        self._explained = np.linalg.inv(within) - posterior

    def mean(self, points: Points) -> Values:
        """The expected value, in units of the values' spread."""
        across, _ = _matern(self._gaps(points, self._centres), self._weights)
        mean: Values = np.einsum("ni,i->n", across, self._mean)
        return mean

    def hope(self, points: Points) -> Values:
        """The mean less one standard deviation."""
        across, _ = _matern(self._gaps(points, self._centres), self._weights)
        explained = (np.einsum("ni,ij->nj", across, self._explained) * across).sum(axis=1)
        hope: Values = np.einsum("ni,i->n", across, self._mean) - np.sqrt(np.maximum(1 - explained, 0))
        return hope

    def remoteness(self, points: Points) -> Values:
        """The plain distance of each to the nearest known point."""
        squared: Values = self._gaps(points, self._points).sum(axis=0).min(axis=1)
        return np.sqrt(squared)

    def _gaps(self, points: Points, others: Points) -> Values:
        """Squared distances, by column, point and other point."""
        gaps = np.empty((len(self._is_choice), len(points), len(others)))
        for gap, ours, theirs, is_choice in zip(gaps, points.T, others.T, self._is_choice, strict=True):
            np.square(ours[:, None] - theirs, out=gap)
            # Two choices are half a range apart, and so are a parameter that is off and any value of it.
            if is_choice:
                gap[gap > 1e-18] = 0.25
            gap[np.isnan(ours)] = 0.25 * ~np.isnan(theirs)
            gap[:, np.isnan(theirs)] = 0.25 * ~np.isnan(ours)[:, None]
        return gaps


def _thinned(count: int, most: int) -> NDArray[np.intp]:
    """The first positions, then some spread evenly over the rest."""
    if count <= most:
        return np.arange(count)
    head = most // 3
    return np.concatenate([np.arange(head), np.linspace(head, count - 1, most - head).astype(np.intp)])


def _matern(gaps: Values, weights: Values) -> tuple[Values, Values]:
    """The Matérn 5/2 kernel, and its slope in the weighted squared distance."""
    distance = np.sqrt(np.einsum("c,cij->ij", 5 * weights, gaps))
    decay = np.exp(-distance)
    return (1 + distance + distance**2 / 3) * decay, -5 / 6 * (1 + distance) * decay


def _fit(gaps: Values, values: Values) -> tuple[Values, float]:
    """Each column's weight and the noise: a few steps of Rprop up the marginal likelihood and a prior."""
    prior = np.append(np.full(len(gaps), _LENGTH**-2), _NOISE)
    shift, stride, last = np.zeros_like(prior), np.full_like(prior, 0.5), np.zeros_like(prior)
    for _ in range(_FITTING_STEPS):
        now = prior * np.exp(shift)
        kernel, slope = _matern(gaps, now[:-1])
        inverse = np.linalg.inv(kernel + now[-1] * np.eye(len(values)))
        solved = np.einsum("ij,j->i", inverse, values)
        misfit = np.outer(solved, solved) / ((solved * values).mean() or 1) - inverse
        rise = now * np.append(np.einsum("cij,ij->c", gaps, misfit * slope), np.trace(misfit)) / 2 - shift / 2
        stride *= np.where(rise * last < 0, 0.5, 1.2)
        shift, last = shift + stride * np.sign(rise), rise
    fitted = prior * np.exp(shift)
    return fitted[:-1], float(fitted[-1])
