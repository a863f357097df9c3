"""Files on a file system that the worker and its jobs share."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from prefect_training.errors import InvalidInput, TrainingError, TransientError
from prefect_training.files.removal import remove_in_job, size_in_job
from prefect_training.files.walk import MOST_LISTED, Entry, is_hidden, listing_of, walk
from prefect_training.jobs.claims import create_whole
from prefect_training.jobs.files import PASSING_ERRORS, PosixFiles

T = TypeVar("T")

_IGNORE_ALL = b"# Written by prefect-training.\n*\n"
# Data up to this size is also compared by content, since every checkout gives it new times.
_SMALL_BYTES = 16 << 20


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


def _is_no_data(entry: Entry) -> bool:
    return is_hidden(entry) or (entry.is_folder and _is_ours(entry.path))


def _is_ours(folder: str) -> bool:
    with suppress(OSError):
        return _read(f"{folder}/.gitignore") == _IGNORE_ALL
    return False


class DiskFiles(PosixFiles):
    """The worker's own file system."""

    shared = True

    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))
        self._listings: dict[str, dict[str, str]] = {}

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
        stamp, small, room = hashlib.sha256(), list[Entry](), _SMALL_BYTES

        def versions() -> Iterator[tuple[str, str]]:
            nonlocal room
            for entry in walk(location, _is_no_data):
                status = None if entry.error else entry.status
                version = f"{status.st_size}\0{status.st_mtime_ns}" if status else "unreadable"
                stamp.update(os.fsencode(f"{entry.name}\0{version}\0"))
                # A small file costs a block, so that many of them do not count as little.
                if status and entry.is_file and (room := room - max(status.st_size, 4096)) >= 0:
                    small.append(entry)
                yield entry.name, version

        listing = self._listings[location] = listing_of(versions())
        if room >= 0 and len(small) <= MOST_LISTED:
            for entry in small:
                with suppress(OSError):
                    if (name := entry.name[1:]) in listing:
                        listing[name] = hashlib.sha256(Path(entry.path).read_bytes()).hexdigest()
        return stamp.hexdigest()

    def listing(self, location: str) -> Mapping[str, str]:
        return self._listings.get(location, {})

    def staged_at(self, location: str) -> str:
        return os.path.abspath(location)

    def stage(self, location: str) -> str:
        return self.staged_at(location)

    def fetch(self, location: str, destination: Path) -> None:
        if os.path.isdir(location):
            shutil.copytree(location, destination, dirs_exist_ok=True, ignore_dangling_symlinks=True)

    def sizes(self, locations: Sequence[str]) -> list[int | None]:
        return self._in_jobs(size_in_job, locations)

    def remove(self, locations: Sequence[str]) -> None:
        self._in_jobs(remove_in_job, locations)

    def _in_jobs(self, act: Callable[[bytes, bytes], T], locations: Sequence[str]) -> list[T]:
        try:
            return [act(os.fsencode(f"{self.root}/jobs"), os.fsencode(at)) for at in locations]
        except OSError as error:
            raise TrainingError(f"Cannot clean {self.root}: {error}. Check the permissions.") from None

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
