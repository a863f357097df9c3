"""Raw requests, and the results and models of tuning jobs that someone else started."""

import io
import json
import os

import pytest
from prefect import flow

from prefect_training import InvalidInput, NoModel, TrainingError, TransientError, TuningFailed
from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run
from prefect_training.tasks import download_best_model, tune
from tests.support.aws.instances import Outcome, packed, save
from tests.support.aws.server import IMAGE, ROLE
from tests.support.manual import fenced, run_as_script
from tests.support.processes import REPOSITORY, eventually

WEIGHTS = {"model.pt": b"weights", "code/serve.py": b"pass"}


@pytest.fixture
def request_(aws):
    """For a built-in algorithm, with numbers as text, as Airflow's templates leave them."""

    def play(job):
        save(aws, job["ModelArtifacts"]["S3ModelArtifacts"], WEIGHTS)
        return Outcome({"validation:rmse": float(job["HyperParameters"]["eta"])})

    aws.sagemaker.play = play
    source = {"S3DataType": "S3Prefix", "S3Uri": aws.put("train.csv").removesuffix(".csv")}
    return {
        "HyperParameterTuningJobName": "xgboost",
        "HyperParameterTuningJobConfig": {
            "Strategy": "Bayesian",
            "HyperParameterTuningJobObjective": {"Type": "Minimize", "MetricName": "validation:rmse"},
            "ResourceLimits": {"MaxNumberOfTrainingJobs": "3", "MaxParallelTrainingJobs": 3},
            "ParameterRanges": {
                "ContinuousParameterRanges": [{"Name": "eta", "MinValue": "0.1", "MaxValue": 0.5}],
                "CategoricalParameterRanges": [{"Name": "booster", "Values": ["gbtree", "dart"]}],
            },
        },
        "TrainingJobDefinition": {
            "AlgorithmSpecification": {"TrainingImage": IMAGE, "TrainingInputMode": "File"},
            "InputDataConfig": [{"ChannelName": "train", "DataSource": {"S3DataSource": source}}],
            "OutputDataConfig": {"S3OutputPath": f"s3://{aws.bucket}/x/y/"},
            "ResourceConfig": {"InstanceType": "ml.m5.large", "InstanceCount": 1, "VolumeSizeInGB": 5},
            "StoppingCondition": {"MaxRuntimeInSeconds": 600},
        },
        "Tags": [{"Key": "team", "Value": "mine"}],
    }


def start_elsewhere(aws, request):
    config = request["HyperParameterTuningJobConfig"]
    config["ResourceLimits"]["MaxNumberOfTrainingJobs"] = 3
    config["ParameterRanges"]["ContinuousParameterRanges"][0]["MaxValue"] = "0.5"
    request["TrainingJobDefinition"]["RoleArn"] = ROLE
    aws.client.create_hyper_parameter_tuning_job(**request)
    aws.sagemaker.catch_up()
    job = aws.sagemaker.tuning_jobs["xgboost"]
    eventually(lambda: job["HyperParameterTuningJobStatus"] == "Completed")
    return job


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "prefect-training.json")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def download(aws, folder):
    return download_best_model.fn("xgboost", folder, compute=aws.block())


@pytest.mark.usefixtures("prefect_server")
def test_a_raw_request_runs_once_through_the_tasks(aws, request_, tmp_path):
    block = aws.block(tags={"team": "theirs", "cost": "42"})

    @flow
    def twice():
        results = [tune(request_, compute=block) for _ in range(2)]
        return *results, download_best_model(results[0], tmp_path, compute=block)

    result, again, model = twice()
    (job,) = aws.sagemaker.tuning_jobs.values()
    assert result == again
    assert (result.name, result.direction, len(result.ranked)) == ("xgboost", "minimize", 3)
    assert result.id.startswith("xgboost-")
    assert job["TrainingJobDefinition"]["RoleArn"] == ROLE
    assert [tag["Value"] for tag in job["Tags"][:2]] == ["mine", "42"]
    assert contents(model.path) == WEIGHTS


