"""The destination folder: its lock, its staging area, and moving finished work into view."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect_training.archive.members import CHUNK
from prefect_training.archive.progress import Progress, Report
from prefect_training.archive.records import FOLDER, Entries, is_as_recorded, read_record
from prefect_training.archive.tree import STATE
from prefect_training.errors import InvalidInput


def remove_tree(folder: str) -> None:
    if os.path.isdir(folder):
        import shutil

        shutil.rmtree(folder)


def keep_records_beside(folder: str) -> None:
    """For a new destination of ours. A loader such as ImageFolder would take the records for a class."""
    root = os.path.realpath(folder)
    if not os.path.isdir(os.path.join(root, STATE)):
        os.makedirs(root + STATE, exist_ok=True)


class Destination:
    """One set of sources in one folder. Other sets may share the folder, each with a record of its own."""

    def __init__(self, root: str, key: str) -> None:
        self.root = root
        self.state = root + STATE if os.path.isdir(root + STATE) else os.path.join(root, STATE)
        self.record = os.path.join(self.state, f"{key}.json")
        self.downloads = os.path.join(self.state, "downloads", key)
        self.staging = os.path.join(self.state, "staging")
        self.staging_label = os.path.join(self.state, "staging-for")
        self.kept_folder = ""
        self.kept: list[str] = []

    @contextmanager
    def locked(self, report: Report) -> Iterator[None]:
        """The system frees the lock when its holder dies, so there is never a stale one to break."""
        os.makedirs(self.root, exist_ok=True)
        os.makedirs(self.state, exist_ok=True)
        with open(os.path.join(self.state, "lock"), "a") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    report(Progress("waiting", 0, 0))
                    time.sleep(0.2)
                except OSError as error:
                    raise InvalidInput(
                        f"The file system of {self.root} cannot lock files ({error.strerror}). "
                        "Choose another destination, or have it mounted with locks (Lustre: -o flock)."
                    ) from None
            yield

    def open_staging(self, label: str) -> None:
        """Keep what an interrupted run wrote, if it was doing the very same work."""
        with suppress(FileNotFoundError), open(self.staging_label) as file:
            if file.read() == label and os.path.isdir(self.staging):
                return
        self.clear_staging()
        os.mkdir(self.staging)
        with open(self.staging_label, "w") as file:
            file.write(label)

    def forbid_resuming(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.staging_label)

    def clear_staging(self) -> None:
        self.forbid_resuming()
        with suppress(OSError):
            os.rmdir(self.staging)
        remove_tree(self.staging)

    def publish(self, earlier: Entries, folder: str = "") -> None:
        """Rename the staged tree into place: whole folders where they are new, else file by file."""
        for name in os.listdir(os.path.join(self.staging, folder)):
            path = os.path.join(folder, name)
            new, target = os.path.join(self.staging, path), os.path.join(self.root, path)
            try:
                found = os.lstat(target)
            except FileNotFoundError:
                os.rename(new, target)
                continue
            staged = os.lstat(new)
            if stat.S_ISDIR(found.st_mode) and stat.S_ISDIR(staged.st_mode):
                self.publish(earlier, path)
                continue
            ours = path in earlier and is_as_recorded(found, earlier[path])
            if stat.S_ISDIR(found.st_mode) or not (ours or adds_nothing(target, found, new, staged)):
                self.keep(path)
            elif stat.S_ISDIR(staged.st_mode):
                os.unlink(target)
            os.rename(new, target)

    def keep(self, path: str) -> None:
        """Move aside something of the user's that is in a member's way."""
        if not self.kept_folder:
            import tempfile

            os.makedirs(parent := os.path.join(self.state, "replaced"), exist_ok=True)
            self.kept_folder = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-"), dir=parent)
        kept = os.path.join(self.kept_folder, path)
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        os.rename(os.path.join(self.root, path), kept)
        self.kept.append(path)

    def remove_dropped(self, earlier: Entries, entries: Entries) -> None:
        """Remove what only the archive's earlier version had, unless someone changed it or shares it."""
        dropped = earlier.keys() - entries.keys()
        if not dropped:
            return
        for name in os.listdir(self.state):
            path = os.path.join(self.state, name)
            if name.endswith(".json") and path != self.record and (other := read_record(path)):
                dropped -= other.entries.keys()
        for path in sorted(dropped, reverse=True):
            target = os.path.join(self.root, path)
            parent = os.path.dirname(target)
            try:
                if os.path.realpath(parent) == parent and is_as_recorded(os.lstat(target), earlier[path]):
                    (os.rmdir if earlier[path][0] == FOLDER else os.unlink)(target)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY):
                    raise

    def restore_folders(self, entries: Entries) -> None:
        """Moving files into a folder changed its time. Mending also brings back empty folders here."""
        for path, (kind, _, mtime_ns) in entries.items():
            if kind == FOLDER:
                target = os.path.join(self.root, path)
                if not os.path.lexists(target):
                    os.mkdir(target)
                with suppress(PermissionError):  # It may be a colleague's.
                    os.utime(target, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def adds_nothing(old: str, found: os.stat_result, new: str, staged: os.stat_result) -> bool:
    """Whether `old` is `new`, or a half-written start of it."""
    if stat.S_ISLNK(found.st_mode) and stat.S_ISLNK(staged.st_mode):
        return os.readlink(old) == os.readlink(new)
    if not (stat.S_ISREG(found.st_mode) and stat.S_ISREG(staged.st_mode) and os.access(old, os.R_OK)):
        return False
    with open(old, "rb") as old_file, open(new, "rb") as new_file:
        while data := old_file.read(CHUNK):
            if data != new_file.read(len(data)):
                return False
    return True
