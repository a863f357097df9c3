"""What stays behind when a folder travels."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from prefect_training.errors import InvalidInput
from prefect_training.files.walk import Entry, files_below

# Nobody misses these, so nobody is told of them.
LITTER = ("__pycache__", ".ipynb_checkpoints", ".DS_Store", ".unarchive")
# Other hidden files may be data, as Zarr's are.
_NEVER = re.compile(
    r"\.(git|hg|svn|venv|envrc|netrc|pypirc|git-credentials|aws|ssh|prefect)"
    r"|.*\.env|\.env\..*|id_(rsa|ecdsa|ed25519)|" + "|".join(map(re.escape, LITTER))
)
# Beside a script these are leavings. In a data folder they may be what the job is to read.
_JOB_LOGS = re.compile(r"nohup\.out|slurm-.*\.out")

_Rules = list[tuple[Path, GitIgnoreSpec]]


def _rules_in(folder: Path) -> _Rules:
    file = folder / ".gitignore"
    if not file.is_file():
        return []
    specs: list[Any] = []
    for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        # Git passes over a malformed pattern too.
        with suppress(ValueError):
            specs += GitIgnoreSpec.from_lines([line]).patterns
    return [(folder, GitIgnoreSpec(specs))]


def _ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        relative = path.relative_to(folder).as_posix() + "/" * is_folder
        if (verdict := spec.check_file(relative).include) is not None:
            return verdict
    return False


def _inherited_rules(source: Path) -> _Rules:
    """The rules of the folders above, up to the repository's top, unless they hide the source itself."""
    top = next((folder for folder in (source, *source.parents) if (folder / ".git").exists()), source)
    above = [folder for folder in reversed(source.parents) if folder.is_relative_to(top)]
    rules = [rule for folder in above for rule in _rules_in(folder)]
    return [] if _ignored(source, True, rules) else rules


def never_travels(entry: Entry) -> bool:
    """Secrets, repositories, environments and litter, also behind a link. No pattern brings them back."""
    path = entry.path
    if entry.is_folder and (os.path.exists(f"{path}/pyvenv.cfg") or os.path.isdir(f"{path}/conda-meta")):
        return True
    paths = (path, os.path.realpath(path)) if os.path.islink(path) else (path,)
    return any(_NEVER.fullmatch(os.path.basename(each)) for each in paths)


def patterns_of(field: str, lines: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise InvalidInput(f"{field}: {error}. Write it as in a .gitignore file.") from None


def _inode(path: str | Path | int) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def source_files(source: Path, patterns: Sequence[str], elsewhere: Iterable[str]) -> Iterator[Path]:
    """Files in a fixed order, links followed. `elsewhere` names data, which travels on its own."""
    excluded = [(source, patterns_of("exclude", patterns))]
    # 1 and 2 are this process's own output, which may be redirected into the folder.
    skipped = {*map(_inode, elsewhere), _inode(1), _inode(2), None}

    @cache
    def rules(folder: Path) -> _Rules:
        return (_inherited_rules(source) if folder == source else rules(folder.parent)) + _rules_in(folder)

    def skip(entry: Entry) -> bool:
        path = Path(entry.path)
        return (
            _inode(path) in skipped
            or never_travels(entry)
            or bool(_JOB_LOGS.fullmatch(path.name))
            or any(_ignored(path, entry.is_folder, each) for each in (excluded, rules(path.parent)))
        )

    return (source / name[1:] for name, _ in files_below(str(source), skip))
