"""The shipped flow, with nothing changed but --compute."""

import csv
import json
import subprocess
import sys

import pytest

from prefect_training.blocks import SageMaker
from prefect_training.example.shapes import write_archive
from tests.support.aws.server import ROLE
from tests.support.processes import REPOSITORY

pytestmark = pytest.mark.usefixtures("prefect_server")


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_the_example_goes_from_a_local_archive_to_the_same_files_as_a_local_run(aws, tmp_path):
    write_archive(tmp_path / "coco.tar")
    SageMaker(role_arn=ROLE, output_uri=f"s3://{aws.bucket}", poll_interval="0.5s").save("example")
    flow = [REPOSITORY / "flows/hpo.py", "--data", "coco.tar", "--max-trials", "1"]

    plan = python(*flow, "--compute", "sagemaker/example", "--dry-run", cwd=tmp_path)
    assert "pytorch-training:" in plan
    assert "unpacked on each node" in plan
    assert "24.0 instance-hours" in plan
    assert (aws.keys(), aws.sagemaker.tuning_jobs) == ([], {})

    log = python(*flow, "--output", "cloud", "--compute", "sagemaker/example", cwd=tmp_path)
    python(*flow, "--output", "laptop", cwd=tmp_path)
    cloud, laptop = tmp_path / "cloud", tmp_path / "laptop"
    assert files_in(cloud) == files_in(laptop)
    assert "Billable instance-hours" in log
    columns = [next(csv.reader((f / "trials.csv").read_text().splitlines())) for f in (cloud, laptop)]
    assert sorted(columns[0]) == sorted(columns[1])

    best = json.loads((cloud / "result.json").read_text())["best"]
    example = ["-m", "prefect_training.example.train", "--data", "coco.tar"]
    scored = python(*example, "--evaluate", cloud / "model", cwd=tmp_path)
    assert float(scored.partition("val_accuracy=")[2].split()[0]) == pytest.approx(best["value"], abs=1e-3)
