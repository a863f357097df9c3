"""What a job's source and inputs were when it started, and what has changed since."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from prefect_training.jobs.failures import StaleResult
from prefect_training.jobs.files import Files
from prefect_training.jobs.identity import digest
from prefect_training.jobs.records import Record
from prefect_training.jobs.run import Run
from prefect_training.jobs.work import Work

_NAMED_CHANGES = 5


class _Stored(Record):
    """A fingerprint as it is kept beside the jobs."""

    parts: dict[str, str]


class _Listings(Record):
    """The files of each part that is data. A fingerprint need not have one."""

    listings: dict[str, dict[str, str]]


class _Change(NamedTuple):
    """One way in which a job's source or inputs differ from what it started with."""

    words: str
    harmless: bool
    # The files that make it matter, if it is down to files.
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Changes:
    """How today's source and inputs differ from those of an earlier attempt."""

    words: str
    # A note saved beside the script is no reason to refuse a finished job.
    harmless: bool
    # Ignoring these would make it harmless.
    files: tuple[str, ...] = ()

    def refuse_or_warn(self, finished: str, work: Work, run: Run, offer: str = "") -> None:
        if not (self.harmless or work.program.retry.reuse_changed):
            retry = "retry" if work is work.program else "training.retry"
            names = json.dumps(self.files[:_NAMED_CHANGES], ensure_ascii=False)
            ignore = f", or if the job does not read them, add {names} to {retry}.ignore_changes"
            raise StaleResult(
                f"{finished} already finished under the key {run.scope!r}, but since then {self.words}. "
                "Start afresh with a new key or a new run. To keep the old result, "
                f"set {retry}.reuse_changed{ignore if self.files else ''}.{offer}"
            )
        run.log.warning(f"{finished} finished earlier and is reused, though since then {self.words}.")


@dataclass(frozen=True)
class Fingerprint:
    """A digest for each part, under the name that a message would call it. The rest only judges changes."""

    parts: Mapping[str, str]
    # Parts that travel with the job, but that it has no reason to read.
    bystanders: frozenset[str] = frozenset()
    # For each part that is data, what `Files.listing` says.
    listings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Whether the user said that this file, of the source or of the data, does not matter.
    ignores: Callable[[str], bool] = field(default=lambda name: False, compare=False)
    source: Path | None = None

    @cached_property
    def id(self) -> str:
        return digest(self.parts)

    def publish(self, files: Files) -> None:
        if listings := {part: dict(listing) for part, listing in self.listings.items() if listing}:
            _Listings.publish(files, {_location(files, f"{self.id}.files"): _Listings(listings=listings)})
        _Stored.publish(files, {_location(files, self.id): _Stored(parts=dict(self.parts))})

    def changes_since(self, earlier_id: str, files: Files) -> Changes | None:
        if earlier_id == self.id:
            return None
        (earlier,) = _Stored.read(files, [_location(files, earlier_id)])
        if earlier is None:
            return Changes("the source or inputs changed", harmless=False)
        (listed,) = _Listings.read(files, [_location(files, f"{earlier_id}.files")])
        found = self._changes(earlier.parts, listed.listings if listed else {})
        if not (changes := sorted(found, key=lambda change: change.harmless)):
            return None
        harmful = [change for change in changes if not change.harmless]
        names = dict.fromkeys(name for change in harmful for name in change.files)
        return Changes(
            _some([change.words for change in changes]),
            harmless=not harmful,
            files=tuple(names) if all(change.files for change in harmful) else (),
        )

    def _changes(
        self, parts: Mapping[str, str], listings: Mapping[str, Mapping[str, str]]
    ) -> Iterator[_Change]:
        for name, words in _differences(parts, self.parts).items():
            in_source = bool(self.source and os.path.isfile(self.source / name))
            if name not in parts or name in self.bystanders:
                yield _Change(words, True)
            elif (before := listings.get(name)) and (now := self.listings.get(name)):
                yield from self._changes_in_data(words, _differences(before, now))
            elif in_source and name not in self.parts:
                yield _Change(f"{name} is now left out", True)
            # Parts that are no files have names such as "the requirements".
            elif in_source or not name.startswith("the "):
                yield _Change(words, self.ignores(name), (name,))
            else:
                yield _Change(words, False)

    def _changes_in_data(self, words: str, differences: Mapping[str, str]) -> Iterator[_Change]:
        # Data that is one file has no name in its listing.
        if "" in differences:
            yield _Change(words, False)
        elif differences:
            harmful = tuple(name for name in differences if not self.ignores(name))
            named = _some([differences[name] for name in harmful or differences])
            yield _Change(f"{words} ({named})", not harmful, harmful)


def _differences(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    return {
        name: f"{name} {'was added' if name not in before else 'changed' if name in now else 'was removed'}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    }


def _some(changes: list[str]) -> str:
    more = f" (and {len(changes) - _NAMED_CHANGES} more)" if len(changes) > _NAMED_CHANGES else ""
    return ", ".join(changes[:_NAMED_CHANGES]) + more


def _location(files: Files, name: str) -> str:
    return f"{files.root}/fingerprints/{name}.json"
