"""The pull step that a worker runs before each of our flows."""

import os
from pathlib import Path

from prefect_training.blocks.local import workspace


def enter_folder(folder: str | None = None) -> dict[str, str]:
    """Leave the worker's temporary folder, which it deletes after the run, for one that lasts."""
    path = Path(folder).expanduser() if folder else workspace()
    path.mkdir(parents=True, exist_ok=True)
    os.chdir(path)
    return {"directory": str(path)}
