"""How the worker reaches the files beside a job: on its own disk, over SSH or in S3."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from prefect_training.errors import InvalidInput

# What NFS and Lustre say during a hiccup.
PASSING_ERRORS = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ESHUTDOWN)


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

    @abstractmethod
    def read_part(self, location: str, offset: int, limit: int) -> bytes:
        """At most `limit` bytes from `offset`, which counts from the end when negative; none if absent."""
