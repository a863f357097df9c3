"""A deployment enforces the schema behind its form, so that schema must take what the flow takes."""

from importlib import import_module

import pytest
from prefect.utilities.schema_tools import validate

from prefect_training import Job, Resources
from prefect_training.blocks import LocalMachine, SageMaker, SlurmCluster
from prefect_training.flows.hpo import hpo
from prefect_training.flows.inputs import EXAMPLE
from prefect_training.flows.job import job
from prefect_training.jobs.config import read_yaml

SAVED = {"block_document_id": "5f3a0c52-6d0e-4f0b-9a55-0d1c8f6b7e21"}
BLOCKS = [
    LocalMachine(max_jobs=2),
    SlurmCluster(work_dir="/scratch/lab", time_limit="11:00:00"),
    SageMaker(role_arn="arn:aws:iam::123456789012:role/training", output_uri="s3://bucket/training"),
]


def schema_of(flow):
    return flow.parameters.model_dump_for_openapi()


@pytest.mark.parametrize(
    "compute",
    [
        None,
        "slurm-cluster/lab",
        {"$ref": SAVED},
        {"$ref": SAVED["block_document_id"]},
        {"$ref": {"block_document_slug": "sagemaker/lab"}},
        {"slurm-cluster": {"$ref": SAVED}},
        *(block.model_dump(mode="json") for block in BLOCKS),
    ],
)
def test_every_way_to_give_the_compute_fits(compute):
    assert not validate({"compute": compute}, schema_of(hpo))


@pytest.mark.parametrize("compute", [7, {"slurm-cluster": None}])
def test_what_names_no_compute_does_not_fit(compute):
    assert validate({"compute": compute}, schema_of(hpo))


def test_a_search_fits_as_its_file_has_it_and_with_every_blank_spelt_out():
    written = read_yaml(EXAMPLE / "hpo.yaml")
    written["space"]["depth"] = {"low": 1, "high": 4}
    written["training"]["env"] = {"OMP_NUM_THREADS": 1}
    tuning = hpo.validate_parameters({"tuning": written})["tuning"]
    for given in (written, tuning.model_dump(mode="json")):
        assert not validate({"tuning": given}, schema_of(hpo))


def test_a_wrong_type_in_a_job_does_not_fit():
    fields = Job(name="nap", command=["sleep", "1"], resources=Resources(time_limit="2h")).model_dump(
        mode="json"
    )
    assert not validate({"job": fields}, schema_of(job))
    assert validate({"job": fields | {"resources": {"nodes": "many"}}}, schema_of(job))


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.get_block_type_slug())
def test_a_saved_block_fits_the_form_that_edits_it(block):
    assert not validate(block.model_dump(mode="json"), block.model_json_schema())


@pytest.mark.parametrize("name", ["hpo", "train", "job", "coco", "benchmark", "pipeline"])
def test_no_field_is_titled_with_its_name_in_python(name):
    flow = getattr(import_module(f"prefect_training.flows.{name}"), name)
    assert [field for field, form in schema_of(flow)["properties"].items() if form["title"] == field] == []


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.get_block_type_slug())
def test_a_blocks_form_has_no_default_that_could_replace_a_saved_value(block):
    assert [
        name for name, field in block.model_json_schema()["properties"].items() if "default" in field
    ] == []


def test_a_field_that_a_form_sends_as_null_has_its_default():
    assert SlurmCluster(work_dir="/lab", slots=None, setup=None) == SlurmCluster(work_dir="/lab")
