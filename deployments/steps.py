"""The pull step that a worker runs before each of our flows."""

import os
from pathlib import Path

from prefect.settings import get_current_settings


def default_folder() -> Path:
    return get_current_settings().home / "training" / "workspace"


def enter_folder(folder: str | None = None) -> dict[str, str]:
    """Leave the worker's temporary folder, which it deletes after the run, for one that lasts."""
    path = Path(folder).expanduser() if folder else default_folder()
    path.mkdir(parents=True, exist_ok=True)
    os.chdir(path)
    return {"directory": str(path)}
