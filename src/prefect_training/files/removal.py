"""Freeing what jobs left. It is also sent to login nodes, so it needs only Python 3.6's standard library."""

import os
import shutil
import stat


def _lies_in_a_job(jobs: bytes, path: bytes) -> bool:
    """Whether it is there, directly in a folder of `jobs` that is no link to somewhere else."""
    folder, name = os.path.split(path)
    is_plain = name not in (b"", b".", b"..") and os.path.basename(folder) not in (b"", b".", b"..")
    is_inside = os.path.dirname(folder) == jobs and not os.path.islink(folder)
    return is_plain and is_inside and os.path.lexists(path)


def size_in_job(jobs: bytes, path: bytes) -> "int | None":
    """The bytes that `remove_in_job` would free. None if it would remove nothing."""
    if not _lies_in_a_job(jobs, path):
        return None
    below = () if os.path.islink(path) else os.walk(path)
    paths = [path, *(os.path.join(folder, name) for folder, _, names in below for name in names)]
    # A file that has another name stays on the disk.
    return sum(at.st_size for at in map(os.lstat, paths) if stat.S_ISREG(at.st_mode) and at.st_nlink == 1)


def remove_in_job(jobs: bytes, path: bytes) -> None:
    """A link is removed, and never what it leads to."""
    if not _lies_in_a_job(jobs, path):
        return
    if os.path.islink(path) or not os.path.isdir(path):
        os.unlink(path)
        return
    # Copies of read-only folders are read-only too.
    for folder, _, _ in os.walk(path):
        if not os.access(folder, os.W_OK):
            os.chmod(folder, 0o700)
    shutil.rmtree(path)
