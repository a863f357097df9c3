"""Tells formats apart by content, and says what a file is when it is no archive."""

from __future__ import annotations

import os
import re
from typing import BinaryIO

from prefect_training.archive.members import BadArchive, Reader, cut_short, damaged
from prefect_training.archive.parts import parts_beside
from prefect_training.archive.safety import Limits
from prefect_training.archive.sources import is_archive_name
from prefect_training.archive.tar_headers import BLOCK, ZEROS, is_header
from prefect_training.archive.tars import CompressedTar, PlainTar
from prefect_training.errors import InvalidInput

COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # pzstd starts with a skippable frame.
}
WEB_PAGE = "a web page, not an archive: the download probably met a login or error page. Download it again"
IMPOSTORS = {
    b"<!doctype html": f"an HTML {WEB_PAGE[2:]}",
    b"<html": f"an HTML {WEB_PAGE[2:]}",
    b"<": WEB_PAGE,
    b"version https://git-lfs": "a Git LFS pointer, not the archive itself. Run `git lfs pull`",
    b"7z\xbc\xaf": "a 7z archive, which is not supported. Pack it as a tar or a zip",
    b"rar!": "a RAR archive, which is not supported. Pack it as a tar or a zip",
}


def name_may_hide_archive(name: str) -> bool:
    """Whether only the content can tell. Other extensions are believed: .npz, .pt and .xlsx are zips too."""
    return bool(re.fullmatch(r"\.?[^.]*(\.(gz|bz2|xz|zst))?|.*\.(\d+|php|aspx?|cgi|download)", name, re.I))


def is_archive(path: str) -> bool:
    """Whether a file is meant to be unpacked."""
    name = os.path.basename(path)
    if os.path.isfile(path) and parts_beside(path):
        return True
    if not os.path.isfile(path) or not name_may_hide_archive(name):
        return is_archive_name(name) and os.path.isfile(path)
    try:
        with open(path, "rb") as file:
            # A zip that was cut short has no index, and unpacking will say so.
            if is_archive_name(name) or os.pread(file.fileno(), 4, 0) == b"PK\3\4":
                return True
            return any(open_reader(path, file, Limits()).members())
    except InvalidInput:
        return False
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def open_reader(name: str, file: BinaryIO, limits: Limits, metadata_encoding: str | None = None) -> Reader:
    head = os.pread(file.fileno(), BLOCK, 0)
    if is_header(head) or head == ZEROS:
        return PlainTar(name, file)
    for magic, compression in COMPRESSIONS.items():
        if head.startswith(magic):
            return CompressedTar(name, file, compression, limits)

    from prefect_training.archive.zips import Zip, find_end, split_zip

    has_index = find_end(file.fileno(), os.fstat(file.fileno()).st_size) is not None
    if re.search(r"\.z\d\d+$", name.lower()) and not (has_index and head.startswith(b"PK")):
        raise split_zip(name)
    if head.startswith(b"PK\7\x08") and not has_index:
        raise split_zip(name)
    if has_index or head.startswith(b"PK\3\4"):
        return Zip(name, file, limits, metadata_encoding)
    if not head:
        raise BadArchive(f"{name} is empty. Download or copy it again.")
    if head[257:262] == b"ustar":
        raise (cut_short if len(head) < BLOCK else damaged)(name, "its first tar header is not whole")
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for magic, what in IMPOSTORS.items():
        if start.startswith(magic):
            raise BadArchive(f"{name} is {what}.")
    raise BadArchive(
        f"{name} is not a zip or a tar (plain, gzip, bzip2, xz or zstd): it starts with {head[:16]!r}. "
        "Check that it is the right file."
    )
