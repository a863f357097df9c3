"""Where data will be once it is prepared, told from the worker without writing or downloading anything."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from prefect_training.archive.formats import is_archive, name_may_hide_archive
from prefect_training.archive.mirror import copy_in, file_name, remote_files
from prefect_training.archive.sources import (
    OFFICIAL,
    is_archive_name,
    is_in_parts,
    is_remote,
    without_secrets,
)
from prefect_training.coco.check import root_of
from prefect_training.coco.job import DataRequest
from prefect_training.coco.layout import find_splits
from prefect_training.coco.prepare import is_named_as_packed, mirror_folder, needs_unpacking
from prefect_training.coco.recognition import is_coco, named_as_coco, without_shards
from prefect_training.errors import InvalidInput, TransientError
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.files import Files

# Each is a round trip to the login node. Past this many, a job is the quicker way to look.
_MOST_LISTINGS = 100
_PLAINLY_A_FILE = re.compile(
    r".*\.(jpe?g|png|bmp|webp|tiff?|wav|flac|mp[34]|txt|[ct]sv|jsonl|parquet|np[yz]|pth?|tar|gz)", re.I
)


class Forecast(NamedTuple):
    """Where data will lie, and what must happen before it does."""

    location: str
    # What is to be done first, in words. Empty if the data serves as it is.
    steps: str = ""
    # Whether jobs could not be given the data by its own address.
    copied: bool = False


def forecast(request: DataRequest, backend: Backend) -> Forecast:
    """Refuses a path that neither the worker nor the compute has."""
    (source,), files = request.sources, backend.files
    if is_remote(source) and not re.match("(https?|s3)://", source, re.I) and source not in OFFICIAL:
        scheme = source.partition("://")[0]
        raise InvalidInput(f"{scheme}:// is not supported. Give a path, or an s3:// or https:// URI.")
    if is_remote(source) and not (backend.unpacks_in_job and source.startswith("s3://")):
        return _of_download(request, backend)
    if not (os.path.exists(source) if files.shared else files.stamp(source)):
        raise InvalidInput(f"data: this compute finds nothing at {source}. Correct the location.")
    if source.startswith("s3://"):
        return Forecast(files.staged_at(source), "used unchecked" if request.check else "")
    if backend.unpacks_in_job:
        return _of_upload(request, files)
    if not files.shared and not (os.path.exists(source) and files.staged_at(source) != source):
        return _of_cluster_path(request, files)
    if needs_unpacking(source, request.destination, request.check):
        return _unpacked(request, files)
    if request.check or (request.check is None and is_coco(source)):
        return Forecast(files.staged_at(root_of(source, find_splits(source))), "checked as COCO")
    return Forecast(source)


def _checked(request: DataRequest) -> str:
    return {True: " and checked as COCO", None: " and checked if it is COCO", False: ""}[request.check]


def _resolved(folder: str, files: Files) -> str:
    return os.path.realpath(folder) if files.shared else folder


def _unpacked(request: DataRequest, files: Files, verb: str = "unpacked") -> Forecast:
    return Forecast(_resolved(request.destination, files), verb + _checked(request), copied=True)


def beyond_jobs(location: str) -> InvalidInput:
    return InvalidInput(
        "Jobs on this compute unpack their own data, and neither join parts nor take a metadata_encoding. "
        f"Unpack {without_secrets(location)} with `prefect-training unarchive`, and give that folder."
    )


def _of_upload(request: DataRequest, files: Files) -> Forecast:
    (source,) = request.sources
    if os.path.isfile(source) and is_in_parts(source):
        raise beyond_jobs(source)
    if request.check is not False and os.path.isfile(source) and is_coco(source):
        source = root_of(source, find_splits(source))
    if is_archive(source) and not is_archive_name(os.path.basename(source)):
        return _not_yet_addressed(request, files, "uploaded")
    return Forecast(files.staged_at(source), "uploaded" + _checked(request))


def _not_yet_addressed(request: DataRequest, files: Files, verb: str) -> Forecast:
    name = file_name(request.sources[0]) if is_remote(request.sources[0]) else "download.tar"
    folder = f"{files.root}/data/{os.path.basename(request.destination)}"
    return Forecast(
        f"{folder}/{name}", f"{verb}{_checked(request)}; its content will decide its address", copied=True
    )


def _of_download(request: DataRequest, backend: Backend) -> Forecast:
    (source,), files = request.sources, backend.files
    if backend.unpacks_in_job:
        return _not_yet_addressed(request, files, "downloaded, uploaded")
    if is_named_as_packed(source):
        return _unpacked(request, files, "downloaded, unpacked")
    folder, name = _resolved(mirror_folder(request.destination), files), file_name(source)
    in_s3, steps = source.lower().startswith("s3://"), "downloaded" + _checked(request)
    path = folder if in_s3 and (source.endswith("/") or "." not in name) else f"{folder}/{name}"
    # Over SSH it is the cluster's network and credentials that count.
    if files.shared and in_s3:
        with suppress(TransientError):
            found = remote_files(source)
            if named_as_coco(found):
                return _unpacked(request, files, "downloaded, unpacked")
            path = copy_in(folder, source, found)
    if files.shared and os.path.exists(path):
        packed = needs_unpacking(path, request.destination, request.check)
        return (
            _unpacked(request, files, "downloaded, unpacked")
            if packed
            else Forecast(path, steps, copied=True)
        )
    if path != folder and name_may_hide_archive(name):
        return Forecast(path, f"{steps}; if it is an archive, it is unpacked instead", copied=True)
    return Forecast(path, steps, copied=True)


def _of_cluster_path(request: DataRequest, files: Files) -> Forecast:
    """Only names are cheap to learn. What they leave open, a job finds out."""
    path = files.staged_at(request.sources[0])
    names, name = files.names(path), os.path.basename(path)
    if (named_as_coco(names) and "annotations" not in names) or (not names and is_archive_name(name)):
        return _unpacked(request, files)
    if named_as_coco(names):
        return Forecast(path, "unpacked if need be" + _checked(request))
    if not names and name_may_hide_archive(name):
        return Forecast(path, "unpacked if it is an archive" + _checked(request))
    if request.check or (request.check is None and _may_be_coco(path, names, files)):
        return Forecast(path, _checked(request).removeprefix(" and "))
    return Forecast(path)


def _may_be_coco(path: str, names: list[str], files: Files) -> bool:
    if without_shards(filter(is_archive_name, names)):
        return True
    unseen = [f"{path}/{name}" for name in names] or [path]
    listings = 0
    while unseen:
        if (path := unseen.pop()).lower().endswith(".json") or listings == _MOST_LISTINGS:
            return True
        if not _PLAINLY_A_FILE.fullmatch(path):
            listings += 1
            unseen += [f"{path}/{name}" for name in files.names(path) if not name.startswith(".")]
    return False
