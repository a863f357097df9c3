"""What a training flow starts from: the user's script and data, or the example and its drawn shapes."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar

from prefect.settings import get_current_settings
from pydantic import Field

import prefect_training
from prefect_training.archive.sources import is_archive_name, without_secrets
from prefect_training.blocks.compute import Compute
from prefect_training.coco.dataset import CocoDataset, Dataset
from prefect_training.coco.forecast import Forecast
from prefect_training.errors import InvalidInput
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.identity import identify, label
from prefect_training.jobs.spending import open_purse
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tasks.data import plan_data, prepare_data
from prefect_training.tasks.runs import current_run
from prefect_training.training.description import Training
from prefect_training.tuning.description import Tuning

EXAMPLE = Path(prefect_training.__file__).parent / "example"
SYNTHETIC = "The data is synthetic: drawn shapes in COCO's format. Pass --data to use your own."
# File systems that only jobs on SageMaker see, so nothing can be done to their data first.
_MOUNTED = ("efs://", "fsx://")
LAST_ZERO = re.compile(r"\d+\.\d+0")

Data = Annotated[
    str | dict[str, str] | None,
    form_field(
        title="Data",
        description="A folder, file, archive or URI, or several by channel name. The config's own if unset.",
    ),
]
CheckCoco = Annotated[
    Annotated[bool, Field(title="On or off")] | None,
    form_field(title="Check as COCO", description="If unset, data is checked when it looks like COCO."),
]
Work = TypeVar("Work", Training, Tuning)


def parse_data(flags: list[str] | str | None, training: Training) -> Data:
    """The flow's `data`, from each `--data [NAME=]LOCATION`."""
    flags = [flags] if isinstance(flags, str) else [flag for flag in flags or () if flag]
    channels: dict[str, str] = {}
    for flag in flags:
        name, equals, location = flag.partition("=")
        if not equals or "/" in name or os.path.lexists(flag):
            if len(flags) == 1:
                return flag
            name, location = training.channel, flag
        if name in channels:
            raise InvalidInput(
                f"--data fills the channel {name!r} twice. Name each, as --data NAME=LOCATION."
            )
        channels[name] = location
    return _check_channels(channels, training) or None


