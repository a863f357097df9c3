import subprocess
import sys

import pytest

from prefect_training import InvalidInput
from prefect_training.blocks import LocalMachine, SageMaker
from prefect_training.blocks.choice import load_compute
from prefect_training.cli.jobs_command import main as jobs
from prefect_training.jobs.run import Run
from tests.support.aws.server import ROLE
from tests.support.processes import eventually


def block(**fields):
    return SageMaker(**{"role_arn": ROLE, "output_uri": "s3://bucket"} | fields)


def test_importing_the_blocks_loads_nothing_of_aws():
    program = "import sys, prefect_training.blocks; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"boto3", "botocore", "sagemaker", "prefect_aws"} & set(modules)


def test_every_field_has_a_title_and_a_description():
    assert [name for name, f in SageMaker.model_fields.items() if not (f.title and f.description)] == []


def test_ordinary_variations_are_settled():
    settled = block(output_uri=" S3://bucket/a/ ", region="EU-West-1 ", instance_type="G5.2xlarge")
    assert (settled.output_uri, settled.region) == ("s3://bucket/a", "eu-west-1")
    assert settled.instance_type == "ml.g5.2xlarge"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"role_arn": "training"}, "not a role's ARN"),
        ({"output_uri": "/data"}, "not in S3"),
        ({"subnets": ["subnet-1"]}, "both subnets and security_group_ids"),
        ({"max_wait": "1h"}, "only for spot"),
        ({"profile": "a", "credentials": "b"}, "either profile or credentials"),
        ({"credentials": {"aws_access_key_id": "AKIA"}}, "save the AwsCredentials block first"),
        ({"instance": "ml.m5.large"}, "did you mean 'instance_type'"),
    ],
)
def test_fields_that_cannot_work_are_refused(fields, words):
    with pytest.raises(ValueError, match=words):
        block(**fields)


def test_a_profile_signs_the_calls(aws, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = LAB\naws_secret_access_key = x\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    aws.block(profile="lab").backend().files.names(f"s3://{aws.bucket}")
    assert "LAB" in aws.access_keys


def test_no_credentials_at_all_says_what_to_do(aws, search, tune, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(InvalidInput, match=r"Unable to locate credentials\. Sign in"):
        tune(search())


@pytest.mark.usefixtures("prefect_server")
def test_a_saved_block_comes_back_whole_and_uses_its_saved_credentials(aws):
    credentials = pytest.importorskip("prefect_aws").AwsCredentials(
        aws_access_key_id="SAVED", aws_secret_access_key="hunter22"
    )
    credentials.save("lab", overwrite=True)
    saved = aws.block(credentials=credentials, spot=True, max_wait="36h", tags={"a": 1})
    saved.save("whole", overwrite=True)
    loaded = load_compute("sagemaker/whole")
    assert dict(loaded) == dict(saved)
    loaded.backend().files.names(f"s3://{aws.bucket}")
    assert "SAVED" in aws.access_keys
    with pytest.raises(InvalidInput, match="no saved block aws-credentials/absent"):
        aws.block(credentials="absent").backend()


@pytest.mark.usefixtures("prefect_server")
def test_the_jobs_command_lists_and_cancels_a_search_that_was_left_running(aws, search, capsys, caplog):
    class Restarted(Run):
        def raise_if_stopping(self):
            if aws.sagemaker.tuning_jobs:
                raise SystemExit

    aws.sagemaker.play = lambda job: None
    aws.block().save("jobs", overwrite=True)
    with pytest.raises(SystemExit):
        aws.block().run_tuning(search(), Restarted("key"), print)
    ((name, job),) = aws.sagemaker.tuning_jobs.items()
    assert job["HyperParameterTuningJobStatus"] == "InProgress"
    jobs(["list", "--compute", "sagemaker/jobs"])
    assert name in capsys.readouterr().out
    advised = caplog.text.partition("jobs cancel ")[2].partition("`")[0].split()[0]
    jobs(["cancel", advised, "--compute", "sagemaker/jobs"])
    eventually(lambda: job["HyperParameterTuningJobStatus"] == "Stopped")


def test_elsewhere_a_warm_start_is_refused_and_labels_and_early_stopping_are_honoured(
    script, search, tmp_path
):
    laptop = LocalMachine(work_dir=tmp_path / "work")
    with pytest.raises(InvalidInput, match="warm_start is for SageMaker"):
        laptop.plan_tuning(search(warm_start="earlier"), Run("key"))
    training = script(
        "import time",
        "x = json.loads(os.environ['SM_HPS'])['x']",
        "print(f'score={x}'); time.sleep(0 if x == 2 else 500)",
    )
    tuning = search(
        training=training, space={"x": [2, 1]}, strategy="grid", early_stopping=True, labels=["a", 5]
    )
    result = laptop.run_tuning(tuning, Run("key"), lambda result: None)
    assert [trial.state for trial in result.trials] == ["completed", "pruned"]
    assert result.id.startswith("a-5-")
