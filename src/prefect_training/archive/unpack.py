"""`unarchive` and `extract`: fetch, stage, publish, record."""

from __future__ import annotations

import codecs
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from prefect_training.archive import records
from prefect_training.archive.destination import Destination, remove_tree
from prefect_training.archive.formats import open_reader
from prefect_training.archive.glance import read_glance, write_glance
from prefect_training.archive.members import UTF8_OR_CP437, BadArchive, CutShort, NeedsOption
from prefect_training.archive.parts import Joined
from prefect_training.archive.progress import Report, readable
from prefect_training.archive.records import Entries, Receipt
from prefect_training.archive.safety import Limits, NoSpace, Room
from prefect_training.archive.sources import (
    Location,
    Source,
    WrongChecksum,
    expected_digests,
    find_sources,
    is_archive_name,
    normalised,
    short_hash,
    verify,
    whole_sources,
)
from prefect_training.archive.threads import default_workers
from prefect_training.archive.tree import Admission, MissingTarget, write_tree
from prefect_training.errors import InvalidInput, TrainingError, TransientError

DEFAULT_LIMITS = Limits()
Action = Literal["unpacked", "mended", "unchanged"]


class Unpacked(NamedTuple):
    """A finished data set: where it is, how many files and bytes it has, and what this call had to do."""

    path: Path
    files: int
    size: int
    action: Action
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        did = "Already unpacked:" if self.action == "unchanged" else f"{self.action.capitalize()}:"
        return f"{did} {self.files:,} file{'s' * (self.files != 1)}, {readable(self.size)}, in {self.path}"


def unarchive(
    sources: Location | Sequence[Location],
    destination: Location,
    *,
    sha256: str | Mapping[str, str] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    workers: int | None = None,
    progress: Report | None = None,
    s3_client: Any = None,
    known_as: Sequence[str] = (),
    metadata_encoding: str | None = None,
    recheck: bool = False,
) -> Unpacked:
    """Make `destination` hold the contents of the archives. Safe to repeat, to kill and to race.

    Args:
        sources: One or several of: an archive, a folder of archives, an `s3://` or `https://` URI,
            `coco2017` and `coco2017-val`. Where two hold the same path, the later one wins.
        destination: A folder, made if need be. Its records are kept in `.unarchive` inside it.
        sha256: The checksum of the only archive, or checksums by file name.
        limits: The most members, bytes and expansion to accept.
        workers: Threads that write files. By default, one for each core this process may use.
        progress: Called often, in the calling thread.
        s3_client: A boto3 client, if the default credentials will not do.
        known_as: The locations that `sources` are copies of. A later copy then replaces this one's files.
        metadata_encoding: The encoding of a zip's names that are not marked as UTF-8, such as `gbk`.
        recheck: Look at every file even if there are over 20,000. Without it, any that is gone or replaced
            is still noticed, but a small one that was written to where it lies may not be.
    """
    root = real_folder(destination)
    report = progress or (lambda _: None)
    with explained(root):
        locations = normalised(sources)
        found = whole_sources(locations, s3_client)
        place = Destination(root, key=short_hash(list(known_as) or locations))
        if root in map(os.path.realpath, locations) and (record := records.read_record(place.record)):
            # The folder of archives is the destination too, so it may hold archives that came out of others.
            found = [
                s for s in found if os.path.relpath(os.path.realpath(s.name), root) not in record.entries
            ]
        digests, encoding = expected_digests(found, sha256), codec_name(metadata_encoding)
        work = Unpacking(found, digests, place, limits, thread_count(workers), report, encoding)
        # Looking first takes no lock and writes nothing, so a finished data set may be read-only.
        if finished := work.already_done(recheck):
            return finished
        with place.locked(report), naming_missing_parts(found):
            return work.already_done(recheck) or work.run()


def extract(
    sources: Location | Sequence[Location],
    folder: Location,
    *,
    limits: Limits = DEFAULT_LIMITS,
    workers: int | None = None,
    progress: Report | None = None,
    metadata_encoding: str | None = None,
) -> Unpacked:
    """Unpack local archives into a new or empty folder, which appears whole and holds nothing of ours."""
    import tempfile

    root, encoding = real_folder(folder), codec_name(metadata_encoding)
    with explained(root), ExitStack() as stack:
        if os.path.exists(root) and os.listdir(root):
            raise InvalidInput(f"{root} is not empty. Choose a new folder.")
        found = whole_sources(normalised(sources))
        stack.enter_context(naming_missing_parts(found))
        parent, name = os.path.split(root)
        os.makedirs(parent, exist_ok=True)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=f".{name}-", dir=parent))
        os.mkdir(staging := os.path.join(scratch, "tree"))
        report = progress or (lambda _: None)
        files = [stack.enter_context(open(source.fetch(scratch, report), "rb")) for source in found]
        readers = [open_reader(source.name, file, limits, encoding) for source, file in zip(found, files)]
        admission = Admission(limits, Room(parent, root), only=None)
        warnings = write_tree(readers, staging, admission, thread_count(workers), report)
        entries = records.scan(staging)
        os.rename(staging, root)
    return summary(root, entries, "unpacked", warnings)


