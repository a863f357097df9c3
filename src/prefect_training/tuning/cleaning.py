"""What a search's trials leave behind and nobody needs, and deleting it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from prefect_training.errors import InvalidInput, TrainingError
from prefect_training.jobs.files import Files
from prefect_training.jobs.records import job_folder
from prefect_training.tuning.ledger import Ledger, trial_name
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.stored import StoredSearch

_KINDS = {"model": "models", "output": "output folders", "source": "copies of the source"}


class Leftover(NamedTuple):
    """A folder that a trial left."""

    location: str
    kind: str
    trial: int
    size: int
    # Of the compute on which it lies.
    files: Files | None = None


class Cleaning(NamedTuple):
    """What would go, and the numbers of the trials that keep everything for their models' sake."""

    leftovers: list[Leftover]
    kept: list[int]


def plan_cleaning(search: StoredSearch) -> Cleaning:
    with _at_rest(search):
        return _plan(search, search.run.log.warning)


def clean(search: StoredSearch, agreed: Collection[Leftover]) -> list[Leftover]:
    """Delete those of `agreed` that are still spare: the search may have gone on while the user thought."""
    with _at_rest(search):
        wanted = {(at.trial, at.location) for at in agreed}
        spare = [at for at in _plan(search).leftovers if (at.trial, at.location) in wanted]
        for files in filter(None, {at.files for at in spare}):
            files.remove([at.location for at in spare if at.files is files])
        return spare


@contextmanager
def _at_rest(search: StoredSearch) -> Iterator[None]:
    with search.ledger.try_to_drive() as free:
        if not free or search.drivers.living() or search.living():
            raise InvalidInput(
                f"The search {search.id} is under way, so nothing was deleted. Wait for its end, "
                f"or stop it with `prefect-training searches cancel {search.id}`."
            )
        yield


def _plan(search: StoredSearch, warn: Callable[[str], None] = lambda words: None) -> Cleaning:
    """A trial that is not told keeps everything: it may resume from its checkpoint, or turn out best."""
    ledger = search.ledger
    result, wanted = ledger.result(), _models_of_heirs(ledger)
    kept = {trial.number for trial in _prized(result)}
    kept |= {trial.number for trial in result.trials if trial.model in wanted and not trial.learned_from}
    # Storage that cannot delete must say so, also where no trial is told.
    found = defaultdict[Files, list[tuple[str, str, int]]](list, {ledger.files: []})
    for number, told in ledger.told().items():
        if number in kept or told.trial.learned_from:
            continue
        holder, _ = search.backend.holding(told.attempt)
        for files, count in product(
            dict.fromkeys([ledger.files, holder.files]), range(1, told.attempt.number + 1)
        ):
            # Not the folder that the record names, which in a copied work folder is the original's.
            folder = job_folder(files.root, trial_name(result.name, number), told.attempt.identity)
            attempt = told.attempt.model_copy(
                update={"folder": folder, "number": count, "checkpoints_from": count}
            )
            found[files] += [(attempt.path(suffix), kind, number) for suffix, kind in _KINDS.items()]
            found[files].append((attempt.checkpoints, "checkpoints", number))
    leftovers = []
    for files, there in found.items():
        try:
            sized = zip(there, files.sizes([location for location, *_ in there]), strict=True)
            leftovers += [Leftover(*at, size=size, files=files) for at, size in sized if size is not None]
        except InvalidInput as refusal:
            if files is ledger.files:
                raise
            warn(f"The trials that moved keep their files. {refusal}")
    return Cleaning(leftovers, sorted(kept))


def _prized(result: TuningResult) -> list[Trial]:
    return result.pareto_front if result.other_objectives else result.ranked[:1]


def _models_of_heirs(ledger: Ledger) -> set[str]:
    """The models of this search that are prized in a search which carried them over."""
    models = set()
    for other in Ledger.all(ledger.files):
        try:
            carried = [told.trial for told in record.told] if (record := other.carried()) else []
            if any(trial.learned_from == ledger.id for trial in carried):
                # It may have died before it had entered them all.
                trials = [*carried, *(at for at in other.result().trials if not at.learned_from)]
                models |= {at.model for at in _prized(other.heading().model_copy(update={"trials": trials}))}
        except (TrainingError, OSError) as error:
            raise TrainingError(
                f"Cannot tell whether the search {other.id} needs models of this one, so nothing was "
                f"deleted. Mend it, or move {other.folder} away. {error}"
            ) from None
    return models
