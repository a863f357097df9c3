"""Tells COCO from other data, and archives from other files, with Python 3.9's standard library."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from prefect_training.archive import Limits
from prefect_training.archive.formats import open_reader
from prefect_training.archive.members import FILE
from prefect_training.archive.sources import archives_in, is_archive_name
from prefect_training.coco.layout import ends_of, json_files, looks_like_coco
from prefect_training.errors import InvalidInput

OFFICIAL_ARCHIVE = re.compile(r"(annotations_train)?(train|val)201[47]\.")
# Data with a JSON file for each sample would take as long to look through as to train on.
MOST_JSON_FILES = 1000
# A compressed tar has no index, and a folder of them is looked at on every run.
MOST_BYTES_IN_A_FOLDER = 1 << 28


def is_annotation_file(file: Path) -> bool:
    """Stricter than the check, which was told to expect COCO: other data has a captions.json too."""
    if not looks_like_coco(file):
        return False
    if file.parent.name.lower() == "annotations" or file.stem.lower() == "_annotations.coco":
        return True
    return bool(re.search(r'"(images|annotations|categories)"\s*:\s*\[', ends_of(file)))


def is_coco(location: str) -> bool:
    """Whether a folder or a file is COCO as it lies, sound or broken."""
    path = Path(location)
    if path.is_dir():
        return any(map(is_annotation_file, islice(json_files(path), MOST_JSON_FILES)))
    return path.suffix.lower() == ".json" and is_annotation_file(path)


def holds_coco(archive: str, most_bytes: float = float("inf")) -> bool:
    """Whether an archive has an annotation file, as far as it can be read."""
    with suppress(InvalidInput, OSError), open(archive, "rb") as file, TemporaryDirectory() as scratch:
        # Only the ASCII of a name matters here, and Latin-1 decodes any name.
        reader, seen = open_reader(archive, file, Limits(), "latin-1"), 0
        for member in reader.members():
            if seen == MOST_JSON_FILES or (not reader.seekable and reader.position(member) > most_bytes):
                break
            path = PurePosixPath(member.path)
            if member.kind == FILE and path.suffix.lower() == ".json":
                seen += 1
                copy = Path(scratch, "annotations" * (path.parent.name.lower() == "annotations"), path.name)
                copy.parent.mkdir(exist_ok=True)
                with open(copy, "wb") as output:
                    reader.copy(member, output.fileno())
                if is_annotation_file(copy):
                    return True
                copy.unlink()
    return False


def without_shards(archives: Iterable[str]) -> list[str]:
    """Tars whose names differ only in a number are shards, which loaders read as they are."""
    families: dict[str, list[str]] = {}
    for name in archives:
        families.setdefault(re.sub(r"\d+", "", name) if ".tar" in name.lower() else name, []).append(name)
    return [names[0] for names in families.values() if len(names) == 1]


def named_as_coco(names: Iterable[str]) -> bool:
    """Whether what lies directly in a folder has the names of COCO's download."""
    archives = [name for name in names if "/" not in name and is_archive_name(name)]
    return any(map(OFFICIAL_ARCHIVE.match, archives)) or "coco" in " ".join(without_shards(archives)).lower()


def is_coco_download(folder: str) -> bool:
    names = [os.path.basename(path) for path in archives_in(folder)]
    return named_as_coco(names) or any(
        holds_coco(os.path.join(folder, name), MOST_BYTES_IN_A_FOLDER) for name in without_shards(names)
    )
