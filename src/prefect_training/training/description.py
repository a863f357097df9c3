"""The description of a training."""

import os
import re
from pathlib import Path
from typing import Annotated, Protocol, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator

from prefect_training.errors import InvalidInput
from prefect_training.jobs.description import Text
from prefect_training.jobs.work import Program
from prefect_training.training.metrics import check_pattern


def _check_parameter_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
        raise ValueError(f"{name!r} cannot be passed as --{name}; use letters, digits, '_', '-' and '.'")
    return name


ParameterName = Annotated[str, AfterValidator(_check_parameter_name)]
ChannelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class Located(Protocol):
    @property
    def location(self) -> str: ...


class Training(Program):
    """A script that follows SageMaker's script mode, and so runs unchanged on every back end."""

    first_in_form = ("name", "script", "source", "hyperparameters", "data", "metrics", "resources", "env")

    name: Text = Field("train", min_length=1, title="Name", description="Shown in logs and in the scheduler.")
    script: Text = Field(
        min_length=1,
        title="Script",
        description="A file, a module, or file.py:function, in the source folder.",
    )
    source: Text | None = Field(
        None,
        title="Source folder",
        description="What the job gets a snapshot of. The script's folder if unset.",
    )
    hyperparameters: dict[ParameterName, JsonValue] = Field(
        {}, title="Hyperparameters", description='Such as {"epochs": 5}, passed as --epochs 5 and in $SM_HPS.'
    )
    data: dict[ChannelName, Text] = Field(
        {},
        title="Data channels",
        description="Locations by name; the script finds each at $SM_CHANNEL_<NAME>.",
    )
    channel: ChannelName = Field(
        "training", title="Main channel", description="The channel that gets the flow's data set."
    )
    metrics: dict[str, Annotated[str, AfterValidator(check_pattern)]] = Field(
        {}, title="Metrics", description="By name, a regular expression whose group captures the number."
    )

    @field_validator("hyperparameters")
    @classmethod
    def _only_finite_numbers(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name, value in given.items():
            if isinstance(value, float) and not abs(value) < float("inf"):
                raise ValueError(f"{name} is {value}, which JSON cannot hold; quote it to pass it as text")
        return given

    @property
    def label(self) -> str:
        return f"with {Path(self.script).name}" if self.name == "train" else self.name

    def on(self, dataset: Located | str | os.PathLike[str]) -> Self:
        """This training with `dataset` in its main channel."""
        location = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else dataset.location
        return self.model_copy(update={"data": {**self.data, self.channel: location}})

    def with_hyperparameters(self, values: dict[str, JsonValue]) -> Self:
        return self.model_copy(update={"hyperparameters": {**self.hyperparameters, **values}})

    def input_locations(self) -> dict[str, str]:
        return {name: self.locate(location) for name, location in self.data.items()}

    def source_folder(self) -> Path:
        if self.source is not None:
            return self.on_worker(self.source)
        script = self.on_worker(self._target)
        return script.parent if script.is_file() else self.on_worker(".")

    def entry(self) -> tuple[str, str]:
        """What the launcher is told to run in the snapshot, and the file there that holds it."""
        source, target = self.source_folder(), self._target
        function = self.script.removeprefix(target)
        for path in (Path(os.path.abspath(source / target)), self.on_worker(target)):
            if path.is_file() and path.is_relative_to(source):
                file = path.relative_to(source).as_posix()
                return ("./" if file.startswith("-") else "") + file + function, file
        if re.fullmatch(r"\w+(\.\w+)*", target) and not target.endswith((".py", ".sh")):
            stem = target.replace(".", "/")
            for file in (f"{stem}.py", f"{stem}/__main__.py", f"{stem}/__init__.py"):
                if (source / file).is_file():
                    return self.script, file
        raise InvalidInput(
            f"script: there is no {target!r} in {source}. "
            "Name a file or module there, or set source to its folder."
        )

    @property
    def _target(self) -> str:
        return re.sub(r":[A-Za-z_]\w*$", "", self.script)
