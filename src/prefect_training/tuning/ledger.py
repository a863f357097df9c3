"""A study's records, in its folder on the compute."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from pydantic import Field

from prefect_training.errors import InvalidInput
from prefect_training.jobs.files import Files
from prefect_training.jobs.identity import identify_part
from prefect_training.jobs.records import Attempt, Record, job_folder
from prefect_training.jobs.spending import Spending
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.space import Params

AnyRecord = TypeVar("AnyRecord", bound=Record)

# The execution in whose name `searches cancel` writes trials off.
STOPPING = "searches cancel"

# A trial's number, its round if it has been asked for again, and what the file says.
_TRIAL_FILE = re.compile(r"(\d+)(?:-(\d+))?\.(asked\.json|told\.json|passed-(\d+))")


class Asked(Record):
    """A trial's parameters, saved before it is submitted."""

    params: Params


class Told(Record):
    """How a trial ended."""

    trial: Trial
    # Every value of the objective, for the pruner.
    history: list[float]
    attempt: Attempt


class Opening(Record):
    """A process has begun to drive the search."""

    key: str
    identity: str
    at: datetime
    # How many trials it is to run.
    budget: int
    max_cost: float | None = None


class Described(Record):
    """The search as it was given at an opening, without the values of its secret variables."""

    tuning: dict[str, Any]
    secrets: list[str]
    # The channels that were named by a relative path, which leads elsewhere from each checkout.
    data_as_written: dict[str, str] = Field(default_factory=dict)


class Carried(Record):
    """What a search took over from an earlier one: its own first trials, and points to run again."""

    source: str
    told: list[Told]
    again: list[Params]


@dataclass
class TrialRecords:
    """What is known of one trial."""

    params: Params
    told: Told | None = None
    # The last step at which it was judged and went on.
    passed: int = 0
    # Rises each time it is run again after it has been told.
    round: int = 1


@dataclass
class _Seen:
    """Which of a trial's records a listing shows."""

    kinds: set[str] = field(default_factory=set)
    passed: int = 0


def trial_identity(search_identity: str, number: int) -> str:
    return identify_part({"study": search_identity, "trial": number})


def trial_name(search_name: str, number: int) -> str:
    # Names are cut to fit a scheduler, and the number must survive that.
    return f"{search_name[:28]}-trial-{number}"


