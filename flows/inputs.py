"""What a training flow starts from: the user's script and data, or the example and its drawn shapes."""

from pathlib import Path
from typing import Annotated

from prefect.settings import get_current_settings

import prefect_training
from prefect_training.archive.sources import is_remote, normalised, without_secrets
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.config import literal_pattern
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
    from prefect_training.example.shapes import write_archive

    current_run().log.warning(SYNTHETIC)
    archive = get_current_settings().home / "training" / "synthetic-shapes.tar"
    # Written once: a new file would look like changed data to a run that resumes.
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        write_archive(archive)
    return str(archive), SYNTHETIC


def data_to_plan_with(data: str | None, backend: Backend) -> str | None:
    """Where jobs unpack their own data, its size and place decide the request, so a dry run looks at it."""
    if data and backend.unpacks_in_job and (data.startswith("s3://") or not is_remote(data)):
        return normalised(data)[0]
    return None


def leaving_out(training: Training, *locations: str | Path | None) -> Training:
    """The training, with a data archive or an output folder kept out of its source snapshot."""
    source = training.source_folder().resolve()
    paths = [Path(location).expanduser().resolve() for location in locations if location]
    inside = [path.relative_to(source).as_posix() for path in paths if source in path.parents]
    return training.model_copy(
        update={"exclude": (*training.exclude, *(f"/{literal_pattern(p)}" for p in inside))}
    )
