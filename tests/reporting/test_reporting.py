import csv
import html
import re
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import matplotlib.pyplot
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from prefect_training.errors import InvalidInput
from prefect_training.reporting.figures import figure
from prefect_training.reporting.report import Report, Section
from prefect_training.reporting.tables import original_text, write_csv

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def draw(path):
    with figure(path, size=(3, 2)) as drawn:
        axes = drawn.subplots()
        axes.loglog([0.001, 1], [2, 5])
        axes.set_title(r"from $\oops to $5")
    return axes


@pytest.mark.parametrize("kind", ["png", "svg"])
def test_threads_draw_the_same_figure_and_leave_no_trace(tmp_path, kind):
    with matplotlib.rc_context({"font.size": 31, "text.usetex": True}):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(draw, [tmp_path / f"{n}.{kind}" for n in range(4)]))
        assert matplotlib.rcParams["font.size"] == 31
        assert matplotlib.rcParams["text.parse_math"]
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert not matplotlib.pyplot.get_fignums()


def test_log_axes_have_plain_labels(tmp_path):
    axes = draw(tmp_path / "log.png")
    assert "0.01" in [label.get_text() for label in axes.get_xticklabels()]
    assert "3" in [label.get_text() for label in axes.get_yticklabels(minor=True)]


def test_an_unknown_image_format_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"\.png or \.svg"):
        draw(tmp_path / "plot.doc")


def test_the_page_is_self_contained_and_text_stays_text(tmp_path):
    draw(tmp_path / "plot.png")
    text = "<module> & co"
    table = pd.DataFrame({text: [text, None], "loss": [0.123456789, None]})
    report = Report(text, [Section(text, text, table, [tmp_path / "plot.png"], text)])
    page = report.write_html(tmp_path / "report.html").read_text()
    assert "<module>" not in page
    assert page.count(html.escape(text)) == 7
    assert ">0.123457<" in page
    assert ">nan<" not in page
    assert re.findall(r'src="(.{22})', page) == ["data:image/png;base64,"]
    assert "](data:image/png;base64," in report.markdown()


@given(st.text("ab1 _*`|<>[]()#&;-+=.!~\\", min_size=1).filter(str.strip))
def test_markdown_shows_any_text_as_it_is(text):
    section = Section(text, text, pd.DataFrame({"name": [text]}), code=f"```\n{text}")
    page = MARKDOWN.render(Report("title", [section]).markdown())
    for tag in ("h2", "p", "td"):
        shown = re.search(rf"<{tag}(?: [^>]*)?>([^<]*)</{tag}>", page)[1]
        assert html.unescape(shown) == " ".join(text.split())
    assert html.unescape(re.search(r"<code[^>]*>([^<]*)", page)[1]) == f"```\n{text.rstrip()}\n"


@given(st.lists(st.text('a=\r\n", ', min_size=1), min_size=2, max_size=2))
def test_csv_keeps_a_row_whole_and_starts_no_formula(tmp_path_factory, texts):
    name, cell = texts
    path = write_csv(pd.DataFrame({name: [cell], "n": [1]}), tmp_path_factory.getbasetemp() / "whole.csv")
    with path.open(newline="") as file:
        rows = list(csv.reader(file))
    assert [list(map(original_text, row)) for row in rows] == [[name, "n"], [cell, "1"]]
    assert not any(row[0].lstrip().startswith("=") for row in rows)


def test_full_width_signs_start_no_formula_either(tmp_path):
    names = [f"{chr(ord(sign) + 0xFEE0)}SUM(A1)" for sign in "=+-@"]
    cells = write_csv(pd.DataFrame({"name": names}), tmp_path / "table.csv").read_text("utf-8").split()[1:]
    assert (cells, list(map(original_text, cells))) == ([f"'{name}" for name in names], names)


def test_plain_rows_are_shown_as_a_frame_is():
    rows = [{"name": "a", "loss": 0.123456789, "on": True}, {"name": None, "loss": None, "on": False}]
    plain, frame = (Report("", [Section("", table=at)]).markdown() for at in (rows, pd.DataFrame(rows)))
    assert plain == frame
    assert "| :-- | --: | :-- |\n| a | 0.123457 | True |\n|  |  | False |" in plain


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(tmp_path):
    names = ["=1+1", "-1.5", "@here", "plain", "'=quoted"]
    frame = pd.DataFrame({"=name": names, "value": [-1.5, 2, None, 4, 5], "mixed": [-1, "-x", None, 2, 3]})
    with write_csv(frame, tmp_path / "new" / "table.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "value", "mixed"]
    assert rows[:3] == [["'=1+1", "-1.5", "-1"], ["-1.5", "2.0", "'-x"], ["'@here", "", ""]]
    assert [original_text(row[0]) for row in rows] == names
