"""Commands and requirements, run by AWS's own training toolkit."""

import json
import os
import subprocess

import pytest

from prefect_training import InvalidInput, Training, Tuning, TuningFailed
from prefect_training.jobs.run import Run
from tests.support.processes import BIN, eventually
from tests.support.training_contract import TrainingContract, trained
from tests.support.wheels import write_wheel


class TestSageMaker(TrainingContract):
    @pytest.fixture
    def backend(self, aws):
        return aws.block().backend


@pytest.fixture
def command(tmp_path):
    def described(script, words="", **fields):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code/fit.py").write_text(f"import sys\n{script}")
        return Training(command=f"python fit.py {words}", base_dir=tmp_path / "code", **fields)

    return described


def search(training, space):
    return Tuning(
        training=training, space=space, strategy="grid", objective="loss", direction="min", max_parallel=2
    )


def test_a_search_fills_in_each_trial_and_ranks_by_the_value_that_is_taken(aws, tune, command, tmp_path):
    write_wheel(tmp_path / "code/wheels", "tool")
    # The toolkit would fail on this file, if it saw it.
    (tmp_path / "code/requirements.txt").write_text("--no-index\nabsent")
    training = command(
        "import tool\nx = int(sys.argv[3].removeprefix('+model.x='))\n"
        "print(f'loss={x}\\nloss={10 - x}\\ntrial={sys.argv[2]}')\nopen(sys.argv[1] + '/weights', 'w')",
        "{model_dir} {trial}",
        arg_style="hydra",
        requirements=["--no-index", "-f wheels", "tool"],
        metrics={"loss": {"take": "min"}, "trial": None},
    )
    tuning = search(training, {"+model.x": [1, 2]})
    assert "python fit.py /opt/ml/model 0 +model.x=1" in aws.block().plan_tuning(tuning, Run("key"))
    assert aws.sagemaker.training_jobs == {}
    result = tune(tuning)
    assert all(t.metrics == {"loss": t.params["+model.x"], "trial": t.number} for t in result.trials)
    assert (result.best.value, len(aws.sagemaker.training_jobs)) == (1, 3)


@pytest.mark.parametrize(
    ("script", "cause"),
    [("raise KeyError('width')", "KeyError: 'width'"), ("print('val_loss=1')", "numbers named val_loss")],
)
def test_a_failed_trial_shows_its_cause(script, cause, tune, command):
    with pytest.raises(TuningFailed, match=f"Trials 0 and 1 failed alike: .*{cause}") as failure:
        tune(search(command(script), {"x": [1, 2]}))
    assert all(cause in trial.cause for trial in failure.value.result.trials)


def test_requirements_are_refused_where_no_job_has_a_network(aws, command):
    with pytest.raises(InvalidInput, match="network_isolation"):
        aws.block(network_isolation=True).backend().check(command("", requirements=["timm"]))


def test_the_repeat_script_starts_the_same_job_and_keeps_no_secret(scripted, command):
    backend = scripted.block().backend
    result = trained(
        backend, command("", hyperparameters={"x": 2, "note": "it's\nEND"}, env={"HUB_TOKEN": "s3cr3t"})
    )
    script = backend().repeat_script(result.job_id, result.model)
    assert "s3cr3t" not in script
    env = os.environ | {"HUB_TOKEN": "mine", "PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-c", script], env=env, check=True)
    first, again = scripted.sagemaker.training_jobs.values()
    assert (again["HyperParameters"], again["Environment"]) == (
        first["HyperParameters"],
        {"HUB_TOKEN": "mine"},
    )
    assert json.loads(again["HyperParameters"]["note"]) == "it's\nEND"
    eventually(lambda: again["TrainingJobStatus"] == "Completed")


def test_a_subclass_of_training_is_a_training_job(scripted, command):
    class Mine(Training):
        pass

    trained(scripted.block().backend, Mine(**dict(command(""))))
    assert (len(scripted.sagemaker.training_jobs), scripted.sagemaker.tuning_jobs) == (1, {})
