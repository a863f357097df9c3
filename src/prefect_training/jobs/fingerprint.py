"""What a job's source and inputs were when it started, and what has changed since."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from prefect_training.jobs.failures import StaleResult
from prefect_training.jobs.files import Files
from prefect_training.jobs.identity import digest
from prefect_training.jobs.records import Record
from prefect_training.jobs.run import Run
from prefect_training.jobs.work import Work

_NAMED_CHANGES = 5


class _Stored(Record):
    parts: dict[str, str]


@dataclass(frozen=True)
class Changes:
    words: str
    # A note saved beside the script is no reason to refuse a finished job.
    harmless: bool

    def refuse_or_warn(self, finished: str, work: Work, run: Run) -> None:
        if not (self.harmless or work.program.retry.reuse_changed):
            raise StaleResult(
                f"{finished} already finished under the key {run.scope!r}, but since then {self.words}. "
                "Start afresh with a new key or a new run. To keep the old result, "
                f"set {'' if work is work.program else 'training.'}retry.reuse_changed."
            )
        run.log.warning(f"{finished} finished earlier and is reused, though since then {self.words}.")


@dataclass(frozen=True)
class Fingerprint:
    """A digest for each part, under the name that a message would call it."""

    parts: Mapping[str, str]
    # Parts that travel with the job, but that it has no reason to read.
    bystanders: frozenset[str] = frozenset()

    @cached_property
    def id(self) -> str:
        return digest(self.parts)

    def publish(self, files: Files) -> None:
        _Stored.publish(files, {_location(files, self.id): _Stored(parts=dict(self.parts))})

    def changes_since(self, earlier_id: str, files: Files) -> Changes | None:
        if earlier_id == self.id:
            return None
        (earlier,) = _Stored.read(files, [_location(files, earlier_id)])
        if earlier is None:
            return Changes("the source or inputs changed", harmless=False)
        altered = [name for name, value in earlier.parts.items() if self.parts.get(name) != value]
        changes = [f"{name} {'changed' if name in self.parts else 'was removed'}" for name in altered]
        changes += [f"{name} was added" for name in self.parts if name not in earlier.parts]
        more = f" (and {len(changes) - _NAMED_CHANGES} more)" if len(changes) > _NAMED_CHANGES else ""
        return Changes(
            ", ".join(changes[:_NAMED_CHANGES]) + more, harmless=self.bystanders.issuperset(altered)
        )


def _location(files: Files, fingerprint_id: str) -> str:
    return f"{files.root}/fingerprints/{fingerprint_id}.json"
