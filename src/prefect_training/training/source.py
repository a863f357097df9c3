"""Which files of a source folder go into a snapshot."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from prefect_training.errors import InvalidInput

# No .gitignore can bring these back.
_NEVER = GitIgnoreSpec.from_lines(
    [
        *(".git", ".hg", ".svn"),
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".git-credentials"),
        *(".aws/", ".ssh/", ".prefect/", "id_rsa", "id_ecdsa", "id_ed25519"),
        *(".venv/", "__pycache__/", ".ipynb_checkpoints/", ".DS_Store", "nohup.out", "slurm-*.out"),
    ]
)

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


def _ignored(path: Path, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        relative = path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
        if (verdict := spec.check_file(relative).include) is not None:
            return verdict
    return False


def _inherited_rules(source: Path) -> _Rules:
    """The rules of the folders above, up to the repository's top, unless they hide the source itself."""
    top = next((folder for folder in (source, *source.parents) if (folder / ".git").exists()), source)
    above = [folder for folder in reversed(source.parents) if folder.is_relative_to(top)]
    rules = [rule for folder in above for rule in _rules_in(folder)]
    return [] if _ignored(source, rules) else rules


def _never(path: Path) -> bool:
    if path.is_dir() and ((path / "pyvenv.cfg").exists() or (path / "conda-meta").is_dir()):
        return True
    slash = "/" if path.is_dir() else ""
    return any(_NEVER.match_file(name + slash) for name in (path.name, Path(os.path.realpath(path)).name))


def _inode(path: str | Path | int) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def source_files(source: Path, patterns: Sequence[str], elsewhere: Iterable[str]) -> Iterator[Path]:
    """Files in a fixed order, links followed. `elsewhere` names data, which travels on its own."""
    try:
        excluded = [(source, GitIgnoreSpec.from_lines(patterns))]
    except ValueError as error:
        raise InvalidInput(f"exclude: {error}. Write it as in a .gitignore file.") from None
    # 1 and 2 are this process's own output, which may be redirected into the folder.
    skipped = {*map(_inode, elsewhere), _inode(1), _inode(2), None}

    def walk(folder: Path, rules: _Rules, seen: set[tuple[int, int] | None]) -> Iterator[Path]:
        rules, seen = rules + _rules_in(folder), seen | {_inode(folder)}
        for path in sorted(folder.iterdir()):
            if _inode(path) in seen or _never(path) or _ignored(path, excluded) or _ignored(path, rules):
                continue
            if path.is_dir():
                yield from walk(path, rules, seen)
            elif path.is_file():
                yield path

    return walk(source, _inherited_rules(source), skipped)
