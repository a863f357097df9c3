"""The description of a training."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    PlainSerializer,
    PrivateAttr,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from prefect_training.errors import InvalidInput
from prefect_training.files.location import resolved
from prefect_training.jobs.description import Text
from prefect_training.jobs.work import Program, SpendingCap
from prefect_training.training import placeholders
from prefect_training.training.arguments import STYLES
from prefect_training.training.command import check_words, program_in, script_in, words_of
from prefect_training.training.metric import Metric
from prefect_training.training.metrics import check_pattern, default_pattern, written_default
from prefect_training.training.packed import Packed


def _unquoted(given: Any) -> Any:
    """YAML reads {model_dir} without quotes as a mapping."""
    if isinstance(given, dict) and list(given.values()) == [None]:
        (name,) = given
        return f"{{{name}}}" if placeholders.is_ours(str(name)) else given
    if isinstance(given, dict):
        return {key: _unquoted(item) for key, item in given.items()}
    return list(map(_unquoted, given)) if isinstance(given, list) else given


def _word(given: Any) -> Any:
    return str(given).lower() if isinstance(given, bool) else _unquoted(given)


def _text_or(other: str) -> Discriminator:
    """So that a mistake is told once, and not for each form that the field can take."""
    return Discriminator(lambda given: "[text]" if isinstance(given, str | os.PathLike) else other)


# Which names can be passed depends on `arg_style`.
ParameterName = Annotated[str, Field(min_length=1)]
ChannelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
# YAML writers refuse a `Resolved`.
DataLocation = Annotated[Text, PlainSerializer(lambda location: str(location), return_type=str)]
ArgStyle = Annotated[
    Literal[*STYLES],  # type: ignore[valid-type]
    BeforeValidator(lambda given: given.strip().lower() if isinstance(given, str) else given),
]
Words = tuple[Annotated[Text, BeforeValidator(_word)], ...]
MetricSource = Annotated[
    Annotated[str, AfterValidator(check_pattern), Tag("[text]")] | Annotated[Metric, Tag("[fields]")],
    _text_or("[fields]"),
]


class TrialFacts(NamedTuple):
    """What a search tells a training that is one of its trials."""

    number: int = 0
    seed: int = 0
    # The names of the parameters that the search chooses.
    sampled: tuple[str, ...] = ()


class Located(Protocol):
    """Anything that says where its data lies, such as a `Dataset`."""

    @property
    def location(self) -> str: ...


class Training(Program):
    """A command, or a script that follows SageMaker's script mode. It runs unchanged on every back end."""

    outside_identity = Program.outside_identity | {"max_cost"}
    first_in_form = (
        *("name", "command", "arg_style", "script", "source", "requirements"),
        *("hyperparameters", "data", "metrics", "resources", "env"),
    )

    name: Text = Field("train", min_length=1, title="Name", description="Shown in logs and in the scheduler.")
    command: Text | Words | None = Field(
        None,
        title="Command",
        description="Such as: python train.py {data.training} --output {model_dir} {args}",
    )
    arg_style: ArgStyle | None = Field(
        None,
        title="Argument style",
        description="How hyperparameters are passed. If unset: flags for a command, sagemaker for a script.",
    )
    script: Text | None = Field(
        None,
        min_length=1,
        title="Script",
        description="In place of a command: a file, a module, or file.py:function, in the source folder.",
    )
    source: Text | None = Field(
        None,
        title="Source folder",
        description="What the job gets a snapshot of. If unset: the script's folder, or the base folder.",
    )
    max_cost: SpendingCap = None
    requirements: Text | Words | None = Field(
        None,
        title="Requirements",
        description="A requirements.txt or pyproject.toml, or a list, to add to the block's Python.",
    )
    hyperparameters: dict[ParameterName, JsonValue] = Field(
        {}, title="Hyperparameters", description='Such as {"epochs": 5}, passed as --epochs 5 and in $SM_HPS.'
    )
    data: dict[ChannelName, DataLocation] = Field(
        {},
        title="Data channels",
        description="Locations by name; the script finds each at $SM_CHANNEL_<NAME>.",
    )
    channel: ChannelName = Field(
        "training", title="Main channel", description="The channel that gets the flow's data set."
    )
    metrics: dict[str, MetricSource] = Field(
        {},
        title="Metrics",
        description='By name: a regular expression that captures the number, or such as {"file": '
        '"{model_dir}/results.csv", "column": "top1", "take": "max"}',
    )

    _trial: TrialFacts = PrivateAttr(TrialFacts())
    _packed: Packed | None = PrivateAttr(None)

    @field_validator("command")
    @classmethod
    def _is_a_command(cls, given: str | Words | None) -> str | Words | None:
        if given is not None:
            check_words(words_of(given))
        return given

    @field_validator("metrics", mode="before")
    @classmethod
    def _names_are_enough(cls, given: Any) -> Any:
        given = dict.fromkeys(map(str, given)) if isinstance(given, list | tuple) else given
        return (
            {name: {} if at is None else at for name, at in given.items()} if type(given) is dict else given
        )

    @field_validator("hyperparameters")
    @classmethod
    def _passable(cls, given: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        for name, value in given.items():
            if isinstance(value, float) and not abs(value) < float("inf"):
                raise ValueError(f"{name} is {value}, which JSON cannot hold; quote it to pass it as text")
        return {name: _unquoted(v) for name, v in given.items()} if info.data.get("command") else given

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.command and self.script:
            raise ValueError("command and script are both given; keep one")
        if not (self.command or self.script):
            raise ValueError("command or script is missing; give one, such as command: python train.py")
        self.check_names("hyperparameters", self.hyperparameters)
        self.check_placeholders(complete=False)
        return self

    def check_names(self, field: str, names: Iterable[str]) -> None:
        style = STYLES[self.style]
        for name in names:
            if not re.fullmatch(style.names, name, re.ASCII):
                fits_hydra = re.fullmatch(STYLES["hydra"].names, name, re.ASCII)
                raise ValueError(
                    f"{field}: {name!r} cannot be passed in the {self.style} style; use "
                    f"{style.names_in_words}{', or set arg_style: hydra' if fits_hydra else ''}"
                )

    def check_placeholders(self, *, complete: bool = True) -> None:
        """Until the training is `complete`, a flow may still add data and a search parameters."""
        known = [
            *placeholders.NAMES,
            *(f"params.{name}" for name in (*self.hyperparameters, *self.trial.sampled)),
            *(f"data.{name}" for name in self.data),
        ]
        fields: dict[str, object] = {"metrics": [metric.file for metric in self.metric_sources.values()]}
        if self.command:
            fixed = {n: value for n, value in self.hyperparameters.items() if n not in self.trial.sampled}
            words = [word for word in self.words if word != "{args}"]
            fields |= {"command": words, "env": self.env, "hyperparameters": fixed}
        for field, value in fields.items():
            for name in placeholders.braced_in(value):
                if complete or not name.startswith(("params.", "data.")):
                    placeholders.refuse_unknown(field, name, known, typed=field in ("command", "metrics"))

    @property
    def words(self) -> list[str]:
        """The command; empty for a script."""
        return words_of(self.command or ())

    @property
    def style(self) -> str:
        return self.arg_style or ("flags" if self.command else "sagemaker")

    @property
    def trial(self) -> TrialFacts:
        return self._trial

    @property
    def metric_sources(self) -> dict[str, Metric]:
        return {
            name: Metric(pattern=None if at == written_default(name) else at) if isinstance(at, str) else at
            for name, at in self.metrics.items()
        }

    @property
    def metric_patterns(self) -> dict[str, str]:
        """For the metrics that are read from the log."""
        return {
            name: metric.pattern or default_pattern(metric.column or name)
            for name, metric in self.metric_sources.items()
            if not metric.file
        }

    @property
    def label(self) -> str:
        runs = self.script or script_in(self.words) or program_in(self.words)
        return f"with {Path(runs).name}" if self.name == "train" else self.name

    @property
    def cpus_per_process(self) -> int | None:
        return self.resources.cpus and max(1, self.resources.cpus // self.resources.ranks_per_node)

    def as_trial(self, facts: TrialFacts) -> Self:
        trial = self.model_copy()
        trial._trial = facts
        return trial

    @property
    def packed(self) -> Packed | None:
        return self._packed

    def packed_as(self, packed: Packed) -> Self:
        """This training, reading nothing on the worker."""
        training = self.model_copy()
        training._packed = packed
        return training

    def on(self, dataset: Located | str | os.PathLike[str]) -> Self:
        """This training with `dataset` in its main channel."""
        location = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else dataset.location
        location = resolved(location, getattr(dataset, "written", ""))
        return self.model_copy(update={"data": {**self.data, self.channel: location}})

    def with_hyperparameters(self, values: dict[str, JsonValue]) -> Self:
        return self.model_copy(update={"hyperparameters": {**self.hyperparameters, **values}})

    def input_locations(self) -> dict[str, str]:
        if self._packed:
            return self._packed.data
        return {name: self.locate(location) for name, location in self.data.items()}

    def source_folder(self) -> Path:
        if self.source is not None:
            return self.on_worker(self.source)
        script = self.on_worker(self._target)
        return script.parent if self.script and script.is_file() else self.on_worker(".")

    def entry(self) -> tuple[str, str]:
        """What the launcher is told to run in the snapshot, and the file there that holds it."""
        if self._packed:
            return self._packed.entry
        if not self.script:
            return self.words[0], self._file_of_command()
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

    def _file_of_command(self) -> str:
        source, program, file = self.source_folder(), self.words[0], script_in(self.words)
        path = Path(os.path.abspath(source / (file or program)))
        interpreter = "python" if program.endswith(".py") else "bash"
        if not file:
            if program.endswith((".py", ".sh")) and path.parent == source and path.is_file():
                raise InvalidInput(f"command: {program} is not on the PATH. Write {interpreter} {program}.")
            return ""
        if not (path.exists() and path.is_relative_to(source)):
            raise InvalidInput(
                f"command: there is no {file!r} in {source}. Name a file there, or set source to its folder."
            )
        if file == program and not path.stat().st_mode & 0o100:
            raise InvalidInput(
                f"command: {file} is not executable. Write {interpreter} {file}, or chmod +x it."
            )
        return path.relative_to(source).as_posix() if path.is_file() else ""

    @property
    def _target(self) -> str:
        return re.sub(r":[A-Za-z_]\w*$", "", self.script or "")
