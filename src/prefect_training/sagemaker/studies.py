"""Searches that our own Study drives, with a training job for each trial."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from prefect_training.errors import InvalidInput, TrainingError
from prefect_training.jobs.checkouts import as_first_begun
from prefect_training.jobs.identity import identify, label
from prefect_training.jobs.records import Attempt, latest_attempts
from prefect_training.jobs.run import Run
from prefect_training.sagemaker.backend import SageMakerBackend
from prefect_training.sagemaker.s3 import S3Files
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.edits import refuse_edit
from prefect_training.tuning.keys import find_search
from prefect_training.tuning.ledger import Ledger
from prefect_training.tuning.space import has_step
from prefect_training.tuning.stored import StoredSearch

_SECONDS_BETWEEN_SIGNS = 10
_SIGN_LASTS_SECONDS = 30


def beyond_the_service(tuning: Tuning) -> list[str]:
    """What the search asks for and SageMaker's tuning service does not have."""
    asked = {
        "strategy: asha": tuning.strategy == "asha",
        "a list of objectives": len(tuning.objectives) > 1,
        "step": any(map(has_step, tuning.space.values())),
        "when": any(values.when for values in tuning.space.values()),
        "first": tuning.first,
        "learn_from": tuning.learn_from,
        "retry_failed": tuning.retry_failed,
    }
    return [what for what, is_asked in asked.items() if is_asked]


def is_study(ledger: Ledger) -> bool:
    """The service's searches have a ledger too, but with no trials in it."""
    return any(ledger.files.read([f"{ledger.folder}/{name}" for name in ("0.asked.json", "carried.json")]))


def tuning_attempt(ledger: Ledger) -> Attempt | None:
    """The latest tuning job of a search that the service drives."""
    folder = f"{ledger.files.root}/jobs/{ledger.id}"
    return latest_attempts(ledger.files, [folder]).get(folder)


def holds_work(backend: SageMakerBackend, ledger: Ledger, run: Run) -> bool:
    """Whether a search of either kind is under way, or has a best trial."""
    if not (attempt := tuning_attempt(ledger)):
        return ledger.has_completed_trial() or _is_under_way(backend, ledger, run)
    if not (status := backend.poll([attempt])[0]):
        return False
    return not status.state.ended or "BestTrainingJob" in (backend.last_reply(attempt) or {})


def needs_study(tuning: Tuning, backend: SageMakerBackend, run: Run, *, overflows: bool) -> bool:
    """A search stays with whichever began it, though some of what decides this is outside its identity."""
    files, place = backend.files, backend.place
    backend.aws.require_nearby("output_uri", files.root)
    own = identify(as_first_begun(tuning, run, backend, claim=False), run.scope, place)
    ledger = Ledger(files, label(tuning.title, own))
    if not (reasons := beyond_the_service(tuning) + ["an overflow"] * overflows):
        return is_study(ledger)
    named = identify(tuning.model_copy(update={"name": tuning.title}), run.scope, place)
    if begun := tuning_attempt(Ledger(files, label(tuning.title, named))):
        raise InvalidInput(
            f"SageMaker's tuning service began the search with the key {begun.scope!r}, and cannot take "
            f"{reasons[0]}. Leave that out to go on with it, or use a new key."
        )
    if tuning.warm_start:
        raise InvalidInput(
            f"warm_start is for SageMaker's tuning service, which cannot take {reasons[0]}. Remove either."
        )
    if tuning.learn_from and not is_study(ledger):
        source = find_search(files, tuning.learn_from, ledger.id)
        if tuning_attempt(source):
            raise InvalidInput(
                f"learn_from: SageMaker's tuning service ran {tuning.learn_from!r}, so its trials cannot be "
                "carried over. Name its tuning job in warm_start."
            )
    offer = "The tuning service ran that one, so its trials cannot be carried over."
    refuse_edit(tuning, ledger, run, lambda at: not is_study(at) and holds_work(backend, at, run), offer)
    return True


@contextmanager
def showing_a_driver(files: S3Files, study_id: str) -> Iterator[None]:
    """S3 has no locks. This only tells onlookers: the records keep two drivers from doubling a trial."""
    done = threading.Event()

    def show(up: bool) -> None:
        with suppress(TrainingError):
            files.set_flag(_sign(files, study_id), up=up)

    def keep_showing() -> None:
        show(True)
        while not done.wait(_SECONDS_BETWEEN_SIGNS):
            show(True)
        show(False)

    thread = threading.Thread(target=keep_showing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class StoredStudy(StoredSearch):
    """One whose records are in S3."""

    def is_locked(self) -> bool:
        files = cast(S3Files, self.backend.files)
        return files.flag_age(_sign(files, self.id)) < _SIGN_LASTS_SECONDS


def _is_under_way(backend: SageMakerBackend, ledger: Ledger, run: Run) -> bool:
    return is_study(ledger) and bool(StoredSearch(backend, ledger.id, run.scope, run).living())


def _sign(files: S3Files, study_id: str) -> str:
    return f"{files.root}/drivers/{study_id}"
