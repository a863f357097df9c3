import os
import signal
import sys
import time
from contextlib import ExitStack

import pytest

from tests.deployments.lab import SLURM, Run
from tests.deployments.scene import PATIENCE
from tests.support.processes import eventually, running

pytestmark = pytest.mark.xdist_group("deployments")

JOBS = {"mapped": 5, "own_code": 2, "with_subflow": 2, "in_turn": 1}
AD_HOC = ["cancel mapped", "cancel own_code", "ctrl-c own_code", "sigterm own_code", "cancel with_subflow"]


@pytest.fixture(scope="module")
def started(lab, scenes):
    """Starts every run of this module at once, as they are slow to start."""
    with ExitStack() as stack:
        # Deployments come first: a busy SQLite server refuses to make them.
        runs = {"serving": stack.enter_context(lab.ad_hoc(scenes["serving"], "serving"))}
        runs["orphan"] = stack.enter_context(run_without_worker(lab, scenes["orphan"]))
        eventually(lambda: "being served" in (scenes["serving"].folder / "log").read_text())
        runs["serve"] = lab.run("job/manual-served", job=scenes["serve"].as_parameter(), compute=SLURM)
        for flow in ("mapped", "own_code"):
            runs[flow] = lab.run(f"{flow}/sample", folder=str(scenes[flow].folder))
        for name in AD_HOC:
            runs[name] = stack.enter_context(lab.ad_hoc(scenes[name], name.split()[1]))
        for flow in ("mapped", "own_code"):
            folder = str(scenes[f"served {flow}"].folder)
            runs[f"served {flow}"] = lab.run("caller/sample", folder=folder, called=flow)
        yield runs


def run_without_worker(lab, scene):
    entrypoint = "tests.deployments.sample_flows.in_turn"
    lab.client.create_deployment(lab.client.create_flow_from_name("in_turn"), "alone", entrypoint=entrypoint)
    run = lab.run("in_turn/alone", folder=str(scene.folder))
    return running([sys.executable, "-m", "prefect.engine", str(run.id)], scene.folder / "log", env=lab.env)


def under_way(lab, scene, flow):
    scene.has_started(JOBS[flow])
    if flow == "own_code":
        eventually((scene.folder / "in own code").exists)
    return Run(lab, (scene.folder / "run").read_text())


@pytest.fixture
def cancel(record_property):
    def cancel(run, scene):
        assert scene.alive()
        began = time.monotonic()
        run.cancel()
        eventually(lambda: not scene.alive())
        record_property("seconds to stop the jobs", round(time.monotonic() - began, 1))
        run.reaches("Cancelled")

    return cancel


@pytest.mark.parametrize("flow", ["mapped", "own_code"])
def test_cancel_under_a_worker_stops_every_job(flow, lab, started, scenes, cancel):
    run = under_way(lab, scenes[flow], flow)
    cancel(run, scenes[flow])
    assert "Traceback" not in run.log()


@pytest.mark.parametrize("flow", ["mapped", "own_code"])
def test_a_cancelled_ad_hoc_run_stops_every_job_and_ends_cancelled(flow, lab, started, scenes, cancel):
    scene = scenes[f"cancel {flow}"]
    run = under_way(lab, scene, flow)
    cancel(run, scene)
    assert started[f"cancel {flow}"].wait(120) == 1
    assert run.states()[-2:] == ["Cancelling", "Cancelled"]
    printed = (scene.folder / "log").read_text()
    assert "The flow run was cancelled." in printed
    assert "Traceback" not in printed


def test_ctrl_c_in_the_flows_own_code_stops_its_jobs(lab, started, scenes):
    scene, process = scenes["ctrl-c own_code"], started["ctrl-c own_code"]
    under_way(lab, scene, "own_code")
    os.killpg(process.pid, signal.SIGINT)
    process.wait(120)
    eventually(lambda: not scene.alive())


def test_sigterm_in_the_flows_own_code_leaves_its_jobs(lab, started, scenes):
    scene, process = scenes["sigterm own_code"], started["sigterm own_code"]
    under_way(lab, scene, "own_code")
    process.terminate()
    process.wait(120)
    assert len(scene.alive()) == 2
    assert not list(scene.folder.glob("work/jobs/*/*.verdict.json"))


def test_cancelling_a_subflow_stops_only_its_own_jobs(lab, started, scenes):
    scene = scenes["cancel with_subflow"]
    subflow = under_way(lab, scene, "with_subflow")
    subflow.cancel()
    assert started["cancel with_subflow"].wait(120) == 0
    subflow.reaches("Cancelled")
    eventually(lambda: len(scene.alive()) == 1)
    assert not list(scene.folder.glob("work/jobs/*/*.verdict.json"))


def test_a_deployed_run_whose_worker_is_gone_cancels_itself(lab, started, scenes, cancel):
    cancel(under_way(lab, scenes["orphan"], "in_turn"), scenes["orphan"])
    assert started["orphan"].wait(120) == 0


def test_under_prefects_own_serve_cancel_stops_jobs_and_sigterm_does_not(lab, started, scenes, cancel):
    cancelled, restarted = scenes["served own_code"], scenes["served mapped"]
    under_way(lab, cancelled, "own_code")
    cancel(started["served own_code"], cancelled)
    under_way(lab, restarted, "mapped")
    started["serving"].terminate()
    started["serving"].wait(120)
    assert len(restarted.alive()) == JOBS["mapped"]
    log = (scenes["serving"].folder / "log").read_text().partition("SIGTERM")[2]
    assert "Cancelling " not in log
    assert log.count("Left running") == 4


def test_cancel_under_serve_stops_the_slurm_job_and_retry_runs_it_again(started, scenes, cancel):
    run, scene = started["serve"], scenes["serve"]
    scene.has_started(1)
    cancel(run, scene)
    scene.release()
    run.retry()
    eventually(lambda: len(scene.started()) == 2, PATIENCE)
    run.reaches("Completed", run_count=2)
