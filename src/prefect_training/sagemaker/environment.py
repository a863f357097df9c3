"""Installing a training's requirements once, in a training job of its own whose model is the environment."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from prefect_training.errors import InvalidInput
from prefect_training.jobs.attempts import Attempts, first_attempt
from prefect_training.jobs.backend import Backend, Submission
from prefect_training.jobs.failures import JobFailed
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.identity import identify_part
from prefect_training.jobs.records import latest_attempts
from prefect_training.jobs.run import Run
from prefect_training.jobs.spending import Purse, Spending
from prefect_training.jobs.states import JobState
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.sagemaker.definition import Definition
from prefect_training.training.bundle import Bundle
from prefect_training.training.description import Training

_BUILD = """\
import os, shutil, sys, tempfile
from prefect_training.errors import explained_exit
from prefect_training.training.environment import ensure
with explained_exit():
    built = ensure("requirements.tar.gz", tempfile.mkdtemp())
shutil.copytree(built, os.path.join(os.environ["SM_MODEL_DIR"], "packages"))
"""


class _Borrowed(Purse):
    """Each attempt is paid for by the work that needs the environment, under that work's cap."""

    def __init__(self, backend: Backend, pay: Callable[[Submission], None]) -> None:
        super().__init__(backend, Spending(backend.files, backend.files.root), None)
        self._pay = pay

    def reserve(self, submission: Submission) -> bool:
        self._pay(submission)
        return True


class Environment:
    """The archive of some requirements, installed for one image. Every run and key shares it."""

    def __init__(self, backend: Backend, wanted: Bundle, definition: Definition) -> None:
        self._backend, self._wanted, self._definition = backend, wanted, definition
        self._identity = identify_part(
            {"environment": wanted.id, "image": definition.image, "at": backend.files.root}
        )
        # Empty until it is known to be built.
        self.location = ""

    @property
    def first_submission(self) -> Submission:
        job = self._job("")
        return Submission(first_attempt(self._backend, job, self._identity, "", Fingerprint({})), job)

    def is_built(self) -> bool:
        backend, folder = self._backend, self.first_submission.attempt.folder
        if not self.location and (last := latest_attempts(backend.files, [folder]).get(folder)):
            (status,) = backend.poll([last])
            if status and status.state is JobState.COMPLETED:
                self.location = at if backend.files.stamp(at := backend.model_location(last)) else ""
        return bool(self.location)

    def build(self, run: Run, pay: Callable[[Submission], None] = lambda submission: None) -> None:
        backend = self._backend
        supervisor = Supervisor(backend, run, purse=_Borrowed(backend, pay))
        with TemporaryDirectory() as folder, supervisor.guard():
            Path(folder, "build.py").write_text(_BUILD)
            Path(folder, "requirements.tar.gz").write_bytes(self._wanted.archive)
            (job,) = supervisor.attach([self._job(folder)], [self._identity])
            try:
                supervisor.wait([job])
                # A lifecycle rule may have deleted it.
                if backend.files.stamp(backend.model_location(job.attempt)) is None:
                    Attempts(backend, run).advance({job: ()})
                    supervisor.wait([job])
            except JobFailed as failure:
                raise InvalidInput(f"requirements: no trial was started, as the job {failure}") from None
        self.location = backend.model_location(job.attempt)

    def _job(self, folder: str) -> Training:
        # The same kind of instance, since it decides the image.
        resources = dict(self._definition.resources) | {
            "nodes": 1,
            "processes_per_node": 1,
            "time_limit": "1h",
        }
        fields = {
            "resources": resources,
            "env": self._definition.training.env,
            "retry": {"reuse_changed": True},
        }
        return Training.model_validate({"name": "environment", "script": Path(folder, "build.py"), **fields})
