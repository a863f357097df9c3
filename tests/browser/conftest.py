import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.ui import PATIENCE, UI
from tests.support.processes import BIN, eventually, free_port, running, skip_unless_required

NO_TRAFFIC = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
OUTSIDE = re.compile(r"^(?!http://127\.0\.0\.1:)")
WRITES = re.compile(r"^http://127\.0\.0\.1:\d+/api/.*(create_flow_run|set_state|block_documents/[\w-]*)$")


def send_until_taken(route):
    """A busy SQLite server answers 503 and writes nothing. A person would click again."""

    def taken():
        response = route.fetch(timeout=PATIENCE * 1000)
        return response.status != 503 and response

    route.fulfill(response=eventually(taken, PATIENCE))


@pytest.fixture(scope="package")
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_unless_required(
            "REQUIRE_BROWSER", "chromium is not on PATH; on Debian, run `apt-get install chromium`"
        )
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*NO_TRAFFIC, "--disable-quic"])


@pytest.fixture(scope="package")
def site(chromium, tmp_path_factory):
    """The address of `prefect-training serve`, with the server that it starts."""
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    log, env = folder / "serve.log", {**os.environ, "PREFECT_HOME": str(folder / "home")}

    def serving():
        assert serve.poll() is None, log.read_text()
        return "Serving from" in log.read_text()

    with running([BIN / "prefect-training", "serve", "--port", str(port)], log, env=env, cwd=folder) as serve:
        eventually(serving, PATIENCE)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def ui(chromium, site, tmp_path):
    with chromium.new_context(viewport={"width": 1280, "height": 1000}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.route(OUTSIDE, lambda route: route.abort())
        context.route(WRITES, send_until_taken)
        page = context.new_page()
        yield UI(page, site)
        page.screenshot(path=tmp_path / "last-seen.png")
