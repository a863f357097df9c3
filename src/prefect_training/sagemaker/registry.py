"""Registering a search's best model in SageMaker's Model Registry."""

from prefect_training.jobs.identity import digest
from prefect_training.jobs.records import Record
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.sagemaker.backend import SageMakerBackend
from prefect_training.sagemaker.limits import checked
from prefect_training.sagemaker.service import training_jobs
from prefect_training.tuning.result import TuningResult


class ModelVersion(Record):
    """The version that a model became."""

    arn: str


def require_group(backend: SageMakerBackend) -> None:
    """Before the search, so that a misspelt name costs nothing."""
    if group := backend.aws.settings.model_package_group:
        action = f"find the block's model_package_group {group}"
        backend.aws.sagemaker("describe_model_package_group", action, ModelPackageGroupName=group)


def register_best(backend: SageMakerBackend, result: TuningResult, run: Run) -> None:
    """Once for each model and group: the token covers a lost reply or a crash, and the record any rerun."""
    aws, best = backend.aws, result.best
    if not ((group := aws.settings.model_package_group) and best):
        return
    if not best.model.startswith("s3://"):
        run.log.warning(f"The best model is on {best.compute} and not in S3, so it is not put into {group}.")
        return
    token = digest([group, best.model])[:32]
    location = f"{backend.files.root}/registered/{token}.json"

    def register() -> None:
        if not (done := ModelVersion.read(backend.files, [location])[0]):
            job = training_jobs(aws).describe(best.job_id) or {}
            image = aws.settings.inference_image or job.get("AlgorithmSpecification", {}).get("TrainingImage")
            request = {
                "ModelPackageGroupName": group,
                "ModelPackageDescription": f"{best.job_id}: {result.objective} = {best.value}",
                "InferenceSpecification": {"Containers": [{"Image": image, "ModelDataUrl": best.model}]},
                "ModelApprovalStatus": "PendingManualApproval",
                "ClientToken": token,
            }
            reply = aws.sagemaker(
                "create_model_package",
                f"register the model of {best.job_id}",
                **checked(aws, "CreateModelPackage", request),
            )
            (done,) = ModelVersion.publish(
                backend.files, {location: ModelVersion(arn=reply["ModelPackageArn"])}
            )
        run.log.info(f"The best model is in the Model Registry as {done.arn}.")

    Supervisor(backend, run).insist(register)
