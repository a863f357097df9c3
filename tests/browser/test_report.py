"""report.html on a phone and on a desk."""

import pytest

from prefect_training.reporting.figures import DPI, STYLE
from prefect_training.tuning.report import write_report
from tests.support.results import odd, searched

pytestmark = pytest.mark.browser

CUT_OFF = """parts => parts.filter(part => part.scrollWidth > part.clientWidth).map(part => part.tagName)"""
SHRUNK_TO = """images => images.map(image => image.getBoundingClientRect().width / image.naturalWidth)"""
TWO_OBJECTIVES = {"objective": ["loss", "latency"], "direction": ["minimize", "minimize"]}


@pytest.fixture(scope="module", params=["plain", "odd"])
def report(request, tmp_path_factory):
    folder, is_odd = tmp_path_factory.mktemp("report"), request.param == "odd"
    result = odd(40, 5) if is_odd else searched(strategy="random", max_trials=30, **TWO_OBJECTIVES)
    write_report(result, None, folder)
    return folder / "report.html", is_odd


@pytest.mark.parametrize("width", [390, 1200])
def test_nothing_is_cut_off_or_too_small_to_read(chromium, report, width):
    path, is_odd = report
    with chromium.new_context(viewport={"width": width, "height": 800}) as context:
        (page := context.new_page()).goto(path.as_uri())
        assert page.locator("html, .table, pre").evaluate_all(CUT_OFF) == []
        tick_pixels = STYLE["xtick.labelsize"] / 72 * DPI
        assert min(page.locator("img").evaluate_all(SHRUNK_TO)) * tick_pixels >= 10
        # A table keeps its columns where they fit.
        assert page.locator("thead").first.is_visible() == (width == 1200 and not is_odd)
