"""Numbers as spreadsheets save them, where `1.234` and `1,234` depend on the rest of the file."""

import math
import re
import unicodedata
from collections.abc import Iterable

from prefect_training.benchmarks.document import NUMBER
from prefect_training.benchmarks.units import parse_size

DASHES = "-\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}"
MISSING = {"", *DASHES, "--", "n/a", "#n/a", "na", "nan", "null", "none"}

_SPACING = re.compile(r"[\s'\u2019]")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")


def _plain(cell: str) -> str:
    """Without spaces or apostrophes between digits, and with full-width characters as ASCII."""
    if any(unicodedata.category(character) == "No" for character in cell):
        return cell  # Normalised, ten squared would read as 102.
    return _SPACING.sub("", unicodedata.normalize("NFKC", cell))


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark that the cells prove, else the one that goes with the delimiter. None is in doubt."""
    proved, commas = set(), False
    for text in map(_plain, cells):
        if not re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", text) or not (marks := re.findall("[.,]", text)):
            continue
        commas |= "," in marks
        if marks.count(marks[-1]) > 1:
            proved.add("," if marks[-1] == "." else ".")
        elif len(marks) > 1 or not _GROUPED.fullmatch(text):
            proved.add(marks[-1])
    if proved:
        return proved.pop() if len(proved) == 1 else None
    return "." if not commas else "," if delimiter == ";" else None


def number(cell: str, mark: str | None) -> float:
    if (text := _plain(cell)).lower() in MISSING:
        return math.nan
    if mark is None:
        if _GROUPED.fullmatch(text) and not re.search("[.,].*[.,]", text):
            raise ValueError(f"{cell!r} could have a decimal mark or a thousands separator; write it plainly")
        mark = decimal_mark([text], ",") or "."
    whole, _, fraction = text.partition(mark)
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[.,]", "", whole)
    plain = f"{whole}.{fraction}" if fraction else whole
    if not re.fullmatch(NUMBER, plain) or not 0 <= float(plain) < math.inf:
        raise ValueError(f"{cell!r} is not a number of zero or more")
    return float(plain)


def byte_count(cell: str) -> int | None:
    """Bytes are whole, so here `1.024` is 1024 whatever the decimal mark."""
    if (text := _plain(cell)).lower() in MISSING:
        return None
    if _GROUPED.fullmatch(text):
        return int(re.sub("[.,]", "", text))
    size = parse_size(text.replace(",", "."))
    size = round(number(text, None)) if size is None else size
    if size >= 2**63:
        raise ValueError(f"{cell!r} is too large for a size in bytes")
    return size
