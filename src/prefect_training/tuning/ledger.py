"""A study's records, in its folder on the compute."""

import re

from pydantic import JsonValue

from prefect_training.errors import InvalidInput
from prefect_training.jobs.files import Files
from prefect_training.jobs.records import Attempt, Record
from prefect_training.tuning.result import Trial, TuningResult


class Asked(Record):
    """A trial's parameters, saved before it is submitted."""

    params: dict[str, JsonValue]


class Told(Record):
    trial: Trial
    # Every value of the objective, for the pruner.
    history: list[float]
    attempt: Attempt


class Ledger:
    def __init__(self, files: Files, study_id: str) -> None:
        self._files = files
        self.folder = f"{files.root}/studies/{study_id}"

    def open(self, empty: TuningResult) -> None:
        TuningResult.publish(self._files, {f"{self.folder}/study.json": empty})

    def asked(self) -> list[Asked]:
        count = sum(bool(re.fullmatch(r"\d+\.asked\.json", name)) for name in self._files.names(self.folder))
        records = Asked.read(self._files, [f"{self.folder}/{number}.asked.json" for number in range(count)])
        return [record for record in records if record]

    def told(self) -> dict[int, Told]:
        names = [name for name in self._files.names(self.folder) if re.fullmatch(r"\d+\.told\.json", name)]
        records = Told.read(self._files, [f"{self.folder}/{name}" for name in names])
        return {record.trial.number: record for record in records if record}

    def ask(self, number: int, params: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return Asked.publish(self._files, {f"{self.folder}/{number}.asked.json": Asked(params=params)})[
            0
        ].params

    def tell(self, records: list[Told]) -> None:
        Told.publish(self._files, {f"{self.folder}/{told.trial.number}.told.json": told for told in records})

    def result(self) -> TuningResult:
        """The finished trials, for someone who knows only the study's name."""
        (empty,) = TuningResult.read(self._files, [f"{self.folder}/study.json"])
        if empty is None:
            known = ", ".join(self._files.names(f"{self._files.root}/studies")[:10]) or "none"
            raise InvalidInput(
                f"There is no study at {self.folder}. Check the name and the block; it has: {known}."
            )
        return empty.model_copy(update={"trials": [told.trial for _, told in sorted(self.told().items())]})