class Inputs:
    """A run's data channels: first as they are planned, and then as they were prepared."""

    def __init__(
        self,
        training: Training,
        data: Data,
        compute: Compute,
        check_coco: bool | None = None,
        prepare: bool = True,
    ) -> None:
        self._training, self._compute = training, compute
        self._check_coco, self._prepare = check_coco, prepare
        given = {training.channel: data} if data and isinstance(data, str) else data or {}
        self._given = _check_channels(given, training)
        self._synthetic = not (given or training.data) and runs_the_example(training)
        if self._synthetic:
            self._given = {training.channel: _shapes_archive()}
        self._own = {name: at for name, at in training.input_locations().items() if name not in self._given}
        if check_coco and not (self._own or self._given):
            raise InvalidInput("--check-coco has no data to check. Pass --data, or leave it out.")
        self._datasets: dict[str, Dataset] = {}

    @classmethod
    def of(cls, training: Training, data: "Data | Inputs", compute: Compute) -> "Inputs":
        return data if isinstance(data, Inputs) else cls(training, data, compute)

    def go_on_with_shapes(
        self, work: Training | Tuning, key: str | None, typed: Mapping[str, Any] | None = None
    ) -> None:
        """Format 1 gave the shapes to any script without data. Work that began so must keep its identity."""
        if self._given or self._own or not (self._training.script and _shapes_path().exists()):
            return
        backend, shapes = self._compute.backend(), str(_shapes_path())
        work = work.on(plan_data(shapes, backend, True).location if self._prepare else shapes)
        forms = [work]
        if isinstance(work, Training) and (numbers := _as_numbers(typed)):
            forms.append(work.with_hyperparameters(numbers))
        if any(self._has_begun(form, key) for form in forms):
            self._synthetic, self._given = True, {self._training.channel: shapes}

    def go_on_with_numbers(
        self, training: Training, typed: Mapping[str, Any] | None, key: str | None
    ) -> Training:
        """Format 1 read `--set x=12.10` as 12.1. A job that began so must keep its identity."""
        numbers = _as_numbers(typed)
        if not numbers or self._has_begun(training, key):
            return training
        earlier = training.with_hyperparameters(numbers)
        if not self._has_begun(earlier, key):
            return training
        current_run().log.warning(
            f"Going on with this key's job, which has {numbers}. For a new one, change the key."
        )
        return earlier

    def _has_begun(self, work: Training | Tuning, key: str | None) -> bool:
        backend, scope = self._compute.backend(), current_run(key).scope
        title = work.title if isinstance(work, Tuning) else work.name
        # On SageMaker a search is one job, named by its title.
        forms = {"studies": work, "jobs": work.model_copy(update={"name": title})}
        return any(
            backend.files.names(
                f"{backend.files.root}/{kind}/{label(title, identify(form, scope, backend.place))}"
            )
            for kind, form in forms.items()
        )

    @property
    def note(self) -> str:
        """For the report."""
        if self._synthetic:
            return SYNTHETIC
        channels = self._training.data | self._given
        named = channels.keys() != {self._training.channel}
        listed = ", ".join(f"{name}=" * named + without_secrets(at) for name, at in channels.items())
        return listed and f"Data: {listed}"

    def describe(self) -> str:
        """For the dry run."""
        lines = [SYNTHETIC] * self._synthetic
        for name, at in (self._own | self._given).items():
            steps = self._plans[name].steps if name in self._plans else ""
            lines.append(f"{name}: {without_secrets(at)}, {steps or 'used as it is'}")
        return "\n".join(lines) or "none"

    @cached_property
    def planner(self) -> Compute:
        """The compute to check and plan with, which takes the data to be where it is going to be."""
        sources = self._own | self._given
        return self._compute.awaiting({p.location: sources[n] for n, p in self._plans.items() if p.steps})

    def check(self, work: Training | Tuning) -> None:
        """Refuses data that is not there, work that the compute cannot run, and a training that its cap
        cannot pay for."""
        self.planner.backend().check(planned := self.planned(work))  # type: ignore[type-var]
        if isinstance(planned, Training) and planned.max_cost:
            backend = self.planner.routed()
            open_purse(backend, [Supervisor(backend, current_run()).first_submission(planned)])

    def planned(self, work: Work) -> Work:
        return self._filled(work, {name: plan.location for name, plan in self._plans.items()})

    def prepare(self, key: str | None, output: Path | None = None) -> CocoDataset | None:
        """Returns what the main channel's check found. Its report goes in `output`, and others' below."""
        if self._synthetic:
            current_run().log.warning(SYNTHETIC)
        for name, at in (self._own | self._given).items():
            if self._is_prepared(name) and self._plans[name].steps:
                folder = output if name == self._training.channel else output and output / f"channel-{name}"
                self._datasets[name] = prepare_data(
                    at, compute=self._compute, check_coco=self._check(name), output=folder, key=key
                )
        main = self._datasets.get(self._training.channel)
        return main.coco if main else None

    def prepared(self, work: Work) -> Work:
        locations = {name: plan.location for name, plan in self._plans.items() if self._is_prepared(name)}
        return self._filled(work, locations | {name: it.location for name, it in self._datasets.items()})

    @cached_property
    def _plans(self) -> dict[str, Forecast]:
        backend, plans = self._compute.backend(), {}
        for name, at in (self._own | self._given).items():
            if self._is_prepared(name):
                plans[name] = plan_data(at, backend, self._check(name))
            elif is_archive_name(Path(at).name) and not backend.unpacks_in_job:
                # The tasks that train and tune unpack these.
                plans[name] = plan_data(self._training.locate(at), backend, False)
        return plans

    def _is_prepared(self, name: str) -> bool:
        """A script's own channels reach it as they are written; changing that would change its identity."""
        if (self._own | self._given)[name].startswith(_MOUNTED) and not self._check_coco:
            return False
        wanted = name in self._given or self._training.command or self._check(name)
        return self._prepare and bool(wanted)

    def _check(self, name: str) -> bool | None:
        channels, main = self._own | self._given, self._training.channel
        if self._check_coco is False:
            return False
        if self._check_coco and (name == main or main not in channels):
            return True
        if name == main:
            return self._synthetic or (name in self._given and runs_the_example(self._training)) or None
        # Annotations in a channel of their own would be refused for the images that are in another.
        apart = re.search(r"annotation|label|\.json$", Path(channels[name]).name, re.IGNORECASE)
        return False if apart and len(channels) > 1 else None

    def _filled(self, work: Work, locations: Mapping[str, str]) -> Work:
        if isinstance(work, Tuning):
            return work.model_copy(update={"training": self._with_data(work.training, locations)})
        return self._with_data(work, locations)

    def _with_data(self, training: Training, locations: Mapping[str, str]) -> Training:
        moved = {name: at for name, at in locations.items() if name in self._given or self._moves(name, at)}
        training = training.leaving_out(*self._given.values(), *map(self._own.get, moved))
        return training.model_copy(update={"data": training.data | self._given | moved})

    def _moves(self, name: str, location: str) -> bool:
        """A config's location stays as written if it can, so that a checkout elsewhere is the same job."""
        plan, at = self._plans[name], self._own[name]
        if not (self._training.command or is_archive_name(Path(at).name)):
            return False
        # Over SSH, only the job may learn that there is something to unpack.
        return plan.copied or (location != plan.location and not at.lower().endswith(".json"))


