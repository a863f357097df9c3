"""How large a difference chance alone can make."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

FALSE_ALARM_RATE = 0.002
FEWEST_DEVIATIONS = 4.0


def spread(values: Values) -> float:
    """A standard deviation that outliers and a second cluster of values hardly move.

    It is Rousseeuw and Croux's Qn: the first quartile of the distances between values.
    """
    values = np.sort(values[np.isfinite(values)])
    if len(values) < 2:
        return 0.0
    sample = values[:: math.ceil(len(values) / 400)]
    distances = np.abs(sample[:, None] - sample)[np.triu_indices(len(sample), 1)]
    return float(2.22 * np.quantile(distances, 0.25))


def deviations(comparisons: int, freedom: int | None = None) -> float:
    """How many standard errors make a difference real, when it is the largest of `comparisons`.

    `freedom` is the degrees of freedom of the noise estimate: one from few values needs a wider margin.
    """
    margin = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / max(1, comparisons))
    if freedom is not None:
        freedom = max(freedom, 3)
        # Wallace's approximation to Student's t.
        margin = math.sqrt(freedom * math.expm1(margin**2 * (freedom - 1.5) / (freedom - 1) ** 2))
    return max(margin, FEWEST_DEVIATIONS)


def log_threshold(threshold: float, direction: int) -> float:
    """The fall in log speed of a bandwidth that is `threshold` lower, or a latency that much higher."""
    return -math.log1p(-threshold) if direction > 0 else math.log1p(threshold)
