"""What every compute block offers to tasks."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from textwrap import dedent
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast
from urllib.parse import urlsplit

from prefect.blocks.core import Block
from prefect.logging import get_logger
from prefect.settings import get_current_settings
from pydantic import ConfigDict, Field, HttpUrl, PrivateAttr, model_validator

from prefect_training.errors import InvalidInput
from prefect_training.jobs.description import unknown_field
from prefect_training.jobs.findings import Finding, Visit
from prefect_training.jobs.forms import Schema, block_form

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence

    from prefect.client.schemas.objects import BlockType

    from prefect_training.jobs.backend import Backend
    from prefect_training.jobs.records import Elsewhere
    from prefect_training.jobs.resources import Resources
    from prefect_training.jobs.routing import Overflow, Routed
    from prefect_training.jobs.run import Run
    from prefect_training.jobs.work import Work
    from prefect_training.training.shell_backend import ShellBackend
    from prefect_training.tuning.description import Tuning
    from prefect_training.tuning.result import Trial, TuningResult
    from prefect_training.tuning.site import Site
    from prefect_training.tuning.stored import StoredSearch
    from prefect_training.tuning.study import Study

Shell = TypeVar("Shell", bound="ShellBackend")
Priced = TypeVar("Priced", bound="Backend")

NO_DETACHED_OVERFLOW = (
    "detach: a job on the compute cannot reach the overflow, so that needs a caller. "
    "Leave one of the two out; a deployment can run the search for you."
)


class Compute(Block, ABC):
    """A place where work runs. A new kind needs only `backend`. Its methods serve the tasks."""

    model_config = ConfigDict(hide_input_in_errors=True)

    # Fields that lead the block's form. The rest follow as they were declared.
    first_in_form: ClassVar[tuple[str, ...]] = ()
    # Whether it has a tuning service of its own, for the searches that this can run.
    runs_own_searches: ClassVar[bool] = False
    _awaited: dict[str, str] = PrivateAttr(default_factory=dict)
    _overflow: Overflow | None = PrivateAttr(None)

    price_per_hour: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        title="Price per hour",
        description="For one node, in any currency. If unset: free, or on SageMaker the listed price.",
    )

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> Schema:
        leading = (*cls.first_in_form, *(name for name in cls.model_fields if name != "price_per_hour"))
        return block_form(super().model_json_schema(*args, **kwargs), leading)

    @classmethod
    def get_code_example(cls) -> str:
        """For a saved block's page, where the UI fills in BLOCK_NAME. The docstring's example saves one."""
        module = __package__ if cls.__module__.startswith(f"{__package__}.") else cls.__module__
        code = f'from {module} import {cls.__name__}\n\ncompute = {cls.__name__}.load("BLOCK_NAME")'
        return dedent(cls._code_example or f"```python\n{code}\n```")

    @classmethod
    def _to_block_type(cls) -> BlockType:
        """A server on this machine may have no internet, so there the logo is the icon that it serves."""
        block_type, ui = super()._to_block_type(), urlsplit(get_current_settings().ui_url or "")
        if ui.hostname in ("127.0.0.1", "localhost", "::1"):
            block_type.logo_url = HttpUrl(f"{ui.scheme}://{ui.netloc}/ico/android-chrome-192x192.png")
        return block_type

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        """Prefect's blocks take any field, so a misspelt one would be ignored in silence."""
        for name in given if isinstance(given, dict) else ():
            if name not in cls.model_fields and name != "block_type_slug" and not name.startswith("_"):
                raise unknown_field(name, cls.model_fields)
        return given

    def awaiting(self, data: Mapping[str, str]) -> Self:
        """A copy to check and plan with before the data is prepared: each coming location, and its source."""
        planner = self.model_copy()
        planner._awaited = dict(data)
        return planner

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, given: Any) -> Any:
        """The server takes null for any optional field of the form."""
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given

    @abstractmethod
    def backend(self) -> Backend:
        """A new back end, for the length of one task."""

    def priced(self, backend: Priced) -> Priced:
        """One of this block's back ends, told the block's name and price."""
        backend.name = "/".join(filter(None, [self.get_block_type_slug(), self._block_document_name]))
        # A service is never free by default.
        is_unknown = self.price_per_hour is None and self.runs_own_searches
        backend.price_per_hour = None if is_unknown else self.price_per_hour or 0
        return backend

    def routed(self) -> Routed:
        """A new back end that knows its price, and also reaches jobs that have moved to another compute."""
        return self._routed(self.backend())

    def overflowing_to(
        self,
        other: Compute,
        planned: Callable[[Work], Work] = lambda work: work,
        prepared: Callable[[Work], Work] = lambda work: work,
    ) -> Self:
        """A copy whose searches move waiting trials to `other`. See `Overflow` for the two functions."""
        from prefect_training.jobs.records import Elsewhere
        from prefect_training.jobs.routing import Overflow

        own, backend = self.routed(), other.priced(other.awaiting({})._backend_for_trials())
        if backend.files.root == own.files.root and (backend.place == own.place or backend.files.shared):
            raise InvalidInput(
                f"overflow: {backend.name} is where the search runs already, in {own.files.root}. "
                "Name another block, with a work folder or output_uri of its own."
            )
        backend.name += " (overflow)" * (backend.name == own.name)
        elsewhere = Elsewhere(name=backend.name, label=backend.label, place=backend.place, block=other.note())
        planner = other.priced(other._backend_for_trials()) if other._awaited else None
        copy = self.model_copy()
        copy._overflow = Overflow(backend, elsewhere, planned, prepared, planner)
        return copy

    def holder_of(self, trial: Trial, search_id: str) -> Backend:
        """The back end that has the files of a trial of a search that was begun here."""
        from prefect_training.tuning.keys import trial_attempts
        from prefect_training.tuning.ledger import Ledger

        backend = self.routed()
        if not trial.compute:
            return backend.first
        ledger = Ledger(backend.files, search_id)
        told = ledger.told().get(trial.number)
        attempt = told.attempt if told else trial_attempts(ledger, [trial.number], "").get(trial.number)
        return backend.holding(attempt)[0] if attempt else backend.first

    def as_understood(self, resources: Resources) -> Resources:
        """A training's resources, with what this place reads from their `options`."""
        return resources

    def examine(self, run: Visit) -> Iterator[Finding]:
        """Check this place, for `prefect-training doctor`, and leave nothing behind. Each finding is shown as
        it comes. A `TrainingError` ends the examination, and is shown as something broken."""
        files = self.backend().files
        jobs = files.names(f"{files.root}/jobs")
        yield Finding.fine("work folder", f"{files.root} can be read. Jobs in it: {len(jobs)}.")
        yield Finding.warning(
            "jobs", f"{self.get_block_type_name()} has no checks of its own.", "Try a small job on it."
        )

    def forecast_costs(self, tuning: Tuning, run: Run) -> dict[str, str]:
        """A search's overflow and worst case, in words. Refuses a cap that cannot hold. Starts nothing."""
        from prefect_training.tuning.placement import forecast

        if not (self.runs_own_searches or self.price_per_hour or self._overflow):
            return {}
        return forecast(tuning, self._routed(self._backend_for_trials()), run)

    def plan_tuning(self, tuning: Tuning, run: Run) -> str:
        """Check a search and show what would be sent. Starts nothing."""
        from prefect_training.tuning.placement import plan_a_move

        plan = self._study(tuning, run, claim=False).plan()
        return plan + plan_a_move(tuning, self._routed(self._backend_for_trials()), run)

    def run_tuning(
        self, tuning: Tuning | Mapping[str, Any], run: Run, on_progress: Callable[[TuningResult], None]
    ) -> TuningResult:
        """Run or resume a search. The result has a best trial; otherwise `TuningFailed` is raised."""
        from prefect_training.tuning.following import drive_or_follow
        from prefect_training.tuning.keys import warn_of_a_dropped_cap

        study, tuning = self._study(tuning, run), cast("Tuning", tuning)
        warn_of_a_dropped_cap(study.stored.ledger, tuning, run)
        return drive_or_follow(study, tuning, on_progress)

    def detach_tuning(
        self, tuning: Tuning | Mapping[str, Any], run: Run, owners: Sequence[str] = ()
    ) -> TuningResult:
        """Start a search that needs no caller. A Cancel of the flow runs in `owners` stops it."""
        from prefect_training.tuning.detaching import detach

        if self._overflow:
            raise InvalidInput(NO_DETACHED_OVERFLOW)
        return detach(self._study(tuning, run), cast("Tuning", tuning), self._site(), owners)

    def _site(self) -> Site:
        raise InvalidInput(
            f"detach: {self.get_block_type_name()} cannot drive a search itself. Leave it out."
        )

    def find_tuning(self, name: str) -> TuningResult:
        """A search that already exists here, by its `id`."""
        from prefect_training.tuning.ledger import Ledger

        return Ledger(self.backend().files, name).result()

    def stored_searches(self, run: Run) -> list[StoredSearch]:
        """Every search that was begun here."""
        return self._kind_of_search().all(self._backend_for_searches(), run)

    def stored_search(self, key: str, run: Run) -> StoredSearch:
        """The search that has this key or id."""
        return self._kind_of_search().find(self._backend_for_searches(), key, run)

    def _kind_of_search(self) -> type[StoredSearch]:
        from prefect_training.tuning.stored import StoredSearch

        return StoredSearch

    def way_to_jobs(self) -> dict[str, Any]:
        """The fields with which any process finds this block's jobs. Not those that may hold secrets."""
        return self.model_dump(mode="json", exclude={"setup", "options", "build_args"})

    def note(self) -> str:
        """`way_to_jobs` as text, from which `from_note` makes the block again."""
        saved = {"_block_document_id": str(self._block_document_id)} if self._block_document_id else {}
        slug = {"block_type_slug": self.get_block_type_slug()}
        return json.dumps(self.way_to_jobs() | saved | slug, sort_keys=True)

    def _routed(self, backend: Backend) -> Routed:
        from prefect_training.jobs.routing import Routed

        def reach(elsewhere: Elsewhere) -> Backend:
            return from_note(elsewhere.block)._made_harmless().routed().first

        return Routed(self.priced(backend), reach, self._overflow)

    def _made_harmless(self) -> Self:
        """Colleagues can write a work folder's records, so a block read from one must run nothing here."""
        return self

    def _backend_for_searches(self) -> Backend:
        return self.backend() if self.runs_own_searches else self.routed()

    def _backend_for_trials(self) -> Backend:
        return self.backend()

    def _study(self, tuning: Tuning | Mapping[str, Any], run: Run, claim: bool = True) -> Study:
        from prefect_training.jobs.checkouts import as_first_begun
        from prefect_training.tuning.description import Tuning
        from prefect_training.tuning.study import Study

        if not isinstance(tuning, Tuning):
            raise InvalidInput("A raw tuning request is for SageMaker. Use its block, or give a Tuning.")
        if tuning.warm_start:
            raise InvalidInput(
                "warm_start is for SageMaker's tuning jobs. Remove it; "
                "here the same key with a larger max_trials continues a search."
            )
        backend = self._routed(self._backend_for_trials())
        return Study(as_first_begun(tuning, run, backend, claim=claim), backend, run)


