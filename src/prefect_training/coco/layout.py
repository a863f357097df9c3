"""Finds a data set's annotation files and their image folders, with Python 3.9's standard library."""

from __future__ import annotations

import json
import os
import re
import stat
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prefect_training.errors import InvalidInput

KINDS = ("instances", "keypoints", "captions", "panoptic", "stuff")
NAMED = re.compile(r"(instances?|(?:person_)?keypoints|captions|panoptic|stuff)(?:[_-](.+))?", re.IGNORECASE)
SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test)\d*(?![a-z])", re.IGNORECASE)
# The stems of files that are named for their role, and take the split's name from their folder.
UNNAMED = ("_annotations.coco", "_annotations", "annotations", "labels", "coco", "result")
DEEPEST = 5
SAMPLE = 1 << 16


class SplitFiles(NamedTuple):
    """One annotation file. `images` is the folder that its file names are relative to; it may be missing."""

    name: str
    kind: str
    annotations: Path
    images: Path


def find_splits(root: str | os.PathLike[str]) -> list[SplitFiles]:
    """List the splits of a folder, or of one annotation file: instances first, train first."""
    path = Path(os.path.abspath(os.path.expanduser(root)))
    if not path.exists():
        raise InvalidInput(f"{path} does not exist. Give the folder of a COCO data set.")
    files = [path] if path.is_file() else [file for file in json_files(path) if looks_like_coco(file)]
    splits = [describe(file, path) for file in files]
    return sorted(splits, key=lambda s: (KINDS.index(s.kind), "train" not in s.name.lower(), s.name))


def json_files(folder: Path, depth: int = 0) -> Iterator[Path]:
    try:
        with os.scandir(folder) as listing:
            entries = [
                (entry.name, entry.is_dir())
                for entry in listing
                if entry.name[-5:].lower() == ".json" or entry.is_dir()
            ]
    except PermissionError:  # Such as lost+found.
        if not depth:
            raise InvalidInput(f"{folder} cannot be read. Check its permissions.") from None
        return
    for name, is_folder in sorted(entries):
        if name.startswith(".") or name == "__MACOSX":
            continue
        if not is_folder:
            yield folder / name
        elif depth < DEEPEST and (folder / name).resolve() not in (
            folder.resolve(),
            *folder.resolve().parents,
        ):
            yield from json_files(folder / name, depth + 1)


def ends_of(file: Path) -> str:
    """The start and the end of a JSON file, as text."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(SAMPLE)
            stream.seek(max(SAMPLE, (os.fstat(stream.fileno()).st_size - SAMPLE) & -4))
            data += stream.read()
    except OSError:
        return ""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "replace")
    # The cut between the two samples may split a character or two; more than that is another encoding.
    is_legacy = encoding == "utf-8" and text.count("\ufffd") > 4 * (len(data) > SAMPLE)
    return data.decode("cp1252", "replace") if is_legacy else text


def looks_like_coco(file: Path) -> bool:
    """Judge by a glance. A file with a telling name counts even if broken, so that the check says so."""
    stem = file.stem.lower()
    if stem.startswith("image_info"):
        return False
    text = ends_of(file).lstrip()
    if stem.startswith("labels_") and '"bbox"' not in text:  # Datumaro's labels for whole images.
        return False
    if stem == "_annotations.coco" or (NAMED.fullmatch(stem) and not text.startswith("[")):
        return True
    if not text:
        return stem in UNNAMED or bool(SPLIT.fullmatch(stem))
    if is_lvis(text):
        return text.startswith("{") and "image_info" not in stem
    keys = set(re.findall(r'"(images|annotations|categories|file_name|image_id)"\s*:', text))
    # A file that was cut, or that ends in a long list of categories, may show only its images.
    return text.startswith("{") and (len(keys) >= 3 or keys == {"images", "file_name"})


def is_lvis(text: str) -> bool:
    """Its list of categories is so long that a glance at the file may show no other key."""
    return '"synset"' in text and '"instance_count"' in text


def describe(file: Path, root: Path) -> SplitFiles:
    folder = file.parent
    base = folder.parent if folder.name.lower() in ("annotations", "annotation", "labels") else folder
    named = NAMED.fullmatch(file.stem)
    text = ends_of(file)
    if named:
        prefix = named[1].lower()
        kind = next(kind for kind in KINDS if kind.rstrip("s") in prefix)
    elif '"segments_info"' in text:
        kind = "panoptic"
    else:
        kind = "captions" if '"caption"' in text and '"bbox"' not in text else "instances"

    if named and named[2]:
        name = named[2]
    elif named or file.stem.lower() in UNNAMED:
        name = base.name if base != root or SPLIT.search(base.name) else "default"
    else:
        name = file.stem
    names = [name, *(match[0] for match in SPLIT.finditer(name))]
    own = [
        path
        for n in names
        for path in (base / n / "images", base / n / "data", base / n, base / "images" / n)
    ]
    own += [
        path for n in names for path in (base.parent / n, base.parent / "images" / n) if root in base.parents
    ]
    shared = [base / "data", base / "images", folder, base]
    if is_lvis(text) and '"coco_url"' not in text:
        text = around_first_url(file)
    if not (listed := file_names(text)) and (urls := file_names(text, "coco_url")):
        # One file draws on several of COCO's folders, so its names start above them.
        above = [base, base / "images", base / "coco"]
        above += [base.parent, base.parent / "coco"] if root in base.parents or root == file else []
        folders = {name_in_url(url).partition("/")[0] for url in urls}
        found = (place for place in above if any((place / folder).is_dir() for folder in folders))
        return SplitFiles(name, kind, file, next(found, base))
    return SplitFiles(name, kind, file, image_folder(own, shared, listed, name))


def around_first_url(file: Path) -> str:
    """The images may lie in the middle of the file, which `ends_of` leaves out."""
    with open(file, "rb") as stream:
        while data := stream.read(16 * SAMPLE):
            if b'"coco_url"' in data:
                return data.decode(errors="replace")
    return ""


def name_in_url(url: str) -> str:
    """An LVIS image's folder and name, such as `val2017/000000397133.jpg`."""
    return "/".join(url.partition("?")[0].split("/")[-2:])


def file_names(text: str, key: str = "file_name") -> list[str]:
    names = []
    for literal in re.findall(rf'"{key}"\s*:\s*("(?:[^"\\]|\\.)*")', text)[:50]:
        try:
            names.append(json.loads(literal))
        except ValueError:
            continue
    return [name for name in names if name]


def find_file(folder: str, name: str) -> tuple[str, int] | None:
    """The file's path and size, allowing for Windows' separators and macOS's way with accents."""
    spellings = [name]
    if "\\" in name or not name.isascii():
        slashed = name.replace("\\", "/")
        spellings += [slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    for spelling in spellings:
        path = os.path.join(folder, spelling)
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(found.st_mode):
            return path, found.st_size
    return None


def image_folder(own: list[Path], shared: list[Path], names: list[str], split: str) -> Path:
    """The first folder that holds one of the named images; failing that, the likeliest."""
    folders = [folder for folder in own + shared if folder.is_dir()]
    for folder in folders:
        if any(find_file(str(folder), name) for name in names):
            return folder
    for folder in folders:
        if folder in own or any(
            name.lower().endswith((".jpg", ".jpeg", ".png")) for name in os.listdir(folder)
        ):
            return folder
    return shared[-1] / split
