"""The fields of the SageMaker block. Every worker imports them, so nothing of AWS's is imported here."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StringConstraints, field_validator, model_validator

from prefect_training.jobs.description import Text
from prefect_training.jobs.units import Duration

Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
LowerWord = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, to_lower=True)]

DEFAULT_TIME_LIMIT = timedelta(days=1)


class Settings(BaseModel):
    """An AWS account, and how to train in it."""

    role_arn: Word = Field(title="Role", description="The ARN of the IAM role that the jobs run as.")
    output_uri: Word = Field(
        title="Output location", description="s3://bucket/prefix, for models, uploads and records."
    )
    region: LowerWord | None = Field(
        None, title="Region", description="If unset: boto3's default region, else the output bucket's."
    )
    allowed_regions: list[LowerWord] = Field(
        [], title="Allowed regions", description="Work in any other region is refused. Any if empty."
    )
    profile: Word | None = Field(
        None, title="Profile", description="A profile in the worker's AWS config, in place of the default."
    )
    credentials: Word | None = Field(
        None, title="Credentials block", description="The name of a saved prefect-aws AwsCredentials block."
    )
    instance_type: LowerWord | None = Field(
        None,
        title="Instance type",
        description="Such as ml.g5.2xlarge. If unset, the one recommended for the resources and the data.",
    )
    fallback_instance_types: list[LowerWord] = Field(
        [], title="Fallback instance types", description="Tried in turn when AWS has no instance to spare."
    )
    hourly_price: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        title="Hourly price",
        description="The earlier name of Price per hour, which wins if both are set.",
    )
    image: Word | None = Field(
        None,
        title="Image",
        description="An ECR image with the sagemaker-training toolkit. AWS's PyTorch image if unset.",
    )
    pytorch_version: Word | None = Field(
        None,
        title="PyTorch version",
        description="Of AWS's image, such as 2.8. The newest that the SageMaker SDK knows if unset.",
    )
    dockerfile: Text | None = Field(
        None, title="Dockerfile", description="The image's Dockerfile on the worker, to check its base."
    )
    base_image: Word | None = Field(
        None,
        title="Expected base image",
        description="What the Dockerfile must be built on, such as pytorch-training:2.*.",
    )
    build_args: dict[str, Text] = Field(
        {}, title="Build arguments", description="The --build-arg values that the Dockerfile is built with."
    )
    spot: bool = Field(
        False, title="Spot", description="Use spot instances, resuming from checkpoints when interrupted."
    )
    max_wait: Duration | None = Field(
        None,
        title="Longest spot wait",
        description="For a spot job's waiting and running together. Twice its time limit if unset.",
    )
    keep_alive_seconds: int = Field(
        120,
        ge=0,
        le=3600,
        title="Warm pool seconds",
        description="How long a trial's instances wait, billed, for the next. 0 for no warm pools.",
    )
    input_mode: Literal["File", "FastFile"] = Field(
        "File", title="Input mode", description="FastFile streams folders from S3 and does not copy them."
    )
    volume_size_gb: int | None = Field(
        None, ge=1, title="Volume size", description="Each instance's disk in GB. Fits the data if unset."
    )
    subnets: list[Word] = Field([], title="Subnets", description="To run the jobs in your VPC.")
    security_group_ids: list[Word] = Field([], title="Security groups", description="For jobs in your VPC.")
    network_isolation: bool = Field(
        False, title="Network isolation", description="Let the containers make no outbound calls."
    )
    kms_key_id: Word | None = Field(
        None, title="KMS key", description="Encrypts models and all that is uploaded to the output location."
    )
    volume_kms_key_id: Word | None = Field(
        None, title="Volume KMS key", description="Encrypts the volumes of instances with no local disk."
    )
    tags: dict[str, Text] = Field({}, title="Tags", description="Put on every job.")
    request_fields: dict[str, Any] = Field(
        {}, title="Further request fields", description="More fields of CreateTrainingJob, by AWS's names."
    )
    model_package_group: Word | None = Field(
        None, title="Model package group", description="Where a search registers its best model."
    )
    inference_image: Word | None = Field(
        None, title="Inference image", description="For a registered model. Its training image if unset."
    )
    poll_interval: Duration | None = Field(
        None, title="Poll interval", description="Between looks at a running job. 10s if unset."
    )

    @field_validator("role_arn")
    @classmethod
    def _names_a_role(cls, arn: str) -> str:
        if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/\S+", arn):
            raise ValueError(f"{arn!r} is not a role's ARN; write arn:aws:iam::ACCOUNT:role/NAME")
        return arn

    @field_validator("output_uri")
    @classmethod
    def _is_in_s3(cls, uri: str) -> str:
        if not re.fullmatch(r"(?i:s3)://[\w.-]{3,255}(/.*)?", uri):
            raise ValueError(f"{uri!r} is not in S3; write s3://BUCKET/PREFIX")
        return "s3" + uri[2:].rstrip("/")

    @field_validator("instance_type")
    @classmethod
    def _with_prefix(cls, name: str | None) -> str | None:
        return name and f"ml.{name.removeprefix('ml.')}"

    @field_validator("fallback_instance_types")
    @classmethod
    def _each_with_prefix(cls, names: list[str]) -> list[str]:
        return [f"ml.{name.removeprefix('ml.')}" for name in names]

    @field_validator("credentials", mode="before")
    @classmethod
    def _by_name(cls, given: object) -> object:
        """A saved block stands for its name, so that its secrets are never copied into this one."""
        name = given if given is None or isinstance(given, str) else getattr(given, "_block_document_name", 0)
        if given is not None and not isinstance(name, str):
            raise ValueError("save the AwsCredentials block first, and give its name")
        return name.strip().removeprefix("aws-credentials/") if isinstance(name, str) else None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        faults = {
            "give either profile or credentials": self.profile and self.credentials,
            "give either image or pytorch_version": self.image and self.pytorch_version,
            "give dockerfile and base_image together": bool(self.dockerfile) != bool(self.base_image),
            "dockerfile describes a custom image; set image too": self.dockerfile and not self.image,
            "hourly_price is one instance type's; set instance_type too": (
                self.hourly_price is not None and not self.instance_type
            ),
            "inference_image is for a registered model; set model_package_group too": (
                self.inference_image and not self.model_package_group
            ),
            "max_wait is only for spot jobs; set spot or remove it": self.max_wait and not self.spot,
            "a VPC needs both subnets and security_group_ids": (
                bool(self.subnets) != bool(self.security_group_ids)
            ),
        }
        for advice, at_fault in faults.items():
            if at_fault:
                raise ValueError(advice)
        return self

    @property
    def poll_seconds(self) -> float:
        return self.poll_interval.total_seconds() if self.poll_interval else 10.0

    @property
    def account(self) -> str:
        """A job's role is always in the job's own account."""
        return self.role_arn.split(":")[4]
