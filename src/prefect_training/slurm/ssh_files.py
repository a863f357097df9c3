"""The cluster's files, as a worker that does not share them reaches them."""

import os
import posixpath
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

from prefect_training.errors import InvalidInput, TrainingError, TransientError
from prefect_training.files.upload import Upload
from prefect_training.files.walk import listing_of
from prefect_training.jobs.files import PosixFiles, not_shown_yet, through_hiccups
from prefect_training.jobs.identity import digest
from prefect_training.jobs.side_by_side import side_by_side
from prefect_training.slurm.ssh import Connection

_PIECE_BYTES = 1 << 20
_FILES_AT_ONCE = 8
_SYSTEM_ERROR = re.compile(r"\[Errno \d+\] ([^:.]+)")


def _for_each(files: Iterable[Sequence[Any]], transfer: Callable[[str, int, int], None]) -> None:
    """Several at once, or each small file would cost a whole round trip."""
    side_by_side(lambda facts: transfer(facts[0], facts[1], facts[3]), files, _FILES_AT_ONCE)


class SshFiles(PosixFiles):
    """A location means the cluster's if something is there, and else the worker's."""

    shared = False

    def __init__(self, connection: Connection, work_dir: str) -> None:
        self._connection = connection
        self._work_dir = work_dir
        # By owner, the lock's location and the generation of the connection that holds it.
        self._locks: dict[str, tuple[str, int]] = {}
        self._found: dict[str, tuple[str, str | None]] = {}
        self._listings: dict[str, dict[str, str]] = {}

    @cached_property
    def root(self) -> str:  # type: ignore[override]
        if self._work_dir.startswith("/"):
            return posixpath.normpath(self._work_dir)
        return str(self._call("resolve", self._work_dir)[0])

    def read(self, locations: Sequence[str]) -> list[bytes | None]:
        contents = self._call("read", locations) if locations else []
        return [None if content is None else b64decode(content) for content in contents]

    def read_part(self, location: str, offset: int, limit: int) -> bytes:
        return b64decode(self._call("read", [location], offset, limit)[0] or "")

    def publish(self, contents: Mapping[str, bytes], *, private: bool = False) -> list[bytes]:
        encoded = {location: b64encode(content).decode() for location, content in contents.items()}
        with self._writing():
            standing = self._call("publish", encoded, 0o700 if private else 0o666) if contents else []
        if None in standing:
            raise not_shown_yet(list(contents)[standing.index(None)])
        return [
            ours if other is True else b64decode(other)
            for ours, other in zip(contents.values(), standing, strict=True)
        ]

    def names(self, folder: str) -> list[str]:
        return list(self._call("names", folder))

    def extents(self, locations: Sequence[str]) -> list[int]:
        return list(self._call("extents", locations)) if locations else []

    def try_writing(self) -> None:
        with self._writing():
            self._call("try_writing", self.root)

    def file_system(self) -> str:
        return str(self._call("run", ["stat", "-fc", "%T", self.root], "", 60)[1].strip())

    def stamp(self, location: str) -> str | None:
        self._found.pop(location, None)
        at, content = self._find(location)
        if content is None and self._exists(at):
            content, self._listings[location] = self._call("stamp", at)
        return content

    def listing(self, location: str) -> Mapping[str, str]:
        return self._listings.get(location, {})

    def staged_at(self, location: str) -> str:
        return self._find(location)[0]

    def stage(self, location: str) -> str:
        at, content = self._find(location)
        if content is None:
            return at
        source, folder = os.path.abspath(location), posixpath.dirname(at)
        # A scratch purge takes files one by one, so the folder alone proves nothing.
        sent, there = Upload.of(source), {name for name, *_ in self._call("tree", at)}
        if not (missing := [file for file in sent.files if file.name not in there]):
            return at
        # Whoever uploads this content writes the same bytes in the same order, so any can go on from there.
        draft = f"{self.root}/uploads/.{content}"
        copy = f"{draft}/{posixpath.basename(at)}"
        arrived = {name: size for name, size, *_ in self._call("tree", copy)}

        def upload(name: str, size: int, mode: int) -> None:
            with open(source + name, "rb") as file:
                for offset in range(file.seek(arrived.get(name, 0)), size or 1, _PIECE_BYTES):
                    piece = b64encode(file.read(_PIECE_BYTES)).decode()
                    self._call("write", copy + name, offset, piece, mode | 0o600)

        sent.warn_of_left_out()
        with self._writing():
            _for_each([(file.name, file.size, None, file.mode) for file in missing], upload)
            self._call("move_in", draft, folder)
        return at

    def fetch(self, location: str, destination: Path) -> None:
        def download(name: str, size: int, mode: int) -> None:
            if ".." in name.split("/"):
                raise TrainingError(f"{self._connection.host} named a file outside {location}: {name!r}.")
            target = destination / name.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "wb") as file:
                for offset in range(0, size, _PIECE_BYTES):
                    file.write(self.read_part(location + name, offset, _PIECE_BYTES))
            target.chmod(mode & 0o777 | 0o600)

        _for_each([facts for facts in self._call("tree", location) if facts[0]], download)

    def sizes(self, locations: Sequence[str]) -> list[int | None]:
        return list(self._call("sizes", f"{self.root}/jobs", locations))

    def remove(self, locations: Sequence[str]) -> None:
        self._call("remove", f"{self.root}/jobs", locations)

    @contextmanager
    def try_lock(self, location: str) -> Iterator[bool]:
        owner = uuid4().hex
        try:
            yield self._take(location, owner)
        finally:
            if self._locks.pop(owner, None):
                # A connection that is down has given the lock back already.
                with suppress(TransientError):
                    self._connection.call("unlock", owner)

    def _take(self, location: str, owner: str) -> bool:
        with self._writing():
            free = bool(through_hiccups(lambda: self._connection.call("lock", location, owner)))
        if free:
            self._locks[owner] = (location, self._connection.generation)
        return free

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except TrainingError as error:
            # Only the system's own words: a draft's name would make each complaint a new one.
            if isinstance(error, TransientError) or not (cause := _SYSTEM_ERROR.search(str(error))):
                raise
            raise self.write_failure(
                f"to {self.root} on {self._connection.host}", OSError(cause[1])
            ) from None

    def _call(self, operation: str, *arguments: object) -> Any:
        result = through_hiccups(lambda: self._connection.call(operation, *arguments))
        for owner, (location, generation) in list(self._locks.items()):
            if generation != self._connection.generation and not self._take(location, owner):
                raise TransientError(f"The connection dropped, and another process now holds {location}.")
        return result

    def _exists(self, location: str) -> bool:
        return bool(self._call("resolve", location)[1])

    def _address(self, upload: Upload) -> str:
        """Format 1 uploaded every file. Jobs that use such a copy know the data by its address."""
        name = os.path.basename(upload.path)
        if hashes := upload.hashes_without(lambda entry: not entry.status):
            earlier = digest([name, hashes])[:32]
            if self._exists(f"{self.root}/uploads/{earlier}"):
                return earlier
        return digest([name, upload.hashes])[:32]

    def _find(self, location: str) -> tuple[str, str | None]:
        """Where jobs will read this data and, if only the worker has it, a digest of its content."""
        if location not in self._found:
            at, on_cluster = self._call("resolve", location)
            content, source = None, os.path.abspath(location)
            if not on_cluster and os.path.exists(source):
                if not (upload := Upload.of(source)).files:
                    raise InvalidInput(f"{source} holds no files to upload. Check the location.")
                content = self._address(upload)
                self._listings[location] = listing_of(upload.hashes.items())
                at = f"{self.root}/uploads/{content}/{os.path.basename(source)}"
            self._found[location] = (at, content)
        return self._found[location]
