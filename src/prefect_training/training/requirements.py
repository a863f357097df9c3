"""A training's requirements, gathered with the files that they name so that they can travel by themselves."""

import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from prefect_training.errors import InvalidInput
from prefect_training.training.bundle import Bundle, source_bundle
from prefect_training.training.description import Training
from prefect_training.training.environment import PROJECT, REQUIREMENTS

_FILE_NAME = re.compile(r"[^<>=@]*\.(txt|in|toml|lock|ya?ml)", re.IGNORECASE)
_COMMENT = re.compile(r"(?<!\S)#.*")
_OPTION = re.compile(r"(-[rcef]|--requirement|--constraint|--editable|--find-links)[\s=]*(.+?)( --.*|)")
_LOCAL_PACKAGE = re.compile(r"(?:file:)?(\.[^[;]*|[^[;@:]*(?:/[^[;@:]*|\.whl|\.tar\.gz|\.zip))(\[.*|;.*|)")
_PACKAGE_FILES = (".whl", ".tar.gz", ".zip")
_NAMED_PATH = re.compile(r"([\w.-]+(?:\[[^]]*\])?) *@ *(?:file:)?(\.[^;]*)(;.*|)")
_DEEPEST = 20


def requirements_bundle(training: Training) -> Bundle | None:
    """Its id changes with all that would change the environment, and with nothing else."""
    if not (wanted := training.requirements):
        return None
    gathering = _Gathering(training)
    if isinstance(wanted, str) and (path := _file_named(wanted, training)):
        if path.suffix.lower() == ".toml":
            return gathering.project(path)
        lines = gathering.file(path, depth=0)
    else:
        listed = wanted.splitlines() if isinstance(wanted, str) else wanted
        lines = list(gathering.lines(listed, training.on_worker("."), depth=0))
    return gathering.bundle | Bundle({REQUIREMENTS: _joined(lines)}) if lines else None


def _file_named(wanted: str, training: Training) -> Path | None:
    """None where the text is itself a requirement."""
    places = (training.on_worker(wanted), training.source_folder() / wanted)
    if wanted.endswith(_PACKAGE_FILES):
        return None
    return next(filter(os.path.isfile, places), places[0] if _FILE_NAME.fullmatch(wanted) else None)


def _joined(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _read(path: Path) -> str:
    if path.suffix.lower() in (".py", ".cfg"):
        raise InvalidInput(
            f"requirements: {path} is part of a project. Write requirements: [.] for all of it."
        )
    if path.suffix.lower() in (".yml", ".yaml", ".lock") or path.name == "Pipfile":
        raise InvalidInput(f"requirements: {path} is not in pip's format. Export it as a requirements.txt.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInput(f"requirements: cannot read {path} ({error}). Name a UTF-8 text file.") from None


class _Gathering:
    """Reads requirements, and collects in `bundle` the files that they name."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._files_read = 0
        self.bundle = Bundle({})

    def project(self, path: Path) -> Bundle:
        try:
            tables = tomllib.loads(text := _read(path))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InvalidInput(f"requirements: {path} is not valid TOML ({error}). Mend it.") from None
        sources = tables.get("tool", {}).get("uv", {}).get("sources", {})
        stands_alone = "dependencies" in tables.get("project", {}) and not re.search(
            "path|workspace", str(sources)
        )
        others = Bundle({}) if stands_alone else self._snapshot(path.parent)
        return others | Bundle({PROJECT: text.encode()})

    def file(self, path: Path, depth: int) -> list[str]:
        self._files_read += 1
        if depth > _DEEPEST or self._files_read > _DEEPEST**2:
            raise InvalidInput(
                f"requirements: the files around {path} include each other without end. Mend them."
            )
        text = _COMMENT.sub("", _read(path)).replace("\\\n", " ")
        return list(self.lines(text.splitlines(), path.parent, depth + 1))

    def lines(self, lines: Iterable[str], folder: Path, depth: int) -> Iterator[str]:
        for line in filter(None, (_COMMENT.sub("", line).strip() for line in lines)):
            given = _OPTION.fullmatch(line)
            option, value = (given[1].lstrip("-")[0], given[2].strip("'\"")) if given else ("", line)
            local = _LOCAL_PACKAGE.fullmatch(value)
            if "://" in value or value.startswith("git+") or (line.startswith("-") and not given):
                # An editable install would point into a folder that is gone after the build.
                yield value if option == "e" else line
            elif option == "r":
                yield from self.file(folder / value, depth)
            elif option == "c":
                constraints = _joined(self.file(folder / value, depth))
                yield f"-c {self._add(Bundle({'constraints.txt': constraints}))}/constraints.txt"
            elif option == "f":
                yield f"-f {self._carry(folder, value)}"
            elif named := _NAMED_PATH.fullmatch(value):
                yield f"{named[1]} @ {self._carry(folder, named[2].strip())} {named[3]}"
            elif local:
                yield self._carry(folder, local[1].strip()) + local[2]
            else:
                yield self._carry(folder, value) if option == "e" else line

    def _carry(self, folder: Path, name: str) -> str:
        """An absolute path is the compute's, such as a site's wheels. A relative one travels."""
        if name.startswith(("/", "$")):
            return name
        places = (folder / name, self._training.source_folder() / name)
        if not (path := next(filter(Path.exists, places), None)):
            raise InvalidInput(
                f"requirements: there is no {shlex.quote(name)} in {folder}. Correct the path."
            )
        if path.is_dir():
            return self._add(self._snapshot(path))
        return f"{self._add(Bundle({path.name: path.read_bytes()}))}/{path.name}"

    def _snapshot(self, folder: Path) -> Bundle:
        return source_bundle(self._training.model_copy(update={"source": os.fspath(folder)}))

    def _add(self, part: Bundle) -> str:
        self.bundle |= part.inside(part.id)
        return f"./{part.id}"
