"""Everything that the check can say, and how much each thing matters."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

EXAMPLES = 5

# Each is (what is wrong, what to do about it). Errors break training or evaluation.
ERRORS = {
    "not an object": ("entries that are not JSON objects", "Export the file again"),
    "image without id": ("images without a usable id", "Give each image a number of its own"),
    "duplicate image id": ("duplicate image ids", "Give each image an id of its own"),
    "no file name": ("images without a file_name", "Add it"),
    "missing image": ("images missing from {images}", "Add the files or remove their entries"),
    "empty image": ("empty image files", "Copy them again"),
    "unreadable image": ("images that cannot be decoded", "Replace them or remove their entries"),
    "wrong size": ("images whose real size is not the stated one", "Correct width and height, and the boxes"),
    "category without id": ("categories without a usable id", "Give each a number of its own"),
    "duplicate category id": ("duplicate category ids", "Give each category an id of its own"),
    "no id": ("annotations without an id", "Number them from 1"),
    "duplicate id": ("duplicate annotation ids", "pycocotools keeps only the last; number them anew"),
    "unknown image": ("annotations whose image_id is not among the images", "Add the images or drop these"),
    "unknown category": ("annotations whose category_id is not a category", "Add the category or drop these"),
    "id type": ("ids that are text in one place and a number in another", "Use numbers throughout"),
    "malformed box": ("boxes that are not four finite numbers", "A bbox is [x, y, width, height]"),
    "negative box": ("boxes with a negative width or height", "A bbox is [x, y, width, height]"),
    "no shape": ("annotations with neither a bbox nor a segmentation", "Add one or drop them"),
    "malformed mask": ("segmentations that are neither a list of polygons nor RLE", "Use [[x, y, ...]]"),
    "bad runs": ("run-length masks that do not fit", "Encode them again, at their image's size"),
    "bad points": ("polygons with points that are not numbers, or over a million pixels away", "Mend them"),
    "bad keypoints": ("keypoint lists of the wrong length", "Give x, y and visibility for each keypoint"),
    "no caption": ("captions that are not text", "Add the text or drop them"),
    "no segments": ("panoptic annotations without segments_info", "Export the file again"),
    "duplicate segment": ("duplicate segment ids within an image", "Export the file again"),
    "missing mask": ("panoptic masks that are missing", "Add the PNG files"),
}
WARNINGS = {
    "no size": ("images without a positive width and height", "Most loaders need both"),
    "duplicate file": ("files listed as more than one image", "Merge their entries"),
    "unannotated": ("images with no annotations", "That is fine if they show no objects"),
    "exif": ("images that EXIF rotates, swapping width and height", "OpenCV turns them and Pillow does not"),
    "wrong format": ("images whose format is not what their name says", "Most loaders do not mind"),
    "category name": ("categories with no name, or the name of another", "Name each differently"),
    "id 0": ("annotations with id 0", "pycocotools never counts these as matched; number them from 1"),
    "no box": ("annotations with a segmentation but no bbox", "Detection needs one"),
    "flat box": ("boxes with a width or height of 0", "Some models refuse them; filter them when loading"),
    "box outside": ("boxes that reach outside their image", "A bbox is [x, y, width, height], not corners"),
    "tiny boxes": ("boxes, which is all of them, that fit in the first pixel", "Use pixels, not fractions"),
    "short polygon": ("polygons with under three points or an odd length", "pycocotools misreads them"),
    "no mask": ("annotations with no mask, where others have one", "pycocotools cannot draw or score these"),
    "no area": ("annotations without area or iscrowd", "COCO evaluation needs both"),
    "blank caption": ("blank captions", "Add the text or drop them"),
}


def shown(value: Any) -> str:
    """As in the file, so that 1 and "1" differ, and with no control character to upset a terminal."""
    text = json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()
    return text if len(text) <= 120 else f"{text[:117]}..."


class Problems:
    """Counts the problems of one annotation file, and keeps a few examples of each."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = defaultdict(list)

    def add(self, problem: str, label: str, example: Any, detail: str = "", count: int = 1) -> None:
        self.counts[problem] += count
        examples = self.examples[problem]
        if len(examples) < EXAMPLES:
            text = " ".join(filter(None, (label, shown(example), detail)))
            if text not in examples:
                examples.append(text)

    def sentences(self, table: dict[str, tuple[str, str]], images: object) -> Iterator[str]:
        for problem, (what, advice) in table.items():
            if count := self.counts[problem]:
                examples = self.examples[problem]
                listed = ", ".join([*examples, "..."] if count > len(examples) == EXAMPLES else examples)
                yield f"{what.format(images=images)}: {count:,} ({listed}). {advice}."