def download(location: str, folder: str, report: Report) -> str:
    """Keep a remote location's archives, packed, in `folder`. Returns the only one, or else the folder."""
    place, paths = Destination(folder, key="kept"), []
    with explained(folder), place.locked(report):
        for source in find_sources(location):
            fetched = source.fetch(place.downloads, report)
            name = source.name.rpartition("/")[2]
            # Folders are searched for archives by name, though the content then decides the format.
            paths.append(path := os.path.join(folder, name if is_archive_name(name) else "download.tar"))
            if not (os.path.exists(path) and os.path.samefile(fetched, path)):
                with suppress(FileNotFoundError):
                    os.unlink(path)
                os.link(fetched, path)
    return paths[0] if len(paths) == 1 else folder


class Unpacking:
    """One call's work, from the sources to the finished folder."""

    def __init__(
        self,
        sources: list[Source],
        digests: dict[str, str],
        place: Destination,
        limits: Limits,
        workers: int,
        report: Report,
        encoding: str | None = None,
    ) -> None:
        self.encoding = encoding
        self.sources, self.digests, self.place = sources, digests, place
        self.limits, self.workers, self.report = limits, workers, report
        self.versions: list[Any] = []
        self.record: Receipt | None = None
        # The paths to mend, or None to unpack everything.
        self.damage: set[str] | None = None

    def already_done(self, recheck: bool) -> Unpacked | None:
        place = self.place
        glance = None if recheck else read_glance(place.root, place.record)
        if glance and (done := self.as_recorded(glance.sample)):
            return done._replace(files=glance.files, size=glance.size)
        self.record = records.read_record(place.record)
        done = self.as_recorded(self.record)
        if done and self.record and not recheck:
            write_glance(place.root, place.record, self.record)
        return done

    def as_recorded(self, record: Receipt | None) -> Unpacked | None:
        root = self.place.root
        verified = record is not None and set(self.digests.values()) <= set(record.verified)
        try:
            self.versions = [[source.name, *source.version()] for source in self.sources]
            if self.encoding:  # Another encoding gives other names.
                self.versions.append(["metadata_encoding", self.encoding])
        except TransientError:
            # Compute nodes often have no way out, and a whole data set needs none.
            if not record or not verified or records.find_damage(root, record.entries):
                raise
            warning = "The source did not answer, so it was not checked for a newer version."
            return summary(root, record.entries, "unchanged", [warning])
        current = record is not None and record.archives == self.versions
        self.damage = records.find_damage(root, record.entries) if record and current else None
        if record and verified and self.damage == set():
            return summary(root, record.entries, "unchanged", [])
        return None

    def run(self) -> Unpacked:
        place, damage = self.place, self.damage
        earlier = self.record.entries if self.record else {}
        verified = set(self.record.verified if self.record and damage is not None else ())
        # A hard link cannot be written without its target.
        only = None if damage and any(earlier[path][0] == records.SHARED_FILE for path in damage) else damage
        paths: list[str] = []
        try:
            with explained(place.root):
                paths = [self.fetch(source) for source in self.sources]
                try:
                    warnings = self.stage(paths, only) if only != set() else []
                except MissingTarget:  # The record cannot know of a link whose target was later replaced.
                    if only is None:
                        raise
                    only, warnings = None, self.stage(paths, None)
                entries = earlier if only is not None else records.scan(place.staging)
                self.protect_archives(paths, entries)
        except (InvalidInput, NoSpace) as error:
            place.clear_staging()
            for source, path in zip(self.sources, paths):
                if is_at_fault(source, error) and os.path.dirname(path) == place.downloads:
                    with suppress(FileNotFoundError):  # It may have been named twice.
                        os.unlink(path)
            raise

        if only != set():
            place.remove_dropped(earlier, entries)
            place.publish(earlier)
            place.restore_folders(entries)
        place.clear_staging()
        verified.update(self.digests.values())
        records.write_record(place.record, record := Receipt(self.versions, sorted(verified), entries))
        write_glance(place.root, place.record, record)
        remove_tree(place.downloads)
        if place.kept:
            warnings.append(
                f"Moved {len(place.kept):,} existing files that differ from the archive's, "
                f"such as {place.kept[0]!r}, to {place.kept_folder}."
            )
        action: Action = "unpacked" if damage is None else "mended" if damage else "unchanged"
        return summary(place.root, entries, action, warnings)

    def fetch(self, source: Source) -> str:
        """A download outlives a wrong checksum, which may be mistyped, but is not trusted a second time."""
        folder = self.place.downloads
        earlier = list(Path(folder).glob("*"))
        path = source.fetch(folder, self.report)
        try:
            if source.name in self.digests:
                verify(source.name, path, self.digests[source.name], self.report)
        except WrongChecksum:
            if Path(path) not in earlier:
                raise
            os.unlink(path)
            return self.fetch(source)
        return path

    def stage(self, paths: list[str], only: set[str] | None) -> list[str]:
        place = self.place
        place.open_staging(f"{records.FORMAT} {short_hash([self.versions, only and sorted(only)])}")
        sizes = [size for _, size, _ in records.scan(place.staging).values()]
        admission = Admission(self.limits, Room(place.staging, place.root, sum(sizes), len(sizes)), only)
        # A mend brings back the names that are on record, also those that would now be refused.
        encoding = self.encoding or (UTF8_OR_CP437 if self.damage else None)
        with ExitStack() as stack:
            files = [stack.enter_context(open(path, "rb")) for path in paths]
            readers = [open_reader(s.name, f, self.limits, encoding) for s, f in zip(self.sources, files)]
            warnings = write_tree(
                readers, place.staging, admission, self.workers, self.report, place.forbid_resuming
            )
        for source, (_, *version) in zip(self.sources, self.versions):
            if source.version() != version:
                raise TransientError(f"{source.name} changed while it was being unpacked. Run it again.")
        return warnings

    def protect_archives(self, paths: list[str], entries: Entries) -> None:
        for path in paths:
            if os.path.relpath(os.path.realpath(path), self.place.root) in entries:
                raise InvalidInput(
                    f"Unpacking would replace the archive {path} itself. Choose another destination."
                )


