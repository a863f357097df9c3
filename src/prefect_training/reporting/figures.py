"""Figures in one style, drawn without pyplot or a display."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import seaborn
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogFormatter, LogFormatterMathtext

from prefect_training.errors import InvalidInput
from prefect_training.reporting.files import replacing

DPI = 150
STYLE: dict[str, Any] = {
    **seaborn.axes_style("whitegrid"),
    **seaborn.plotting_context("notebook", font_scale=0.9),
    "axes.prop_cycle": cycler(color=seaborn.color_palette("colorblind")),
    "font.sans-serif": ["DejaVu Sans"],  # Ships with matplotlib, so plots look the same everywhere.
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "grid.color": "0.9",
    "svg.hashsalt": "prefect-training",
    "text.parse_math": False,
}

# Matplotlib's settings belong to the whole process, so figures are drawn one at a time.
_drawing = threading.RLock()


class _PlainLogFormatter(LogFormatter):
    """Labels the ticks that matplotlib would, without the mathtext that STYLE switches off."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


@contextmanager
def figure(path: str | Path, size: tuple[float, float] = (8, 4.5)) -> Iterator[Figure]:
    """Yield a figure of `size` inches and save it to `path`, a .png or .svg, on leaving.

    Pass `ax=` to seaborn's functions: without it they draw on a pyplot figure.
    """
    path = Path(path)
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise InvalidInput(f"Cannot save a plot as {path.name}. End its name in .png or .svg.")
    with _drawing, matplotlib.style.context(STYLE, after_reset=True):
        drawn = Figure(figsize=size, dpi=DPI, layout="constrained")
        FigureCanvasAgg(drawn)
        yield drawn
        _label_log_axes_plainly(drawn)
        with replacing(path) as draft:
            drawn.savefig(draft, format=kind, metadata={"Date": None} if kind == "svg" else None)


def _label_log_axes_plainly(drawn: Figure) -> None:
    for axes in drawn.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
                axis.set_major_formatter(_PlainLogFormatter())
            if isinstance(axis.get_minor_formatter(), LogFormatterMathtext):
                axis.set_minor_formatter(_PlainLogFormatter())
