"""The names and the address that data from the worker has in S3."""

import os
from collections.abc import Mapping

from prefect_training.files.upload import SeenFile, Upload, hashes_of
from prefect_training.files.walk import Entry
from prefect_training.jobs.identity import digest

_FORMAT_1 = {".git", ".env", ".aws", ".ssh", ".netrc", ".unarchive", ".DS_Store", "__pycache__"}


def left_out_of_format_1(entry: Entry) -> bool:
    name = os.path.basename(entry.name)
    return name in _FORMAT_1 or name.startswith(".env.")


def _key(upload: Upload, name: str) -> str:
    return name[1:] or os.path.basename(upload.path)


def named(upload: Upload) -> tuple[SeenFile, ...]:
    return tuple(file._replace(name=_key(upload, file.name)) for file in upload.files)


def address_of(upload: Upload, hashes: Mapping[str, str]) -> str:
    return digest({_key(upload, name): sha256 for name, sha256 in hashes.items()})[:32]


def local_files(location: str) -> tuple[SeenFile, ...]:
    """A file, or all below a folder with links followed. Empty if there is nothing."""
    return named(Upload.of(location))


def content_id(files: tuple[SeenFile, ...]) -> str:
    return digest(hashes_of(files))[:32]


LocalFile = SeenFile  # Its released name.
