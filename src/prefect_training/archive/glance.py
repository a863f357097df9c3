"""A short form of a large record, so that a repeat need not look at every file.

Deleting, renaming or replacing a file changes its folder's change time, which no program can set back. So a
crowded folder's times stand for its small files. Writing into a file does not change them, and is seen only
if that file is in the sample.
"""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from prefect_training.archive.members import NANOSECONDS
from prefect_training.archive.records import FILE, Receipt, totals

FEWEST_ENTRIES = 20_000
CROWD = 100
SMALL = 1_000_000
ONE_IN = 50
# The coarsest clock that a file system has.
TICK = 2 * NANOSECONDS


class Glance(NamedTuple):
    """The entries that are still looked at one by one, and the whole record's totals."""

    sample: Receipt
    files: int
    size: int


def stamp(path: str) -> list[int]:
    found = os.lstat(path)
    return [found.st_mtime_ns, found.st_ctime_ns]


def read_glance(root: str, record_path: str) -> Glance | None:
    """None unless the record and the crowded folders are as they were when it was written."""
    with suppress(OSError, ValueError, KeyError, TypeError), open(f"{record_path}.glance", "rb") as file:
        saved = json.load(file)
        same = all(stamp(os.path.join(root, folder)) == was for folder, was in saved["folders"])
        if same and stamp(record_path) == saved["record"]:
            return Glance(Receipt(*saved["sample"]), *saved["totals"])
    return None


def write_glance(root: str, record_path: str, record: Receipt) -> None:
    """For a folder that was just found whole. It takes no lock, and does nothing where it may not write."""
    if len(record.entries) <= FEWEST_ENTRIES or not os.access(os.path.dirname(record_path), os.W_OK):
        return
    small = defaultdict(list)
    for path, (kind, size, _) in record.entries.items():
        if kind == FILE and size < SMALL:
            small[path.rpartition("/")[0]].append(path)
    entries, folders = dict(record.entries), []
    with suppress(OSError):
        for folder, paths in small.items():
            if len(paths) >= CROWD:
                folders.append((folder, settled_stamp(os.path.join(root, folder))))
                # A purge that is under way may have been here since the files were looked at.
                names = set(os.listdir(os.path.join(root, folder)))
                for number, path in enumerate(paths):
                    if number % ONE_IN and path.rpartition("/")[2] in names:
                        del entries[path]
        saved = {
            "record": stamp(record_path),
            "folders": folders,
            "sample": record._replace(entries=entries),
            "totals": totals(record.entries),
        }
        with open(new := f"{record_path}.{os.urandom(8).hex()}", "w") as file:
            file.write(json.dumps(saved, separators=(",", ":")))
        os.replace(new, f"{record_path}.glance")


def settled_stamp(folder: str) -> list[int]:
    """A second change within one tick of the clock would leave the times as they are, so one is set back."""
    mtime_ns, _ = stamp(folder)
    if abs(time.time_ns() - mtime_ns) < TICK:
        os.utime(folder, ns=(mtime_ns - TICK, mtime_ns - TICK))
    return stamp(folder)
