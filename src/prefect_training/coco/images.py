"""Checks that image files are there and, on request, that they decode."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from prefect_training.archive.threads import default_workers
from prefect_training.coco.layout import find_file
from prefect_training.coco.problems import Problems
from prefect_training.errors import InvalidInput

ORIENTATION = 0x0112
QUARTER_TURNS = (5, 6, 7, 8)


class Decoded(NamedTuple):
    """What decoding one image showed."""

    size: tuple[int, int] = (0, 0)
    turned: bool = False
    misnamed_format: str = ""
    failure: str = ""


class ImageFiles:
    """Remembers what it decoded, since instances, keypoints and captions name the same images."""

    def __init__(self, deep: bool) -> None:
        self.deep = deep
        self.decoded: dict[str, Decoded] = {}
        if deep:
            try:
                import PIL.Image  # noqa: F401
            except ImportError:
                raise InvalidInput("The deep check needs Pillow. Run `pip install pillow`.") from None

    def check(self, folder: Path, images: dict[Any, dict[str, Any]], problems: Problems) -> dict[Any, str]:
        """Returns the paths of the good files, by image id."""
        paths: dict[Any, str] = {}
        seen = set()
        root = str(folder)
        for key, image in images.items():
            name = image.get("file_name")
            if not name or not isinstance(name, str):
                problems.add("no file name", "image", key)
            elif not (found := find_file(root, name)):
                problems.add("missing image", "", name)
            elif not found[1]:
                problems.add("empty image", "", name)
            else:
                if found[0] in seen:
                    problems.add("duplicate file", "", name)
                seen.add(found[0])
                paths[key] = found[0]
        if self.deep:
            self.decode(seen - self.decoded.keys())
            for key, path in paths.items():
                judge(images[key], self.decoded[path], problems)
        return paths

    def decode(self, paths: Iterable[str]) -> None:
        from multiprocessing.pool import ThreadPool

        ordered = sorted(paths)
        with ThreadPool(default_workers()) as pool:
            self.decoded.update(zip(ordered, pool.imap(decode_image, ordered, chunksize=16)))


def decode_image(path: str) -> Decoded:
    from PIL import Image

    try:
        with Image.open(path) as image:
            size = image.size
            image.draft("L", (1, 1))  # A JPEG is still read to its end, but at an eighth of the size.
            image.load()
            turned = image.getexif().get(ORIENTATION) in QUARTER_TURNS
            real = "JPEG" if image.format == "MPO" else str(image.format)
    except Exception as error:  # Pillow's decoders raise many kinds.
        return Decoded(failure=str(error).replace(repr(path), "").strip() or type(error).__name__)
    named = Image.registered_extensions().get(os.path.splitext(path)[1].lower(), real)
    return Decoded(size, turned, "" if named == real else real)


def judge(image: dict[str, Any], decoded: Decoded, problems: Problems) -> None:
    name, stated = image["file_name"], (image.get("width"), image.get("height"))
    if decoded.failure:
        problems.add("unreadable image", "", name, f"[{decoded.failure}]")
        return
    if decoded.misnamed_format:
        problems.add("wrong format", "", name, f"is {decoded.misnamed_format}")
    sizes = "is stored as {}x{} and listed as {}x{}".format(*decoded.size, *stated)
    if decoded.turned and stated in (decoded.size, decoded.size[::-1]):
        problems.add("exif", "", name, sizes)
    elif stated != decoded.size and all(isinstance(side, (int, float)) and side > 0 for side in stated):
        problems.add("wrong size", "", name, sizes)