def test_a_faulty_raw_request_is_refused_with_every_fault(aws, request_):
    def refusal():
        with pytest.raises(InvalidInput) as error:
            aws.block().run_tuning(request_, Run("key"), print)
        return str(error.value)

    config, definition = request_["HyperParameterTuningJobConfig"], request_["TrainingJobDefinition"]
    definition["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] += "ing"
    assert "there is nothing at" in refusal()

    config.update(Strategy="Hyperband", TrainingJobEarlyStoppingType="Auto")
    config["ParameterRanges"]["ContinuousParameterRanges"][0].update(MinValue="0", ScalingType="Logarithmic")
    definition.update(StaticHyperParameters={"booster": "dart"})
    definition["StoppingCondition"]["MaxWaitTimeInSeconds"] = 900
    faults = ["Hyperband stops", "eta is logarithmic", "booster is both", "only for spot"]
    assert [fault for fault in faults if fault not in refusal()] == []

    config.update(Strategy="Clever", ResourceLimit=config.pop("ResourceLimits"), ParameterRanges=[])
    faults = ["must be one of Bayesian", "the nearest is ResourceLimits", "lacks ResourceLimits", "not list"]
    assert [fault for fault in faults if fault not in refusal()] == []
    assert aws.keys() == ["train.csv"]
    with pytest.raises(InvalidInput, match="raw tuning request is for SageMaker"):
        LocalMachine().run_tuning(request_, Run("key"), print)


def test_the_model_comes_from_the_address_that_the_service_gives_and_only_once(aws, request_, tmp_path):
    start_elsewhere(aws, request_)
    best = min(aws.sagemaker.trials("xgboost"), key=lambda job: float(job["HyperParameters"]["eta"]))
    address = best["ModelArtifacts"]["S3ModelArtifacts"] = aws.put("x/y/model.tar.gz", packed({"best": b"1"}))
    aws.put("x/y/output.tar.gz", packed({"not the model": b"0"}))

    model = download(aws, tmp_path / "model")
    assert contents(model.path) == {"best": b"1"}
    note = json.loads((model.path / "prefect-training.json").read_text())
    assert (note["job_id"], note["location"]) == (best["TrainingJobName"], address)
    assert note["value"] == note["params"]["eta"] == float(best["HyperParameters"]["eta"])
    assert download(aws, tmp_path / "model") == model
    assert aws.calls.count(f"GET /{aws.bucket}/x/y/model.tar.gz") == 1


def test_uncompressed_output_is_a_prefix(aws, request_, tmp_path):
    request_["TrainingJobDefinition"]["OutputDataConfig"]["CompressionType"] = "NONE"
    start_elsewhere(aws, request_)
    assert contents(download(aws, tmp_path / "model").path) == WEIGHTS


def test_several_definitions_extra_quotes_and_no_search_permission_read_alike(aws, request_):
    job = start_elsewhere(aws, request_)
    usual = aws.block().find_tuning("xgboost")
    config = job["HyperParameterTuningJobConfig"]
    moved = {
        "TuningObjective": config.pop("HyperParameterTuningJobObjective"),
        "HyperParameterRanges": config.pop("ParameterRanges"),
    }
    job["TrainingJobDefinitions"] = [job.pop("TrainingJobDefinition") | moved]
    for trial in aws.sagemaker.trials("xgboost"):
        trial["TunedHyperParameters"]["booster"] = json.dumps(
            json.dumps(trial["TunedHyperParameters"]["booster"])
        )
    aws.refuse("Search", "AccessDeniedException")
    assert aws.block().find_tuning(job["HyperParameterTuningJobArn"]) == usual
    assert {trial.params["booster"] for trial in usual.trials} <= {"gbtree", "dart"}


def test_the_cost_is_given_only_for_the_instance_that_the_price_is_for(aws, request_):
    start_elsewhere(aws, request_)
    assert "Cost" in aws.block(hourly_price=1, instance_type="ml.m5.large").find_tuning("xgboost").usage
    assert "Cost" not in aws.block(hourly_price=1, instance_type="ml.g5.xlarge").find_tuning("xgboost").usage


def test_an_unknown_job_fails_at_once_and_names_the_region(aws, tmp_path):
    aws.calls.clear()
    with pytest.raises(InvalidInput, match="no tuning job 'xgboost' in eu-west-1"):
        download(aws, tmp_path)
    assert [call for call in aws.calls if "/studies/" not in call] == ["DescribeHyperParameterTuningJob"]


def test_no_best_job_and_no_model_are_errors(aws, request_, tmp_path):
    aws.sagemaker.play = lambda job: Outcome({"validation:rmse": 1})
    start_elsewhere(aws, request_)
    with pytest.raises(NoModel):
        download(aws, tmp_path / "model")
    for trial in aws.sagemaker.trials("xgboost"):
        del trial["FinalHyperParameterTuningJobObjectiveMetric"]
    with pytest.raises(TuningFailed, match="no completed trial"):
        download(aws, tmp_path / "model")


def flipped(content):
    """Random bytes are stored as they are, so only gzip's checksum shows this."""
    return content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]


