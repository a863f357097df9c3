"""The task that brings data of any kind to the compute."""

import os
from contextlib import suppress
from pathlib import Path

from prefect_training.archive.formats import is_archive
from prefect_training.archive.mirror import mirror
from prefect_training.archive.sources import is_archive_name, is_remote, without_secrets
from prefect_training.archive.unpack import download
from prefect_training.blocks.compute import Compute
from prefect_training.blocks.local import LocalMachine
from prefect_training.coco.check import Findings, InvalidDataset
from prefect_training.coco.dataset import CocoDataset, Dataset
from prefect_training.coco.forecast import Forecast, forecast
from prefect_training.coco.job import DataRequest
from prefect_training.coco.prepare import is_named_as_packed, mirror_folder, needs_unpacking
from prefect_training.coco.recognition import holds_coco, is_coco
from prefect_training.files.location import resolved
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.run import Run
from prefect_training.tasks import coco
from prefect_training.tasks.defining import training_task
from prefect_training.tasks.runs import current_run


@training_task("prepare the data")
def prepare_data(
    data: str | Path,
    *,
    compute: Compute | None = None,
    check_coco: bool | None = None,
    resources: Resources | None = None,
    output: str | Path | None = None,
    key: str | None = None,
) -> Dataset:
    """Make a folder, a file, an archive or an `s3://` or `https://` address ready for a training's channel.

    An archive is unpacked and an address downloaded, once; anything else is used as it is. COCO is checked as
    by `prepare_coco`, unless `check_coco` is False; if it is True, the data must be COCO. The work runs as a
    job if the worker cannot see the compute's files, or if `resources` is given.

    Example:
        ```python
        from pathlib import Path

        from prefect_training.tasks import prepare_data

        Path("rows.csv").write_text("x,y")
        print(prepare_data("rows.csv").location)
        ```
    """
    compute = compute or LocalMachine()
    backend, run = compute.backend(), current_run(key, compute)
    dataset = _prepare(data, backend, run, check_coco, resources, output)
    return dataset.model_copy(update={"location": _as_written(dataset.location, data, backend)})


def _prepare(
    data: str | Path,
    backend: Backend,
    run: Run,
    check_coco: bool | None,
    resources: Resources | None,
    output: str | Path | None,
) -> Dataset:
    request = _request(data, backend, check_coco)
    if not (planned := forecast(request, backend)).steps:
        return Dataset(location=planned.location)
    try:
        if backend.unpacks_in_job:
            return _upload(request, backend, run, output)
        answer = coco.answer(request, backend, run, resources)
        for warning in answer["warnings"]:
            run.log.warning(warning)
        if answer["report"]:
            return _checked(coco.show_check(Findings.from_json(answer["report"]), backend, run, output))
    except InvalidDataset as error:
        raise InvalidDataset(f"{error}\nTo use the data all the same, pass --no-check-coco.") from None
    run.log.info(f"{without_secrets(os.fspath(data))} is ready at {answer['location']}")
    return Dataset(location=answer["location"])


def plan_data(data: str | Path, backend: Backend, check_coco: bool | None) -> Forecast:
    """What `prepare_data` would do, and where it would leave the data."""
    planned = forecast(_request(data, backend, check_coco), backend)
    return planned._replace(location=_as_written(planned.location, data, backend))


def _as_written(location: str, data: str | Path, backend: Backend) -> str:
    # An address in S3 comes from the content, and so is the same from every checkout.
    return location if backend.unpacks_in_job else resolved(location, data)


def _request(data: str | Path, backend: Backend, check_coco: bool | None) -> DataRequest:
    return coco.plan_request(backend, data, None)._replace(check=check_coco, any_kind=True)


def _checked(dataset: CocoDataset) -> Dataset:
    return Dataset(location=dataset.location, coco=dataset)


def _upload(request: DataRequest, backend: Backend, run: Run, output: str | Path | None) -> Dataset:
    """Each job will unpack its own copy, so only what is to be checked is unpacked on the worker."""
    (location,), check = request.sources, request.check
    if not location.startswith("s3://"):
        location = _on_worker(location, request.destination, run)
        if check is None and is_archive(location):
            check = holds_coco(location)
        elif check is None:
            check = is_coco(location) or needs_unpacking(location, request.destination, None)
    if check:
        request = request._replace(sources=[location], check=True, any_kind=False)
        return _checked(coco.check_and_stage(request, backend, run, output))
    return Dataset(location=backend.files.stage(location))


def _on_worker(location: str, destination: str, run: Run) -> str:
    """Downloaded if need be, and under a name by which jobs know an archive."""
    if is_remote(location):
        with coco.shown_progress(run) as report:
            if is_named_as_packed(location):
                return download(location, f"{destination}-archives", report)
            location, warnings = mirror(location, mirror_folder(destination), report)
        for warning in warnings:
            run.log.warning(warning)
    if not is_archive(location) or is_archive_name(os.path.basename(location)):
        return location
    link = Path(f"{destination}-link", "download.tar")
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(location)
    return str(link)
