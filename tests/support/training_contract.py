"""What every back end must do with a training's command. Subclass `TrainingContract` and give it a `backend`
fixture, as for `JobContract`."""

import json

import pytest

from prefect_training import InvalidInput, Training
from prefect_training.training.result import TrainingResult
from tests.support.contract import AWKWARD, execution
from tests.support.wheels import write_project, write_wheel

ECHO = """import json, os, pathlib, sys
_, data, model, params, *rest = sys.argv
seen = [rest, open(data).read(), json.load(open(params)), os.environ["NOTE"], os.environ["WORLD_SIZE"]]
pathlib.Path(model, "deep").mkdir(exist_ok=True)
pathlib.Path(model, "deep", os.environ["RANK"] + ".json").write_text(json.dumps(seen))
if os.environ["RANK"] == "0":
    pathlib.Path(model, "deep/log.csv").write_text("epoch,top 1\\n0,0.25\\n1,0.75\\n2,0.5\\n")
"""


def trained(backend, training, scope="scope"):
    supervisor = execution(backend, scope)
    (job,) = supervisor.run_all([training])
    return TrainingResult.of(job, supervisor.backend)


class TrainingContract:
    @pytest.fixture
    def project(self, tmp_path):
        (tmp_path / "my project").mkdir()
        return tmp_path / "my project"

    def test_a_command_gets_its_values_unchanged_on_each_rank(self, backend, project, tmp_path):
        (project / "echo.py").write_text(ECHO)
        (project / "my rows.txt").write_text("rows")
        odd = AWKWARD + " $(id) {braces} {} {{x}} ${model_dir}"
        given = {"note": odd, "lr": -5e-05, "amp": True, "ema": False, "size": [3, 32], "run": "t{trial}"}
        training = Training(
            command="python -m echo {data.rows} {model_dir} {params_file} 'a {params.lr}' {args} last",
            base_dir=project,
            data={"rows": "my rows.txt"},
            hyperparameters=given,
            env={"NOTE": "{params.run}: " + odd},
            metrics={"top1": {"file": "{model_dir}/**/log.csv", "column": "top 1", "take": "max"}},
            resources={"processes_per_node": 2},
        )
        result = trained(backend, training)
        assert (result.history, result.metrics) == ({"top1": [0.25, 0.75, 0.5]}, {"top1": 0.75})
        backend().fetch_model(result.model, tmp_path / "model")
        words = ["a -0.00005", "--note", odd, "--amp", "--size", "3", "32", "last"]
        for rank in "01":
            seen = json.loads((tmp_path / f"model/deep/{rank}.json").read_text())
            assert seen == [words, "rows", given | {"run": "t0"}, f"t0: {odd}", "2"]

    def test_requirements_are_installed_once_and_refused_before_any_job(self, backend, project, tmp_path):
        write_wheel(project / "wheels", "tool", command="fit-with-tool")
        write_project(project / "slow", tmp_path)
        (project / "fit.sh").write_text("python3 -c 'import slow' && fit-with-tool\n")

        def training(*wanted):
            return Training(
                command="bash fit.sh",
                base_dir=project,
                requirements=["--no-index", "-f wheels", *wanted],
                metrics=["loss"],
            )

        for scope in ("first", "second"):
            assert trained(backend, training("tool", "./slow"), scope).metrics == {"loss": 0.25}
        assert (tmp_path / "builds").read_text() == "built\n"
        with pytest.raises(InvalidInput, match=r"(?s)requirements: .*No solution found.*tool>=2"):
            trained(backend, training("tool>=2"))
