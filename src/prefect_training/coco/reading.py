"""Reads an annotation file without ever holding all of its polygons as Python objects."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from prefect_training.coco.masks import has_sound_points
from prefect_training.errors import InvalidInput

FIELDS = ("info", "images", "categories")


class AnnotationFile(NamedTuple):
    """An annotation file's top-level fields, and its annotations one at a time."""

    # At least those of FIELDS that the file has.
    fields: dict[str, Any]
    # Can be read once. None if the file has no such list.
    annotations: Iterable[Any] | None
    encoding: str


Document = AnnotationFile  # Its released name.


def read_document(path: Path, deep: bool = False) -> AnnotationFile:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"it cannot be read ({error.strerror}). Check that it is there.") from None
    encoding: str = json.detect_encoding(data)
    if not data.isascii() or encoding != "utf-8":
        try:
            data = data.decode(encoding).encode()
        except UnicodeError:
            # What Python on Windows writes by default. A wrong guess shows up as missing images.
            encoding = "cp1252" if encoding == "utf-8" else encoding
            data = data.decode(encoding, "replace").encode()
    if quick := read_lazily(data):
        return AnnotationFile(*quick, encoding)

    text = data.decode()
    del data
    try:
        fields = json.loads(text, object_hook=partial(without_coordinates, deep=deep))
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        problem = "is cut short" if cut else "is not valid JSON"
        raise InvalidInput(f"it {problem} ({error}). Export or copy it again.") from None
    except (RecursionError, ValueError) as error:
        raise InvalidInput(f"it is not valid JSON ({error}). Export it again.") from None
    if not isinstance(fields, dict):
        raise InvalidInput("it is not a JSON object. A file of detection results is not a data set.")
    annotations = fields.pop("annotations", None)
    return AnnotationFile(fields, annotations if isinstance(annotations, list) else None, encoding)


def read_lazily(data: bytes) -> tuple[dict[str, Any], Iterable[Any]] | None:
    """None without msgspec, and for what it refuses: NaN, which Python writes, and files that are broken."""
    try:
        from msgspec import UNSET, MsgspecError, Raw, defstruct
        from msgspec.json import Decoder, decode
    except ImportError:
        return None
    decode_any = Decoder().decode

    parts: Any = [("annotations", list[Raw]), *((name, Any, UNSET) for name in FIELDS)]

    def decode_one(raw: Raw) -> Any:
        try:
            return decode_any(raw)
        except MsgspecError:  # A number too large for a float.
            return json.loads(bytes(raw))

    try:
        outline = decode(data, type=defstruct("Outline", parts))
    except (MsgspecError, RecursionError):
        return None
    fields = {name: value for name in FIELDS if (value := getattr(outline, name)) is not UNSET}
    return fields, map(decode_one, outline.annotations)  # type: ignore[attr-defined]


def without_coordinates(item: dict[str, Any], deep: bool = False) -> dict[str, Any]:
    """The numbers in masks are most of a file, so only those that the deep check has yet to judge stay."""
    shape = item.get("segmentation")
    if isinstance(shape, list):
        item["segmentation"] = [
            range(len(part)) if isinstance(part, list) and (not deep or has_sound_points(part)) else part
            for part in shape
        ]
    elif isinstance(shape, dict) and not deep:
        item["segmentation"] = dict.fromkeys(shape)
    return item
