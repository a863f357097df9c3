"""The check of a whole data set. Python 3.9's standard library is enough; msgspec makes it quicker."""

from __future__ import annotations

import gc
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from prefect_training.coco.annotations import SAMPLES, Entries
from prefect_training.coco.images import ImageFiles
from prefect_training.coco.layout import SplitFiles, find_file, find_splits, name_in_url
from prefect_training.coco.problems import ERRORS, WARNINGS, Problems, shown
from prefect_training.coco.reading import read_document
from prefect_training.errors import InvalidInput

FORMAT = 1
OFFICIAL_SPLIT = re.compile(r"(train|val)20(14|17)")


class InvalidDataset(InvalidInput):
    """The check found errors. The message lists them."""


class Findings(NamedTuple):
    """What the check found, as plain data: `to_json()` is what `check-coco --json` prints."""

    root: str
    splits: list[dict[str, Any]]
    errors: list[str]
    warnings: list[str]
    # Ways of saving that the check reads as a clean file, but that other programs may not.
    notes: list[str]
    samples: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self._asdict()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Findings:
        if saved["format"] > FORMAT:
            raise InvalidInput("This check was made by a newer prefect-training. Upgrade to read it.")
        return cls(*(saved[field] for field in cls._fields))

    def raise_for_errors(self) -> None:
        if self.errors:
            listed = "".join(f"\n- {error}" for error in self.errors)
            raise InvalidDataset(f"The COCO data set in {self.root} cannot be trained on:{listed}")


Report = Findings  # Its released name.


def root_of(path: str | os.PathLike[str], splits: list[SplitFiles]) -> str:
    """Given only the annotations, the root is the folder that also holds the images."""
    root = Path(os.path.abspath(os.path.expanduser(path)))
    folders = [root.parent if root.is_file() else root, *(s.images for s in splits if s.images.is_dir())]
    return os.path.commonpath(folders)


def check_coco(path: str | os.PathLike[str], *, deep: bool = False) -> Findings:
    """Check a folder or one annotation file, writing nothing. `deep` decodes every image and mask."""
    splits, files = find_splits(path), ImageFiles(deep)
    root = root_of(path, splits)
    report = Findings(root, [], [], [], [], [])
    if not splits:
        report.errors.append(
            f"There is no COCO annotation file in {root}. Expected annotations/instances_<split>.json, "
            "<split>/_annotations.coco.json or <split>/labels.json."
        )
    # The official annotations come as train and val together, even for those who fetch only one's images.
    absent = [s for s in splits if OFFICIAL_SPLIT.fullmatch(s.name) and not s.images.is_dir()]
    if any(split.images.is_dir() for split in splits):
        for name, folder in dict.fromkeys((split.name, split.images) for split in absent):
            report.warnings.append(f"{name} is left out, since its images are missing: there is no {folder}.")
        splits = [split for split in splits if split not in absent]

    names: dict[str, dict[Any, str]] = {}
    with no_collection():
        for split in splits:
            check_split(split, report, files, names.setdefault(split.kind, {}))
    return report


@contextmanager
def no_collection() -> Iterator[None]:
    """The garbage collector would walk every image again and again, and JSON has no cycles to find."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def check_split(split: SplitFiles, report: Findings, files: ImageFiles, known_names: dict[Any, str]) -> None:
    label = os.path.relpath(split.annotations, report.root)
    try:
        fields, annotations, encoding = read_document(split.annotations, files.deep)
    except InvalidInput as error:
        report.errors.append(f"{label}: {error}")
        return
    images, categories = (v if isinstance(v := fields.get(k), list) else [] for k in ("images", "categories"))
    problems = Problems()
    entries = Entries(split.kind, images, categories, problems, files.deep)
    for image in entries.images.values():
        if not image.get("file_name") and isinstance(image.get("coco_url"), str):
            image["file_name"] = name_in_url(image["coco_url"])
    entries.take(annotations or ())
    paths = files.check(split.images, entries.images, problems)

    errors: list[str] = []
    warnings: list[str] = []
    notes: list[str] = []
    if not images:
        # Exporters write empty files for the splits that a project does not use.
        unused = isinstance(fields.get("images"), list) and any(s["images"] for s in report.splits)
        (warnings if unused else errors).append("it lists no images. Export it again, or remove the file.")
    elif annotations is None and "test" not in split.name.lower():
        errors.append('it has no "annotations" list. Export it again with its labels.')
    if "info" not in fields:
        warnings.append('it has no "info", which some versions of pycocotools need. Add "info": {}.')
    if split.kind == "panoptic":
        warnings += check_masks(split.annotations.with_suffix(""), entries.masks, problems)
    if renamed := [key for key, name in entries.names.items() if known_names.setdefault(key, name) != name]:
        key = renamed[0]
        warnings.append(
            f"category ids mean other things than in an earlier split: {len(renamed):,} (id {shown(key)} is "
            f"{shown(entries.names[key])} here and {shown(known_names[key])} there). Export them together."
        )
    if encoding != "utf-8":
        saved_as = "UTF-8 with a byte-order mark" if encoding == "utf-8-sig" else encoding.upper()
        notes.append(f"it is saved as {saved_as}. pycocotools reads plain UTF-8 only.")
    if respelt := sum(not path.endswith(entries.images[key]["file_name"]) for key, path in paths.items()):
        notes.append(f"{respelt:,} file names match only with their backslashes or accents normalised.")

    report.errors.extend(f"{label}: {text}" for text in (*errors, *problems.sentences(ERRORS, split.images)))
    report.warnings.extend(f"{label}: {text}" for text in (*warnings, *problems.sentences(WARNINGS, "")))
    report.notes.extend(f"{label}: {text}" for text in notes)
    classes: Counter[str] = Counter()
    for key, name in entries.names.items():
        classes[name] += entries.per_category[key]
    report.splits.append(
        {
            "name": split.name,
            "kind": split.kind,
            "images": len(images),
            "annotations": entries.count,
            "categories": len(categories),
            "annotation_file": str(split.annotations),
            "image_folder": str(split.images),
            "classes": dict(classes.most_common()),
        }
    )
    if not report.samples:
        drawable = [key for key, boxes in entries.sampled.items() if boxes and key in paths]
        for key in drawable[:: max(1, len(drawable) // SAMPLES)][:SAMPLES]:
            report.samples.append({"image": paths[key], "boxes": entries.sampled[key]})


def check_masks(folder: Path, names: list[Any], problems: Problems) -> list[str]:
    if not folder.is_dir():
        return [
            f"its masks were not checked, as there is no {folder}. Official COCO has them in an inner zip."
        ]
    for name in names:
        if not isinstance(name, str) or not find_file(str(folder), name):
            problems.add("missing mask", "", name)
    return []
