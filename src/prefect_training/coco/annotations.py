"""Checks the entries of one annotation file against each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import Any

from prefect_training.coco.masks import fault_of_runs, has_sound_points
from prefect_training.coco.problems import Problems, shown

IDS = (int, str, float)
NUMBERS = (int, float)
# Rounding puts many good boxes a little over the edge.
SLACK = 1.5
SAMPLES = 6
MOST_SAMPLE_BOXES = 50


class Entries:
    """Indexes the images and categories, then takes the annotations in one pass."""

    def __init__(
        self, kind: str, images: list[Any], categories: list[Any], problems: Problems, deep: bool = False
    ) -> None:
        self.kind, self.problems, self.deep = kind, problems, deep
        self.images = self.index(images, "image")
        self.categories = self.index(categories, "category")
        self.edges = {key: self.edges_of(key, image) for key, image in self.images.items()}
        self.names = {key: str(category.get("name", key)) for key, category in self.categories.items()}
        self.count = 0
        self.per_category = dict.fromkeys(self.categories, 0)
        self.annotated: set[Any] = set()
        self.ids: set[Any] = set()
        self.masks: list[Any] = []
        self.has_masks = False
        self.maskless: list[Any] = []
        self.boxes = self.tiny_boxes = 0
        # The boxes of images spread evenly through the file; more than needed, as some will have none.
        spread = list(self.images)[:: max(1, len(self.images) // (4 * SAMPLES))]
        self.sampled: dict[Any, list[tuple[Any, ...]]] = {key: [] for key in spread}

        uses = Counter(self.names.values())
        for key, category in self.categories.items():
            if not category.get("name") or uses[self.names[key]] > 1:
                problems.add("category name", "category", key)

    def index(self, items: list[Any], noun: str) -> dict[Any, dict[str, Any]]:
        by_id = {}
        for position, item in enumerate(items):
            if not isinstance(item, dict):
                self.problems.add("not an object", f"{noun} at position", position)
            elif type(key := item.get("id")) not in IDS:
                self.problems.add(f"{noun} without id", "position", position)
            elif key in by_id:
                self.problems.add(f"duplicate {noun} id", "id", key)
            else:
                by_id[key] = item
        return by_id

    def edges_of(self, key: Any, image: dict[str, Any]) -> tuple[float, float]:
        width, height = image.get("width", 0), image.get("height", 0)
        if type(width) in NUMBERS and type(height) in NUMBERS and 0 < width < 1e9 and 0 < height < 1e9:
            return width + SLACK, height + SLACK
        self.problems.add("no size", "image", key)
        return inf, inf

    def take(self, annotations: Iterable[Any]) -> None:
        add, ids, kind = self.problems.add, self.ids, self.kind
        for position, item in enumerate(annotations):
            self.count += 1
            if type(item) is not dict:
                add("not an object", "annotation at position", position)
                continue
            key, image = item.get("id"), item.get("image_id")
            if kind == "panoptic":  # One annotation an image, with no id of its own.
                key = image
            if type(key) not in IDS:
                add("no id", "position", position, f"on image {shown(image)}")
            elif key in ids:
                add("duplicate id", "id", key)
            else:
                ids.add(key)
            if type(image) in IDS and image in self.edges:
                self.annotated.add(image)
            else:
                self.dangling("image", key, image, self.images)
                image = None

            if kind == "captions":
                self.check_caption(key, item.get("caption"))
            elif kind == "panoptic":
                self.check_segments(image, item)
            else:
                self.check_object(key, image, item)
        self.conclude()

    def dangling(self, noun: str, key: Any, wanted: Any, known: dict[Any, Any]) -> None:
        is_digits = isinstance(wanted, str) and wanted.isdecimal() and len(wanted) < 30
        twin = int(wanted) if is_digits else str(wanted)
        if twin in known:
            detail = f"has {noun}_id {shown(wanted)} but the {noun} has id {shown(twin)}"
            self.problems.add("id type", "annotation", key, detail)
        else:
            self.problems.add(f"unknown {noun}", "annotation", key, f"has {noun}_id {shown(wanted)}")

    def check_caption(self, key: Any, caption: Any) -> None:
        if not isinstance(caption, str):
            self.problems.add("no caption", "annotation", key)
        elif not caption.strip():
            self.problems.add("blank caption", "annotation", key)

    def check_segments(self, image: Any, item: dict[str, Any]) -> None:
        self.masks.append(item.get("file_name"))
        segments = item.get("segments_info")
        if not isinstance(segments, list) or not all(isinstance(segment, dict) for segment in segments):
            self.problems.add("no segments", "image", item.get("image_id"))
            return
        for key, uses in Counter(str(segment.get("id")) for segment in segments).items():
            if uses > 1:
                self.problems.add("duplicate segment", "image", item.get("image_id"), f"segment {key[:30]}")
        for segment in segments:
            self.check_object(segment.get("id"), image, segment)

    def check_object(self, key: Any, image: Any, item: dict[str, Any]) -> None:
        add = self.problems.add
        category, box, shape = item.get("category_id"), item.get("bbox"), item.get("segmentation")
        if type(category) in IDS and category in self.names:
            self.per_category[category] += 1
        else:
            self.dangling("category", key, category, self.categories)
            category = None
        if "area" not in item or "iscrowd" not in item:
            add("no area", "annotation", key)

        if box:
            self.check_box(key, image, category, box)
        else:
            add("no box" if shape or item.get("keypoints") else "no shape", "annotation", key)

        if type(shape) is list:
            for polygon in shape:
                if type(polygon) not in (list, range):
                    add("malformed mask", "annotation", key)
                    break
                if len(polygon) < 6 or len(polygon) & 1:
                    add("short polygon", "annotation", key)
        elif shape and not (type(shape) is dict and "counts" in shape and "size" in shape):
            add("malformed mask", "annotation", key)
        if self.deep:
            self.check_mask(key, image, shape)

        if points := item.get("keypoints"):
            named = self.categories.get(category, {}).get("keypoints")
            expected = 3 * len(named) if named and type(named) is list else None
            if type(points) is not list or len(points) % 3 or expected not in (None, len(points)):
                add("bad keypoints", "annotation", key)

    def check_mask(self, key: Any, image: Any, shape: Any) -> None:
        if not shape:
            self.maskless.append(key)
            return
        self.has_masks = True
        if type(shape) is list:
            if not all(has_sound_points(polygon) for polygon in shape if type(polygon) is list):
                self.problems.add("bad points", "annotation", key)
        elif type(shape) is dict and "counts" in shape and "size" in shape:
            fault = fault_of_runs(shape, self.images.get(image, {}))
            if fault:
                self.problems.add("bad runs", "annotation", key, fault)

    def check_box(self, key: Any, image: Any, category: Any, box: Any) -> None:
        try:
            x, y, width, height = box
            right, bottom = x + width, y + height
            finite = -inf < right + bottom < inf
        except (TypeError, ValueError, OverflowError):
            finite = False
        if not finite:
            self.problems.add("malformed box", "annotation", key, f"has {shown(box)}")
            return
        if width <= 0 or height <= 0:
            self.problems.add("negative box" if width < 0 or height < 0 else "flat box", "annotation", key)
            return
        self.boxes += 1
        if right < SLACK and bottom < SLACK:
            self.tiny_boxes += 1
        if image is not None:
            last_x, last_y = self.edges[image]
            if right > last_x or bottom > last_y or x < -SLACK or y < -SLACK:
                self.problems.add("box outside", "annotation", key)
            elif image in self.sampled and len(self.sampled[image]) < MOST_SAMPLE_BOXES:
                self.sampled[image].append((x, y, width, height, self.names.get(category, "?")))

    def conclude(self) -> None:
        add = self.problems.add
        if 0 in self.ids and self.kind not in ("captions", "panoptic"):
            add("id 0", "id", 0)
        if self.boxes and self.tiny_boxes == self.boxes:
            add("tiny boxes", "every x + width is under", SLACK, count=self.boxes)
        for key in self.maskless if self.has_masks else ():
            add("no mask", "annotation", key)
        for key in self.images:
            if key not in self.annotated:
                add("unannotated", "image", key)
