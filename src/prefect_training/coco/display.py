"""Shows a check's report: counts, findings, a class histogram and a few images with their boxes."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from PIL import Image

from prefect_training.coco import check
from prefect_training.reporting.figures import figure
from prefect_training.reporting.report import Report, Section

MOST_CLASSES = 30
MOST_PANELS = 3
COLUMNS = ["name", "kind", "images", "annotations", "categories"]


def build_report(report: check.Findings, pictures: Sequence[bytes | None], folder: Path) -> Report:
    """`pictures` are the files of `report.samples`. Plots are written into `folder`."""
    verdict = "It cannot be trained on as it is." if report.errors else "The check found no errors."
    counts = pd.DataFrame(report.splits, columns=COLUMNS).rename(columns={"name": "split"})
    sections = [Section("", f"{report.root}\n\n{verdict}", counts)]
    for heading, findings in (("Errors", report.errors), ("Warnings", [*report.warnings, *report.notes])):
        if findings:
            sections.append(Section(heading, "\n\n".join(findings)))
    if histogram := draw_classes(report.splits, folder / "classes.png"):
        sections.append(Section("Classes", images=[histogram]))
    if samples := draw_samples(report.samples, pictures, folder / "samples.jpg"):
        sections.append(Section("Samples", images=[samples]))
    return Report("COCO data set", sections)


def short(text: str) -> str:
    return text if len(text) <= 28 else f"{text[:27]}…"


def draw_classes(splits: list[dict[str, Any]], path: Path) -> Path | None:
    labelled = [split for split in splits if any(split["classes"].values())]
    if not labelled:
        return None
    panels = [split for split in labelled if split["kind"] == labelled[0]["kind"]][:MOST_PANELS]
    counts = pd.concat([pd.Series(split["classes"]) for split in panels], axis=1, sort=False).fillna(0)
    top = counts.head(MOST_CLASSES)  # In the first split's order, which is largest first.
    with figure(path, (8, 1.4 + 0.21 * len(top))) as drawn:
        for index, axes in enumerate(drawn.subplots(1, len(panels), sharey=True, squeeze=False)[0]):
            bars = axes.barh(range(len(top)), top[index], color=f"C{index}")
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
            axes.set_yticks(range(len(top)), [short(name) for name in top.index])
            axes.set(title=short(panels[index]["name"]), xlabel="Annotations", ylim=(len(top) - 0.4, -0.6))
            axes.set_xlim(0, max(1, top[index].max()) * 1.25)
            axes.xaxis.set(major_locator=MaxNLocator(3, integer=True))
            axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"))
            axes.grid(visible=False, axis="y")
        if len(top) < len(counts):
            drawn.suptitle(f"The {len(top)} largest of {len(counts):,} classes")
    return path


def draw_samples(samples: list[dict[str, Any]], pictures: Sequence[bytes | None], path: Path) -> Path | None:
    opened = [
        (sample, small) for sample, data in zip(samples, pictures, strict=True) if (small := reduced(data))
    ]
    if not opened:
        return None
    names = sorted({box[4] for sample, _ in opened for box in sample["boxes"]})
    colours = dict(zip(names, seaborn.color_palette("bright", len(names)), strict=True))
    columns = min(3, len(opened))
    rows = -(-len(opened) // columns)
    lossless = path.with_suffix(".png")
    with figure(lossless, (3 * columns, 2.6 * rows)) as drawn:
        for index, (sample, (image, (width, height))) in enumerate(opened, 1):
            axes = drawn.add_subplot(rows, columns, index)
            axes.imshow(image, extent=(0, width, height, 0))
            axes.set_title(short(Path(sample["image"]).name), fontsize=8)
            axes.set_axis_off()
            # Each class is named once an image, on its largest box, so that labels do not bury a crowd.
            named = set()
            for x, y, w, h, name in sorted(sample["boxes"], key=lambda box: -box[2] * box[3]):
                axes.add_patch(Rectangle((x, y), w, h, fill=False, edgecolor=colours[name], linewidth=1.2))
                if name not in named:
                    named.add(name)
                    tag = {"facecolor": "black", "edgecolor": colours[name], "alpha": 0.7, "pad": 1}
                    at, side = (x, "left") if x < 0.7 * width else (x + w, "right")
                    label = axes.text(at, y, short(name), c="white", size=6, ha=side, va="top", bbox=tag)
                    label.set_in_layout(False)
    # Photographs are ten times smaller as JPEG, and this one is stored in the run's page.
    with Image.open(lossless) as sheet:
        sheet.convert("RGB").save(path, quality=85)
    lossless.unlink()
    return path


def reduced(data: bytes | None) -> tuple[Image.Image, tuple[int, int]] | None:
    """A small copy and the original's size, or None for what cannot be decoded."""
    try:
        with Image.open(io.BytesIO(data or b"")) as image:
            size = image.size
            image.thumbnail((640, 640))
            return image.convert("RGB"), size
    except Exception:  # Saying so is the deep check's job.
        return None
