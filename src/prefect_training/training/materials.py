"""What a program is made of, its source and its data, looked at once and fingerprinted."""

from prefect_training.errors import InvalidInput
from prefect_training.jobs.files import Files
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.identity import digest
from prefect_training.jobs.job import Job
from prefect_training.jobs.work import Program
from prefect_training.training.bundle import Bundle, source_bundle
from prefect_training.training.description import Training


class Materials:
    """Remembers what it saw, so that all trials of a search run the same code."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._sources: dict[object, Bundle] = {}
        self._stamps: dict[str, str] = {}
        self._fingerprints: dict[object, Fingerprint] = {}

    def source(self, program: Program) -> Bundle:
        key = (program.source_folder(), program.exclude)
        if key not in self._sources:
            self._sources[key] = source_bundle(program)
        return self._sources[key]

    def fingerprint(self, program: Program) -> Fingerprint:
        """Also refuses a missing script, source folder or input."""
        bundle = self.source(program)
        if isinstance(program, Training) and (file := program.entry()[1]) not in bundle.files:
            raise InvalidInput(
                f"script: {file} is left out of the snapshot of {program.source_folder()}. "
                "Remove the .gitignore or exclude pattern that matches it."
            )
        others = {
            f"the data {name!r}": self._stamp(name, at) for name, at in program.input_locations().items()
        }
        if isinstance(program, Job) and program.script:
            others["the batch script"] = digest(program.script_text())
        key = (bundle.id, *others.items())
        if key not in self._fingerprints:
            files = {name: value for name, value in bundle.digests.items() if not name.endswith(".gitignore")}
            self._fingerprints[key] = Fingerprint(files | others)
        return self._fingerprints[key]

    def _stamp(self, name: str, location: str) -> str:
        if location not in self._stamps:
            if (stamp := self._files.stamp(location)) is None:
                raise InvalidInput(
                    f"data {name!r}: this compute finds nothing at {location}. "
                    "Correct the location, or bring the data there with unarchive or prepare_coco."
                )
            self._stamps[location] = stamp
        return self._stamps[location]
