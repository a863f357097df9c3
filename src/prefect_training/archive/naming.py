"""How an archive is known, wherever it lies: by a name that is safe to show, and a version."""

from __future__ import annotations

import hashlib
import re
from typing import Any, Protocol

from prefect_training.archive.progress import Report

ARCHIVE_NAME = re.compile(r"[^.].*\.(zip(\.001)?|tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)", re.I)


class Source(Protocol):
    """An archive before it is opened, here or far away."""

    # Safe to show: it has no password or signature.
    name: str

    def version(self) -> list[Any]:
        """Something that changes when the archive does."""

    def fetch(self, folder: str, report: Report) -> str:
        """The archive's path on this machine, downloaded into `folder` if need be."""


def is_archive_name(name: str) -> bool:
    # By an old custom, PyTorch checkpoints have such names.
    return bool(ARCHIVE_NAME.fullmatch(name)) and not name.endswith((".pth.tar", ".pt.tar"))


def without_secrets(location: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", location) if location.lower().startswith("http") else location


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
