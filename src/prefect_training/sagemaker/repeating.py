"""A script that starts a finished training job again."""

import json
import shlex

from prefect_training.jobs.secrets import holds_secret, redact
from prefect_training.sagemaker.aws import Aws
from prefect_training.sagemaker.service import training_jobs

_KEPT = (
    *("AlgorithmSpecification", "HyperParameters", "InputDataConfig", "OutputDataConfig", "ResourceConfig"),
    *("RoleArn", "StoppingCondition", "VpcConfig", "EnableNetworkIsolation", "EnableManagedSpotTraining"),
    *("EnableInterContainerTrafficEncryption", "Environment"),
)
# Needs only boto3. The name ends as the trial's did, which is where a job learns its {trial}.
_SCRIPT = """\
#!/usr/bin/env bash
# Starts the training job again, from the same code and data, under a new name.
python3 - {region} {request} {secrets} <<'END'
import json, os, sys, time, boto3
region, request, *secrets = sys.argv[1:]
request = json.loads(request)
request["TrainingJobName"] = f"again{{time.time():.0f}}-" + request["TrainingJobName"][-46:].lstrip("-")
for name in secrets:
    request["Environment"][name] = os.environ.get(name) or sys.exit(f"Export the secret {{name}} first.")
print(boto3.client("sagemaker", region).create_training_job(**request)["TrainingJobArn"])
END
"""


def repeat_script(aws: Aws, job_name: str) -> str:
    """Without the checkpoint address, so that it starts from the beginning."""
    if (job := training_jobs(aws).describe(job_name)) is None:
        return ""
    request = {"TrainingJobName": job_name} | {field: job[field] for field in _KEPT if field in job}
    env = job.get("Environment", {})
    if secrets := [name for name, value in env.items() if holds_secret(name, value)]:
        request["Environment"] = env | dict.fromkeys(secrets, "")
    request["HyperParameters"] = {
        name: value if name.startswith("sagemaker_") else redact(value, env)
        for name, value in job.get("HyperParameters", {}).items()
    }
    if aws.settings.tags:
        request["Tags"] = [{"Key": key, "Value": value} for key, value in aws.settings.tags.items()]
    return _SCRIPT.format(
        region=shlex.quote(aws.region),
        request=shlex.quote(json.dumps(request, indent=1)),
        secrets=shlex.join(secrets),
    )
