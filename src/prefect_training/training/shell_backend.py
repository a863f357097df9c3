"""What the back ends that run bash scripts on a POSIX file system have in common."""

import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prefect_training.jobs.backend import Backend, Submission
from prefect_training.jobs.files import PosixFiles
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.job import Job
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.work import Work
from prefect_training.training import script_mode
from prefect_training.training.bundle import Bundle, package_bundle
from prefect_training.training.description import Training
from prefect_training.training.materials import Materials

_LOG_PIECE_BYTES = 1 << 20
_LOG_TAIL_BYTES = 1 << 14


@dataclass(frozen=True)
class Launch:
    """A job's script in two parts, so that a back end can put its own launcher between them."""

    # Shell lines that run once: set-up, folders, the snapshot, variables. Any that fails ends the job.
    preamble: list[str]
    # For a `Training`, this is to be started once on each node.
    command: list[str]


class ShellBackend(Backend):
    files: PosixFiles

    def __init__(self, files: PosixFiles, python: str | None, setup: Sequence[str]) -> None:
        self.files = files
        self.setup = list(setup)
        # Set-up lines are there to put the right Python on the PATH.
        self.python = python or (sys.executable if files.shared and not setup else "python3")
        self.materials = Materials(files)
        self._staged: set[str] = set()

    def check(self, work: Work) -> Fingerprint:
        return self.materials.fingerprint(work.program)

    def stage(self, submissions: Iterable[Submission]) -> None:
        """Put on the compute all that the scripts from `launch` refer to."""
        self._stage_package()
        scripts = {}
        for submission in submissions:
            program = submission.work.program
            bundle = self.materials.source(program)
            if program.source_folder() and bundle.id not in self._staged:
                self.files.publish({self._archive_of(bundle): bundle.archive})
                self._staged.add(bundle.id)
            for location in set(program.input_locations().values()) - self._staged:
                self.files.stage(location)
                self._staged.add(location)
            if isinstance(program, Job) and program.script:
                scripts[submission.attempt.path("batch")] = program.script_text().encode()
        if scripts:
            self.files.publish(scripts, private=True)

    def launch(self, submission: Submission) -> Launch:
        attempt, program = submission.attempt, submission.work.program
        inputs = {name: self.files.staged_at(at) for name, at in program.input_locations().items()}
        output = self.output_location(attempt)
        folders = [output, attempt.checkpoints]
        env = {"PREFECT_TRAINING_OUTPUT_DIR": output, "PREFECT_TRAINING_CHECKPOINT_DIR": attempt.checkpoints}
        if isinstance(program, Training):
            folders.append(model := self.model_location(attempt))
            env |= script_mode.environment(program.hyperparameters, inputs, model, output)
            command = self._training_command(program)
        else:
            assert isinstance(program, Job)
            env |= {f"PREFECT_TRAINING_INPUT_{name.upper()}": at for name, at in inputs.items()}
            command = self._job_command(attempt, program)
        # A shell cannot export a name such as SM_HP_BATCH-SIZE, but `env` can pass it on.
        unusual = [
            f"{name}={env.pop(name)}" for name in list(env) if not re.fullmatch(r"\w+", name, re.ASCII)
        ]
        env |= program.env
        preamble = [
            "set -e",
            *self.setup,
            shlex.join(["mkdir", "-p", *folders]),
            *self._enter_folder(submission),
            'export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"',
            *(f"export {name}={shlex.quote(value)}" for name, value in env.items()),
            f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(self.package_folder)}',
            "set +e",
        ]
        return Launch(preamble, ["env", *unusual, *command] if unusual else command)

    def read_log(self, attempt: Attempt, cursor: str | None) -> tuple[bytes, str | None]:
        offset = int(cursor or 0)
        piece = self.files.read_part(self.log_location(attempt), offset, _LOG_PIECE_BYTES)
        return piece, str(offset + len(piece))

    def log_tail(self, attempt: Attempt) -> bytes:
        return self.files.read_part(self.log_location(attempt), -_LOG_TAIL_BYTES, _LOG_TAIL_BYTES)

    def log_location(self, attempt: Attempt) -> str:
        return attempt.path("log")

    def output_location(self, attempt: Attempt) -> str:
        return attempt.path("output")

    def model_location(self, attempt: Attempt) -> str:
        return attempt.path("model")

    def _training_command(self, training: Training) -> list[str]:
        return [
            *(self.python, "-m", "prefect_training.world.launch"),
            *("--processes", str(training.resources.ranks_per_node), "--script-mode"),
            training.entry()[0],
            *script_mode.arguments(training.hyperparameters),
        ]

    def _job_command(self, attempt: Attempt, job: Job) -> list[str]:
        if job.script:
            return ([] if job.script_text().startswith("#!") else ["bash"]) + [attempt.path("batch")]
        return self.with_python(job.command)

    def with_python(self, command: Sequence[str]) -> list[str]:
        """A command that starts with the word `python` means the block's Python."""
        return [self.python, *command[1:]] if command and command[0] == "python" else list(command)

    def _enter_folder(self, submission: Submission) -> list[str]:
        program = submission.work.program
        if program.source_folder() is None:
            folder = str(program.on_worker(".")) if self.files.shared else submission.attempt.folder
            return [shlex.join(["cd", folder])]
        folder = submission.attempt.path("source")
        return [
            shlex.join(["mkdir", "-p", folder]),
            shlex.join(["cd", folder]),
            f"tar -xzf - <{shlex.quote(self._archive_of(self.materials.source(program)))}",
        ]

    def _archive_of(self, bundle: Bundle) -> str:
        return f"{self.files.root}/sources/{bundle.id}.tar.gz"

    @property
    def package_folder(self) -> str:
        return f"{self.files.root}/packages/{package_bundle().id}"

    def _stage_package(self) -> None:
        """Unpacked once for all jobs: a copy in each would eat a cluster's file quota."""
        folder = self.package_folder
        if folder not in self._staged and self.files.read([f"{folder}/complete"]) == [None]:
            self.files.publish(
                {f"{folder}/{name}": content for name, content in package_bundle().files.items()}
            )
            self.files.publish({f"{folder}/complete": b""})
        self._staged.add(folder)
