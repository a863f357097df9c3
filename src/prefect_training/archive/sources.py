"""Turns what the user named into a list of archives."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Union

from prefect_training.archive.members import CHUNK, BadArchive
from prefect_training.archive.naming import ARCHIVE_NAME as ARCHIVE_NAME
from prefect_training.archive.naming import Source as Source
from prefect_training.archive.naming import is_archive_name as is_archive_name
from prefect_training.archive.naming import short_hash as short_hash
from prefect_training.archive.naming import without_secrets as without_secrets
from prefect_training.archive.parts import archives_among, parts_among, parts_beside, with_parts_joined
from prefect_training.archive.progress import Progress, Report
from prefect_training.errors import InvalidInput

Location = Union[str, "os.PathLike[str]"]

# The bucket behind images.cocodataset.org, by the address that has a valid certificate.
COCO = "https://s3.amazonaws.com/images.cocodataset.org"
ANNOTATIONS = f"{COCO}/annotations/annotations_trainval2017.zip"
OFFICIAL = {
    "coco2017": [f"{COCO}/zips/train2017.zip", f"{COCO}/zips/val2017.zip", ANNOTATIONS],
    "coco2017-val": [f"{COCO}/zips/val2017.zip", ANNOTATIONS],
}


class WrongChecksum(BadArchive):
    """Either the archive or the checksum is at fault."""


class LocalFile:
    """An archive on this machine."""

    def __init__(self, path: str) -> None:
        self.name = path

    def version(self) -> list[Any]:
        found = os.stat(self.name)
        # The change time catches a replacement that kept the size and the modification time.
        return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]

    def fetch(self, folder: str, report: Report) -> str:
        return self.name


def archives_in(folder: Location) -> list[str]:
    paths = (os.path.join(folder, name) for name in archives_among(sorted(os.listdir(folder))))
    return [path for path in paths if not os.path.isdir(path)]


def is_in_parts(location: str) -> bool:
    """Whether a local file, or an archive in a local folder, is one of several parts."""
    if os.path.isdir(location):
        return len(parts_among(archives_in(location))) > 1
    return os.path.isfile(location) and len(parts_beside(location)) > 1


def is_remote(location: str) -> bool:
    return location in OFFICIAL or ("://" in location and not location.startswith("file://"))


def as_list(sources: Location | Sequence[Location]) -> list[str]:
    given = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    locations = [os.fspath(source) for source in given]
    if not locations or not all(locations):
        raise InvalidInput(
            "No archive was named. Give a path, a folder of archives, or an s3:// or https:// URI."
        )
    return locations


def normalised(sources: Location | Sequence[Location]) -> list[str]:
    """Absolute paths, URIs and official names."""
    locations = as_list(sources)
    for index, location in enumerate(locations):
        if location.startswith("file://"):
            from urllib.parse import unquote

            locations[index] = os.path.abspath(unquote(location[len("file://") :]))
        elif not is_remote(location):
            locations[index] = os.path.abspath(os.path.expanduser(location))
    return list(dict.fromkeys(locations))


def find_sources(location: str, s3_client: Any = None) -> list[Source]:
    if is_remote(location):
        from prefect_training.archive.downloads import remote_sources

        return [
            source for uri in OFFICIAL.get(location, [location]) for source in remote_sources(uri, s3_client)
        ]
    if os.path.isfile(location):
        return [LocalFile(path) for path in parts_beside(location) or [location]]
    if not os.path.isdir(location):
        problem = "is not a regular file" if os.path.exists(location) else "does not exist"
        raise InvalidInput(
            f"{location} {problem}. Give an archive, a folder of archives, an s3:// or https:// URI, "
            f"or one of {', '.join(OFFICIAL)}."
        )
    if paths := archives_in(location):
        return [LocalFile(path) for path in paths]
    raise InvalidInput(
        f"{location} holds no archive (.zip, .tar, .tar.gz and so on). Name the archive itself."
    )


def whole_sources(locations: Sequence[str], s3_client: Any = None) -> list[Source]:
    return with_parts_joined([source for at in locations for source in find_sources(at, s3_client)])


def expected_digests(sources: Sequence[Source], sha256: str | Mapping[str, str] | None) -> dict[str, str]:
    """The SHA-256 that was asked for, by source name."""
    if sha256 is None:
        return {}
    names = {source.name.rpartition("/")[2]: source.name for source in sources}
    if isinstance(sha256, str):
        if len(sources) > 1:
            raise InvalidInput(
                f"One SHA-256 cannot fit several archives. Give one by name: {', '.join(names)}."
            )
        sha256 = {sources[0].name: sha256}
    digests = {}
    for name, given in sha256.items():
        digest = given.strip().lower().removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise InvalidInput(f"{given!r} is not a SHA-256. Give the 64 hex digits that `sha256sum` prints.")
        if name not in names and name not in names.values():
            raise InvalidInput(f"A SHA-256 is given for {name}, but the archives are {', '.join(names)}.")
        digests[names.get(name, name)] = digest
    return digests


def verify(name: str, path: str, expected: str, report: Report) -> None:
    digest, total = hashlib.sha256(), os.path.getsize(path)
    with open(path, "rb") as file:
        while data := file.read(CHUNK):
            digest.update(data)
            report(Progress("verifying", file.tell(), total))
    if digest.hexdigest() != expected:
        raise WrongChecksum(
            f"{name} has the SHA-256 {digest.hexdigest()}, not {expected}. "
            "Download it again, or correct the checksum."
        )
