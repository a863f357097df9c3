"""What is written down beside a job. Records are published once and never changed."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import ClassVar, Literal, Self

from pydantic import ConfigDict, Field

from prefect_training.errors import TrainingError
from prefect_training.jobs.description import Lasting
from prefect_training.jobs.files import Files
from prefect_training.jobs.identity import digest, label
from prefect_training.jobs.states import JobState


class Record(Lasting):
    """Anything that a later run reads back."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")
    newest_format: ClassVar[int] = 1

    format: int = 1

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    @classmethod
    def decode(cls, content: bytes, location: str) -> Self:
        try:
            fields = json.loads(content)
            if fields["format"] <= cls.newest_format:
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            raise TrainingError(
                f"{location} is damaged. Restore it, or start afresh with a new key."
            ) from None
        raise TrainingError(f"{location} was written by a newer prefect-training. Upgrade to read it.")

    @classmethod
    def read(cls, files: Files, locations: Sequence[str]) -> list[Self | None]:
        return [
            None if content is None else cls.decode(content, location)
            for location, content in zip(locations, files.read(locations) if locations else [], strict=True)
        ]

    @classmethod
    def publish(cls, files: Files, records: Mapping[str, Self]) -> list[Self]:
        """The records that now stand: ours, or those of whoever was first."""
        standing = files.publish({at: record.encode() for at, record in records.items()}) if records else []
        return [cls.decode(content, at) for at, content in zip(records, standing, strict=True)]


def job_folder(root: str, name: str, identity: str) -> str:
    return f"{root}/jobs/{label(name, identity)}"


class Elsewhere(Lasting):
    """The compute on which an attempt runs, where that is not the one that has its records."""

    model_config = ConfigDict(frozen=True)

    # As in "sagemaker/aws", and as in "SageMaker job fit-1".
    name: str
    label: str
    place: str
    # The block's fields as JSON, without those that may hold secrets.
    block: str


class Attempt(Record):
    """One try at a job, recorded before anything is submitted."""

    name: str
    kind: str
    identity: str
    number: int
    scope: str
    # Shared by all attempts of the job.
    folder: str
    fingerprint: str
    # How the attempts before this one ended, as far back as the retry policy counts.
    retried: tuple[JobState, ...] = ()
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    # The first attempt whose checkpoints this one may resume from.
    checkpoints_from: int = 1
    # The nodes that it keeps off, and the one among them on which the attempt before it failed.
    avoids: tuple[str, ...] = ()
    moved_from: str = ""
    elsewhere: Elsewhere | None = None

    @property
    def job_name(self) -> str:
        """What the scheduler calls it."""
        return f"{label(self.name, self.identity)}-{self.number}"

    @property
    def checkpoints(self) -> str:
        return f"{self.folder}/checkpoints" + f"-{self.checkpoints_from}" * (self.checkpoints_from > 1)

    @property
    def continued(self) -> list["Attempt"]:
        """The attempts, oldest first, that the retry policy carried on into this one."""
        first = max(self.number - len(self.retried), self.checkpoints_from)
        return [self.model_copy(update={"number": number}) for number in range(first, self.number)]

    def path(self, suffix: str) -> str:
        return f"{self.folder}/{self.number}.{suffix}"


class Withdrawal(Record):
    """The attempt is to give way to one on another compute, unless it has started. Saved first, so that a
    crash cannot make it look merely cancelled."""

    # None for the compute that has its records.
    to: Elsewhere | None


class WriteOff(Record):
    """An execution wrote this attempt off, so another execution may start the next."""

    execution: str
    # "rejected": the job completed, but its result was of no use.
    reason: Literal["failed", "cancelled", "refused", "rejected"]
    # Set when the job is known to have stopped.
    state: JobState | None = None


def latest_attempts(files: Files, folders: Sequence[str]) -> dict[str, Attempt]:
    """The newest attempt in each folder that has one."""
    latest: dict[str, Attempt] = {}
    number = 1
    while folders:
        found = Attempt.read(files, [f"{folder}/{number}.attempt.json" for folder in folders])
        newer = {folder: attempt for folder, attempt in zip(folders, found, strict=True) if attempt}
        latest |= newer
        folders, number = list(newer), number + 1
    return latest


def all_latest_attempts(files: Files) -> list[Attempt]:
    folders = [f"{files.root}/jobs/{name}" for name in files.names(f"{files.root}/jobs")]
    return sorted(latest_attempts(files, folders).values(), key=lambda attempt: attempt.created)


def _mark_of(execution: str, attempt: Attempt) -> str:
    return attempt.path(f"verdict-{digest(execution)[:12]}.json")


def write_off(files: Files, verdicts: Mapping[Attempt, WriteOff]) -> None:
    """Several executions may write off one attempt, so each leaves its own mark beside the first verdict."""
    marks = {_mark_of(verdict.execution, attempt): verdict for attempt, verdict in verdicts.items()}
    firsts = {attempt.path("verdict.json"): verdict for attempt, verdict in verdicts.items()}
    WriteOff.publish(files, marks | firsts)


def read_verdicts(files: Files, attempts: Sequence[Attempt]) -> dict[Attempt, WriteOff]:
    verdicts = WriteOff.read(files, [attempt.path("verdict.json") for attempt in attempts])
    return {attempt: verdict for attempt, verdict in zip(attempts, verdicts, strict=True) if verdict}


def verdicts_of_others(files: Files, attempts: Sequence[Attempt], execution: str) -> dict[Attempt, WriteOff]:
    """The verdicts that let this execution move on. A refused request never ran, so anyone may."""
    verdicts = read_verdicts(files, attempts)
    own_marks = WriteOff.read(files, [_mark_of(execution, attempt) for attempt in verdicts])
    return {
        attempt: verdict
        for (attempt, verdict), own in zip(verdicts.items(), own_marks, strict=True)
        if not own or verdict.reason == "refused"
    }


Verdict = WriteOff  # Its released name.
