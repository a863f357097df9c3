"""A small synthetic data set of drawn shapes, in COCO's official layout."""

from __future__ import annotations

import io
import json
import math
import os
import random
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

IMAGES = {"train2017": 400, "val2017": 100}
CELL = 48  # An image is two cells by two, with one shape in each.

# The distance from the centre of each corner of an outline, at even angles.
OUTLINES = {
    "circle": [1.0] * 24,
    "triangle": [1.0] * 3,
    "square": [1.0] * 4,
    "pentagon": [1.0] * 5,
    "hexagon": [1.0] * 6,
    "star": [1.0, 0.45] * 5,
    "spark": [1.0, 0.4] * 4,
}


def write_archive(path: str | os.PathLike[str]) -> Path:
    """Write the data set as a tar file, the same every time. The file appears whole or not at all."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".shapes-", dir=target.parent) as scratch:
        draft = Path(scratch, "shapes.tar")
        with tarfile.open(draft, "w", format=tarfile.USTAR_FORMAT) as archive:
            for name, content in _files():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        draft.replace(target)
    return target


def _files() -> Iterator[tuple[str, bytes]]:
    chance = random.Random(0)
    categories = [{"id": n, "name": name, "supercategory": "shape"} for n, name in enumerate(OUTLINES, 1)]
    image_id = 0
    for split, count in IMAGES.items():
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for _ in range(count):
            image_id += 1
            name = f"{image_id:012d}.jpg"
            jpeg, objects = _draw(chance)
            yield f"{split}/{name}", jpeg
            images.append({"id": image_id, "file_name": name, "width": 2 * CELL, "height": 2 * CELL})
            annotations += [
                {"id": 4 * image_id + n, "image_id": image_id, **o} for n, o in enumerate(objects)
            ]
        document = {
            "info": {"description": "Synthetic shapes drawn by prefect-training"},
            "licenses": [],
            "images": images,
            "annotations": annotations,
            "categories": categories,
        }
        yield f"annotations/instances_{split}.json", json.dumps(document).encode()


def _draw(chance: random.Random) -> tuple[bytes, list[dict[str, Any]]]:
    def colour(darkest: int, lightest: int) -> tuple[int, ...]:
        return tuple(chance.randint(darkest, lightest) for _ in range(3))

    image = Image.new("RGB", (2 * CELL, 2 * CELL), colour(0, 150))
    pen = ImageDraw.Draw(image)
    objects = []
    for left, top in ((0, 0), (CELL, 0), (0, CELL), (CELL, CELL)):
        category = chance.randrange(len(OUTLINES))
        corners = _corners(list(OUTLINES.values())[category], left, top, chance)
        pen.polygon(corners, fill=colour(90, 255))
        objects.append({"category_id": category + 1, "iscrowd": 0, **_geometry(corners)})
    # Scratches and grain keep a perfect score out of reach.
    for _ in range(14):
        pen.line([chance.randrange(2 * CELL) for _ in range(4)], fill=colour(0, 255), width=2)
    grain = Image.frombytes("RGB", image.size, chance.randbytes(3 * image.width * image.height))
    jpeg = io.BytesIO()
    Image.blend(image, grain, 0.3).save(jpeg, "JPEG", quality=80)
    return jpeg.getvalue(), objects


def _corners(outline: list[float], left: int, top: int, chance: random.Random) -> list[tuple[float, float]]:
    radius = chance.uniform(7, CELL / 2 - 2)
    x, y = (edge + chance.uniform(radius + 1, CELL - radius - 1) for edge in (left, top))
    turn = chance.uniform(0, math.tau)
    polar = [(radius * reach, turn + math.tau * n / len(outline)) for n, reach in enumerate(outline)]
    return [(round(x + r * math.cos(angle), 1), round(y + r * math.sin(angle), 1)) for r, angle in polar]


def _geometry(corners: list[tuple[float, float]]) -> dict[str, Any]:
    xs, ys = zip(*corners)
    twice_area = sum(x * ys[n - 1] - y * xs[n - 1] for n, (x, y) in enumerate(corners))
    return {
        "bbox": [min(xs), min(ys), round(max(xs) - min(xs), 1), round(max(ys) - min(ys), 1)],
        "area": round(abs(twice_area) / 2, 1),
        "segmentation": [[value for corner in corners for value in corner]],
    }
