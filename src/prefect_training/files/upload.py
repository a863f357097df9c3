"""Data that only the worker has: which of its files are sent, and what they hold."""

import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from prefect_training.errors import InvalidInput
from prefect_training.files.ignoring import LITTER, never_travels
from prefect_training.files.walk import Entry, Skip, files_below

_HASHING_THREADS = 8
_NAMED = 5


class SeenFile(NamedTuple):
    """A file on the worker, as it was when it was looked at."""

    name: str
    path: Path
    size: int
    # The modification and change times.
    version: tuple[int, int]
    mode: int = 0o644


@dataclass(frozen=True)
class Upload:
    """A file or folder as it would be sent. No .gitignore applies: those list the very data that is meant."""

    path: str
    # Named as by `walk`.
    files: tuple[SeenFile, ...]
    left_out: tuple[str, ...]

    @classmethod
    def of(cls, location: str, skip: Skip = never_travels) -> Self:
        path, left_out = str(Path(location).expanduser().absolute()), []

        def skip_and_note(entry: Entry) -> bool:
            if skipped := skip(entry):
                left_out.append(entry.name[1:])
            return skipped

        try:
            files = tuple(
                SeenFile(
                    name, Path(path + name), it.st_size, (it.st_mtime_ns, it.st_ctime_ns), it.st_mode & 0o777
                )
                for name, it in files_below(path, skip_and_note)
            )
        except OSError as error:
            raise _unreadable(error) from None
        return cls(path, files, tuple(left_out))

    @property
    def hashes(self) -> dict[str, str]:
        return hashes_of(self.files)

    def hashes_without(self, skip: Skip) -> dict[str, str] | None:
        """What a laxer rule would have sent, if that is more and can be read."""
        if not self.left_out:
            return None
        hashes = self.hashes
        try:
            more = tuple(file for file in self.of(self.path, skip).files if file.name not in hashes)
            return hashes | hashes_of(more) if more else None
        except InvalidInput:
            return None

    def warn_of_left_out(self) -> None:
        missed = [name for name in self.left_out if os.path.basename(name) not in LITTER]
        # What is not hidden is the likeliest to be wanted.
        missed.sort(key=lambda name: os.path.basename(name).startswith("."))
        if missed:
            more = f" and {len(missed) - _NAMED} more" if len(missed) > _NAMED else ""
            logging.getLogger("prefect_training").warning(
                f"The upload of {self.path} leaves out {', '.join(missed[:_NAMED])}{more}: secrets, "
                "repositories and environments stay here. To send one, name it as data of its own."
            )


@lru_cache(maxsize=16)
def hashes_of(files: tuple[SeenFile, ...]) -> dict[str, str]:
    """Remembered while the files stay as they are, since several tasks of a flow ask."""
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return dict(zip((file.name for file in files), pool.map(_sha256, files), strict=True))


def _sha256(file: SeenFile) -> str:
    try:
        with open(file.path, "rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> InvalidInput:
    return InvalidInput(f"data: cannot read {error.filename} ({error.strerror}). Check its permissions.")
