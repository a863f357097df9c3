from datetime import timedelta

import pytest
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolUpdate
from prefect.client.schemas.schedules import IntervalSchedule
from prefect.states import Cancelled, Pending

from prefect_training.example.shapes import write_archive
from tests.deployments.lab import SLURM
from tests.deployments.scene import PATIENCE
from tests.support.processes import eventually
from tests.support.searches import started_trials, write_search

pytestmark = pytest.mark.xdist_group("deployments")

FINAL_TRAINING = """import os, pathlib, sys
if "--final" in sys.argv:
    lab = pathlib.Path(os.environ["LAB"])
    with open(lab / "trainings", "a") as trainings:
        print(os.environ["SLURM_JOB_ID"], file=trainings)
    if (lab / "broken").exists():
        sys.exit("the disk is full")
    pathlib.Path(os.environ["SM_MODEL_DIR"], "weights").write_text("final")
    sys.exit()
"""


@pytest.fixture(scope="module")
def schedule(lab, scenes):
    scene, deployment = scenes["schedule"], lab.deployment("job/manual-served")
    scene.release()
    every = DeploymentScheduleCreate(
        schedule=IntervalSchedule(interval=timedelta(seconds=30)),
        parameters={"job": scene.as_parameter(), "compute": SLURM},
    )
    (created,) = lab.client.create_deployment_schedules(deployment.id, [every])
    yield scene
    lab.client.delete_deployment_schedule(deployment.id, created.id)


def unpacked(lab):
    images = (lab.folder / "slurm").rglob("*.jpg")
    return {image: (image.stat().st_ino, image.stat().st_ctime_ns) for image in images}


@pytest.mark.usefixtures("schedule")
def test_retry_reruns_only_the_failed_training_and_a_copy_starts_afresh(lab, tmp_path):
    def counts():
        return len(started_trials(tmp_path)), len((tmp_path / "trainings").read_text().split())

    config = write_search(tmp_path)
    script = config.with_name("train.py")
    script.write_text(FINAL_TRAINING + script.read_text())
    write_archive(tmp_path / "shapes.tar")
    (tmp_path / "broken").touch()
    parameters = {
        "config": str(config),
        "data": str(tmp_path / "shapes.tar"),
        "compute": SLURM,
        "max_trials": 2,
        "hyperparameters": {"final": 1},
    }
    run = lab.run("pipeline/manual", **parameters)
    assert "the disk is full" in run.reaches("Failed").state.message
    eventually(lambda: "Flow run encountered an exception" in run.log(), interval=1)
    assert "\nJobFailed: " in run.log()
    assert "Traceback" not in run.log()
    assert counts() == (2, 1)
    assert (images := unpacked(lab))

    (tmp_path / "broken").unlink()
    run.retry()
    run.reaches("Completed", run_count=2)
    assert counts() == (2, 2)
    assert unpacked(lab) == images
    output = lab.home / f"training/workspace/outputs/pipeline-{run.id}"
    assert (output / "model/weights").read_text() == "final"
    assert (output / "report.html").is_file()

    lab.run("pipeline/manual", **run.read().parameters).reaches("Completed")
    assert counts() == (4, 3)


def test_a_schedule_that_fires_twice_makes_two_jobs(lab, schedule):
    def fired():
        runs = lab.find(tags={"all_": ["auto-scheduled"]}, state={"name": {"any_": ["Completed"]}})
        return runs if len(runs) >= 2 else None

    runs = eventually(fired, PATIENCE, interval=1)
    attempts = [path.read_text() for path in lab.folder.glob("slurm/jobs/wait-*/*.attempt.json")]
    assert [sum(str(run.id) in attempt for attempt in attempts) for run in runs] == [1] * len(runs)
    assert len(set(schedule.started())) >= len(runs)


def test_a_scheduled_deployment_waits_for_itself_and_holds_up_no_manual_run(lab):
    names = ["benchmark/nightly", "benchmark/nightly", "benchmark/manual"]
    # The test starts these runs, in the worker's place.
    lab.client.update_work_pool("training", WorkPoolUpdate(is_paused=True))
    try:
        runs = [lab.run(name) for name in names]
        for run in runs:
            run.set(Pending())
        states = [run.read().state_name for run in runs]
        for run in runs:
            run.set(Cancelled())
    finally:
        lab.client.update_work_pool("training", WorkPoolUpdate(is_paused=False))
    assert states == ["Pending", "AwaitingConcurrencySlot", "Pending"]
