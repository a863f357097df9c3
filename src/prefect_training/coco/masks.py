"""Finds the masks that pycocotools would crash on or misread. It checks none of this itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prefect_training.coco.problems import shown

# pycocotools allocates memory for every step along an edge, wherever that lies.
FARTHEST = 10**6
# A 32-bit run takes at most seven characters of five bits.
LONGEST_RUN_BITS = 35


def has_sound_points(polygon: list[Any]) -> bool:
    return all(type(n) in (int, float) and -FARTHEST < n < FARTHEST for n in polygon)


def runs_in(text: str) -> Iterator[int]:
    """Compressed counts: five bits a character, and from the fourth run on, the change from two before."""
    before, last, index, run, bits = 0, 0, 0, 0, 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or bits == LONGEST_RUN_BITS:
            raise ValueError
        run, bits = run | (code & 31) << bits, bits + 5
        if not code & 32:
            run += (before if index > 2 else 0) - (1 << bits if code & 16 else 0)
            yield run
            before, last, index, run, bits = last, run, index + 1, 0, 0
    if bits:
        raise ValueError


def fault_of_runs(mask: dict[str, Any], image: dict[str, Any]) -> str:
    """What is wrong with a run-length mask, or nothing."""
    size, counts = mask["size"], mask["counts"]
    if not (type(size) is list and len(size) == 2 and all(map(is_count, size))):
        return f"has the size {shown(size)}"
    expected = [image.get("height"), image.get("width")]
    if size != expected and all(map(is_count, expected)) and all(expected):
        return f"has the size {shown(size)} on an image whose [height, width] is {shown(expected)}"
    try:
        runs = list(runs_in(counts)) if type(counts) is str else counts
    except ValueError:
        return "has counts that cannot be decoded"
    if type(runs) is not list or not all(map(is_count, runs)):
        return "has runs that are not whole numbers of zero or more"
    if sum(runs) != size[0] * size[1]:
        return f"has runs that add up to {sum(runs):,.0f} of {size[0] * size[1]:,.0f} pixels"
    return ""


def is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1 << 32 and not value % 1
