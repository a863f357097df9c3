"""Writes the members of archives into a private folder, in parallel.

Nothing can be written through a link: the folder is ours alone, and symbolic links are made last of all.
A file's time is set after its content, so a file with the right size and time needs no second writing.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from prefect_training.archive.members import (
    FILE,
    FOLDER,
    HARD_LINK,
    SPECIAL,
    SYMLINK,
    BadArchive,
    Member,
    Reader,
)
from prefect_training.archive.progress import Progress, Report
from prefect_training.archive.safety import Limits, Room, inside_path, leads_outside, unsafe
from prefect_training.archive.threads import Pool

STATE = ".unarchive"
BATCH_FILES = 64
BATCH_BYTES = 4 << 20
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class MissingTarget(BadArchive):
    """A hard link names a file that was not unpacked before it."""


class Admission:
    """Passes on the members that are wanted, once each is known to be safe and to fit."""

    def __init__(self, limits: Limits, room: Room, only: Collection[str] | None) -> None:
        self.limits, self.room, self.only = limits, room, only
        self.members = self.size = self.needed_files = self.needed_bytes = 0
        self.special: list[str] = []

    def admit(self, reader: Reader) -> Iterator[Member]:
        name, before = reader.name, self.size
        for member in reader.members():
            self.members += 1
            self.size += member.size
            self.limits.check(name, self.members, self.size)
            self.limits.check_expansion(name, self.size - before, reader.size)
            path = inside_path(name, member.path)
            if path != member.path:
                member = Member(path, *member[1:])
            # An archive made from an unpacked folder carries that folder's records.
            if not path or path.partition("/")[0] == STATE:
                continue
            if member.kind == SPECIAL:
                self.special.append(path)
            elif self.only is None or path in self.only:
                self.needed_files += 1
                self.needed_bytes += member.size
                if not reader.seekable:
                    self.check_room(name)
                yield member

    def check_room(self, name: str, more: int = 0) -> None:
        self.room.check(name, self.needed_bytes + more, self.needed_files)


class Tree:
    """The folder being written, and the paths that are taken in it."""

    def __init__(self, root: int, pool: Pool, forbid_resuming: Callable[[], None]) -> None:
        self.root, self.pool, self.forbid_resuming = root, pool, forbid_resuming
        self.kinds = {"": FOLDER}
        self.folders: dict[str, Member] = {}
        self.symlinks: dict[str, tuple[str, Member]] = {}
        self.batch: list[Member] = []

    def add(self, reader: Reader, members: Iterable[Member], report: Callable[[int], None]) -> None:
        start = 0
        for member in members:
            path, kind = member.path, member.kind
            parent = path.rpartition("/")[0]
            if self.kinds.get(parent) != FOLDER:
                self.make_folders(reader.name, parent, path)
            if kind == HARD_LINK and inside_path(reader.name, member.link) == path:
                continue  # GNU tar writes this for a file that was named twice.
            if path in self.kinds and not kind == self.kinds[path] == FOLDER:
                self.replace_earlier(reader, path)
            if kind == FOLDER:
                self.make_folders(reader.name, path, path)
                self.folders[path] = member
                continue
            if kind == SYMLINK:
                self.symlinks[path] = reader.name, member
            elif kind == HARD_LINK:
                kind = self.hard_link(reader, member)
            elif member.size > BATCH_BYTES and not reader.seekable:
                self.write(reader, [member])
                report(reader.position(member))
            else:
                if not self.batch:
                    start = member.offset
                self.batch.append(reader.load(member))
                # What lies between its members counts too: a batch of a compressed tar holds that in memory.
                if len(self.batch) >= BATCH_FILES or abs(member.offset - start) + member.size >= BATCH_BYTES:
                    self.flush(reader)
                    report(reader.position(member))
            self.kinds[path] = kind
        self.flush(reader)

    def flush(self, reader: Reader) -> None:
        if self.batch:
            self.pool.submit(partial(self.write, reader, self.batch))
            self.batch = []

    def make_folders(self, name: str, folder: str, for_path: str) -> None:
        missing = []
        while folder not in self.kinds:
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        if self.kinds[folder] != FOLDER:
            raise unsafe(name, f"{for_path!r} would be written through the {self.kinds[folder]} {folder!r}")
        for folder in reversed(missing):
            with suppress(FileExistsError):
                os.mkdir(folder, dir_fd=self.root)
            self.kinds[folder] = FOLDER

    def replace_earlier(self, reader: Reader, path: str) -> None:
        """The later of two members with one name wins, as with tar."""
        kind = self.kinds.pop(path)
        if kind == FOLDER:
            raise BadArchive(f"{reader.name} has a file {path!r} where there is also a folder. Rename one.")
        if kind == SYMLINK:
            del self.symlinks[path]
            return
        self.flush(reader)
        self.pool.wait()
        self.forbid_resuming()  # Size and time no longer tell which of the two a file is.
        os.unlink(path, dir_fd=self.root)

    def hard_link(self, reader: Reader, member: Member) -> str:
        target = inside_path(reader.name, member.link)
        if target in self.symlinks:
            self.symlinks[member.path] = self.symlinks[target]
            return SYMLINK
        if self.kinds.get(target) != FILE:
            what = f"{member.path!r} links to {member.link!r}, which is not a file in it"
            raise MissingTarget(*unsafe(reader.name, what).args)
        self.flush(reader)
        self.pool.wait()
        link = partial(os.link, target, member.path, src_dir_fd=self.root, dst_dir_fd=self.root)
        try:
            link()
        except FileExistsError:
            os.unlink(member.path, dir_fd=self.root)
            link()
        return FILE

    def write(self, reader: Reader, members: list[Member]) -> None:
        root = self.root
        for member in members:
            mode = member.mode & 0o777 | 0o400
            try:
                output = os.open(member.path, CREATE, mode, dir_fd=root)
            except FileExistsError:
                found = os.lstat(member.path, dir_fd=root)
                if (found.st_size, found.st_mtime_ns) == (member.size, member.mtime_ns):
                    continue
                os.unlink(member.path, dir_fd=root)
                output = os.open(member.path, CREATE, mode, dir_fd=root)
            try:
                reader.copy(member, output)
                os.utime(output, ns=(member.mtime_ns, member.mtime_ns))
            finally:
                os.close(output)

    def finish(self, whole: bool) -> None:
        self.pool.wait()
        targets = {path: member.link for path, (_, member) in self.symlinks.items()}
        for path, (name, member) in self.symlinks.items():
            # A mend sees only some of the links. All were judged together the first time.
            if whole and (not member.link or "\0" in member.link or leads_outside(path, targets)):
                raise unsafe(name, f"the link {path!r} points to {member.link!r}, outside the destination")
        if self.symlinks:
            self.forbid_resuming()
        for path, (_, member) in self.symlinks.items():
            os.symlink(member.link, path, dir_fd=self.root)
            os.utime(path, ns=(member.mtime_ns, member.mtime_ns), dir_fd=self.root, follow_symlinks=False)
        for path, member in self.folders.items():
            # A new folder has what the umask allows. The owner keeps full access, to be able to mend it.
            allowed = os.stat(path, dir_fd=self.root).st_mode
            if allowed & 0o077 & ~member.mode:
                os.chmod(path, allowed & (member.mode | 0o2700) & 0o2777, dir_fd=self.root)
            os.utime(path, ns=(member.mtime_ns, member.mtime_ns), dir_fd=self.root)


def write_tree(
    readers: Sequence[Reader],
    folder: str,
    admission: Admission,
    workers: int,
    report: Report,
    forbid_resuming: Callable[[], None] = lambda: None,
) -> list[str]:
    """Unpack the archives, in order, into `folder`. Returns warnings."""
    # Archives with an index are judged whole before the first byte is written; the others as they are read.
    listings = [list(admission.admit(r)) if r.seekable else admission.admit(r) for r in readers]
    unlisted = sum(reader.size for reader in readers if not reader.seekable) if admission.only is None else 0
    admission.check_room(" with ".join(reader.name for reader in readers), more=unlisted * 9 // 10)

    done, total = 0, sum(reader.size for reader in readers)

    def reached(position: int) -> None:
        report(Progress("unpacking", min(done + position, total - 1), total))

    root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with Pool(workers, spread=all(reader.seekable for reader in readers)) as pool:
            tree = Tree(root, pool, forbid_resuming)
            for reader in readers:
                reached(0)
                tree.add(reader, listings.pop(0), reached)
                done += reader.size
            tree.finish(whole=admission.only is None)
    finally:
        os.close(root)
    report(Progress("unpacking", total, total))
    if admission.special:
        return [f"Left out {len(admission.special):,} devices or pipes, such as {admission.special[0]!r}."]
    return []
