"""Unpack if need be, then check. This is the work of `prepare_coco`, on whichever machine has the data."""

from __future__ import annotations

import os
from typing import Any

from prefect_training.archive import unarchive
from prefect_training.archive.sources import archives_in, is_remote, normalised
from prefect_training.coco.check import Report, check_coco
from prefect_training.coco.layout import find_splits
from prefect_training.errors import InvalidInput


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


def prepare(data: str | list[str], destination: str, *, deep: bool = False, **unpacking: Any) -> Report:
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
