"""Unpack if need be, then check. The work of `prepare_coco` and `prepare_data`, where the data lies."""

from __future__ import annotations

import os
from typing import Any

from prefect_training.archive import unarchive
from prefect_training.archive.destination import keep_records_beside
from prefect_training.archive.formats import is_archive
from prefect_training.archive.sources import (
    OFFICIAL,
    archives_in,
    is_archive_name,
    is_remote,
    normalised,
    without_secrets,
)
from prefect_training.archive.unpack import explained
from prefect_training.coco.check import Findings, check_coco
from prefect_training.coco.layout import find_splits
from prefect_training.coco.recognition import is_coco, is_coco_download, named_as_coco
from prefect_training.errors import InvalidInput, TransientError


def is_unpacked(location: str, destination: str | None = None) -> bool:
    if is_remote(location):
        return False
    if not os.path.isdir(location):
        return location.lower().endswith(".json")
    if not archives_in(location):
        return True
    if destination and os.path.realpath(destination) == os.path.realpath(location):
        return False
    # People leave the zips beside what they unpacked from them.
    splits = find_splits(location)
    waiting = {os.path.basename(path).partition(".")[0] for path in archives_in(location)}
    absent = {split.name for split in splits if not split.images.is_dir()}
    return any(split.images.is_dir() for split in splits) and not absent & waiting


def prepare(data: str | list[str], destination: str, *, deep: bool = False, **unpacking: Any) -> Findings:
    """Check `data` in place if it is a folder of files; else unpack it into `destination` and check that."""
    locations = normalised(data)
    if len(locations) == 1 and is_unpacked(locations[0], destination):
        if unpacking.get("sha256"):
            raise InvalidInput(f"{locations[0]} is not an archive, so it has no SHA-256. Leave sha256 out.")
        return check_coco(locations[0], deep=deep)
    for location in locations:
        if is_unpacked(location) and not (os.path.isdir(location) and archives_in(location)):
            raise InvalidInput(
                f"{location} is not an archive, and only archives can be given several at a time. "
                "Give the one folder that holds the whole data set."
            )
    unpacked = unarchive(locations, destination, **unpacking)
    report = check_coco(unpacked.path, deep=deep)
    report.warnings.extend(unpacked.warnings)
    return report


def is_named_as_packed(uri: str) -> bool:
    return uri in OFFICIAL or is_archive_name(without_secrets(uri).rpartition("/")[2])


def mirror_folder(destination: str) -> str:
    return f"{destination}-files"


def needs_unpacking(path: str, destination: str, check: bool | None) -> bool:
    """What is said to be COCO is unpacked whatever its name."""
    if not os.path.isdir(path):
        return not is_unpacked(path) if check else is_archive(path)
    try:
        if not archives_in(path) or not (check or is_coco_download(path)):
            return False
        return not is_unpacked(path, destination)
    except PermissionError:
        raise InvalidInput(f"{path} cannot be read. Check its permissions.") from None


def prepare_any(location: str, destination: str, check: bool | None, **unpacking: Any) -> dict[str, Any]:
    """Download and unpack data of any kind as need be. With `check` unset, it is checked if it is COCO."""
    warnings: list[str] = []
    if is_remote(location) and not is_named_as_packed(location) and not is_coco_prefix(location):
        from prefect_training.archive.mirror import mirror

        location, warnings = mirror(location, mirror_folder(destination), unpacking["progress"])
    if is_remote(location) or needs_unpacking(location, destination, check):
        # A folder is unpacked only for being COCO's download, so a lack of annotations is a fault.
        check = True if check is None and os.path.isdir(location) else check
        with explained(destination):
            keep_records_beside(destination)
        unpacked = unarchive(location, destination, **unpacking)
        location, warnings = str(unpacked.path), [*warnings, *unpacked.warnings]
    if check or (check is None and is_coco(location)):
        report = check_coco(location)
        report.warnings.extend(warnings)
        return {"location": report.root, "report": report.to_json(), "warnings": []}
    return {"location": location, "report": None, "warnings": warnings}


def is_coco_prefix(uri: str) -> bool:
    """Its archives are then unpacked as they arrive, and no copy of them is kept."""
    from prefect_training.archive.downloads import patiently, s3_object

    if not uri.lower().startswith("s3://"):
        return False
    try:
        archives = patiently(s3_object(uri, None).archives_below)
    except TransientError:
        return False  # A copy that is whole needs no answer.
    return named_as_coco(source.name.rpartition("/")[2] for source in archives)
