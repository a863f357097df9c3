"""The back-end verbs for a Slurm cluster."""

import math
import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from prefect_training.errors import InvalidInput
from prefect_training.jobs.backend import Submission
from prefect_training.jobs.disk import DiskFiles
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.job import Job
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobState, JobStatus
from prefect_training.jobs.units import slurm_seconds
from prefect_training.jobs.work import Program, Work
from prefect_training.slurm import agent, ledger, steps
from prefect_training.slurm.batch import Batch
from prefect_training.slurm.client import SubmitLimit
from prefect_training.slurm.controller import controller_behind
from prefect_training.slurm.request import Request, request_for, with_gpus_of_options
from prefect_training.slurm.settings import SlurmSettings
from prefect_training.slurm.spares import has_spare_nodes
from prefect_training.slurm.ssh import connection_to
from prefect_training.slurm.ssh_files import SshFiles
from prefect_training.slurm.strays import cancel_strays
from prefect_training.slurm.submitting import Submitter
from prefect_training.slurm.variables import name_ignored
from prefect_training.slurm.watching import Watcher
from prefect_training.training.shell_backend import JobScript, ShellBackend

_MANY_JOBS = 10
# Slurm rounds a limit up to minutes, and looks twice a minute for jobs that have passed theirs.
_SECONDS_TO_NOTICE = 30
_FIND_APPTAINER = (
    "PREFECT_TRAINING_APPTAINER=$(command -v apptainer || command -v singularity) || "
    "{ echo 'Found neither apptainer nor singularity. Load one in the set-up lines.' >&2; exit 127; }\n"
    "export PREFECT_TRAINING_APPTAINER"
)


def _threads(program: Program, request: Request) -> object:
    if isinstance(program, Job):
        return (program.resources.cpus or program.threads) and request.options.get("cpus-per-task")
    return _with_all_gpus(program).cpus_per_process


def _with_all_gpus(program: Program) -> Program:
    return program.model_copy(update={"resources": with_gpus_of_options(program.resources)})


