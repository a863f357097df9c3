"""Creating a file whole and only if it is absent: the one atomic step that every record rests on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def draft_of(path: str, content: bytes, mode: int = 0o666) -> Iterator[str]:
    """A finished file beside `path` under a name of its own, which goes when the block ends."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        yield draft
    finally:
        os.unlink(draft)


def link_if_absent(draft: str, path: str) -> bool:
    try:
        os.link(draft, path)
    except FileExistsError:
        # NFS may repeat a call whose reply was lost, and then report our own link as being in the way.
        return os.path.samefile(draft, path)
    return True


def create_whole(path: str, content: bytes, mode: int = 0o666) -> bool:
    """Whether this call created the file."""
    if os.path.exists(path):
        return False
    with draft_of(path, content, mode) as draft:
        return link_if_absent(draft, path)
