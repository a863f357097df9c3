"""Data that only the worker has: which files it is, and its address by content."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from prefect_training.errors import InvalidInput
from prefect_training.jobs.identity import digest

# Other hidden files may be data, as Zarr's are.
_NOT_DATA = {".git", ".env", ".aws", ".ssh", ".netrc", ".unarchive", ".DS_Store", "__pycache__"}
_HASHING_THREADS = 8


class LocalFile(NamedTuple):
    name: str
    path: Path
    size: int
    # The modification and change times.
    version: tuple[int, int]


def local_files(location: str) -> tuple[LocalFile, ...]:
    """A file, or all below a folder with links followed. Empty if there is nothing."""
    path = Path(location).expanduser().absolute()
    try:
        return tuple(_walk(path, "" if path.is_dir() else path.name, frozenset()))
    except OSError as error:
        raise _unreadable(error) from None


def _walk(path: Path, name: str, ancestors: frozenset[Path]) -> Iterator[LocalFile]:
    if path.is_file():
        status = path.stat()
        yield LocalFile(name, path, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))
    elif path.is_dir() and (real := path.resolve()) not in ancestors:
        for child in sorted(os.listdir(path)):
            if child not in _NOT_DATA and not child.startswith(".env."):
                yield from _walk(path / child, f"{name}/{child}".lstrip("/"), ancestors | {real})


@lru_cache(maxsize=8)
def content_id(files: tuple[LocalFile, ...]) -> str:
    """Remembered while the files stay as they are, since several tasks of a flow ask."""
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return digest(dict(zip((file.name for file in files), pool.map(_sha256, files), strict=True)))[:32]


def _sha256(file: LocalFile) -> str:
    try:
        with open(file.path, "rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> InvalidInput:
    return InvalidInput(f"data: cannot read {error.filename} ({error.strerror}). Check its permissions.")
