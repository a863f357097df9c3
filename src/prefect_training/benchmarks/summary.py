"""Chooses the plots for a table, and writes them with the report, the table and the verdict."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from prefect_training.benchmarks import charts, heatmaps
from prefect_training.benchmarks.baseline import MISSING, REGRESSED
from prefect_training.benchmarks.reading import CHANGES_FILE, TABLE_FILE, VERDICT_FILE, Location, listed
from prefect_training.benchmarks.table import groups, matrices, save, tidy
from prefect_training.benchmarks.verdict import Verdict, judge, place
from prefect_training.errors import InvalidInput
from prefect_training.reporting.files import replacing
from prefect_training.reporting.report import Report, Section
from prefect_training.reporting.tables import write_csv

ImageFormat = Literal["png", "svg"]

MOST_PLOTS = 80
MOST_ROWS = 200
_PAGE = "report.html"
_PHASES = ["submission time", "completion time"]


@dataclass(frozen=True)
class Plots:
    """What `write_report` left: the page, the images, and the report for showing elsewhere."""

    page: Path
    images: list[Path]
    report: Report


@dataclass(frozen=True)
class _Plot:
    """A figure that is yet to be drawn, and the rows that it shows."""

    benchmark: str
    name: str
    rows: pd.Index
    draw: Callable[[Path], None]


def write_report(
    table: pd.DataFrame,
    output: Location,
    verdict: Verdict | None = None,
    *,
    title: str = "",
    image_format: ImageFormat = "png",
    colormap: str = "Greens",
) -> Plots:
    """Write the plots, `report.html`, `benchmarks.csv` and `verdict.json` to the folder `output`.

    Args:
        table: Results, as `read` gives them.
        output: A folder, made if need be.
        verdict: What `judge` found. By default nodes are judged against their peers only.
        title: The report's title, and the heatmap's if there is only one.
        image_format: `png` or `svg`.
        colormap: The heatmaps' colours, by their matplotlib name.
    """
    problems, notes = table.attrs.get("problems", []), table.attrs.get("notes", [])
    table, folder = tidy(table), Path(output).expanduser()
    if table["value"].isna().all():
        raise InvalidInput("The table has no values to plot. Check how it was filtered.")
    verdict = verdict or judge(table)
    plots = list(_value_plots(table, verdict, colormap, title))
    single = table.drop(index=[row for plot in plots for row in plot.rows]).dropna(subset="value")
    plots += _change_plots(verdict)
    if len(plots) > MOST_PLOTS:
        notes = [
            *notes,
            f"Only the first {MOST_PLOTS} of {len(plots)} plots are drawn. Plot fewer files at once.",
        ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_old_plots(folder)
        _save_data(table, verdict, folder, problems)
    except OSError as error:
        raise InvalidInput(
            f"Cannot write to {folder} ({error.strerror}). Choose another output folder."
        ) from None

    images: dict[Path, str] = {}
    for plot in plots[:MOST_PLOTS]:
        stem = re.sub(r"[^a-z0-9]+", "-", plot.name.lower()).strip("-")[:120] or "plot"
        path = folder / f"{stem}.{image_format}"
        if path in images:
            path = path.with_stem(f"{stem}-{len(images)}")
        plot.draw(path)
        images[path] = plot.benchmark

    sections = list(_findings(verdict))
    if problems:
        sections.append(Section("Problems in the results", code=listed(problems, MOST_ROWS)))
    for benchmark in dict.fromkeys(images.values()):
        sections.append(Section(benchmark, images=[path for path in images if images[path] == benchmark]))
    if len(single):
        sections.append(_table_section("Single values", single, ["value", "unit", "run", "file"]))
    if notes:
        sections.append(Section("Notes", code=listed(notes, MOST_ROWS)))
    report = Report(title or "Benchmarks", sections)
    return Plots(report.write_html(folder / _PAGE), list(images), report)


def _remove_old_plots(folder: Path) -> None:
    """The last report's page holds each of its plots with its name, so any other picture is the user's."""
    if not ((folder / VERDICT_FILE).is_file() and (folder / _PAGE).is_file()):
        return
    page = (folder / _PAGE).read_bytes()
    for image in (*folder.glob("*.png"), *folder.glob("*.svg")):
        named = f'alt="{re.sub("-+", " ", image.stem)}"'.encode(errors="replace") in page
        if named and base64.b64encode(image.read_bytes()) + b'"' in page:
            image.unlink()


def _save_data(table: pd.DataFrame, verdict: Verdict, folder: Path, problems: list[str]) -> None:
    # The verdict is written first, so a table with none beside it is the user's own.
    for path in (folder / TABLE_FILE, folder / CHANGES_FILE):
        if path.exists() and not (folder / VERDICT_FILE).exists():
            raise InvalidInput(
                f"{path} is not from a report and would be lost. Choose another output folder."
            )
    with replacing(folder / VERDICT_FILE) as draft:
        draft.write_text(json.dumps({**verdict.to_json(), "problems": problems}, indent=2) + "\n")
    save(table, folder / TABLE_FILE)
    if verdict.changes is None:
        (folder / CHANGES_FILE).unlink(missing_ok=True)
    else:
        write_csv(verdict.changes, folder / CHANGES_FILE)


def _value_plots(table: pd.DataFrame, verdict: Verdict, colormap: str, title: str) -> Iterator[_Plot]:
    scale, grids = heatmaps.colours(colormap), list(matrices(table))
    for matrix in grids:
        slow = [finding for finding in verdict.slow if finding.measurement == matrix.title]
        own_title = title if len(grids) == 1 else ""
        draw = partial(heatmaps.value_heatmap, matrix, scale=scale, slow=slow, title=own_title)
        yield _Plot(matrix["benchmark"], matrix.title, matrix.rows.index, draw)
    sized = table.dropna(subset=["size_bytes", "value"])
    for rows in _sweeps(sized, "benchmark", "unit"):
        name = (
            f"{rows['benchmark'].iloc[0]} {'bandwidth' if '/s' in rows['unit'].iloc[0] else 'time'} by size"
        )
        yield _Plot(rows["benchmark"].iloc[0], name, rows.index, partial(charts.size_curves, rows))
    phases = sized[sized["metric"].isin(_PHASES) & sized["source"].notna()]
    for rows in groups(phases, "benchmark", "size_bytes"):
        name = f"{rows['benchmark'].iloc[0]} breakdown"
        yield _Plot(rows["benchmark"].iloc[0], name, rows.index[:0], partial(charts.breakdown_bars, rows))


def _change_plots(verdict: Verdict) -> Iterator[_Plot]:
    if verdict.changes is None:
        return
    against: dict[str, Any] = {"baseline": verdict.baseline, "threshold": verdict.threshold}
    rest = verdict.changes[verdict.changes["status"] != MISSING]
    for matrix in matrices(rest, runs_apart=False):
        regressed = matrix.rows[matrix.rows["status"] == REGRESSED]
        draw = partial(heatmaps.change_heatmap, matrix, regressed=regressed, **against)
        yield _Plot(matrix["benchmark"], f"change in {matrix.title}", matrix.rows.index, draw)
        rest = rest.drop(index=matrix.rows.index)
    for rows in _sweeps(rest, "benchmark"):
        benchmark = rows["benchmark"].iloc[0]
        yield _Plot(
            benchmark, f"change in {benchmark}", rows.index, partial(charts.change_curves, rows, **against)
        )
        rest = rest.drop(index=rows.index)
    if len(rest):
        draw = partial(charts.change_bars, rest, baseline=verdict.baseline)
        yield _Plot("Change in single values", "change in single values", rest.index, draw)


def _sweeps(table: pd.DataFrame, *columns: str) -> Iterator[pd.DataFrame]:
    return (
        rows
        for rows in groups(table.dropna(subset="size_bytes"), *columns)
        if rows["size_bytes"].nunique() > 1
    )


def _findings(verdict: Verdict) -> Iterator[Section]:
    yield Section("Findings", "\n\n".join(verdict.conclusions()))
    if len(worse := verdict.regressions):
        worse = worse.assign(change=worse["change"].map("{:+.1%}".format))
        yield _table_section("Regressions", worse, ["baseline", "value", "unit", "change"])


def _table_section(heading: str, rows: pd.DataFrame, columns: list[str]) -> Section:
    shown = rows.head(MOST_ROWS)
    shown = shown.assign(where=[place(row) for _, row in shown.iterrows()])
    if "file" in shown:
        shown = shown.assign(file=[Path(file).name for file in shown["file"]])
    text = f"The first {MOST_ROWS} of {len(rows):,}." if len(rows) > MOST_ROWS else ""
    return Section(heading, text, shown[["benchmark", "metric", "where", *columns]])
