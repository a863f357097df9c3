import csv
import json
import os
import re
import signal
import subprocess
import sys
import tarfile

import psutil
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter

from prefect_training.flows.hpo import hpo
from prefect_training.flows.inputs import drawn_shapes
from prefect_training.flows.train import train
from tests.support.processes import eventually, running
from tests.support.searches import flow_command, started_trials, write_search

pytestmark = [pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]


def rows(output):
    with open(output / "trials.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_kill_9_then_the_printed_key_repeats_no_trial(tmp_path):
    config, output = write_search(tmp_path), tmp_path / "project/out"
    (tmp_path / "hold").touch()
    with running(flow_command("hpo", "--config", config, "--output", output), tmp_path / "log") as first:
        eventually(lambda: len(started_trials(tmp_path)) >= 3)
        first.kill()
    key = re.search(r"--key (\S+)", (tmp_path / "log").read_text())[1]
    assert psutil.pid_exists(started_trials(tmp_path)[2][1])
    (tmp_path / "hold").unlink()

    result = hpo(config=str(config), key=key, output=str(output))
    started = [lr for lr, _ in started_trials(tmp_path)]
    assert sorted(started) == sorted(trial.params["lr"] for trial in result.trials)
    assert [row["state"] for row in rows(output)] == ["completed"] * 5

    config.write_text(config.read_text().replace("max_trials: 5", "max_trials: 7"))
    hpo(config=str(config), key=key, output=str(output))
    assert len(started_trials(tmp_path)) == len(rows(output)) == 7
    best = json.loads((output / "result.json").read_text())["best"]
    assert best["value"] == best["params"]["lr"] == min(lr for lr, _ in started_trials(tmp_path))
    assert (output / "model/weights").read_text() == str(best["value"])


def test_ctrl_c_leaves_no_process_and_no_traceback(tmp_path):
    (tmp_path / "hold").touch()
    command = flow_command("hpo", "--config", write_search(tmp_path))
    with running(command, tmp_path / "log", cwd=tmp_path) as flow:
        eventually(lambda: len(started_trials(tmp_path)) >= 3)
        os.killpg(flow.pid, signal.SIGINT)
        assert flow.wait(120) == 130
    assert not any(psutil.pid_exists(pid) for _, pid in started_trials(tmp_path))
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_broken_script_is_quoted_and_its_trials_are_reported(tmp_path):
    config = write_search(tmp_path)
    (config.parent / "train.py").write_text("raise SystemExit('<b>no such layer</b>')")
    command = flow_command("hpo", "--config", config, "--max-trials", "2", "--output", tmp_path / "out")
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "All 2 trials failed" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert [row["state"] for row in rows(tmp_path / "out")] == ["failed"] * 2
    assert "&lt;b&gt;no such layer" in (tmp_path / "out/report.html").read_text()


def test_the_run_page_gets_progress_the_leaderboard_and_the_plots(tmp_path):
    state = hpo(config=str(write_search(tmp_path)), output=str(tmp_path / "out"), return_state=True)
    with get_client(sync_client=True) as client:
        of_this_run = ArtifactFilter(flow_run_id={"any_": [state.state_details.flow_run_id]})
        artifacts = client.read_artifacts(artifact_filter=of_this_run)
    (report,) = [artifact.data for artifact in artifacts if artifact.key == "tune-leaderboard"]
    assert "## Leaderboard" in report
    assert "synthetic" not in report
    assert report.count("data:image/png") == 2
    assert 100 in [artifact.data for artifact in artifacts if artifact.type == "progress"]


def test_the_example_on_real_coco_gives_weights_that_reproduce_their_score(shared_data, tmp_path):
    with tarfile.open(tmp_path / "coco.tar", "w") as tar:
        tar.add(shared_data / "coco/tiny_coco", "coco")
    output = tmp_path / "out"
    best = hpo(data=str(tmp_path / "coco.tar"), max_trials=2, output=str(output)).best
    assert len(rows(output)) == 2
    assert {"history.png", "parameters.png", "report.html"} <= {path.name for path in output.iterdir()}
    evaluate = ["-m", "prefect_training.example.train", "--data", tmp_path / "coco.tar", "--evaluate"]
    printed = subprocess.check_output([sys.executable, *evaluate, output / "model"], text=True)
    assert float(re.search(r"val_accuracy=(\S+)", printed)[1]) == best.value


@pytest.mark.parametrize("on_shapes", [False, True])
def test_a_training_that_format_1_began_without_a_last_zero_goes_on_so(tmp_path, on_shapes):
    given = {"config": str(write_search(tmp_path)), "output": str(tmp_path / "out"), "key": tmp_path.name}
    began = train(**given, data=drawn_shapes() if on_shapes else None, hyperparameters={"lr": 1.5})
    assert train(**given, hyperparameters={"lr": "1.50"}).job_id == began.job_id
    assert train(**given, hyperparameters={"lr": "2.50"}).job_id != began.job_id
    assert len(started_trials(tmp_path)) == 2


def test_a_search_that_format_1_began_on_the_shapes_goes_on_with_them(tmp_path):
    given = {"config": str(write_search(tmp_path)), "output": str(tmp_path / "out"), "max_trials": 2}
    began = hpo(**given, data=drawn_shapes(), key=tmp_path.name)
    assert hpo(**given, key=tmp_path.name).id == began.id
    assert len(started_trials(tmp_path)) == 2
