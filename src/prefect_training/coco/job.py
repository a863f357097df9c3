"""One request to unpack or prepare data, done in this process or as `python -m prefect_training.coco.job`."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, NamedTuple

from prefect_training.archive import BadArchive, Limits, NoSpace, unarchive
from prefect_training.archive.progress import Report, shown_on
from prefect_training.coco.prepare import prepare, prepare_any
from prefect_training.errors import InvalidInput, TrainingError, TransientError, explained_exit

FORMAT = 1
ANSWER = "answer.json"
ERRORS = {kind.__name__: kind for kind in (BadArchive, NoSpace, InvalidInput, TransientError)}


class DataRequest(NamedTuple):
    """What to unpack or prepare, where to, and how closely to check it."""

    sources: list[str]
    # What the user named, of which `sources` may be uploaded copies.
    known_as: list[str]
    destination: str
    sha256: str | dict[str, str] | None
    limits: Limits
    # None is for data of any kind, which is checked if it turns out to be COCO.
    check: bool | None = False
    deep: bool = False
    any_kind: bool = False
    metadata_encoding: str | None = None

    def to_json(self) -> bytes:
        # These bytes are part of the job's identity, so later fields are left out at their defaults.
        later = ("any_kind", "metadata_encoding")
        fields = {name: value for name, value in self._asdict().items() if name not in later or value}
        return json.dumps({"format": FORMAT, **fields}).encode()

    def answer(self, progress: Report) -> dict[str, Any]:
        """For COCO or archives alone, the fields of `Findings` if checked, else those of an `Unpacked`."""
        options: dict[str, Any] = {
            "sha256": self.sha256,
            "limits": Limits(*self.limits),
            "known_as": self.known_as,
            "progress": progress,
            "metadata_encoding": self.metadata_encoding,
            "recheck": True,  # Once a task, and before jobs are paid for, so thoroughness comes first.
        }
        if self.any_kind:
            return prepare_any(self.sources[0], self.destination, self.check, **options)
        if self.check:
            return prepare(self.sources, self.destination, deep=self.deep, **options).to_json()
        return unarchive(self.sources, self.destination, **options)._asdict()


Request = DataRequest  # Its released name.


def read_answer(data: bytes) -> dict[str, Any]:
    """What the job found, or the error that it met, raised as the same kind."""
    saved = json.loads(data)
    if "error" in saved:
        raise ERRORS.get(saved["error"], TrainingError)(saved["message"])
    return dict(saved["answer"])


def main(request_file: str) -> None:
    def save(**fields: object) -> None:
        with open(os.path.join(os.environ["PREFECT_TRAINING_OUTPUT_DIR"], ANSWER), "w") as file:
            json.dump({"format": FORMAT, **fields}, file, default=str)

    with open(request_file) as file:
        fields = json.load(file)
    request = DataRequest(**{name: fields[name] for name in DataRequest._fields if name in fields})
    try:
        with shown_on(sys.stderr) as progress:
            answer = request.answer(progress)
    except TrainingError as error:
        kind = next((name for name, known in ERRORS.items() if isinstance(error, known)), "TrainingError")
        save(error=kind, message=str(error))
        raise
    save(answer=answer)


if __name__ == "__main__":
    with explained_exit():
        main(sys.argv[1])
