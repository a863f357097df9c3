import json
import time

import pytest
from prefect.states import Crashed

from tests.deployments.lab import SLURM, Run
from tests.deployments.scene import PATIENCE, is_alive
from tests.support.processes import eventually
from tests.support.searches import started_trials, write_search

pytestmark = pytest.mark.xdist_group("deployments")


@pytest.fixture(scope="module")
def killed_worker(lab, scenes, tmp_path_factory):
    """The weekly search, and a run without our tag, after `kill -9` of the worker and its flow processes."""
    folder = tmp_path_factory.mktemp("search")
    (folder / "hold").touch()
    lab.command("deploy", "--crash-after", "45s")
    untagged = lab.run("in_turn/sample", folder=str(scenes["untagged"].folder))
    search = lab.run("hpo/weekly", config=str(write_search(folder)), compute=SLURM, max_trials=4)
    scenes["untagged"].has_started(1)
    eventually(lambda: len(started_trials(folder)) >= 3, PATIENCE)
    lab.kill("worker")
    lab.start("worker")
    yield search, untagged, folder
    (folder / "hold").unlink(missing_ok=True)


# This and the next test pass the time that it takes for the killed worker's heartbeats to be missed.
@pytest.mark.usefixtures("killed_worker")
def test_sigterm_to_serve_leaves_the_job_and_the_run_comes_back_to_it(lab, scenes):
    scene = scenes["sigterm"]
    run = lab.run("job/manual-served", job=scene.as_parameter(), compute=SLURM)
    run.is_attached()
    lab.stop("serve")
    lab.start("serve")
    run.is_attached(times=2)
    assert len(scene.alive()) == 1
    scene.release()
    run.reaches("Completed")
    assert len(scene.started()) == 1
    assert "Cancelled" in run.states()
    assert "Traceback" not in run.log()


def test_a_live_run_that_is_taken_for_crashed_makes_way_for_its_retry(lab, scenes):
    scene = scenes["mistaken"]
    run = lab.run("job/manual-served", job=scene.as_parameter())
    run.is_attached()
    run.set(Crashed())
    run.is_attached(times=2)
    scene.release()
    run.reaches("Completed")
    assert len(scene.started()) == 1
    # Logs reach the server in batches, after the state does.
    eventually(lambda: "Finished in state Completed" in run.log(), PATIENCE, interval=1)
    assert run.log().count("The job is done.") == 1


def test_an_edited_config_takes_effect_after_an_ending_but_not_after_a_crash(lab, scenes):
    scene = scenes["edited"]
    config = scene.folder / "job.yaml"
    config.write_text(json.dumps(scene.job().as_written()))
    run = lab.run("job/manual-served", job=None, config=str(config))
    run.is_attached()
    config.write_text(json.dumps(scene.job(name="edited").as_written()))
    run.set(Crashed())
    run.is_attached(times=2)
    assert "goes on with the old one" in run.log()
    scene.release()
    run.reaches("Completed")
    assert len(scene.started()) == 1
    run.retry()
    scene.has_started(2)
    run.reaches("Completed", run_count=3)


def test_after_kill_9_the_run_gets_its_slot_back_and_repeats_no_trial(lab, killed_worker):
    search, untagged, folder = killed_worker
    eventually(lambda: "Resuming the study" in search.log(), PATIENCE, interval=1)
    assert is_alive(started_trials(folder)[2][1])
    lab.command("deploy", "--crash-after", "10m")
    (folder / "hold").unlink()
    search.reaches("Completed")
    assert len(started_trials(folder)) == 4
    assert "Crashed" in search.states()
    assert "AwaitingConcurrencySlot" not in search.states()
    assert untagged.read().state_name == "Running"


def test_work_goes_on_while_the_server_is_down_for_30_seconds(lab, scenes):
    lab.command("deploy", "--crash-after", "10m")
    served, worked, ad_hoc = scenes["served"], scenes["worked"], scenes["ad hoc"]
    runs = [
        lab.run("job/manual-served", job=served.as_parameter(), compute=SLURM),
        lab.run("in_turn/sample", folder=str(worked.folder)),
    ]
    with lab.ad_hoc(ad_hoc, "in_turn") as process:
        for scene in (served, worked, ad_hoc):
            scene.has_started(1)
        lab.stop("server")
        back = time.monotonic() + 30
        try:
            # Each flow sees its first job end, and starts its second, with no server.
            for scene in (worked, ad_hoc):
                scene.release("first")
            for scene in (worked, ad_hoc):
                scene.has_started(2)
            time.sleep(max(0, back - time.monotonic()))
        finally:
            lab.start("server")
        for scene in (served, worked, ad_hoc):
            assert len(scene.alive()) == 1
            scene.release()
        for run in (*runs, Run(lab, (ad_hoc.folder / "run").read_text())):
            run.reaches("Completed", run_count=1)
        assert process.wait(120) == 0
    assert [len(scene.started()) for scene in (served, worked, ad_hoc)] == [1, 2, 2]
