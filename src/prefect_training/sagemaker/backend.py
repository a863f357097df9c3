"""The back-end verbs for SageMaker. A `Training` is a training job, and a `Tuning` a tuning job."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import boto3

from prefect_training.errors import InvalidInput, TransientError
from prefect_training.jobs.attempts import first_attempt
from prefect_training.jobs.backend import Backend, Groundwork, Submission
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.identity import digest
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.jobs.spending import Purse, Spending
from prefect_training.jobs.states import JobState, JobStatus
from prefect_training.jobs.work import Program, Work
from prefect_training.sagemaker import logs, names, prices
from prefect_training.sagemaker.aws import Aws, Denied, Json, Refused, SignedOut, SignIn
from prefect_training.sagemaker.capping import require_bounds, trials_in
from prefect_training.sagemaker.definition import (
    Definition,
    define,
    fallback_of,
    hyperparameters,
    is_study_trial,
    machine_for,
    shared_fields,
)
from prefect_training.sagemaker.environment import Environment
from prefect_training.sagemaker.limits import checked, definitions
from prefect_training.sagemaker.objects import objects_at, starting_with
from prefect_training.sagemaker.repeating import repeat_script
from prefect_training.sagemaker.results import History, TuningJob, read_history, usage_of
from prefect_training.sagemaker.s3 import S3Files
from prefect_training.sagemaker.settings import DEFAULT_TIME_LIMIT, Settings
from prefect_training.sagemaker.summary import as_json, machine_of, quota_line, summarise
from prefect_training.sagemaker.tracking import Tracker
from prefect_training.sagemaker.tuning_request import (
    TuningRequest,
    s3_channels,
    time_budget,
    trial_budget,
    tuning_request,
)
from prefect_training.training.description import Training
from prefect_training.training.materials import Materials
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.space import Categorical


class _Order(NamedTuple):
    """One request to SageMaker, ready to send."""

    request: Json
    # What must be uploaded for it. A raw request has none.
    definition: Definition | None


class SageMakerBackend(Backend):
    """Runs work as SageMaker's training and tuning jobs."""

    label = "SageMaker"
    unpacks_in_job = True
    keeps_its_nodes = False
    seconds_to_stop = prices.SECONDS_TO_STOP
    files: S3Files
    # If so, a search is checked by its trials, and not as a tuning job.
    serves_a_study = False

    def __init__(
        self,
        settings: Settings,
        session: boto3.Session,
        log: "logging.Logger | logging.LoggerAdapter[Any]",
        sign_in: SignIn | None = None,
    ) -> None:
        """`sign_in` makes a session anew, for when the credentials of this one have expired."""
        self.aws = Aws(settings, session, sign_in)
        self.files = S3Files(self.aws)
        self.poll_interval = settings.poll_seconds
        self._log = log
        self._materials = Materials(self.files)
        self._tracker = Tracker(self.aws, self.files, log)
        # What today's block would run each work on, by the work's name, and the jobs compared with that.
        self._machines: dict[str, set[str]] = defaultdict(set)
        self._compared: set[str] = set()
        # A submit that waits for a quota comes back often, and only Create needs repeating.
        self._ready: dict[str, Json] = {}
        # By the id of their requirements.
        self._environments: dict[str, Environment] = {}
        # Where the last read of each job's log ended, and until when the next is not worth a call.
        self._read_to: dict[str, tuple[str, float]] = {}
        self._has_summarised_a_trial = False
        self._staged: set[str] = set()

    @property
    def place(self) -> str:
        return f"sagemaker:{self.aws.settings.account}:{self.aws.region}"

    def check(self, work: Work) -> Fingerprint:
        if not isinstance(work, Training | Tuning | TuningRequest):
            raise InvalidInput(
                f"{work.name} is a Job, and SageMaker runs no plain commands. "
                "Describe it as a Training and call train, or use a LocalMachine or SlurmCluster block."
            )
        is_capped = isinstance(work, Training | Tuning) and bool(work.max_cost)
        work = work.program if self.serves_a_study else work
        if work.program.resources.after:
            raise InvalidInput(
                "resources.after: SageMaker has no dependencies. Order the tasks in your flow instead."
            )
        settings = self.aws.settings
        if settings.network_isolation and self._materials.requirements(work.program):
            raise InvalidInput(
                "requirements: with the block's network_isolation, no job can reach a package index. "
                "Use an image that has the packages, and remove requirements."
            )
        self.aws.require_nearby("output_uri", self.files.root)
        parts: dict[str, str] = {}
        materials = Fingerprint({})
        if not isinstance(work, TuningRequest):
            materials = self._materials.fingerprint(work.program)
            parts = dict(materials.parts)
            parts["the block's image"] = settings.image or f"pytorch {settings.pytorch_version or 'newest'}"
        attempt = first_attempt(self, work, digest(""), "", Fingerprint(parts))
        if is_capped:
            first = self._define(work.program, attempt).machine.instance_type
            require_bounds(self.aws, [first, *settings.fallback_instance_types], work.program.resources)
        request = self._order(work, attempt).request
        if isinstance(work, TuningRequest):
            return replace(materials, parts=self._raw_inputs(request))
        self._machines[work.name].add(machine_of(request))
        return replace(materials, parts=parts)

    def plan(self, submission: Submission) -> str:
        request, definition = self._order(submission.work, submission.attempt)
        summary = summarise(self.aws, request, definition) + quota_line(self.aws, request)
        return f"{summary}\n\n{as_json(request)}"

    def request_for(self, submission: Submission) -> Json:
        return self._order(submission.work, submission.attempt).request

    def arguments(self, submission: Submission) -> list[str]:
        work = submission.work
        if isinstance(work, TuningRequest):
            return []
        definition = self._define(work.program, submission.attempt)
        space = work.space if isinstance(work, Tuning) else {}
        sample = {name: at.values[0] if isinstance(at, Categorical) else at.low for name, at in space.items()}
        return (
            replace(definition.launch, params={**definition.launch.params, **sample})
            .at(definition.places)
            .argv
        )

    def hourly_price(self, submission: Submission) -> float | None:
        """A tuning job has none: it is held to a cap by its number of trials."""
        settings, attempt, training = self.aws.settings, submission.attempt, submission.work
        if not isinstance(training, Training):
            return None
        data = {name: self.files.data_at(at) for name, at in training.input_locations().items()}
        resources = training.resources_after(attempt.retried)
        machine = machine_for(settings, resources, data, fallback_of(settings, attempt))
        price = prices.price_of(self.aws, machine.instance_type)
        return price and price * resources.node_count

    def most_seconds(self, submission: Submission) -> float | None:
        if not isinstance(training := submission.work, Training):
            return None
        limit = (training.resources.time_limit or DEFAULT_TIME_LIMIT).total_seconds()
        return limit + self.seconds_to_stop + self._keep_alive(training)

    def billed_seconds(self, attempt: Attempt, status: JobStatus) -> float | None:
        job = self.last_reply(attempt) or {}
        return None if prices.is_warm(job) else prices.billed_seconds(job)

    def release(self) -> bool:
        return self._tracker.release()

    def usage(self, attempts: Sequence[Attempt]) -> dict[str, float]:
        every = (at for last in attempts for at in (*last.continued, last))
        return usage_of(list(filter(None, (self._last_bill(attempt) for attempt in every))))

    def groundwork(self, submission: Submission) -> Groundwork | None:
        missing = self._missing_environment(submission.work)
        return Groundwork(missing.first_submission, missing.build) if missing else None

    def prepare(self, work: Work, run: Run) -> None:
        if missing := self._missing_environment(work):
            missing.build(run)

    def submit(self, submissions: Sequence[Submission], max_parallel: int | None = None) -> None:
        waits = []
        with self.aws.outlasting(SignedOut, "submit"):
            for submission in submissions:
                attempt, name = submission.attempt, names.job_name(submission.attempt)
                if name not in self._ready:
                    try:
                        self._tracker.wait_for_capacity(attempt)
                    except TransientError as wait:
                        waits.append(wait)
                        continue
                    self._ready[name] = self._made_ready(submission)
                self._tracker.create(attempt, self._ready[name])
        if waits:
            raise waits[0]

    def poll(self, attempts: Sequence[Attempt]) -> list[JobStatus | None]:
        with self.aws.outlasting(Denied, "poll"):
            statuses = [self._tracker.recent_status(attempt) for attempt in attempts]
        self.aws.was_admitted = True
        for attempt, status in zip(attempts, statuses, strict=True):
            if status and not status.state.ended:
                self._tell_of_another_machine(attempt)
        return statuses

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        self._tracker.cancel(attempts)

    def withdraw(self, attempt: Attempt) -> bool:
        """The first answer stands. A spot job that was interrupted waits too, but it has begun."""
        self._tracker.forget([attempt])
        (status,) = self.poll([attempt])
        has_begun = "TrainingStartTime" in (self._tracker.seen(attempt) or {})
        stays = has_begun or (status and status.state not in (JobState.PENDING, JobState.CANCELLED))
        (gate,) = self.files.publish({attempt.path("gate"): b"" if stays else b"withdrawn\n"})
        if gate:
            self.cancel([attempt])
        return bool(gate)

    def read_log(self, attempt: Attempt, cursor: str | None) -> tuple[bytes, str | None]:
        if names.is_tuning(attempt):
            return b"", None
        name, now = names.job_name(attempt), self.aws.patience.clock.seconds()
        last, until = self._read_to.get(name, ("", now))
        if cursor == last and now < until and self._tracker.is_under_way(attempt):
            return b"", cursor
        piece, cursor = logs.read(self.aws, name, cursor)
        self._read_to[name] = (cursor, now + self.poll_interval / 2)
        return piece, cursor

    def log_tail(self, attempt: Attempt) -> bytes:
        return b"" if names.is_tuning(attempt) else logs.tail(self.aws, names.job_name(attempt))

    def metrics_beyond_log(self, attempt: Attempt) -> dict[str, float]:
        job = self.last_reply(attempt) or {}
        with suppress(Refused):
            if not job.get("FinalMetricDataList") or logs.is_whole(self.aws, job):
                return {}
        self._log.warning(
            f"{self.log_location(attempt)} is incomplete, so each metric's last value is SageMaker's own."
        )
        return {metric["MetricName"]: metric["Value"] for metric in job["FinalMetricDataList"]}

    def log_location(self, attempt: Attempt) -> str:
        return logs.location(self.aws, names.job_name(attempt) + "-*" * names.is_tuning(attempt))

    def output_location(self, attempt: Attempt) -> str:
        if names.is_tuning(attempt):
            return attempt.folder
        return f"{self.model_location(attempt).rpartition('/')[0]}/output.tar.gz"

    def model_location(self, attempt: Attempt) -> str:
        stated = (self.last_reply(attempt) or {}).get("ModelArtifacts", {}).get("S3ModelArtifacts")
        return stated or f"{attempt.folder}/{names.job_name(attempt)}/output/model.tar.gz"

    def repeat_script(self, job_id: str, model_location: str) -> str:
        return repeat_script(self.aws, job_id)

    def last_reply(self, attempt: Attempt) -> Json | None:
        return self._tracker.last_reply(attempt)

    def earlier_part(self, tuning: Tuning, attempt: Attempt) -> History | None:
        """The trials that earlier attempts at this search finished with the same source and data."""
        # SageMaker cannot run part of a grid.
        if tuning.strategy == "grid" or attempt.number == 1:
            return None
        locations = [f"{attempt.folder}/{number}.attempt.json" for number in range(attempt.number - 1, 0, -1)]
        now = self.check(tuning)
        for earlier in filter(None, Attempt.read(self.files, locations)):
            changes = now.changes_since(earlier.fingerprint, self.files)
            if changes and not (changes.harmless or tuning.training.retry.reuse_changed):
                return None
            if (reply := self._tracker.describe(earlier)) and "BestTrainingJob" in reply:
                history = read_history(TuningJob(self.aws, reply))
                ran = any(trial.state in ("completed", "pruned") for trial in history.result.trials)
                return history if ran else None
        return None

    def _made_ready(self, submission: Submission) -> Json:
        request, definition = self._order(submission.work, submission.attempt)
        is_trial = bool(definition and is_study_trial(definition.training, submission.attempt))
        if not (is_trial and self._has_summarised_a_trial):
            self._log.info(f"Starting on SageMaker:\n{summarise(self.aws, request, definition)}")
        self._has_summarised_a_trial |= is_trial
        if definition:
            self._upload(definition)
        return request

    def _keep_alive(self, training: Training) -> int:
        """Only a study has a next job for the instances, and AWS keeps no spot instance warm."""
        is_wanted = self.serves_a_study and training.trial.sampled and not self.aws.settings.spot
        return self.aws.settings.keep_alive_seconds if is_wanted else 0

    def _last_bill(self, attempt: Attempt) -> Json | None:
        seen = self._tracker.seen(attempt)
        return seen if seen and not prices.is_warm(seen) else self._tracker.describe(attempt)

    def _tell_of_another_machine(self, attempt: Attempt) -> None:
        name, wanted = names.job_name(attempt), self._machines.get(attempt.name)
        # Running out of memory or of instances moves a job on purpose.
        has_moved = JobState.OUT_OF_MEMORY in attempt.retried or fallback_of(self.aws.settings, attempt)
        if not wanted or has_moved or name in self._compared:
            return
        if reply := self._tracker.seen(attempt):
            self._compared.add(name)
            if (machine := machine_of(reply)) not in wanted:
                self._log.warning(
                    f"{name} is under way on {machine}, though the block now gives it {min(wanted)}. "
                    "Waiting for it; cancel it and run again to move it."
                )

    def _missing_environment(self, work: Work) -> Environment | None:
        if not (wanted := self._materials.requirements(work.program)):
            return None
        if wanted.id not in self._environments:
            attempt = first_attempt(self, work, digest(""), "", Fingerprint({}))
            self._environments[wanted.id] = Environment(self, wanted, self._define(work.program, attempt))
        return None if (environment := self._environments[wanted.id]).is_built() else environment

    def _set_aside(self, tuning: Tuning, attempt: Attempt) -> float:
        """What installing a capped search's requirements has cost, and can yet cost."""
        if not tuning.max_cost:
            return 0
        (spending := Spending(self.files, attempt.folder)).read()
        to_come = Purse(self, spending, tuning.max_cost).worst_before(Submission(attempt, tuning))
        return spending.spent + max(spending.reserved, to_come)

    def _define(self, training: Program, attempt: Attempt) -> Definition:
        assert isinstance(training, Training)
        wanted = self._materials.requirements(training)
        planned = f"{self.files.root}/BUILT-FIRST/model.tar.gz"
        known = self._environments.get(wanted.id) if wanted else None
        built = ((known and known.location) or planned) if wanted else None
        return define(self.aws, self.files, training, self._materials.source(training), attempt, built)

    def _order(self, work: Work, attempt: Attempt) -> _Order:
        aws, jobs, definition = self.aws, self._tracker.jobs(attempt), None
        tags = aws.settings.tags | names.own_tags(attempt)
        if isinstance(work, TuningRequest):
            request = work.completed(aws, attempt)
        else:
            if isinstance(work, Tuning):
                earlier = self.earlier_part(work, attempt)
                definition = self._define(work.trial(len(earlier.result.trials) if earlier else 0), attempt)
                request = tuning_request(
                    aws, work, definition, attempt, earlier, self._set_aside(work, attempt)
                )
                # A cap may have left it fewer trials than were asked for.
                done = earlier.trials_spent if earlier else 0
                budget = min(trial_budget(work), done + trials_in(request))
                tags[names.BUDGET_TAG] = f"{budget} {time_budget(work) or 'inf'}"
                tags |= {names.CONTINUES_TAG: earlier.jobs[-1].name} if earlier else {}
            else:
                definition = self._define(work.program, attempt)
                request = {"HyperParameters": hyperparameters(aws, definition)}
                request |= shared_fields(aws.settings, definition, attempt)
                if seconds := self._keep_alive(definition.training):
                    request["ResourceConfig"]["KeepAlivePeriodInSeconds"] = seconds
        operation = f"Create{jobs.field}"
        request = checked(aws, operation, request | {f"{jobs.field}Name": names.job_name(attempt)})
        # A raw request's own tags win over the block's.
        own = {tag["Key"]: tag["Value"] for tag in request.get("Tags", [])}
        request["Tags"] = [
            {"Key": key, "Value": value} for key, value in (tags | own | names.own_tags(attempt)).items()
        ]
        return _Order(checked(aws, operation, request), definition)

    def _raw_inputs(self, request: Json) -> dict[str, str]:
        for definition in definitions(request):
            self.aws.require_nearby("S3OutputPath", definition["OutputDataConfig"]["S3OutputPath"])
        stamps = {}
        for name, uri in s3_channels(request):
            self.aws.require_nearby(f"data {name!r}", uri)
            if not (objects := list(starting_with(self.aws, uri))):
                raise InvalidInput(f"data {name!r}: there is nothing at {uri}. Correct the location.")
            stamps[f"the data at {uri}"] = digest(objects)
        return stamps

    def _upload(self, definition: Definition) -> None:
        """Once for all trials: staging reads the whole of the worker's data."""
        if not objects_at(self.aws, definition.bundle_uri):
            self.files.publish({definition.bundle_uri: definition.bundle.archive})
        for location in definition.training.input_locations().values():
            if location not in self._staged:
                self.files.stage(location)
                self._staged.add(location)
