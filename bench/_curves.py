"""Tables of learning curves, on which searches are replayed. Needs only numpy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

WORKERS = 4
HORIZON = 600
TASKSET = Path(__file__).resolve().parents[2] / "shared" / "data" / "curves"

# All on a log scale. The second and third are 1 - beta1 and 1 - beta2.
_ADAM = [(1e-8, 10), (1e-4, 1), (1e-6, 1), (1e-10, 1e3), (1e-8, 10), (1e-8, 10), (1e-7, 1e-4), (1e-6, 1e-3)]
# Inputs, classes, training examples and the share of wrong labels.
_NETWORKS = {"clean": (6, 4, 2048, 0.0), "noisy": (12, 3, 384, 0.15), "wide": (24, 6, 1024, 0.05)}


@dataclass
class Table:
    """Each row is a point of the unit cube, and its validation loss after each step."""

    points: np.ndarray
    curves: np.ndarray

    @property
    def names(self) -> list[str]:
        return [f"x{column}" for column in range(self.points.shape[1])]

    def curve(self, params: dict) -> list[float]:
        point = np.array([params[name] for name in self.names])
        return self.curves[((self.points - point) ** 2).sum(axis=1).argmin()].tolist()

    def regret(self, completed: list[tuple[float, float]]) -> np.ndarray:
        """At each time from 0, given when trials completed and with what loss. It starts at 1."""
        best, median = np.nanmin(self.curves[:, -1]), np.nanmedian(self.curves[:, -1])
        regret = np.ones(HORIZON + 1)
        for time, loss in completed:
            regret[round(time) :] = np.fmin(regret[round(time) :], (loss - best) / (median - best))
        return regret


def write_tables(folder: Path, taskset: Path) -> list[Path]:
    """One file for each task, named FAMILY-TASK.npz. Those already there are kept."""
    makers = {
        f"taskset-{file.name.split('_')[2]}": (_recorded, [file]) for file in sorted(taskset.glob("*.csv.gz"))
    }
    makers |= {f"networks-{name}": (_trained, shape) for name, shape in _NETWORKS.items()}
    for name, (make, arguments) in makers.items():
        if not (folder / f"{name}.npz").exists():
            np.savez(folder / name, **vars(make(*arguments)))
    return [folder / f"{name}.npz" for name in makers]


def read_table(file: Path) -> Table:
    return Table(**np.load(file))


def _recorded(file: Path) -> Table:
    rows = np.genfromtxt(file, delimiter=",", skip_header=1)
    values, curves = rows[:, : len(_ADAM)], rows[:, len(_ADAM) :]
    values[:, 1:3] = 1 - values[:, 1:3]
    low, high = np.log(_ADAM).T
    return Table((np.log(np.maximum(values, 1e-12)) - low) / (high - low), curves)


@np.errstate(all="ignore")
def _trained(inputs: int, classes: int, examples: int, wrong: float) -> Table:
    """1,000 networks with one hidden layer learn a random teacher's labels, side by side, by SGD."""
    count, hidden, batch, steps, updates, held_out = 1000, 24, 16, 40, 12, 256
    random = np.random.default_rng(inputs)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, dtype=np.float32)

    def log_chances(logits: np.ndarray) -> np.ndarray:
        logits = logits - logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    x = normal(inputs + 1, examples + held_out)
    x[-1] = 1
    labels = (normal(classes, 12) @ np.tanh(2 * normal(12, inputs + 1) @ x / inputs**0.5)).argmax(axis=0)
    labels = np.where(random.random(len(labels)) < wrong, random.integers(classes, size=len(labels)), labels)
    y = np.eye(classes, dtype=np.float32)[:, labels]

    points = random.random((count, 6))
    ranges = [(1e-4, 10), (1e-2, 1), (1e-6, 1), (1e-2, 10), (1e-2, 2), (1e-3, 1)]
    low, high = np.log(ranges).T
    values = np.exp(low + points * (high - low)).astype(np.float32).T[:, :, None, None]
    rate, friction, decay, scale, jitter, last_rate = values
    weights = [
        scale * normal(count, hidden, inputs + 1) / inputs**0.5,
        scale * normal(count, classes, hidden) / hidden**0.5,
    ]
    speeds = [np.zeros_like(layer) for layer in weights]
    curves = np.empty((count, steps))
    for step in range(steps):
        for _ in range(updates):
            rows = random.integers(examples, size=batch)
            seen = x[:, rows] + jitter * normal(inputs + 1, batch)
            active = np.maximum(weights[0] @ seen, 0)
            error = (np.exp(log_chances(weights[1] @ active)) - y[:, rows]) / batch
            back = (weights[1].swapaxes(1, 2) @ error) * (active > 0)
            slopes = [back @ seen.swapaxes(1, 2), error @ active.swapaxes(1, 2)]
            for layer, speed, slope in zip(weights, speeds, slopes, strict=True):
                speed += slope + decay * layer - friction * speed
                layer -= rate * last_rate ** (step / steps) * speed
        logits = weights[1] @ np.maximum(weights[0] @ x[:, examples:], 0)
        curves[:, step] = -(log_chances(logits) * y[:, examples:]).sum(axis=1).mean(axis=1)
    return Table(points, np.where(np.isfinite(curves), curves, np.nan))
