"""Files on a file system that the worker and its jobs share."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from prefect_training.errors import InvalidInput, TrainingError, TransientError
from prefect_training.jobs.claims import create_whole
from prefect_training.jobs.files import PASSING_ERRORS, PosixFiles

_IGNORE_ALL = b"# Written by prefect-training.\n*\n"


def make_ignored_folder(folder: Path) -> None:
    """Create a folder that git and source snapshots leave out. One that holds anything is left as it is."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            (folder / ".gitignore").write_bytes(_IGNORE_ALL)
    except OSError as error:
        raise InvalidInput(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None


def _read(location: str, offset: int = 0, limit: int = -1) -> bytes | None:
    try:
        with open(location, "rb") as file:
            if offset:
                file.seek(offset if offset > 0 else max(0, os.fstat(file.fileno()).st_size + offset))
            return file.read(limit)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno in PASSING_ERRORS:
            raise TransientError(f"Cannot read {location}: {error.strerror}.") from None
        raise


def _listing(path: str, name: str, ancestors: frozenset[int]) -> Iterator[str]:
    try:
        status = os.stat(path)
        if not os.path.isdir(path):
            yield f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0"
        elif status.st_ino not in ancestors and not (name and _read(f"{path}/.gitignore") == _IGNORE_ALL):
            # Our own folders, markers, locks and bytecode come and go without the data changing.
            for child in sorted(os.listdir(path)):
                if not child.startswith(".") and child != "__pycache__":
                    yield from _listing(f"{path}/{child}", f"{name}/{child}", ancestors | {status.st_ino})
    except OSError:
        yield f"{name}\0unreadable\0"


class DiskFiles(PosixFiles):
    shared = True

    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))

    def read(self, locations: Sequence[str]) -> list[bytes | None]:
        return [_read(location) for location in locations]

    def publish(self, contents: Mapping[str, bytes], *, private: bool = False) -> list[bytes]:
        make_ignored_folder(Path(self.root))
        standing = []
        for location, content in contents.items():
            try:
                os.makedirs(os.path.dirname(location), exist_ok=True)
                created = create_whole(location, content, 0o700 if private else 0o666)
            except OSError as error:
                raise TrainingError(
                    f"Cannot write {location}: {error.strerror}. "
                    "The work folder needs free space, write permission and hard links."
                ) from None
            standing.append(content if created else Path(location).read_bytes())
        return standing

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def stamp(self, location: str) -> str | None:
        if not os.path.exists(location):
            return None
        listing = hashlib.sha256()
        for entry in _listing(location, "", frozenset()):
            listing.update(os.fsencode(entry))
        return listing.hexdigest()

    def staged_at(self, location: str) -> str:
        return os.path.abspath(location)

    def stage(self, location: str) -> str:
        return self.staged_at(location)

    def fetch(self, location: str, destination: Path) -> None:
        if os.path.isdir(location):
            shutil.copytree(location, destination, dirs_exist_ok=True, ignore_dangling_symlinks=True)

    def read_part(self, location: str, offset: int, limit: int) -> bytes:
        return _read(location, offset, limit) or b""

    @contextmanager
    def try_lock(self, location: str) -> Iterator[bool]:
        self.publish({location: b""})
        with open(location, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                free = True
            except OSError as error:
                # Some cluster file systems are mounted without locks. Records stay safe without them.
                free = error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
            yield free
