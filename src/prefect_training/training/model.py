"""Bringing a model to the worker: whole or not at all, once, and without harming what is there."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import Field, JsonValue

from prefect_training.errors import InvalidInput, TrainingError
from prefect_training.jobs.files import UNFINISHED
from prefect_training.jobs.records import Record
from prefect_training.reporting.files import replacing

NOTE = "prefect-training.json"


class NoModel(TrainingError):
    """The job saved nothing."""


class Model(Record):
    """A model on the worker. All but `path` is kept beside it, in prefect-training.json."""

    path: Path = Field(Path(), exclude=True)
    job_id: str
    location: str
    params: dict[str, JsonValue]
    metrics: dict[str, float]
    # The objective's value, for the best model of a search.
    value: float | None = None
    # A bash script that runs the training again, from the same snapshot and data.
    command: str = ""
    # Each file's size, by its path in the folder.
    files: dict[str, int] = Field(default_factory=dict)


def download(wanted: Model, fetch: Callable[[str, Path], None]) -> Model:
    destination = Path(os.path.abspath(wanted.path.expanduser()))
    if destination.exists() and not destination.is_dir():
        raise InvalidInput(f"{destination} is a file. Name a folder for the model.")
    with _turn_at(destination) as draft:
        earlier = _note_in(destination)
        if earlier and _is_whole(earlier, wanted, destination):
            return earlier.model_copy(update={"path": destination})
        fetch(wanted.location, draft)
        shutil.rmtree(draft / UNFINISHED, ignore_errors=True)
        paths = [path for path in sorted(draft.rglob("*")) if path.is_file() and path != draft / NOTE]
        if not paths:
            raise NoModel(
                f"Job {wanted.job_id} left no model in {wanted.location}. "
                "Have the script save it under {model_dir}, which is $SM_MODEL_DIR."
            )
        sizes = {path.relative_to(draft).as_posix(): path.stat().st_size for path in paths}
        model = wanted.model_copy(update={"path": destination, "files": sizes})
        (draft / NOTE).write_bytes(model.encode())
        if destination.exists():
            _move_in(draft, model, earlier)
        else:
            draft.rename(destination)
        return model


def save_repeat(model: Model | None, folder: Path) -> Path | None:
    if not (model and model.command):
        return None
    with replacing(folder / "repeat.sh") as draft:
        draft.write_text(model.command, encoding="utf-8")
        draft.chmod(0o755)
    return folder / "repeat.sh"


@contextmanager
def _turn_at(destination: Path) -> Iterator[Path]:
    """Wait for other downloads beside this one, and yield a cleared folder on the same file system."""
    home = destination if destination.is_dir() else destination.parent
    draft = home / f".{destination.name}.download"
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = os.open(destination.parent, os.O_RDONLY)
        try:
            # Some network file systems cannot lock a folder.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            _clear(draft)
            draft.mkdir(exist_ok=True)
            yield draft
            shutil.rmtree(draft, ignore_errors=True)
        finally:
            with suppress(OSError):
                _clear(draft)
            os.close(lock)
    except OSError as error:
        raise TrainingError(
            f"Cannot put the model in {destination}: {error}. Free it or name another."
        ) from None


def _clear(draft: Path) -> None:
    """Remove it, but for what a download can carry on from."""
    if not any(path.is_file() for path in (draft / UNFINISHED).rglob("*")):
        shutil.rmtree(draft, ignore_errors=True)
    for path in set(draft.glob("*")) - {draft / UNFINISHED}:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _note_in(folder: Path) -> Model | None:
    note = folder / NOTE
    return Model.decode(note.read_bytes(), str(note)) if note.is_file() else None


def _is_whole(earlier: Model, wanted: Model, folder: Path) -> bool:
    return (earlier.job_id, earlier.location) == (wanted.job_id, wanted.location) and all(
        (folder / name).is_file() and (folder / name).stat().st_size == size
        for name, size in earlier.files.items()
    )


def _move_in(draft: Path, model: Model, earlier: Model | None) -> None:
    """Replace the files of an earlier download, and no others."""
    folder = model.path
    ours = {
        name
        for name in (earlier.files if earlier else ())
        if (folder / name).resolve().is_relative_to(folder.resolve())
    }
    if foreign := [name for name in model.files if name not in ours and os.path.lexists(folder / name)]:
        raise InvalidInput(
            f"{folder / foreign[0]} is in the way, and no earlier download put it there. "
            "Move it, or name another folder."
        )
    # Until the last step the note names no job, so a download that is cut short is never taken as done.
    unfinished = model.model_copy(update={"job_id": "", "files": dict.fromkeys(ours, 0) | model.files})
    with replacing(folder / NOTE) as note:
        note.write_bytes(unfinished.encode())
    for name in ours:
        (folder / name).unlink(missing_ok=True)
    for name in (*model.files, NOTE):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
