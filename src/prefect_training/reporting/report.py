"""One report, shown as a self-contained page or as a Prefect markdown artifact."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from prefect_training.reporting.files import replacing

if TYPE_CHECKING:
    import pandas as pd

# A table without pandas, which takes seconds to import. Each row has the same columns.
Rows = list[dict[str, object]]

MARKDOWN_ROWS = 200

# Inline markup, an underscore at the edge of a word, and what starts a list or underlines a heading.
_MARKUP = re.compile(r"[\\`*\[\]<>|~#&$]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?!\d)")
_NUMBERED_ITEM = re.compile(r"^(\d+)([.)]\s)")


@dataclass(frozen=True, eq=False)
class Section:
    """`text` is plain, with a blank line between paragraphs. `code` is shown as it is, like log lines."""

    heading: str
    text: str = ""
    table: pd.DataFrame | Rows | None = None
    images: Sequence[Path] = ()
    code: str = ""


@dataclass(frozen=True)
class Report:
    """Sections under a title, which become a page or markdown."""

    title: str
    sections: Sequence[Section]

    def write_html(self, path: str | Path) -> Path:
        """Write one page that needs no other file and no network."""
        pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        pages.filters.update(paragraphs=_paragraphs, grid=_grid, data_uri=_data_uri, caption=_caption)
        template = files("prefect_training.reporting").joinpath("report.html").read_text(encoding="utf-8")
        with replacing(Path(path)) as draft:
            page = pages.from_string(template).render(report=self)
            draft.write_text(page, encoding="utf-8", errors="replace")
        return Path(path)

    def markdown(self) -> str:
        """The same content with its images inline. Tables stop after MARKDOWN_ROWS rows, and say so."""
        blocks = [f"# {_escaped(self.title)}"]
        for section in self.sections:
            if section.heading:
                blocks.append(f"## {_escaped(section.heading)}")
            blocks += ["  \n".join(map(_escaped, text.splitlines())) for text in _paragraphs(section.text)]
            if grid := _grid(section.table):
                blocks.append(_markdown_table(grid))
            blocks += [f"![{_escaped(_caption(image))}]({_data_uri(image)})" for image in section.images]
            if section.code:
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", section.code))])
                blocks.append(f"{fence}text\n{section.code.rstrip()}\n{fence}")
        return "\n\n".join(blocks) + "\n"


@dataclass(frozen=True)
class _Grid:
    """A table as the text of its cells."""

    header: list[str]
    numeric: list[bool]
    rows: list[list[str]]

    @property
    def width(self) -> int:
        """About how many digits wide it is at the least, when cells wrap at their spaces."""
        columns = zip(self.header, zip(*self.rows, strict=True), strict=True)
        return round(
            sum(2.2 + max(1.1 * len(name), *map(len, " ".join(cells).split()), 0) for name, cells in columns)
        )


def _grid(table: pd.DataFrame | Rows | None) -> _Grid | None:
    if table is None or not len(table):
        return None
    if isinstance(table, list):
        header, rows = list(table[0]), [list(row.values()) for row in table]
    else:
        header, rows = list(table.columns), table.astype(object).where(table.notna(), None).values.tolist()
    numeric = [
        all(value is None or (isinstance(value, Real) and not isinstance(value, bool)) for value in column)
        for column in zip(*rows, strict=True)
    ]
    return _Grid(list(map(str, header)), numeric, [list(map(_cell, row)) for row in rows]) if header else None


def _markdown_table(table: _Grid) -> str:
    header = list(map(_escaped, table.header))
    rule = ["--:" if numeric else ":--" for numeric in table.numeric]
    body = [list(map(_escaped, row)) for row in table.rows[:MARKDOWN_ROWS]]
    text = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])
    if len(table.rows) > MARKDOWN_ROWS:
        text += f"\n\nThe first {MARKDOWN_ROWS} of {len(table.rows):,} rows."
    return text


def _escaped(text: str) -> str:
    one_line = " ".join(text.split())
    return _NUMBERED_ITEM.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", one_line))


def _paragraphs(text: str) -> list[str]:
    return [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()]


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.6g}"
    return str(value)


def _caption(image: Path) -> str:
    return re.sub(r"[-_]+", " ", Path(image).stem)


def _data_uri(image: Path) -> str:
    suffix = Path(image).suffix.lower().removeprefix(".")
    kind = {"svg": "svg+xml", "jpg": "jpeg"}.get(suffix, suffix)
    return f"data:image/{kind};base64,{base64.b64encode(Path(image).read_bytes()).decode()}"
