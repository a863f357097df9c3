"""Tasks that bring data to the compute: unpack it, all or nothing, and check it."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prefect.settings import get_current_settings

from prefect_training.archive import Limits, Progress, Unpacked, progress
from prefect_training.archive.sources import as_list, is_archive_name, is_in_parts, is_remote
from prefect_training.archive.unpack import DEFAULT_LIMITS, download
from prefect_training.blocks.compute import Compute
from prefect_training.blocks.local import LocalMachine
from prefect_training.coco.check import Findings
from prefect_training.coco.dataset import CocoDataset
from prefect_training.coco.forecast import beyond_jobs
from prefect_training.coco.job import DataRequest
from prefect_training.coco.placement import answer_in_job, make_request
from prefect_training.errors import InvalidInput
from prefect_training.files.location import relative_path_of, resolved
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.disk import make_ignored_folder
from prefect_training.jobs.identity import digest
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.run import Run
from prefect_training.tasks.artifacts import ProgressBar, show_report
from prefect_training.tasks.defining import training_task
from prefect_training.tasks.runs import current_run
from prefect_training.training.description import Training

Locations = str | Path | Sequence[str | Path]


@training_task("unarchive")
def unarchive(
    sources: Locations,
    destination: str | Path | None = None,
    *,
    compute: Compute | None = None,
    sha256: str | Mapping[str, str] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    metadata_encoding: str | None = None,
    resources: Resources | None = None,
    key: str | None = None,
) -> Unpacked:
    """Unpack archives into one folder on the compute, all or nothing. A repeat mends it or returns at once.

    `sources` are archives, folders of archives, `s3://` or `https://` URIs, `coco2017` or `coco2017-val`.
    `destination` is by default a stable folder in the compute's work folder. The work runs as a job if the
    worker cannot see the compute's files, or if `resources` is given. `metadata_encoding`, such as `gbk`, is
    for a zip whose names are not UTF-8.

    Example:
        ```python
        from prefect_training.tasks import unarchive

        print(unarchive("coco.tar", "data").path)
        ```
    """
    compute = compute or LocalMachine()
    backend, run = compute.backend(), current_run(key, compute)
    if backend.unpacks_in_job:
        raise InvalidInput(
            f"{backend.label} keeps no folder between jobs, so each job unpacks its own data. "
            "Pass the archive as the training's data, or leave compute out to unpack on the worker."
        )
    request = plan_request(backend, sources, destination, sha256, limits)
    found = answer(request._replace(metadata_encoding=metadata_encoding), backend, run, resources)
    result = Unpacked(**found)._replace(path=Path(found["path"]), warnings=tuple(found["warnings"]))
    for warning in result.warnings:
        run.log.warning(warning)
    run.log.info(str(result))
    return result


@training_task("prepare COCO")
def prepare_coco(
    data: Locations,
    destination: str | Path | None = None,
    *,
    compute: Compute | None = None,
    deep: bool = False,
    sha256: str | Mapping[str, str] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    metadata_encoding: str | None = None,
    resources: Resources | None = None,
    output: str | Path | None = None,
    key: str | None = None,
) -> CocoDataset:
    """Unpack a COCO data set as `unarchive` does, check it, and show it on the run's page.

    A folder that is already unpacked is checked in place and never written to. `deep` decodes every image.
    `output` is a folder on the worker for `report.html`. Raises `InvalidDataset` if the check finds errors.

    Example:
        ```python
        from prefect_training.example.shapes import write_archive
        from prefect_training.tasks import prepare_coco

        dataset = prepare_coco(write_archive("shapes.tar"))
        print(dataset.split("train").image_folder)
        ```
    """
    compute = compute or LocalMachine()
    backend, run = compute.backend(), current_run(key, compute)
    request = plan_request(backend, data, destination, sha256, limits)
    request = request._replace(check=True, deep=deep, metadata_encoding=metadata_encoding)
    if backend.unpacks_in_job:
        return check_and_stage(request, backend, run, output)
    dataset = show_check(Findings.from_json(answer(request, backend, run, resources)), backend, run, output)
    given = as_list(destination or data)
    if not any(map(relative_path_of, given)):
        return dataset
    written = ",".join(relative_path_of(at) or digest(at) for at in given)
    return dataset.model_copy(update={"written": written})


def show_check(report: Findings, backend: Backend, run: Run, output: str | Path | None) -> CocoDataset:
    """Show what a check on the compute found, and then raise its errors."""
    _show(report, backend.files.read([sample["image"] for sample in report.samples]), run, output)
    return CocoDataset.from_report(report)


def with_archives_unpacked(training: Training, compute: Compute, key: str | None) -> Training:
    """A channel that names an archive reaches the script unpacked, as where jobs unpack their own."""
    archives = {name: at for name, at in training.input_locations().items() if is_archive_name(Path(at).name)}
    if not archives or compute.backend().unpacks_in_job:
        return training
    folders = {
        name: resolved(unarchive(at, compute=compute, key=key).path, at) for name, at in archives.items()
    }
    return training.leaving_out(*archives.values()).model_copy(update={"data": training.data | folders})


def plan_request(
    backend: Backend,
    data: Locations,
    destination: str | Path | None,
    sha256: str | Mapping[str, str] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> DataRequest:
    return make_request(backend, data, destination, sha256, limits, get_current_settings().home / "training")


def answer(request: DataRequest, backend: Backend, run: Run, resources: Resources | None) -> dict[str, Any]:
    if resources or not backend.files.shared:
        return answer_in_job(request, backend, run, resources)
    if request.destination.startswith(f"{backend.files.root}/"):
        make_ignored_folder(Path(backend.files.root))
    with shown_progress(run) as report:
        return request.answer(report)


def check_and_stage(
    request: DataRequest, backend: Backend, run: Run, output: str | Path | None
) -> CocoDataset:
    """Each job will unpack its own copy, so the check is made on the worker and the archive is sent whole."""
    if len(request.sources) > 1:
        raise InvalidInput(f"{backend.label} takes its data from one place. Put the archives in one folder.")
    (location,) = request.sources
    if request.metadata_encoding or is_in_parts(location):
        raise beyond_jobs(location)
    if location.startswith("s3://"):
        if request.sha256 or request.deep:
            raise InvalidInput(f"{location} is used as it is, unread. Leave out sha256 and deep.")
        if backend.files.stamp(location) is None:
            raise InvalidInput(f"There is nothing at {location}. Correct the location.")
        warning = f"{location} is used unchecked. To check it, run `prefect-training check-coco` on it."
        run.log.warning(warning)
        return CocoDataset(location=backend.files.stage(location), warnings=(warning,))
    path = Path(location)
    if path.is_file() and path.suffix.lower() != ".json" and not is_archive_name(path.name):
        raise InvalidInput(f"{backend.label} jobs know an archive by its name. End {path} in .tar or .zip.")
    with shown_progress(run) as show_progress:
        if is_remote(location):
            location = download(location, f"{request.destination}-archives", show_progress)
        report = Findings.from_json(request._replace(sources=[location]).answer(show_progress))
    _show(report, [Path(sample["image"]).read_bytes() for sample in report.samples], run, output)
    report.raise_for_errors()
    in_place = not Path(report.root).is_relative_to(Path(request.destination).resolve())
    return CocoDataset.from_report(report, backend.files.stage(report.root if in_place else location))


@contextmanager
def shown_progress(run: Run) -> Iterator[progress.Report]:
    """Shows progress on the run's page, and as a bar on a terminal or else in the log."""
    artifact = ProgressBar()
    with ExitStack() as stack:
        on_page = progress.at_most_every(2, lambda p: artifact.show(p.total and p.done / p.total, str(p)))
        if sys.stderr.isatty():
            nearby = stack.enter_context(progress.shown_on(sys.stderr))
        else:
            nearby = progress.at_most_every(30, lambda p: run.log.info(str(p)))

        def report(now: Progress) -> None:
            run.raise_if_stopping()
            on_page(now)
            nearby(now)

        yield report


def _show(report: Findings, pictures: Sequence[bytes | None], run: Run, output: str | Path | None) -> None:
    from prefect_training.coco.display import build_report

    for split in report.splits:
        counts = ", ".join(f"{name} {split[name]:,}" for name in ("images", "annotations", "categories"))
        run.log.info(f"{split['name']} ({split['kind']}): {counts}")
    for warning in (*report.warnings, *report.notes):
        run.log.warning(warning)
    with TemporaryDirectory() as scratch:
        folder = Path(output or scratch).expanduser()
        page = build_report(report, pictures, folder)
        show_report(page, "coco-data-set")
        if output:
            page.write_html(folder / "report.html")
