"""An archive that was split into parts, such as `data.tar.gz.aa`, `.ab` and so on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from string import ascii_lowercase
from typing import Any, NamedTuple

from prefect_training.archive.members import CHUNK, BadArchive, CutShort
from prefect_training.archive.naming import Source, is_archive_name, short_hash
from prefect_training.archive.progress import Progress, Report
from prefect_training.archive.safety import Room

PART = re.compile(
    r"(?P<stem>(?P<whole>.+\.(?:zip|tar(?:\.(?:gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst))"
    r"(?:[._-](?:part|chunk|split)[._-]?|[._-]?))(?P<suffix>\d+|(?![gx]z$|zstd?$)[a-z]{1,4})"
)
# A suffix this far beyond the number of parts is something else: .sig, .asc or a year.
MOST_MISSING = 26


class Part(NamedTuple):
    """A name taken apart. `stem` is all that comes before the suffix that counts."""

    whole: str
    stem: str
    number: int
    suffix: str

    def is_doubtful_start(self) -> bool:
        """One character, and not the first of its series: `.1` is how wget names a second download."""
        return len(self.suffix) == 1 and self.number > 0 and self.whole in (self.stem, self.stem[:-1])

    def sibling(self, number: int) -> str:
        width = len(self.suffix)
        if self.suffix.isdecimal():
            return f"{self.stem}{number:0{width}}"
        return self.stem + "".join(ascii_lowercase[number // 26**n % 26] for n in reversed(range(width)))


def parts_among(names: Iterable[str]) -> dict[str, list[Part]]:
    """For each name that is a part, all the parts of its archive in order."""
    families: dict[tuple[str, int], list[Part]] = {}
    for name in dict.fromkeys(names):
        if (match := PART.fullmatch(name)) and is_archive_name(match["whole"].rpartition("/")[2]):
            suffix = match["suffix"]
            if suffix.isdecimal():
                number, width = int(suffix), 0
            else:
                number = sum(ascii_lowercase.index(c) * 26**n for n, c in enumerate(reversed(suffix)))
                width = len(suffix)
            part = Part(match["whole"], match["stem"], number, suffix)
            families.setdefault((part.stem, width), []).append(part)
    found = {}
    for family in families.values():
        parts = sorted(part for part in family if part.number < len(family) + MOST_MISSING)
        if parts and not parts[0].is_doubtful_start():
            found.update({part.stem + part.suffix: parts for part in parts})
    return found


def archives_among(names: Sequence[str]) -> list[str]:
    """Of the names in one folder, the archives, and the parts that nobody has joined there yet."""
    parts = parts_among(names)
    return [n for n in names if (parts[n][0].whole not in names if n in parts else is_archive_name(n))]


def parts_beside(path: str) -> list[str]:
    """All the parts of the archive that a local file is a part of, or none."""
    folder, name = os.path.split(path)
    if not PART.fullmatch(name):
        return []
    parts = parts_among(os.listdir(folder or ".")).get(name, [])
    return [os.path.join(folder, part.stem + part.suffix) for part in parts]


class Joined:
    """The parts as one source. They are copied into one file, since the readers need one to seek in."""

    def __init__(self, parts: list[Part], sources: list[Source]) -> None:
        self.parts, self.sources = parts, sources
        self.name = parts[0].whole if len(parts) > 1 else sources[0].name
        # Numbers start at 0 or at 1. A lone part may be a whole archive with an odd name.
        start = 1 if parts[0].suffix.isdecimal() and parts[0].number else 0
        for number, part in enumerate(parts if len(parts) > 1 else (), start):
            if part.number != number:
                raise BadArchive(f"{self.name} lacks its part {parts[0].sibling(number)}. Add that part.")

    def version(self) -> list[Any]:
        return [fact for source in self.sources for fact in source.version()]

    def fetch(self, folder: str, report: Report) -> str:
        if len(self.sources) == 1:
            return self.sources[0].fetch(folder, report)
        stem = os.path.join(folder, short_hash(self.name))
        if os.path.exists(whole := f"{stem}-{short_hash(self.version())}"):
            return whole
        os.makedirs(folder, exist_ok=True)
        paths = [source.fetch(folder, report) for source in self.sources]
        total = sum(map(os.path.getsize, paths))
        with open(stem, "wb") as output:
            Room(folder, folder).check(self.name, total)
            for path in paths:
                with open(path, "rb") as file:
                    while data := file.read(CHUNK):
                        output.write(data)
                        report(Progress("joining", output.tell(), total))
        os.rename(stem, whole)
        for source, path in zip(self.sources, paths):
            if path != source.name:  # A download.
                os.unlink(path)
        return whole

    def explain(self, error: BadArchive) -> str:
        """Nothing in the names shows that the first or the last part is missing."""
        first, last = self.parts[0], self.parts[-1]
        if isinstance(error, CutShort):
            return f"Its next part, {last.sibling(last.number + 1)}, is probably missing."
        if first.number:
            return f"If it has a part {first.sibling(0)}, that is missing."
        return f"Check each of its parts, up to {last.sibling(last.number)}."


def with_parts_joined(sources: list[Source]) -> list[Source]:
    by_name = {source.name: source for source in sources}
    families, joined = parts_among(by_name), []
    for source in sources:
        if not (parts := families.get(source.name)):
            joined.append(source)
        elif source is by_name[parts[0].stem + parts[0].suffix]:
            joined.append(Joined(parts, [by_name[part.stem + part.suffix] for part in parts]))
    return joined
