"""How the worker reaches the files beside a job: on its own disk, over SSH or in S3."""

import errno
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from prefect_training.errors import InvalidInput, TrainingError, TransientError

T = TypeVar("T")

# What NFS and Lustre say during a hiccup.
PASSING_ERRORS = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ESHUTDOWN)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_PAUSES = (0.0, 0.05, 0.2)
# Where in its destination a `fetch` that is cut short may leave what the next can carry on from.
UNFINISHED = ".prefect-training-unfinished"


class Unwritable(TransientError):
    """The work folder is full, over its quota or read-only, and jobs may be under way."""


def names_one_of(numbers: Sequence[int], error: Exception) -> bool:
    """By its words, as an error from a login node has nothing else."""
    return any(os.strerror(number) in str(error) for number in numbers)


def through_hiccups(call: Callable[[], T]) -> T:
    """A stale handle is gone once the file is opened anew, so a few quick tries come before any waiting."""
    for pause in _PAUSES:
        try:
            return call()
        except (OSError, TransientError) as error:
            if not names_one_of(PASSING_ERRORS, error):
                raise
        time.sleep(pause)
    return call()


def not_shown_yet(location: str) -> TransientError:
    """For a file that is in the way of a new one, while a cache still says that there is none."""
    return TransientError(f"{location} was written from another machine, and this one does not see it yet.")


class Files(ABC):
    """Locations are absolute. Methods take many at once, since each call may cross a network; one that
    could not get through raises `TransientError`."""

    # The work folder, under which everything of ours lies.
    root: str
    # Whether the worker and the jobs see the same file system.
    shared: bool

    @abstractmethod
    def read(self, locations: Sequence[str]) -> list[bytes | None]:
        """Each file whole, or None where there is none."""

    @abstractmethod
    def publish(self, contents: Mapping[str, bytes], *, private: bool = False) -> list[bytes]:
        """Create each file that is absent, whole or not at all, and return what now stands at each."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What lies directly in a folder, sorted; nothing if there is no such folder."""

    @abstractmethod
    def stamp(self, location: str) -> str | None:
        """A digest that changes when the data at a location does, or None if nothing is there."""

    def listing(self, location: str) -> Mapping[str, str]:
        """A version for each file that `stamp` last saw there, to name what changed. Empty if unknown."""
        return {}

    @abstractmethod
    def staged_at(self, location: str) -> str:
        """Where jobs find this data once it is staged. What only the worker has is addressed by content."""

    @abstractmethod
    def stage(self, location: str) -> str:
        """Upload this data unless the compute has it already, and return `staged_at`."""

    @abstractmethod
    def fetch(self, location: str, destination: Path) -> None:
        """Copy what the folder at a location holds into a folder on the worker."""

    def sizes(self, locations: Sequence[str]) -> list[int | None]:
        """The bytes that `remove` would free at each location, or None where it would remove nothing."""
        raise self._cannot_delete()

    def remove(self, locations: Sequence[str]) -> None:
        """Delete each file or folder that lies directly in a job's folder, and no other. Follows no link."""
        raise self._cannot_delete()

    def _cannot_delete(self) -> InvalidInput:
        return InvalidInput(
            f"Nothing can be deleted in {self.root} from here. "
            "Use that storage's own tools, such as a lifecycle rule in S3."
        )

    def try_lock(self, location: str) -> AbstractContextManager[bool]:
        """Whether the lock was free. If so, it is held until the block ends or the process dies.

        Where there are no locks it is always free, and the write-once records alone keep jobs from doubling.
        """
        return nullcontext(True)


class PosixFiles(Files):
    """A real file system, which also has growing logs."""

    # Once set, a folder that takes no writes is waited for. Until then it is refused.
    has_jobs = False

    @abstractmethod
    def read_part(self, location: str, offset: int, limit: int) -> bytes:
        """At most `limit` bytes from `offset`, which counts from the end when negative; none if absent."""

    def extents(self, locations: Sequence[str]) -> list[int]:
        """The bytes of each file, or the number of names in each folder. 0 where there is nothing."""
        return [len(self.names(at) or self.read([at])[0] or b"") for at in locations]

    def file_system(self) -> str:
        """The work folder's kind, as `stat -f` names it; empty if unknown."""
        return ""

    def try_writing(self) -> None:
        """Write a byte in the work folder and remove it again."""

    def why_full(self) -> str:
        """Empty unless the work folder is full, over its quota or read-only."""
        try:
            self.try_writing()
        except TrainingError as error:
            return str(error) if names_one_of(_FULL, error) else ""
        return ""

    def write_failure(self, where: str, error: Exception) -> TrainingError:
        words = f"Cannot write {where}: {str(getattr(error, 'strerror', None) or error).rstrip('.')}."
        if names_one_of(PASSING_ERRORS, error):
            return TransientError(words)
        if self.has_jobs and names_one_of((*_FULL, errno.EACCES, errno.EPERM), error):
            return Unwritable(
                f"{words} Free some space or quota in {self.root}, or make it writable; no result is lost."
            )
        return TrainingError(
            f"{words} The work folder needs free space, write permission and hard links. "
            f"Mend that in {self.root} and run again, or choose another work_dir."
        )
