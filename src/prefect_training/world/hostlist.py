"""Slurm's short forms: host lists such as `elm[01-04],oak` and counts such as `2(x3),1`."""

import re
from itertools import product
from math import prod

MOST_HOSTS = 100_000


def expand_hosts(text: str) -> list[str]:
    """The names that `scontrol show hostnames` gives. Raises ValueError, saying what is wrong."""
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise ValueError("its brackets do not pair up")
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^\[,\s]|\[[^\]]*\])+", text):
        pieces = re.split(r"\[(.*?)\]", pattern, flags=re.DOTALL)
        brackets = [[_span(part) for part in piece.split(",")] for piece in pieces[1::2]]
        count = prod(sum(span.stop - span.start for span, _ in bracket) for bracket in brackets)
        _refuse_above_limit(len(hosts) + count)
        choices = [[f"{n:0{width}d}" for span, width in bracket for n in span] for bracket in brackets]
        # Slurm runs through the last bracket fastest, then the first, the second and so on.
        for *leading, last in product(*reversed(choices[:-1]), choices[-1] if choices else [""]):
            numbers = [*reversed(leading), last, ""]
            hosts.append("".join(literal + number for literal, number in zip(pieces[::2], numbers)))
    if not hosts:
        raise ValueError("it names no host")
    return hosts


def expand_counts(text: str) -> list[int]:
    counts: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,18})\))?", part.strip())):
            raise ValueError(f"{part!r} is not a count such as 2 or 2(x3)")
        repeats = int(match[2] or 1)
        _refuse_above_limit(len(counts) + repeats)
        counts += [int(match[1])] * repeats
    return counts


def _span(text: str) -> tuple[range, int]:
    """The numbers of `08-11`, and the width to which they are padded."""
    match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text.strip())
    if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(f"{text!r} is not a number or a rising range")
    return span, len(match[1])


def _refuse_above_limit(count: int) -> None:
    if count > MOST_HOSTS:
        raise ValueError(f"it stands for more than {MOST_HOSTS:,} hosts")
