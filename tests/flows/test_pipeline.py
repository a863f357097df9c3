import json

import pandas as pd
import pytest

from prefect_training import JobFailed, Resources, StaleResult, Tuning
from prefect_training.benchmarks.verdict import judge
from prefect_training.flows.hpo import choose_tuning
from prefect_training.flows.pipeline import main, pipeline, with_findings
from prefect_training.jobs.identity import identify
from prefect_training.tasks.pipeline_report import PipelineResult
from tests.support.searches import started_trials, write_search

pytestmark = [pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]


def test_mending_the_script_after_the_final_training_failed_repeats_no_trial(tmp_path):
    config, output = write_search(tmp_path), tmp_path / "out"
    script = config.parent / "train.py"
    given = {"config": str(config), "output": str(output), "max_trials": 2, "key": tmp_path.name}
    given |= {"hyperparameters": {"epochs": 9}, "resources": Resources(processes_per_node=2)}
    with pytest.raises(JobFailed, match="unrecognized arguments: --epochs 9"):
        pipeline(**given)
    assert len(started_trials(tmp_path)) == 2

    script.write_text(script.read_text().replace("parse_args()", "parse_known_args()[0]"))
    result = pipeline(**given)
    best = result.search.best.params["lr"]
    assert [lr for lr, _ in started_trials(tmp_path)[2:]] == [best, best]
    assert result.training.hyperparameters == {"lr": best, "epochs": 9}
    assert (output / "model/weights").read_text() == str(best)
    page = (output / "report.html").read_text()
    assert all(f">{stage}<" in page for stage in ("Cluster", "Search", "Training"))
    assert "synthetic" not in page

    script.write_text(script.read_text() + "# changed again")
    with pytest.raises(StaleResult, match="train"):
        pipeline(**given)


def test_stages_can_be_switched_off(tmp_path):
    config, output = str(write_search(tmp_path)), tmp_path / "out"
    off = {"check_cluster": False, "prepare_data": False, "train_best": False, "report": False}
    result = pipeline(config=config, data=str(tmp_path / "project"), output=str(output), max_trials=1, **off)
    assert (result.cluster, result.data, result.training) == (None, None, None)
    assert sorted(path.name for path in output.glob("[a-z]*")) == ["model", "search"]
    assert (
        json.loads((output / "model/prefect-training.json").read_text())["value"] == result.search.best.value
    )

    result = pipeline(
        config=config, output=str(output), search=False, fetch_model=False, hyperparameters={"lr": 7}
    )
    assert (result.search, result.model, result.training.metrics) == (None, None, {"loss": 7})


def test_a_slow_node_is_left_out_of_the_final_training(tmp_path):
    nodes = [f"n{number}" for number in range(1, 7)]
    links = [(a, b, 5.0 if "n4" in (a, b) else 10.0) for a in nodes for b in nodes if a != b]
    table = pd.DataFrame(links, columns=["source", "destination", "value"])
    verdict = judge(table.assign(benchmark="copy", metric="bandwidth", unit="GB/s"))
    tuning = choose_tuning(None, str(write_search(tmp_path)), None)
    final = tuning.training.model_copy(update={"resources": Resources(exclude_nodes=["n9"])})
    found = with_findings(final, tuning, PipelineResult(tmp_path, cluster=verdict))
    assert found.resources.exclude_nodes == ("n9", "n4")


def test_a_dry_run_shows_each_stage(tmp_path, capsys):
    main(["--config", str(write_search(tmp_path)), "--processes-per-node", "2", "--no-search", "--dry-run"])
    shown = capsys.readouterr().out
    assert "Search:\noff" in shown
    assert "--processes 2" in shown
    assert started_trials(tmp_path) == []


def test_the_final_training_keeps_the_identity_that_format_1_gave_it(tmp_path):
    tuning = Tuning(training={"script": "train.py"}, space={"x": [1]}, objective="val/loss", direction="min")
    final = with_findings(tuning.training, tuning, PipelineResult(tmp_path))
    assert identify(final, "key", "/work").startswith("a08dbae53090a47b710bc968a3f9b2c4")


def test_a_command_may_name_the_parameters_that_the_search_finds(tmp_path):
    command = ["sh", "-c", 'echo "loss: $0"; echo "loss: 9"; touch "$1/weights"', "{params.x}", "{model_dir}"]
    (tmp_path / "code").mkdir()
    training = {"command": command, "base_dir": tmp_path / "code", "metrics": {"loss": {"take": "min"}}}
    tuning = Tuning(
        training=training, space={"x": [3, 2]}, strategy="grid", objective="loss", direction="min"
    )
    result = pipeline(tuning, output=str(tmp_path / "out"))
    assert (result.training.metrics, list(result.model.files)) == ({"loss": 2}, ["weights"])
