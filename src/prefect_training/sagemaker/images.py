"""The container image that a job runs in."""

import re
from functools import cache

from prefect_training.errors import InvalidInput
from prefect_training.sagemaker.dockerfile import require_base
from prefect_training.sagemaker.settings import Settings


def choose_image(settings: Settings, region: str, instance_type: str) -> str:
    if not settings.image:
        return _pytorch_image(region, instance_type, settings.pytorch_version)
    if (registry := re.search(r"\.dkr\.ecr\.([a-z0-9-]+)\.", settings.image)) and registry[1] != region:
        raise InvalidInput(
            f"image: {settings.image} is in {registry[1]}, and the job would run in {region}. Push it there."
        )
    if settings.dockerfile and settings.base_image:
        require_base(settings.dockerfile, settings.base_image, settings.build_args)
    return settings.image


@cache
def _pytorch_image(region: str, instance_type: str, version: str | None) -> str:
    try:
        # Slow to import. This one function reads the SDK's own tables; it makes no call and no telemetry.
        from sagemaker.core.image_uris import retrieve  # type: ignore[import-untyped]
    except ImportError:
        raise InvalidInput(
            "Looking up AWS's PyTorch image needs the SageMaker SDK. "
            "Run `pip install 'sagemaker-core>=2.27' six`, or set the block's image."
        ) from None
    try:
        return str(
            retrieve("pytorch", region, version=version, instance_type=instance_type, image_scope="training")
        )
    except ValueError as error:
        raise InvalidInput(
            f"The SageMaker SDK knows no PyTorch image for this block; set pytorch_version or image. {error}"
        ) from None