class Ledger:
    """Every file is written once, so a later fact has a file of its own."""

    def __init__(self, files: Files, study_id: str) -> None:
        self.files, self.id = files, study_id
        self.folder = f"{files.root}/studies/{study_id}"
        self.spending = Spending(files, self.folder)
        self._trial_records: dict[str, Any] = {}

    @classmethod
    def all(cls, files: Files) -> list["Ledger"]:
        return [cls(files, name) for name in files.names(f"{files.root}/studies") if not name.startswith(".")]

    def job_folder_of(self, number: int, search_name: str, search_identity: str) -> str:
        identity = trial_identity(search_identity, number)
        return job_folder(self.files.root, trial_name(search_name, number), identity)

    def open(self, empty: TuningResult) -> None:
        TuningResult.publish(self.files, {f"{self.folder}/study.json": empty})

    def entries(self) -> list[TrialRecords]:
        """Every trial that has been asked for, by number."""
        seen: dict[tuple[int, int], _Seen] = {}
        for match in filter(None, map(_TRIAL_FILE.fullmatch, self.files.names(self.folder))):
            files = seen.setdefault((int(match[1]), int(match[2] or 1)), _Seen())
            files.kinds.add(match[3])
            files.passed = max(files.passed, int(match[4] or 0))
        rounds = dict(sorted(key for key, files in seen.items() if "asked.json" in files.kinds))
        asked = self._read_once(Asked, [self._path(number, 1, "asked.json") for number in range(len(rounds))])
        entries = [
            TrialRecords(record.params, passed=seen[number, rounds[number]].passed, round=rounds[number])
            for number, record in enumerate(asked)
            if record
        ]
        ended = [key for key in rounds.items() if "told.json" in seen[key].kinds]
        for told in filter(None, self._read_once(Told, [self._path(*key, "told.json") for key in ended])):
            entries[told.trial.number].told = told
        return entries

    def asked(self) -> list[Asked]:
        return [Asked(params=entry.params) for entry in self.entries()]

    def told(self) -> dict[int, Told]:
        return {number: entry.told for number, entry in enumerate(self.entries()) if entry.told}

    def has_completed_trial(self) -> bool:
        return any(told.trial.state == "completed" for told in self.told().values())

    def key_of_format_1(self) -> str:
        """It kept the key only with each finished trial."""
        names = [name for name in self.files.names(self.folder) if name.endswith(".told.json")]
        records = Told.read(self.files, [f"{self.folder}/{name}" for name in names[:1]])
        return records[0].attempt.scope if records and records[0] else ""

    def ask(self, number: int, params: Params, round: int = 1) -> Params:
        path = self._path(number, round, "asked.json")
        return Asked.publish(self.files, {path: Asked(params=params)})[0].params

    def tell(self, records: Sequence[Told], rounds: Mapping[int, int] = {}) -> list[Told]:
        """Returns the records that now stand."""
        paths = [self._path(at := told.trial.number, rounds.get(at, 1), "told.json") for told in records]
        return Told.publish(self.files, dict(zip(paths, records, strict=True)))

    def read_told(self, rounds: Mapping[int, int]) -> list[Told]:
        """Of these trials, each in its round, those that have ended."""
        return list(filter(None, Told.read(self.files, self.told_paths(rounds))))

    def told_paths(self, rounds: Mapping[int, int]) -> list[str]:
        return [self._path(number, round, "told.json") for number, round in rounds.items()]

    def let_pass(self, entries: Mapping[int, TrialRecords]) -> None:
        if paths := [self._path(number, at.round, f"passed-{at.passed}") for number, at in entries.items()]:
            self.files.publish(dict.fromkeys(paths, b""))

    def carried(self, offer: Carried | None = None) -> Carried | None:
        """What was carried over. It is one record first, so that a crash cannot leave half of it."""
        path = f"{self.folder}/carried.json"
        return (Carried.publish(self.files, {path: offer}) if offer else self._read_once(Carried, [path]))[0]

    def enter(self, told: Sequence[Told]) -> None:
        """Trials that ran elsewhere."""
        self.tell(told)
        asked = {self._path(at.trial.number, 1, "asked.json"): Asked(params=at.trial.params) for at in told}
        Asked.publish(self.files, asked)

    def marks(self, kind: str) -> Collection[str]:
        """The rest of each name that starts with `kind` and a hyphen."""
        names = (name for name in self.files.names(self.folder) if name.startswith(f"{kind}-"))
        return [name.removeprefix(f"{kind}-").removesuffix(".json") for name in names]

    def mark(self, kind: str, rest: object) -> None:
        self.files.publish({f"{self.folder}/{kind}-{rest}": b""})

    def ask_drivers_to_stop(self) -> None:
        """Those of every opening: where there are no locks, an earlier one may still be at work."""
        latest, asked = self.count(Opening), self.marks("stop")
        openings = [number for number in range(1, latest) if str(number) not in asked]
        self.files.publish({f"{self.folder}/stop-{number}": b"" for number in (latest, *openings)})

    def has_mark(self, kind: str, rest: object) -> bool:
        return self.files.read([f"{self.folder}/{kind}-{rest}"]) != [None]

    def count(self, kind: type[Record]) -> int:
        """How many records of a numbered series there are."""
        return max(map(int, filter(str.isdecimal, self.marks(kind.__name__.lower()))), default=0)

    def latest(self, kind: type[AnyRecord]) -> AnyRecord | None:
        return self.numbered(kind, count) if (count := self.count(kind)) else None

    def numbered(self, kind: type[AnyRecord], number: int) -> AnyRecord | None:
        return kind.read(self.files, [self.series_path(kind, number)])[0]

    def append(self, record: Record, number: int, *, private: bool = False) -> None:
        self.files.publish({self.series_path(type(record), number): record.encode()}, private=private)

    def extend(self, record: Record) -> int:
        """Add the next record of a series, even if the listing is an old one, and return its number."""
        number, content = self.count(type(record)) + 1, record.encode()
        while self.files.publish({self.series_path(type(record), number): content}) != [content]:
            number += 1
        return number

    def series_path(self, kind: type[Record], number: int) -> str:
        return f"{self.folder}/{kind.__name__.lower()}-{number}.json"

    def heading(self) -> TuningResult:
        """The search without its trials."""
        (empty,) = TuningResult.read(self.files, [f"{self.folder}/study.json"])
        if empty is None:
            known = ", ".join(self.files.names(f"{self.files.root}/studies")[:10]) or "none"
            raise InvalidInput(
                f"There is no study at {self.folder}. Check the name and the block; it has: {known}."
            )
        return empty

    def result(self, entries: Sequence[TrialRecords] | None = None) -> TuningResult:
        """The finished trials, for someone who knows only the study's name."""
        heading, opening, carried = self.heading(), self.latest(Opening), self.carried()
        budget = opening and opening.budget + len(carried.told if carried else ())
        told = [at.told for at in (self.entries() if entries is None else entries) if at.told]
        self.spending.read()
        return heading.model_copy(
            update={"budget": budget, "max_cost": opening and opening.max_cost} | self.billed(told)
        )

    def billed(self, told: Iterable[Told]) -> dict[str, object]:
        """A result's trials and costs. A pruned trial is told before its bill is known."""
        costs = self.spending.by_job
        trials = [
            at.trial.model_copy(update={"cost": cost})
            if (cost := costs.get(at.attempt.identity))
            else at.trial
            for at in told
        ]
        reserved = self.spending.reserved
        return {
            "trials": trials,
            "cost": self.spending.spent,
            "reserved": reserved if math.isfinite(reserved) else 0,
        }

    def try_to_drive(self) -> AbstractContextManager[bool]:
        """Whether no other process drives the search. If so, none does until the block ends."""
        return self.files.try_lock(f"{self.folder}/driver.lock")

    def _read_once(self, kind: type[AnyRecord], paths: Sequence[str]) -> list[AnyRecord | None]:
        """A record never changes, so whoever watches thousands of trials reads only the new ones."""
        new = [path for path in paths if not self._trial_records.get(path)]
        self._trial_records |= zip(new, kind.read(self.files, new), strict=True)
        return [self._trial_records[path] for path in paths]

    def _path(self, number: int, round: int, suffix: str) -> str:
        return f"{self.folder}/{number}{f'-{round}' * (round > 1)}.{suffix}"
