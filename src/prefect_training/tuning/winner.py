"""The best trial of a search, as a training to run again."""

from prefect_training.errors import InvalidInput
from prefect_training.jobs.identity import digest
from prefect_training.jobs.records import Record
from prefect_training.training.description import Training, TrialFacts
from prefect_training.training.metric import Metric
from prefect_training.tuning.keys import stored_tuning
from prefect_training.tuning.result import Trial
from prefect_training.tuning.stored import StoredSearch
from prefect_training.tuning.wording import describe_params


class _Chosen(Record):
    """The trial that was best when a key first trained it again."""

    trial: Trial


class Winner:
    """A key keeps the winner that it began with, or a search that goes on would give a rerun new jobs."""

    def __init__(self, search: StoredSearch) -> None:
        self._search, standing, files = search, search.look(), search.backend.files
        if (best := standing.result.best) is None:
            raise InvalidInput(
                f"from_best: the search {search.id} has no completed trial, and is {standing.state}. "
                f"See `prefect-training searches watch {search.id}`."
            )
        self._record = f"{files.root}/winners/{digest([search.id, search.run.scope])}.json"
        (chosen,) = _Chosen.read(files, [self._record])
        self.trial, self._best, self._state = chosen.trial if chosen else best, best, standing.state
        self._name, self.objectives = standing.result.name, standing.result.objectives

    def keep(self) -> None:
        _Chosen.publish(self._search.backend.files, {self._record: _Chosen(trial=self.trial)})

    def training(self, own: Training | None) -> Training:
        """The search's training, or `own` in its place, with the winner's parameters."""
        search, tuning = self._search, self._search.tuning
        if own is None:
            if (tuning := stored_tuning(search.ledger, to_run=True)) is None:
                raise InvalidInput(
                    f"from_best: the description of {search.id} was not stored. "
                    "Add --config with the search's file, and --data if the search had it."
                )
            own = tuning.program
        metrics = own.metrics or (
            tuning.program.metrics if tuning else dict.fromkeys(self.objectives, Metric())
        )
        name = f"{self._name[:20]}-best" if own.name == "train" else own.name
        facts = TrialFacts(
            self.trial.number, tuning.trial(0).trial.seed if tuning else 0, (*self.trial.params,)
        )
        training = own.model_copy(update={"name": name, "metrics": metrics})
        return training.with_hyperparameters(self.trial.params).as_trial(facts)

    @property
    def score(self) -> str:
        return f"{next(iter(self.objectives))} {self.trial.value:.6g}"

    def describe(self) -> str:
        trial = self.trial
        words = f"trial {trial.number} of {self._search.id} ({describe_params(trial.params)}), "
        words += f"which had {self.score}."
        if self._best.number != trial.number:
            return (
                f"{words} This key began with it; for trial {self._best.number}, now the best, use another."
            )
        return words + f" That search is {self._state}, so a better one may follow." * (
            self._state != "finished"
        )
