"""Channels, fallback instances, quotas and further fields, for any training job."""

import json

import pytest

from prefect_training import InvalidInput
from prefect_training.flows.hpo import hpo
from prefect_training.flows.train import train
from tests.support.contract import execution, run

VPC = {"subnets": ["subnet-1"], "security_group_ids": ["sg-1"]}


def only_job(aws):
    (job,) = aws.sagemaker.training_jobs.values()
    return job


def test_folders_are_streamed_and_file_systems_are_mounted(scripted, script):
    data = {
        "rows": scripted.put("rows/a")[:-2],
        "packed": scripted.put("rows.tar"),
        "home": "efs://fs-0123456789abcdef0",
        "scratch": "fsx://fs-0123456789abcdef1/mount/coco/",
    }
    run(scripted.block(input_mode="FastFile", **VPC).backend, script(data=data))
    rows, packed, *mounted = only_job(scripted)["InputDataConfig"]
    assert (rows["InputMode"], "InputMode" in packed) == ("FastFile", False)
    assert [list(at["DataSource"]["FileSystemDataSource"].values()) for at in mounted] == [
        ["fs-0123456789abcdef0", "EFS", "/", "ro"],
        ["fs-0123456789abcdef1", "FSxLustre", "/mount/coco", "ro"],
    ]


@pytest.mark.parametrize("flow", [hpo, train], ids=["hpo", "train"])
def test_a_flow_leaves_file_systems_as_they_are(flow, aws, search, tmp_path, capsys):
    fields = {"script": None, "command": "python fit.py", "source": tmp_path / "code"}
    tuning = search(fields | {"data": {"home": "efs://fs-0123456789abcdef0/a"}})
    given = {"data": {"scratch": "fsx://fs-0123456789abcdef1/mount/coco"}, "compute": aws.block(**VPC)}
    flow.fn(tuning if flow is hpo else tuning.training, dry_run=True, **given)
    assert capsys.readouterr().out.count('"FileSystemDataSource"') == 2


def test_a_shortage_moves_the_job_to_the_next_type_at_that_type_s_price(scripted, script, caplog):
    scripted.sagemaker.shortages = 2
    scripted.sagemaker.prices = {"ml.m5.xlarge": 360, "ml.c5.xlarge": 720, "ml.m5.2xlarge": 1080}
    block = scripted.block(fallback_instance_types=["c5.xlarge", "ml.m5.2xlarge"])
    (result,) = run(block.backend, script())
    types = [job["ResourceConfig"]["InstanceType"] for job in scripted.sagemaker.training_jobs.values()]
    assert (types, result.cost) == (list(scripted.sagemaker.prices), 3)
    assert "to ask again" not in caplog.text


def test_further_fields_join_the_request(scripted, script):
    further = {"EnableInterContainerTrafficEncryption": True, "OutputDataConfig": {"CompressionType": "NONE"}}
    run(scripted.block(request_fields=further).backend, script())
    job = only_job(scripted)
    assert job["EnableInterContainerTrafficEncryption"]
    assert list(job["OutputDataConfig"]) == ["S3OutputPath", "CompressionType"]


@pytest.mark.parametrize(
    ("fields", "block", "words"),
    [
        ({"data": {"rows": "efs://fs-0123456789abcdef0/a"}}, {}, "Set the block's subnets"),
        ({"data": {"rows": "efs://home/a"}}, VPC, "FileSystemId has 4 characters"),
        ({"resources": {"cpus": 8}}, {"fallback_instance_types": ["m5.large"]}, "ml.m5.large .* has less"),
        ({}, {"request_fields": {"ProfilerConfg": {}}}, "the nearest is ProfilerConfig"),
        ({}, {"request_fields": {"OutputDataConfig": {"CompressionType": "ZIP"}}}, "one of GZIP, NONE"),
        ({}, {"request_fields": {"ResourceConfig": {"InstanceCount": 9}}}, "InstanceCount is set for you"),
        ({}, {"request_fields": {"Environment": {"A": "b"}}}, "Environment is set for you"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(aws, script, fields, block, words):
    with pytest.raises(InvalidInput, match=words):
        run(aws.block(**block).backend, script(**fields))
    assert not aws.keys()


@pytest.mark.parametrize(
    ("quota", "denied", "words"),
    [
        (1, set(), "TOO SMALL: 'ml.m5.xlarge for training job usage' is 1, and this needs 2"),
        (2, set(), "Quota        'ml.m5.xlarge for training job usage' is 2\n"),
        (2, {"ListServiceQuotas"}, "so they are unchecked"),
    ],
)
def test_a_dry_run_looks_at_the_quota(aws, script, quota, denied, words):
    aws.sagemaker.quotas["ml.m5.xlarge for training job usage"], aws.denied = quota, denied
    plan = execution(aws.block().backend).plan(script(resources={"nodes": 2}))
    assert words in plan
    assert json.loads(plan.partition("\n\n")[2])["ResourceConfig"]["InstanceCount"] == 2
