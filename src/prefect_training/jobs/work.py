"""The bases of everything that a back end can be asked to run."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from prefect_training.files.location import resolved
from prefect_training.jobs.description import Description, Text
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.retry import RetryPolicy
from prefect_training.jobs.states import JobState
from prefect_training.jobs.units import Memory, format_memory, megabytes


def _check_variable_names(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} cannot name a variable; use letters, digits and underscores")
    return env


def _amount(given: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if given is None or (not isinstance(given, bool) and 0 < float(given) < math.inf):
            return given and float(given)
    raise ValueError(
        f"{given!r} is no cap; write a plain number above 0, such as 50, in the unit of price_per_hour, "
        "or leave it out"
    )


Environment = Annotated[dict[str, Text], AfterValidator(_check_variable_names)]
SpendingCap = Annotated[
    Annotated[float, Field(gt=0)] | None,
    BeforeValidator(_amount),
    Field(
        title="Spending cap",
        description="In the unit of the blocks' price_per_hour. No job starts that could pass it.",
    ),
]


class Work(Description):
    """A `Job`, a `Training` or a `Tuning`."""

    name: Text = Field(min_length=1, title="Name", description="Shown in logs and in the scheduler.")

    _identity: str = PrivateAttr("")

    @property
    def given_identity(self) -> str:
        """Empty unless this is the work that another checkout began."""
        return self._identity

    def known_as(self, identity: str) -> Self:
        work = self.model_copy()
        work._identity = identity
        return work

    @property
    def program(self) -> "Program":
        """What in the end runs on the machines."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        """What the names of flow runs and task runs call it."""
        return self.name


class Program(Work):
    """Work that is one program: where its files are, what it needs, and when it is tried again."""

    # The source's content is compared by fingerprint; where a checkout happens to lie must not matter.
    outside_identity: ClassVar[frozenset[str]] = frozenset(
        {"retry", "base_dir", "exclude", "max_source_size"}
    )

    source: Text | None = Field(
        None, title="Source folder", description="A folder on the worker. The job runs in a snapshot of it."
    )
    exclude: tuple[str, ...] = Field(
        (), title="Leave out", description="More .gitignore patterns for the snapshot."
    )
    max_source_size: Memory = Field("100M", title="Largest snapshot", description="A larger one is refused.")
    base_dir: Text | None = Field(
        None, title="Base folder", description="Where relative paths start. The current folder if unset."
    )
    resources: Resources = Field(Resources(), title="Resources")
    env: Environment = Field({}, title="Environment", description="Variables set in the job.")
    retry: RetryPolicy = Field(RetryPolicy(), title="Retry policy")

    @model_validator(mode="after")
    def _memory_factor_needs_memory(self) -> Self:
        if self.retry.memory_factor and not self.resources.memory:
            raise ValueError("retry.memory_factor needs resources.memory to start from")
        return self

    @property
    def program(self) -> Self:
        return self

    def on_worker(self, path: str) -> Path:
        return Path(os.path.abspath(Path(self.base_dir or "").expanduser() / Path(path).expanduser()))

    def locate(self, location: str) -> str:
        """A relative path that exists on the worker is made absolute; any other location is left alone."""
        if "://" in location or not os.path.exists(path := self.on_worker(location)):
            return location
        return resolved(path, location)

    def source_folder(self) -> Path | None:
        return None if self.source is None else self.on_worker(self.source)

    def leaving_out(self, *locations: str | Path | None) -> Self:
        """This program with files that are not code, such as its config and outputs, out of the snapshot."""
        if (source := self.source_folder()) is None:
            return self
        source = source.resolve()
        paths = [Path(location).expanduser().absolute() for location in locations if location]
        paths = [path.parent.resolve() / path.name for path in paths]
        inside = [path.relative_to(source).as_posix() for path in paths if source in path.parents]
        patterns = ["/" + re.sub(r"[\\*?\[\] ]", r"\\\g<0>", name) for name in inside]
        return self.model_copy(update={"exclude": tuple(dict.fromkeys((*self.exclude, *patterns)))})

    def input_locations(self) -> dict[str, str]:
        """The data that the program reads, by the name that messages call it."""
        return {}

    def script_text(self) -> str:
        """The batch script; empty if the program is none."""
        return ""

    def needs_slurm(self) -> list[str]:
        """The fields in use that no other compute can honour."""
        return []

    @property
    def cpus_per_process(self) -> int | None:
        """The share of a node's `cpus` for each process that we start there."""
        return self.resources.cpus

    def resources_after(self, endings: Sequence[JobState]) -> Resources:
        """The resources for the attempt that follows attempts that ended so."""
        increases = endings.count(JobState.OUT_OF_MEMORY)
        if not (increases and self.retry.memory_factor and self.resources.memory):
            return self.resources
        memory = round(megabytes(self.resources.memory) * self.retry.memory_factor**increases)
        return self.resources.model_copy(update={"memory": format_memory(memory)})
