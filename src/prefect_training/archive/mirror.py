"""A copy of a web file, an S3 object or an S3 prefix, as it is."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath
from urllib.parse import unquote

from prefect_training.archive import records
from prefect_training.archive.destination import Destination, keep_records_beside, remove_tree
from prefect_training.archive.downloads import STREAMS, Download, S3Download, WebFile, patiently, s3_object
from prefect_training.archive.progress import Progress, Report
from prefect_training.archive.read_ahead import RANGE_BYTES
from prefect_training.archive.sources import short_hash, without_secrets
from prefect_training.archive.threads import Pool
from prefect_training.archive.tree import STATE
from prefect_training.archive.unpack import explained
from prefect_training.errors import InvalidInput, TransientError

DOWNLOADS_AT_ONCE = 8
LARGE = 64 << 20


def file_name(uri: str) -> str:
    path = without_secrets(uri).partition("://")[2].partition("/")[2]
    name = (path if uri.lower().startswith("s3://") else unquote(path)).rpartition("/")[2]
    return name if name.strip(".") and "\0" not in name else "download"


def remote_files(uri: str) -> dict[str, Download]:
    """The files under an S3 prefix by their paths in it, or the one file at an address by its name."""
    if uri.lower().startswith(("http://", "https://")):
        return {file_name(uri): WebFile(uri)}
    found = patiently(s3_object(uri, None).contents)
    if not found:
        raise InvalidInput(f"There is nothing at {uri}. Correct the location.")
    for name, source in found.items():
        if {"", ".", ".."} & set(name.split("/")):
            raise InvalidInput(f"{source.name} cannot be a path in a folder. Rename or remove that object.")
    # Some tools mark a folder with an empty object of its name.
    folders = {str(parent) for name in found for parent in PurePosixPath(name).parents}
    return {
        name: source
        for name, source in found.items()
        if (source.size or name not in folders) and not name.startswith(f"{STATE}/")
    }


def copy_in(folder: str, uri: str, files: dict[str, Download]) -> str:
    """Where `mirror` puts these files: a lone one keeps its name."""
    name, first = next(iter(files.items()))
    return os.path.join(folder, name) if not isinstance(first, S3Download) or first.name == uri else folder


def mirror(uri: str, folder: str, report: Report) -> tuple[str, list[str]]:
    """Download what is new or changed, and return the copy's path and warnings. Safe to kill and to race."""
    with explained(folder):
        keep_records_beside(folder)
        place = Destination(os.path.realpath(folder), key="mirror")
        with place.locked(report):
            record = records.read_record(place.record) or records.Receipt([], [], {})
            damage = records.find_damage(place.root, record.entries)
            try:
                files = remote_files(uri)
                versions = {name: source.version() for name, source in files.items()}
            except TransientError:
                if damage or not record.archives:
                    raise
                warning = "The source did not answer, so it was not checked for a newer version."
                return os.path.normpath(os.path.join(place.root, record.archives[0])), [warning]
            path, had = copy_in(place.root, uri, files), dict(record.archives[1:])
            same = {name for name in files if had.get(name) == versions[name]}
            if same != files.keys() or same != had.keys() or damage:
                place.clear_staging()
                os.mkdir(place.staging)
                stage({name: files[name] for name in files.keys() - (same - damage)}, place, report)
                # A file that is only fetched again must not look like changed data.
                for name in same & damage:
                    os.utime(os.path.join(place.staging, name), ns=(record.entries[name][2],) * 2)
                wanted = {str(part) for name in files for part in (name, *PurePosixPath(name).parents)}
                entries = {**record.entries, **records.scan(place.staging)}
                entries = {name: entry for name, entry in entries.items() if name in wanted}
                place.remove_dropped(record.entries, entries)
                place.publish(record.entries)
                sources = [os.path.relpath(path, place.root), *versions.items()]
                records.write_record(place.record, records.Receipt(sources, [], entries))
                place.clear_staging()
                remove_tree(place.downloads)
    return path, []


def fetch_all(files: Mapping[str, Download], folder: str, report: Report) -> dict[str, str]:
    """Where in the folder each file lies once it is whole."""
    total, paths, done = sum(source.size or 0 for source in files.values()), {}, 0
    in_ranges = sum(RANGE_BYTES < (source.size or 0) <= LARGE for source in files.values())

    def fetch(name: str, on_progress: Report) -> None:
        # Each fetch lists its folder, so they are spread over many.
        paths[name] = files[name].fetch(os.path.join(folder, short_hash(name)[:3]), on_progress)

    def unless_stopped(_: Progress) -> None:
        if pool.error:
            raise pool.error

    with Pool(DOWNLOADS_AT_ONCE) as pool:
        for name, source in sorted(files.items()):
            # Only this thread may report, so it takes the files that are large enough to need it.
            if source.size is None or source.size > LARGE:
                fetch(name, partial(report_after, done, total, report))
            else:
                source.streams = STREAMS // min(in_ranges or 1, DOWNLOADS_AT_ONCE)
                pool.submit(partial(fetch, name, unless_stopped))
            done += source.size or 0
            report(Progress("downloading", done, total))
    return paths


def stage(files: dict[str, Download], place: Destination, report: Report) -> None:
    """Nothing leaves the downloads until all are whole, so a run that is cut short loses nothing."""
    for name, path in fetch_all(files, place.downloads, report).items():
        if isinstance(files[name], WebFile) and not name.lower().endswith((".html", ".htm")):
            refuse_web_page(files[name].name, path)
        os.makedirs(os.path.dirname(target := os.path.join(place.staging, name)), exist_ok=True)
        os.rename(path, target)


def report_after(done: int, total: int, report: Report, now: Progress) -> None:
    report(Progress(now.stage, done + now.done, total))


def refuse_web_page(name: str, path: str) -> None:
    with open(path, "rb") as file:
        if file.read(512).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            os.unlink(path)
            raise InvalidInput(f"{name} is a web page, such as a login page. Give a link to the file itself.")