def is_at_fault(source: Source, error: Exception) -> bool:
    is_broken = isinstance(error, BadArchive) and not isinstance(error, NeedsOption)
    return is_broken and str(error).startswith(f"{source.name} ")


@contextmanager
def naming_missing_parts(sources: list[Source]) -> Iterator[None]:
    try:
        yield
    except BadArchive as error:
        for source in sources:
            if isinstance(source, Joined) and is_at_fault(source, error):
                raise type(error)(f"{error} {source.explain(error)}") from None
            name = os.path.basename(source.name)
            has_odd_name = "part" in name.lower() or not is_archive_name(name)
            if isinstance(error, CutShort) and has_odd_name and is_at_fault(source, error):
                raise CutShort(f"{error} If it was split, first join the parts with `cat`.") from None
        raise


def codec_name(encoding: str | None) -> str | None:
    if not encoding:
        return None
    try:
        "a".encode(encoding)  # Unlike a look-up, this refuses codecs such as hex.
    except LookupError:
        raise InvalidInput(
            f"{encoding!r} is not an encoding. Give one such as gbk, cp932 or cp437."
        ) from None
    return codecs.lookup(encoding).name


def real_folder(location: Location) -> str:
    if not os.fspath(location) or "://" in os.fspath(location):
        raise InvalidInput(f"The destination is {os.fspath(location)!r}. Give a folder on this machine.")
    return os.path.realpath(os.path.expanduser(location))


def thread_count(workers: int | None) -> int:
    if workers is not None and workers < 1:
        raise InvalidInput(f"workers is {workers}. Give 1 or more, or leave it out.")
    return workers or default_workers()


def summary(root: str, entries: Entries, action: Action, warnings: list[str]) -> Unpacked:
    return Unpacked(Path(root), *records.totals(entries), action, tuple(warnings))


@contextmanager
def explained(root: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpace(
                f"The disk or quota that holds {root} is full ({error.strerror}). Nothing was marked done. "
                "Free some space or choose another destination, then run it again."
            ) from None
        if error.errno is None:
            raise
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        if error.errno in (errno.ENOTDIR, errno.EEXIST, errno.EACCES, errno.EROFS):
            raise InvalidInput(
                f"Cannot unpack into {root} ({cause}). "
                "Check that the archive is readable and that the destination is a writable folder."
            ) from None
        raise TrainingError(
            f"Unpacking into {root} failed ({cause}), and nothing was marked done."
        ) from error