def runs_the_example(training: Training) -> bool:
    """By content, so that a copy of the example's folder, or a script that imports it, works too."""
    if not training.script:
        return False
    script = (training.source_folder() / training.entry()[1]).read_bytes()
    return script == (EXAMPLE / "train.py").read_bytes() or b"prefect_training.example" in script


def _as_numbers(typed: Mapping[str, Any] | None) -> dict[str, Any]:
    return {n: float(v) for n, v in (typed or {}).items() if isinstance(v, str) and LAST_ZERO.fullmatch(v)}


def _check_channels(channels: dict[str, str], training: Training) -> dict[str, str]:
    variables = {name.upper(): name for name in training.data}
    for name, location in channels.items():
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
            raise InvalidInput(
                f"data: {name!r} cannot name a channel. Use up to 64 letters, digits, '_', '-' and '.', "
                "or start a path that holds '=' with ./"
            )
        if not location:
            raise InvalidInput(f"data: the channel {name!r} has no location. Give it as {name}=LOCATION.")
        if (other := variables.setdefault(name.upper(), name)) != name:
            raise InvalidInput(
                f"data: {other!r} and {name!r} are both $SM_CHANNEL_{name.upper()}. Rename one."
            )
    return channels


def describe_data(data: str | None, training: Training) -> str:
    """For users' own flows, as are the next three. Ours use `Inputs`."""
    return ", ".join(map(without_secrets, [data] if data else training.data.values())) or SYNTHETIC


def choose_data(data: str | None, training: Training) -> tuple[str | None, str]:
    """The data set to prepare, if any, and a note for the report."""
    if data or training.data:
        return data, f"Data: {describe_data(data, training)}"
    return drawn_shapes(), SYNTHETIC


def data_to_plan_with(data: str | None, backend: Backend) -> str | None:
    """Where the data is going to be."""
    return plan_data(data, backend, None).location if data else None


def drawn_shapes() -> str:
    current_run().log.warning(SYNTHETIC)
    return _shapes_archive()


def _shapes_path() -> Path:
    return get_current_settings().home / "training" / "synthetic-shapes.tar"


def _shapes_archive() -> str:
    from prefect_training.example.shapes import write_archive

    archive = _shapes_path()
    # Written once: a new file would look like changed data to a run that resumes.
    if not archive.exists():
        write_archive(archive)
    return str(archive)
