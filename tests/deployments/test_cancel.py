import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from prefect.states import Crashed

from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run as Asker
from prefect_training.jobs.supervisor import Supervisor
from tests.deployments.lab import SLURM, Run
from tests.deployments.scene import PATIENCE
from tests.support.processes import eventually, running

pytestmark = pytest.mark.xdist_group("deployments")

JOBS = {"mapped": 5, "own_code": 2, "with_subflow": 2, "in_turn": 1}


@pytest.fixture
def ad_hoc(lab):
    """Each test starts its own runs: on SQLite the server refuses some if a dozen start at once."""
    with ExitStack() as stack:
        yield lambda scene, flow: stack.enter_context(lab.ad_hoc(scene, flow))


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
def test_cancel_under_a_worker_stops_every_job(flow, lab, scenes, cancel):
    lab.run(f"{flow}/sample", folder=str(scenes[flow].folder))
    run = under_way(lab, scenes[flow], flow)
    cancel(run, scenes[flow])
    eventually(lambda: "Cancelling forgotten" in run.log())
    assert not re.search("Traceback|Crash detected|may still be running", run.log())
    assert "Logging error" not in (lab.folder / "worker.log").read_text()


def test_cancel_stops_the_jobs_that_a_retry_has_not_come_back_to_yet(lab, scenes, cancel):
    scene, other = scenes["replay"], scenes["replay/other"]
    run = lab.run("slow_to_replay/sample", folder=str(scene.folder))
    scene.has_started(2)
    someone_else = Supervisor(
        LocalMachine(work_dir=scene.folder / "work", max_jobs=8).backend(), Asker("shared")
    )
    someone_else.start(other.job())
    other.has_started(1)
    run.set(Crashed())
    eventually(lambda: "given this run up" in (lab.folder / "worker.log").read_text(), PATIENCE)
    run.retry()
    eventually((scene.folder / "replaying").exists, PATIENCE)
    cancel(run, scene)
    assert other.alive()


@pytest.mark.parametrize("flow", ["mapped", "own_code"])
def test_a_cancelled_ad_hoc_run_stops_every_job_and_ends_cancelled(flow, lab, ad_hoc, scenes, cancel):
    scene = scenes[f"cancel {flow}"]
    process = ad_hoc(scene, flow)
    run = under_way(lab, scene, flow)
    cancel(run, scene)
    assert process.wait(120) == 1
    assert run.states()[-2:] == ["Cancelling", "Cancelled"]
    printed = (scene.folder / "log").read_text()
    assert "The flow run was cancelled." in printed
    assert "Traceback" not in printed


def test_ctrl_c_in_the_flows_own_code_stops_its_jobs(lab, ad_hoc, scenes):
    scene = scenes["ctrl-c own_code"]
    process = ad_hoc(scene, "own_code")
    under_way(lab, scene, "own_code")
    os.killpg(process.pid, signal.SIGINT)
    process.wait(120)
    eventually(lambda: not scene.alive())


def test_sigterm_in_the_flows_own_code_leaves_its_jobs(lab, ad_hoc, scenes):
    scene = scenes["sigterm own_code"]
    process = ad_hoc(scene, "own_code")
    under_way(lab, scene, "own_code")
    process.terminate()
    process.wait(120)
    assert len(scene.alive()) == 2
    assert not list(scene.folder.glob("work/jobs/*/*.verdict.json"))


def test_the_command_stops_the_jobs_of_a_killed_run_from_its_id_alone(lab, ad_hoc, scenes):
    scene = scenes["killed own_code"]
    process = ad_hoc(scene, "own_code")
    run = under_way(lab, scene, "own_code")
    eventually(lambda: len(lab.client.filter_flow_run_input(run.id, "training-", 9, set())) == 2)
    process.kill()
    command = [
        sys.executable,
        "-c",
        "from prefect_training.cli import main; main()",
        "jobs",
        "cancel",
        "--run",
    ]
    first, again = (
        subprocess.check_output([*command, str(run.id)], env=lab.env, text=True) for _ in range(2)
    )
    assert "Cancelled forgotten-" in first
    assert (first.count("Cancelled"), again) == (2, "No job of this run is under way.\n")
    eventually(lambda: not scene.alive())


def test_cancelling_a_subflow_stops_only_its_own_jobs(lab, ad_hoc, scenes):
    scene = scenes["cancel with_subflow"]
    process = ad_hoc(scene, "with_subflow")
    subflow = under_way(lab, scene, "with_subflow")
    subflow.cancel()
    assert process.wait(120) == 0
    subflow.reaches("Cancelled")
    eventually(lambda: len(scene.alive()) == 1)
    assert not list(scene.folder.glob("work/jobs/*/*.verdict.json"))


def test_a_deployed_run_whose_worker_is_gone_cancels_itself(lab, scenes, cancel):
    with run_without_worker(lab, scenes["orphan"]) as process:
        cancel(under_way(lab, scenes["orphan"], "in_turn"), scenes["orphan"])
        assert process.wait(120) == 0


def test_under_prefects_own_serve_cancel_stops_jobs_and_sigterm_does_not(lab, ad_hoc, scenes, cancel):
    cancelled, restarted = scenes["served own_code"], scenes["served mapped"]
    serving = ad_hoc(scenes["serving"], "serving")
    eventually(lambda: "being served" in (scenes["serving"].folder / "log").read_text(), PATIENCE)
    run = lab.run("caller/sample", folder=str(cancelled.folder), called="own_code")
    lab.run("caller/sample", folder=str(restarted.folder), called="mapped")
    under_way(lab, cancelled, "own_code")
    under_way(lab, restarted, "mapped")
    cancel(run, cancelled)
    serving.terminate()
    serving.wait(120)
    assert len(restarted.alive()) == JOBS["mapped"]
    log = (scenes["serving"].folder / "log").read_text().partition("SIGTERM")[2]
    assert "Cancelling " not in log
    assert log.count("Left running") == 4


def test_cancel_under_serve_stops_the_slurm_job_and_retry_runs_it_again(lab, scenes, cancel):
    scene = scenes["serve"]
    run = lab.run("job/manual-served", job=scene.as_parameter(), compute=SLURM)
    scene.has_started(1)
    cancel(run, scene)
    scene.release()
    run.retry()
    eventually(lambda: len(scene.started()) == 2, PATIENCE)
    run.reaches("Completed", run_count=2)
