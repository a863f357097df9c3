"""What a training flow starts from: the user's script and data, or the example and its drawn shapes."""

from pathlib import Path
from typing import Annotated

from prefect.settings import get_current_settings

import prefect_training
from prefect_training.archive.sources import is_remote, normalised, without_secrets
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.forms import form_field
from prefect_training.tasks.runs import current_run
from prefect_training.training.description import Training

EXAMPLE = Path(prefect_training.__file__).parent / "example"
SYNTHETIC = "The data is synthetic: drawn shapes in COCO's format. Pass --data to use your own."

Data = Annotated[
    str | None,
    form_field(
        title="Data",
        description="A COCO archive, folder or URI. If unset: the training's channels, or drawn shapes.",
    ),
]


def describe_data(data: str | None, training: Training) -> str:
    return ", ".join(map(without_secrets, [data] if data else training.data.values())) or SYNTHETIC


def choose_data(data: str | None, training: Training) -> tuple[str | None, str]:
    """The data set to prepare, if any, and a note for the report."""
    if data or training.data:
        return data, f"Data: {describe_data(data, training)}"
    return drawn_shapes(), SYNTHETIC


def drawn_shapes() -> str:
    from prefect_training.example.shapes import write_archive

    current_run().log.warning(SYNTHETIC)
    archive = get_current_settings().home / "training" / "synthetic-shapes.tar"
    # Written once: a new file would look like changed data to a run that resumes.
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        write_archive(archive)
    return str(archive)


def data_to_plan_with(data: str | None, backend: Backend) -> str | None:
    """What a dry run puts in the main channel, so that a mistyped location is refused. Downloads nothing."""
    if not data or (is_remote(data) and not (backend.unpacks_in_job and data.startswith("s3://"))):
        return None
    location = normalised(data)[0]
    return location if backend.files.shared or backend.unpacks_in_job or Path(location).exists() else data
