"""What a real server holds of a search, while it runs and after a rerun."""

import threading

import pytest
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from prefect_training.blocks import LocalMachine
from prefect_training.flows.hpo import choose_tuning
from prefect_training.jobs.run import Run
from prefect_training.tasks import live_page, report_tuning, tune
from prefect_training.tasks.artifacts import SoleArtifact
from prefect_training.tasks.live_page import LivePage
from tests.support.processes import eventually
from tests.support.results import made_up
from tests.support.searches import write_search

pytestmark = [pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]


@pytest.fixture(autouse=True)
def patient_and_prompt(monkeypatch):
    monkeypatch.setattr(live_page, "_SECONDS_BETWEEN_WRITES", 0.05)
    monkeypatch.setattr(live_page, "_SECONDS_BETWEEN_PLOTS", 0)
    monkeypatch.setattr(live_page, "_SECONDS_TO_FINISH", 300)


def shown(kind, run_id=None):
    wanted = ArtifactFilter(flow_run_id={"any_": [run_id or flow_run.id]}, type={"any_": [kind]})
    with get_client(sync_client=True) as client:
        return [artifact.data for artifact in client.read_artifacts(artifact_filter=wanted)]


def after(count, **fields):
    return made_up([{"value": 1 / (n + 1)} for n in range(count)], budget=4, **fields)


def test_a_rerun_of_a_flow_run_leaves_one_leaderboard_and_one_bar(tmp_path):
    tuning = choose_tuning(None, str(write_search(tmp_path)), 2)

    @flow(retries=1)
    def search():
        result = tune(tuning, compute=LocalMachine(work_dir=tmp_path / "work"))
        report_tuning(result, None, tmp_path / "out", note=f"Execution {flow_run.run_count}.")
        assert flow_run.run_count == 2
        return flow_run.id

    (report,) = shown("markdown", run_id := search())
    assert "Execution 2." in report
    assert shown("progress", run_id) == [100]


def test_running_trials_and_their_curves_are_shown_before_any_ends():
    running = made_up([{"state": "running", "value": 0.25, "steps": 2, "curve": {1: 0.5, 2: 0.25}}]).trials

    @flow
    def search():
        with LivePage(4, Run("key")) as page:
            page.show(after(0, running=running))
            return eventually(lambda: shown("markdown")), shown("progress")

    (report,), bars = search()
    assert "| 0 | 0.25 |" in report.partition("## Running")[2]
    assert ("data:image/png" in report, bars) == (True, [0])


def test_each_search_has_its_own_and_a_tuning_job_that_continues_one_has_not():
    @flow
    def searches():
        for count, name in enumerate(["tune-0123456789", "tune-0123456789-2", "tune-9876543210"], 1):
            with LivePage(4, Run("key")) as page:
                page.show(after(count, id=name))
        return len(shown("markdown")), sorted(shown("progress"))

    assert searches() == (2, [50, 75])


def test_a_silent_server_holds_up_no_trial_and_gets_only_the_latest(monkeypatch):
    asked, answers, written, write = threading.Event(), threading.Event(), [], SoleArtifact.write

    def slowly(artifact, data, description):
        asked.set()
        answers.wait()
        written.append(data)
        write(artifact, data, description)

    monkeypatch.setattr(SoleArtifact, "write", slowly)

    @flow
    def search():
        with LivePage(4, Run("key")) as page:
            for count in range(1, 5):
                page.show(after(count))
                asked.wait()
            answers.set()
        return shown("progress")

    assert search() == [100]
    assert [data for data in written if isinstance(data, float)] == [25, 100]


def test_an_outage_is_told_once_and_the_page_catches_up(monkeypatch, caplog):
    refusals, write = [ConnectionError("no route")] * 3, SoleArtifact.write

    def unreliably(*arguments):
        if refusals:
            raise refusals.pop()
        write(*arguments)

    monkeypatch.setattr(SoleArtifact, "write", unreliably)

    @flow
    def search():
        with LivePage(4, Run("key")) as page:
            page.show(after(2))
            return eventually(lambda: shown("progress"))

    assert search() == [50]
    assert caplog.text.count("Could not update the run's page: no route") == 1


def test_plots_too_large_for_the_page_are_left_to_the_file(monkeypatch, tmp_path):
    monkeypatch.setattr("prefect_training.tasks.artifacts._IMAGE_BYTES_ON_PAGE", 1000)
    page, (report,) = flow(
        lambda: (report_tuning(after(2), None, tmp_path), shown("markdown")), name="large"
    )()
    assert ("data:image" in page.read_text(), "data:image" in report) == (True, False)
    assert "More plots are in" in report
