"""A program written against a release keeps working, so its names stay importable from where they were."""

from importlib import import_module
from inspect import get_annotations
from pathlib import Path

# A line for each module: its name, then its public names and their members.
RELEASED = Path(__file__).parent / "stored" / "names-0.1.0.txt"

# Parts of mechanisms that are gone. In name only, they would hide from a program that they do nothing.
WITHDRAWN = {
    # A run's jobs are found from its record; nothing is held in memory, and no supervisor calls these.
    "jobs.unattended",
    "jobs.run.Run.meet",
    "jobs.run.Run.take_up",
    "tasks.runs.PrefectRun.meet",
    "tasks.runs.PrefectRun.take_up",
    # Now `tree`. On the login node the agent shares one namespace with `files.walk.walk`.
    "slurm.agent.walk",
}


def has(module, name):
    name, _, member = name.partition(".")
    if not (hasattr(module, name) and member):
        return hasattr(module, name)
    kind = getattr(module, name)
    return hasattr(kind, member) or any(member in get_annotations(base) for base in kind.__mro__)


def test_released_names_are_where_they_were():
    missing = set()
    for path, *names in map(str.split, RELEASED.read_text().splitlines()):
        try:
            module = import_module(path)
        except ModuleNotFoundError as error:
            missing.add(error.name)
        else:
            missing.update(f"{path}.{name}" for name in names if not has(module, name))
    assert {name.removeprefix("prefect_training.") for name in missing} == WITHDRAWN