@cache
def _import_other_packages_blocks() -> None:
    for entry in entry_points(group="prefect_training.computes"):
        try:
            entry.load()
        except ImportError as error:
            get_logger("prefect_training").warning(f"The compute {entry.name} cannot be used: {error}")


def compute_kinds() -> dict[str, type[Compute]]:
    """Every kind of block that is imported or installed, by its slug."""
    _import_other_packages_blocks()
    kinds, unvisited = {}, [Compute]
    while unvisited:
        kind = unvisited.pop()
        unvisited += kind.__subclasses__()
        if slug := vars(kind).get("_block_type_slug"):
            kinds[slug] = kind
    return dict(sorted(kinds.items()))


def from_note(note: str) -> Compute:
    """A block with which to follow and stop the jobs of the one that `note` was taken of."""
    from prefect_training.jobs.config import validated

    fields = json.loads(note)
    saved_id, slug = fields.pop("_block_document_id", None), fields["block_type_slug"]
    if slug not in compute_kinds():
        raise InvalidInput(f"Jobs have run on a {slug} block. Install the package that has that kind.")
    # Only the saved block has its secrets; but it may have been edited or deleted since.
    with suppress(ValueError, RuntimeError):
        if (
            saved_id
            and "*" * 10 in note
            and (saved := cast(Compute, Block.load_from_ref(saved_id))).note() == note
        ):
            return saved
    return validated(compute_kinds()[slug], fields, "compute")


class ShellCompute(Compute, ABC):
    """A place that runs shell scripts."""

    # The logo of Prefect's own process worker.
    _logo_url = HttpUrl(
        "https://raw.githubusercontent.com/PrefectHQ/prefect/"
        "420d0d6a78bb6df1fc18bcf188fdad43c1d22ea9/assets/block-logos/process.png"
    )

    python: str | None = Field(
        None,
        title="Python",
        description="The interpreter for jobs. If unset: the worker's own where jobs share its files and "
        "there are no set-up lines, else python3.",
    )
    setup: list[str] = Field(
        [], title="Set-up lines", description="Shell lines run before each job, such as: module load cuda"
    )

    @abstractmethod
    def backend(self) -> ShellBackend: ...

    def _with_awaited_data(self, backend: Shell) -> Shell:
        if self._awaited:
            stamp = backend.files.stamp
            backend.files.stamp = lambda at: "" if at in self._awaited else stamp(at)  # type: ignore[assignment]
        return backend
