"""Immutable snapshots of source code. Equal files give equal bytes, on any machine and at any time."""

import gzip
import hashlib
import io
import tarfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import prefect_training
from prefect_training.errors import InvalidInput
from prefect_training.files.ignoring import source_files
from prefect_training.files.walk import files_below, is_hidden
from prefect_training.jobs.identity import digest
from prefect_training.jobs.units import megabytes
from prefect_training.jobs.work import Program
from prefect_training.training.metric_files import SNAPSHOT_TIME


@dataclass(frozen=True)
class Bundle:
    """Files held in memory, known by their content."""

    files: Mapping[str, bytes] = field(repr=False)
    executable: frozenset[str] = frozenset()

    def __or__(self, other: "Bundle") -> "Bundle":
        return Bundle({**self.files, **other.files}, self.executable | other.executable)

    def inside(self, folder: str) -> "Bundle":
        files = {f"{folder}/{name}": content for name, content in self.files.items()}
        return Bundle(files, frozenset(f"{folder}/{name}" for name in self.executable))

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}

    @cached_property
    def id(self) -> str:
        return digest([self.digests, sorted(self.executable)])[:32]

    @cached_property
    def archive(self) -> bytes:
        """A .tar.gz."""
        buffer = io.BytesIO()
        with (
            gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=6, mtime=0) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as tar,
        ):
            for name, content in sorted(self.files.items()):
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(content), SNAPSHOT_TIME
                member.mode = 0o755 if name in self.executable else 0o644
                tar.addfile(member, io.BytesIO(content))
        return buffer.getvalue()


@cache
def package_bundle() -> Bundle:
    """This package, so that a job can import `world` and `archive` with nothing installed."""
    package = Path(prefect_training.__file__).parent
    names = [name for name, _ in files_below(str(package), is_hidden) if not name.endswith(".pyc")]
    return Bundle({package.name + name: (package / name[1:]).read_bytes() for name in names})


def source_bundle(program: Program) -> Bundle:
    """A snapshot of the program's source folder; empty if it has none."""
    source = program.source_folder()
    if source is None:
        return Bundle({})
    if not source.is_dir():
        raise InvalidInput(f"source: {source} is not a folder. Name the folder that holds the code.")
    sizes: dict[Path, int] = {}
    room = megabytes(program.max_source_size) << 20
    try:
        for path in source_files(source, program.exclude, program.input_locations().values()):
            sizes[path] = path.stat().st_size
            if (room := room - sizes[path]) < 0:
                raise _too_large(program, source, sizes)
        names = {path: path.relative_to(source).as_posix() for path in sizes}
        return Bundle(
            {name: path.read_bytes() for path, name in names.items()},
            frozenset(name for path, name in names.items() if path.stat().st_mode & 0o100),
        )
    except OSError as error:
        raise InvalidInput(
            f"source: cannot read {error.filename} ({error.strerror}). Add it to .gitignore or to exclude."
        ) from None


def _too_large(program: Program, source: Path, sizes: Mapping[Path, int]) -> InvalidInput:
    totals = Counter[str]()
    for path, size in sizes.items():
        totals[path.relative_to(source).parts[0]] += size
    largest = ", ".join(f"{name} ({size / 2**20:.1f}M)" for name, size in totals.most_common(3))
    return InvalidInput(
        f"source: {source} holds more than {program.max_source_size}; the largest so far: {largest}. "
        "Add data and outputs to .gitignore or to exclude, or raise max_source_size."
    )
