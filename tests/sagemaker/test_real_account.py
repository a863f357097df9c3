"""Against AWS itself, for someone with an account. It costs money; docs/sagemaker.md says how to run it."""

import json
import os
import subprocess
import sys
from uuid import uuid4

import pytest

from prefect_training.blocks import SageMaker
from tests.support.processes import REPOSITORY

ROLE_ARN, OUTPUT_URI = os.environ.get("REAL_ROLE_ARN"), os.environ.get("REAL_OUTPUT_URI")


@pytest.mark.skipif(not (ROLE_ARN and OUTPUT_URI), reason="set REAL_ROLE_ARN and REAL_OUTPUT_URI to use AWS")
@pytest.mark.timeout(2 * 3600)
@pytest.mark.usefixtures("prefect_server")
def test_the_example_runs_and_a_larger_budget_continues_it(tmp_path):
    profile = os.environ.get("REAL_PROFILE", "default")
    SageMaker(role_arn=ROLE_ARN, output_uri=OUTPUT_URI, profile=profile).save("real", overwrite=True)
    # The suite hides ~/.aws from itself, and keeps its own process on loopback.
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env["AWS_EC2_METADATA_DISABLED"] = "true"
    flow = [sys.executable, REPOSITORY / "flows/hpo.py", "--compute", "sagemaker/real", "--key", uuid4().hex]

    def trials(budget):
        subprocess.run([*flow, "--max-trials", str(budget), "--output", tmp_path], env=env, check=True)
        result = json.loads((tmp_path / "result.json").read_text())
        note = json.loads((tmp_path / "model/prefect-training.json").read_text())
        assert note["job_id"] == result["best"]["job_id"]
        assert result["usage"]["Billable instance-hours"] > 0
        return [trial["job_id"] for trial in result["trials"]]

    first, more = trials(1), trials(2)
    assert (len(more), more[:1]) == (2, first)
