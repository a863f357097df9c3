import csv
import json
import textwrap

import pytest
from prefect import flow
from prefect.artifacts import Artifact

from prefect_training import InvalidInput, JobFailed, Resources, Training, TrainingError
from prefect_training.blocks import LocalMachine
from prefect_training.flows.train import main, train
from prefect_training.tasks import setup_world

pytestmark = [pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("train-flow")]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return LocalMachine(work_dir=tmp_path / "work", gpus=["90", "91"])


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    (folder / "data").mkdir(parents=True)
    (folder / "fit.py").write_text(
        textwrap.dedent("""
            import json, os, sys
            def main():
                settings = json.loads(os.environ["SM_HPS"])
                if os.environ["RANK"] == str(settings.get("doomed")):
                    raise KeyError("bad label")
                if os.environ["RANK"] == "0":
                    print(f"loss=nan loss={settings['lr']} loss={os.environ['WORLD_SIZE']}")
        """)
    )
    config = "script: fit.py:main\ndata: {training: data}\nhyperparameters: {lr: 1e-3, tag: a}\n"
    (folder / "train.yaml").write_text(config + "metrics: {loss: 'loss=(\\S+)', top5: 'top5=(\\S+)'}\n")
    return folder


def test_the_plan_has_a_rank_for_each_gpu_and_starts_nothing(machine, tmp_path):
    plan = setup_world(Resources(gpus=2), compute=machine)
    assert (plan.world_size, plan.backend, plan.ranks) == (2, "nccl", ())
    assert str(plan) == "2 ranks over nccl: 1 node with 2 processes and 2 GPUs"
    assert not list(tmp_path.rglob("*.log"))


def test_a_layout_that_cannot_run_is_refused(machine):
    with pytest.raises(InvalidInput, match=r"resources\.nodes"):
        setup_world(Resources(nodes=2), compute=machine)


def test_the_proof_finds_gpus_that_torch_cannot_use(machine):
    with pytest.raises(TrainingError, match="torch finds no GPU"):
        setup_world(Resources(gpus=1), compute=machine, prove=True)


def test_the_example_from_the_command_line(machine, tmp_path):
    main(["--processes-per-node", "2", "--set", "epochs=2", "--set", "width=8", "--output", "out"])
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["hyperparameters"] == {"epochs": 2, "width": 8}
    assert len(result["history"]["train_loss"]) == 2
    assert result["last"]["val_accuracy"] > 0.35
    assert (tmp_path / "out/model/model.pt").is_file()
    assert "2 ranks over gloo" in (tmp_path / "out/report.html").read_text()
    assert "2 ranks over gloo" in Artifact.get("launch-plan").data


def test_a_users_function_with_overrides_and_no_model(machine, project, tmp_path):
    train(
        config=str(project / "train.yaml"),
        compute=machine,
        resources=Resources(processes_per_node=3),
        hyperparameters={"lr": 0.5},
        output="out",
    )
    with open(tmp_path / "out/metrics.csv") as table:
        assert [row["value"] for row in csv.DictReader(table)] == ["", "0.5", "3.0"]
    assert (tmp_path / "out/metrics.png").read_bytes().startswith(b"\x89PNG")
    assert "The script reported no top5" in (tmp_path / "out/report.html").read_text()


def test_the_error_ends_with_the_dead_ranks_traceback(machine, project):
    training = Training(
        script=f"{project}/fit.py:main",
        data={"training": project / "data"},
        hyperparameters={"lr": 1, "doomed": 1},
        resources=Resources(processes_per_node=2),
    )
    with pytest.raises(JobFailed, match=r"(?s)Rank 1 on .*KeyError: 'bad label'$"):
        train(training, compute=machine)


def test_a_dry_run_shows_the_world_and_the_command(machine, project, tmp_path, capsys):
    main(
        [
            "--config",
            str(project / "train.yaml"),
            "--processes-per-node",
            "4",
            "--set",
            "tag=x y",
            "--dry-run",
        ]
    )
    shown = capsys.readouterr().out
    assert "4 ranks over gloo" in shown
    assert "fit.py:main --lr 0.001 --tag 'x y'" in shown
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes", "0"], "nodes"),
        (["--set", "lr"], "NAME=VALUE"),
        (["--config", "absent.yaml"], "absent.yaml"),
    ],
)
def test_a_mistake_is_a_short_message(machine, capsys, arguments, message):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert ending.value.code == 2
    assert message in capsys.readouterr().err


def test_two_calls_from_one_flow_keep_their_results_apart_and_a_rerun_finds_them(machine, project, tmp_path):
    @flow
    def sweep():
        for rate in (0.1, 0.2):
            train(config=str(project / "train.yaml"), compute=machine, hyperparameters={"lr": rate}, key="k")

    for _ in range(2):
        sweep()
        assert len(list(tmp_path.glob("outputs/train-k-*/report.html"))) == 2