class SlurmBackend(ShellBackend):
    """Runs jobs with sbatch, here or on a login node over SSH."""

    label = "Slurm"

    def __init__(self, settings: SlurmSettings, python: str | None = None, setup: Sequence[str] = ()) -> None:
        connection = connection_to(settings.host, settings.ssh_options) if settings.host else None
        files = SshFiles(connection, settings.work_dir) if connection else DiskFiles(settings.work_dir)
        super().__init__(files, python, setup)
        self.poll_interval = 0.5 if connection else 0.1
        self._settings = settings
        self._connection = connection
        self._python_in_image = python or "python3"
        self._controller = controller_behind(connection)
        self._gpus_of = cache(self._controller.client.gpus)
        # A login node's are fetched with the first job, so that a dry run needs no login.
        self._variables = {} if connection else agent.sbatch_variables()
        self._is_prepared = False
        self._possible: set[Request] = set()
        self._submitter = Submitter(files, self._controller.client)
        self._watcher = Watcher(files, self._controller, settings)
        self._is_limited = False

    @property
    def place(self) -> str:
        host = self._settings.host
        return f"slurm:{host.rpartition('@')[2].lower() if host else ''}:{self.files.root}"

    def check(self, work: Work) -> Fingerprint:
        program = work.program
        request = self._request(program)
        if isinstance(program, Job):
            steps.check_room(program, request)
        elif program.resources.tasks:
            raise InvalidInput(
                f"resources.tasks: {work.name} is a training; its ranks are nodes times processes_per_node. "
                "Set those instead."
            )
        return super().check(work)

    def can_avoid(self, work: Work, nodes: Collection[str]) -> bool:
        request = self._request(work.program).avoiding(nodes)
        if request in self._possible:
            return True
        words = [
            f"--{name}" if value is True else f"--{name}={value}" for name, value in request.components[0]
        ]
        objection = self._controller.client.try_out(words, "#!/bin/bash\n")
        if isinstance(objection, SubmitLimit):
            return has_spare_nodes(self._controller.client, request, nodes)
        if not objection:
            self._possible.add(request)
        return not objection

    def plan(self, submission: Submission) -> str:
        attempt = submission.attempt
        request = self._request(submission.work.program, attempt.retried)
        batch = Batch(self.files.root, [attempt], request)
        command = " \\\n  ".join(["sbatch", *map(shlex.quote, batch.arguments())])
        script = self._script(submission, request)
        if ignored := name_ignored(self._variables):
            command = f"# {ignored}\n{command}"
        return f"{command} <<'END'\n{batch.script()}END\n\n# {attempt.path('sh')!r} holds:\n{script}"

    def prepare(self, work: Work, run: Run) -> None:
        if not self._is_prepared:
            if self._connection:
                self._variables = self._connection.call("sbatch_variables")
            if ignored := name_ignored(self._variables):
                run.log.warning(ignored)
            self._is_prepared = True
        super().prepare(work, run)

    def launch(self, submission: Submission) -> JobScript:
        return super().launch(Submission(submission.attempt, _with_all_gpus(submission.work.program)))

    def submit(self, submissions: Sequence[Submission], max_parallel: int | None = None) -> None:
        # A try reads files of each job, so after a refusal ever more of them find out how much room there is.
        count = 1 if self._is_limited else len(submissions)
        while submissions:
            count = count if len(submissions) > _MANY_JOBS else len(submissions)
            some, submissions, count = submissions[:count], submissions[count:], count * _MANY_JOBS
            self._submit(some, max_parallel, len(submissions))

    def _submit(self, submissions: Sequence[Submission], max_parallel: int | None, to_come: int) -> None:
        self.stage(submissions)
        requests = {
            s.attempt: self._request(s.work.program, s.attempt.retried).avoiding(s.attempt.avoids)
            for s in submissions
        }
        scripts = {s.attempt: os.fsencode(self._script(s, requests[s.attempt])) for s in submissions}
        self._watcher.expect([*requests])
        try:
            self._submitter.submit(requests, scripts, max_parallel, to_come)
            self._is_limited = False
        except SubmitLimit as refusal:
            self._is_limited = True
            self.on_full_queue(str(refusal))
            raise

    def poll(self, attempts: Sequence[Attempt]) -> list[JobStatus | None]:
        statuses = self._watcher.poll(attempts)
        polled = zip(attempts, statuses, strict=True)
        self._submitter.tidy_after(
            at for at, status in polled if status and status.state is JobState.CANCELLED
        )
        return statuses

    def is_log_due(self, attempt: Attempt) -> bool:
        return self._watcher.is_log_due(attempt)

    def is_up_to_date(self) -> bool:
        return self._watcher.has_heard_from_slurm()

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        # One that has completed is left alone, so that its record in Slurm says so too.
        statuses = zip(attempts, self.poll(attempts), strict=True)
        if alive := [attempt for attempt, status in statuses if not (status and status.state.ended)]:
            self._watcher.expect(alive)
            self._submitter.cancel(alive)
            self._controller.expect_news()

    def release(self) -> bool:
        client = self._controller.client
        for cluster in self._watcher.clusters or {""}:
            cancel_strays(self.files, client, cluster, client.queue(cluster))
        return False

    def withdraw(self, attempt: Attempt) -> bool:
        """Whoever is first makes the gate; the job's is empty. An older release's job leaves only events."""
        (gate,) = self.files.publish({attempt.path("gate"): b"withdrawn\n"})
        if not gate or ledger.parse_events(self.files.read([attempt.path("events")])[0] or b""):
            return False
        self.cancel([attempt])
        return True

    def hourly_price(self, submission: Submission) -> float | None:
        if not self.price_per_hour:
            return self.price_per_hour
        parts = map(dict, self._request(submission.work.program).components)
        counts = (re.findall(r"\d+", str(part.get("nodes", 1))) for part in parts)
        return self.price_per_hour * sum(max(map(int, count), default=1) for count in counts)

    def most_seconds(self, submission: Submission) -> float | None:
        request = self._request(submission.work.program)
        if not (limit := slurm_seconds(str(request.options.get("time", "")))):
            return None
        beyond, setting = 0, self._controller.client.setting
        for cluster in request.clusters:
            over, wait = (setting(cluster, name).partition(" ")[0] for name in ("OverTimeLimit", "KillWait"))
            if over == "UNLIMITED":
                return None
            beyond = max(beyond, 60 * int(over or 0) + int(wait or 0))
        return request.slots * (60 * math.ceil(limit / 60) + _SECONDS_TO_NOTICE + beyond)

    def billed_seconds(self, attempt: Attempt, status: JobStatus) -> float | None:
        # One that never started has no seconds, even if Slurm has lost it.
        return 0 if status.seconds is None else super().billed_seconds(attempt, status)

    def script(self, submission: Submission) -> str:
        return self._script(submission, self._request(submission.work.program, submission.attempt.retried))

    def exec_lines(self, program: Program, command: Sequence[str]) -> list[str]:
        container = self._container(program, self._request(program))
        return [*([_FIND_APPTAINER] if container else []), f"exec {self._line_for(container, command)}"]

    def run_outside_jobs(self, script: str) -> tuple[int, str]:
        if not self._connection:
            return super().run_outside_jobs(script)
        status, stdout, stderr = self._connection.call("run_script", script)
        return status, stderr + stdout

    def _line_for(self, container: str, command: Sequence[str]) -> str:
        if not container:
            return f"-- {shlex.join(command)}"
        words = [self._python_in_image if word == self.python else word for word in command]
        return f"{container} {shlex.join(words)}"

    def _request(self, program: Program, retried: Sequence[JobState] = ()) -> Request:
        folder = str(program.on_worker(".")) if self.files.shared else self.files.root
        resources = program.resources_after(retried)
        request = request_for(program, resources, self._settings, folder, self._gpus_of, self._variables)
        if not self.price_per_hour:
            return request
        # A requeued job would get its whole limit again, for which nothing is reserved.
        parts = (
            (*(option for option in part if option[0] not in ("requeue", "no-requeue")), ("no-requeue", True))
            for part in request.components
        )
        return replace(request, components=tuple(parts))

    def _script(self, submission: Submission, request: Request) -> str:
        launch, program = self.launch(submission), submission.work.program
        container = self._container(program, request)
        line_for = partial(self._line_for, container)
        # The warning must not kill a job that is still setting up.
        lines = ["trap '' USR1"] if request.continues else []
        if threads := _threads(program, request):
            lines.append(f"export OMP_NUM_THREADS={shlex.quote(str(threads))}")
        lines += [*launch.preamble, *([_FIND_APPTAINER] if container else [])]
        if not isinstance(program, Job):
            alone = request.options.get("nodes", "1") == "1"
            last = line_for(launch.command)
            lines += [steps.FIND_FIRST_NODE] if container and not alone else []
            lines.append(f"exec {last}" if alone else f"exec {steps.ON_EACH_NODE} {last}")
        elif program.ranks or program.commands:
            # With no command of its own, the launch holds only an `env` for unusual variables, if any.
            passed_on = launch.command
            ranks = steps.rank_lines(program, lambda words: line_for([*passed_on, *self.with_python(words)]))
            lines = [*ranks, *lines, *steps.srun_lines(program, submission.attempt.path("sh"))]
        else:
            lines += [*self._before_command(program, request), f"exec {line_for(launch.command)}"]
        return "\n".join([*lines, ""])

    def _before_command(self, job: Job, request: Request) -> list[str]:
        lines = ["trap - USR1"] if request.continues else []
        if job.script:
            lines.append('export SLURM_SUBMIT_DIR="$PWD"')
        if request.origins.get("chdir", "base_dir") != "base_dir":
            lines.append(f"cd -- {shlex.quote(str(request.options['chdir']))} || exit")
        if (cpus := request.options.get("cpus-per-task")) and len(request.components) == 1:
            # For the job's own srun, which in some versions does not inherit it.
            lines.append(f"export SRUN_CPUS_PER_TASK={shlex.quote(str(cpus))}")
        return lines

    def _container(self, program: Program, request: Request) -> str:
        """The words that put a command into the image. A batch script stays outside, where srun is."""
        job = program if isinstance(program, Job) else None
        image = (job and job.image) or self._settings.image
        if not image or (job and job.script):
            return ""
        image = program.locate(image) if self.files.shared else image
        inputs = [self.files.staged_at(location) for location in program.input_locations().values()]
        binds = [self.files.root, *inputs, *self._settings.binds, *(job.binds if job else ())]
        words = ["--nv"] if request.gpus else []
        for bind in dict.fromkeys(binds + (self._settings.gpu_binds if request.gpus else [])):
            words += ["--bind", bind]
        return f'"$PREFECT_TRAINING_APPTAINER" exec --bind "$PWD" --pwd "$PWD" {shlex.join([*words, image])}'