@pytest.mark.parametrize(
    "archive",
    [
        pytest.param(lambda: packed({"model.pt": os.urandom(9000)})[:5000], id="cut short"),
        pytest.param(lambda: flipped(packed({"model.pt": os.urandom(90000)})), id="one bit flipped"),
        pytest.param(lambda: packed({"model.pt": b"1", "../../../../escaped": b"2"}), id="escaping"),
    ],
)
def test_a_bad_archive_leaves_nothing_behind(aws, request_, tmp_path, archive):
    start_elsewhere(aws, request_)
    address = aws.put("x/y/model.tar.gz", archive())
    for trial in aws.sagemaker.trials("xgboost"):
        trial["ModelArtifacts"]["S3ModelArtifacts"] = address
    with pytest.raises(TrainingError, match=address):
        download(aws, tmp_path / "a/b/model")
    assert (contents(tmp_path), os.listdir(tmp_path / "a/b")) == ({}, [])


def test_a_large_model_comes_in_parallel_parts(aws, tmp_path):
    content = os.urandom(1 << 20) * 20
    aws.put("big/model.pt", content)
    aws.block().backend().fetch_model(f"s3://{aws.bucket}/big", tmp_path)
    assert contents(tmp_path) == {"model.pt": content}
    assert aws.calls.count(f"GET /{aws.bucket}/big/model.pt") > 1


def test_a_file_that_differs_from_its_checksum_is_not_accepted(aws, tmp_path):
    aws.put("plain/model.pt")
    backend = aws.block().backend()
    backend.aws.client("s3").meta.events.register(
        "after-call.s3.GetObject", lambda parsed, **_: parsed.update(Body=io.BytesIO(b"dada"))
    )
    with pytest.raises(TransientError, match="checksum differs"):
        backend.fetch_model(f"s3://{aws.bucket}/plain", tmp_path)


@pytest.mark.usefixtures("prefect_server")
def test_the_manuals_examples_run(aws, request_, tmp_path, monkeypatch):
    saving, using = fenced((REPOSITORY / "docs/sagemaker.md").read_text(), "python")
    monkeypatch.chdir(tmp_path)
    run_as_script(saving)
    aws.block().save("research", overwrite=True)
    (tmp_path / "request.json").write_text(json.dumps(request_))
    start_elsewhere(aws, request_)
    run_as_script(using)
    assert contents(tmp_path / "out/model") == WEIGHTS
    assert len(json.loads((tmp_path / "out/result.json").read_text())["trials"]) == 3
