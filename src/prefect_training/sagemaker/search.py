"""Drives a search as tuning jobs: one, and another for the rest when it is resumed or its budget grows."""

from collections.abc import Callable, Mapping
from typing import Any

from prefect_training.errors import InvalidInput
from prefect_training.jobs.attempts import Attempts
from prefect_training.jobs.backend import Submission
from prefect_training.jobs.causes import last_error
from prefect_training.jobs.identity import identify, label
from prefect_training.jobs.logs import last_lines
from prefect_training.jobs.records import Attempt, job_folder, latest_attempts
from prefect_training.jobs.run import Run
from prefect_training.jobs.secrets import redact
from prefect_training.jobs.spending import Purse, Spending, format_money
from prefect_training.jobs.states import JobState
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.jobs.tracked import Tracked
from prefect_training.sagemaker import logs
from prefect_training.sagemaker.aws import Denied, Json
from prefect_training.sagemaker.backend import SageMakerBackend
from prefect_training.sagemaker.capping import Allowance, allowance, trials_in, with_costs
from prefect_training.sagemaker.names import BUDGET_TAG, CONTINUES_TAG
from prefect_training.sagemaker.patience import since_end
from prefect_training.sagemaker.results import History, TuningJob, find_job, got_no_instance, read_history
from prefect_training.sagemaker.statuses import NO_CAPACITY, trial_counts
from prefect_training.sagemaker.studies import holds_work, tuning_attempt
from prefect_training.sagemaker.tuning_request import (
    SHORTEST_SEARCH_SECONDS,
    TuningRequest,
    time_budget,
    trial_budget,
)
from prefect_training.training.description import Training
from prefect_training.training.metrics import names_seen
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.edits import refuse_edit
from prefect_training.tuning.keys import record_opening, warn_of_a_dropped_cap
from prefect_training.tuning.ledger import Ledger
from prefect_training.tuning.result import Trial, TuningFailed, TuningResult
from prefect_training.tuning.wording import quote_failures

_QUOTED_LINES = 20
# Each costs calls to CloudWatch, whose quota is small.
_MOST_CAUSES = 50
_FRESH_SECONDS = 3600


class _Watch:
    """Learns of a running job's trials at no more than one page a cycle, however many there are."""

    def __init__(self, job: TuningJob) -> None:
        self.name = job.name
        earlier = job.tags.get(CONTINUES_TAG)
        self._earlier = read_history(find_job(job.aws, earlier)).result.trials if earlier else []
        self._ended: dict[str, Trial] = {}
        self._token: str | None = None

    def news(self, job: TuningJob) -> TuningResult | None:
        counts = trial_counts(job.reply)
        if len(self._ended) >= sum(counts.values()) - counts["running"]:
            self._token = None
            return None
        page = job.page(self._token)
        self._token = page.get("NextToken")
        best = [job.reply["BestTrainingJob"]] if "BestTrainingJob" in job.reply else []
        for summary in (*reversed(page["TrainingJobSummaries"]), *best):
            self._note(job, summary)
        return job.result([*self._earlier, *sorted(self._ended.values(), key=lambda trial: trial.number)], {})

    def _note(self, job: TuningJob, summary: Json) -> None:
        if summary["TrainingJobName"] not in self._ended:
            number = len(self._earlier) + (job.ordinal(summary) or len(self._ended) + 1) - 1
            if (trial := job.trial(number, summary, {})).state != "running":
                self._ended[trial.job_id] = trial


class _GroundworkPurse(Purse):
    """A tuning job is held to the cap by its number of trials, and so reserves nothing here."""

    def worst_case(self, submission: Submission) -> float:
        return super().worst_case(submission) if isinstance(submission.work, Training) else 0


class ServiceSearch:
    """A search that AWS's tuning service runs."""

    def __init__(self, tuning: Tuning | Mapping[str, Any], backend: SageMakerBackend, run: Run) -> None:
        # None for a request in AWS's own form, which has no key, cap or budget of ours.
        self._given = given = tuning if isinstance(tuning, Tuning) else None
        self._tuning = given and given.model_copy(update={"name": given.title})
        self._work = self._tuning or TuningRequest.of(dict(tuning))
        self._backend = backend
        self._run = run
        self._cap = given.max_cost if given else None
        identity = identify(self._work, run.scope, backend.place)
        self._folder = job_folder(backend.files.root, self._work.name, identity)
        self._spending = Spending(backend.files, self._folder)
        self._supervisor = Supervisor(
            backend,
            run,
            is_useful=lambda attempt: "BestTrainingJob" in (backend.last_reply(attempt) or {}),
            purse=_GroundworkPurse(backend, self._spending, self._cap),
        )
        self._within_the_cap: set[Attempt] = set()
        self._watch: _Watch | None = None
        # For each failed trial's job: the script's last error, or what it printed in place of the objective.
        self._causes: dict[str, str] = {}

    def plan(self) -> str:
        self._claim_key(records=False)
        return self._supervisor.plan(self._work)

    def forecast(self) -> dict[str, str]:
        """What a cap makes of the search. With none, the summary of its request has the worst case."""
        if not (self._cap and self._tuning):
            return {}
        first = self._supervisor.first_submission(self._work)
        request, budget = self._backend.request_for(first), trial_budget(self._tuning)
        worst = format_money(self._allowance(request, first.attempt).worst_trial)
        lines = [
            f"a trial on {self._backend.name}: at most {worst}",
            f"the search: never more than {self._cap:g} (max_cost)",
        ]
        if (trials := trials_in(request)) < budget:
            lines.append(
                f"That covers {trials} of the {budget} trials at worst; more follow if they cost less."
            )
        return {"Cost": "\n".join(lines)}

    def drive(self, on_progress: Callable[[TuningResult], None], *, detach: bool = False) -> TuningResult:
        """With `detach` it returns, with no trials, as soon as a tuning job is under way."""
        supervisor = self._supervisor
        self._claim_key(records=True)
        if self._tuning:
            self._spending.read()
        if history := self._cut_short_at_the_cap():
            return self._presented(history.result, history.jobs[-1])
        with supervisor.guard():
            (job,) = supervisor.attach([self._work])
            while True:
                supervisor.repeat(
                    lambda: self._step(job, on_progress) or (detach and bool(job.status)), only_waits=True
                )
                if job.status and not job.result:
                    self._run.leave([job.attempt])
                    return self._nothing(job.status.job_id)
                history = self._history(job)
                # Logs that were incomplete as their trials ended have arrived by now.
                self._causes.clear()
                result = self._presented(history.result, history.jobs[-1])
                on_progress(result)
                retried: tuple[JobState, ...] = ()
                if self._has_budget_left(job, history):
                    why = "ran with a smaller budget"
                elif self._tries_for_instances_again(job, history):
                    why, retried = (
                        f"lost trials, as {NO_CAPACITY}",
                        (*job.attempt.retried, JobState.NODE_FAILED),
                    )
                else:
                    break
                if not self._can_pay_for_more(job.attempt, history):
                    break
                self._run.log.info(f"{result.id} {why}. Another tuning job does the rest.")
                Attempts(self._backend, self._run).advance({job: retried})
                self._run.attend(self._backend.files, [job.attempt])
                job.result = None
        if fault := self._fault(job, history):
            supervisor.write_off([job], "failed" if _state(job) is not JobState.COMPLETED else "rejected")
            raise TuningFailed(redact(fault, self._work.program.env), result)
        return result

    def _claim_key(self, records: bool) -> None:
        # The record has it as it was given, or its labels would be added to its name a second time.
        if not ((tuning := self._tuning) and (given := self._given)):
            return
        self._backend.check(tuning)
        identity = identify(tuning, self._run.scope, self._backend.place)
        ledger = Ledger(self._backend.files, label(tuning.name, identity))
        if self._run.searches is not None:
            # Format 1 began its tuning jobs with no record in the ledger.
            if not tuning_attempt(ledger):
                offer = "It can learn from this one by warm_start."
                refuse_edit(
                    given, ledger, self._run, lambda at: holds_work(self._backend, at, self._run), offer
                )
            self._run.searches.add(ledger.id)
        if records and not self._run.notes.is_replay(f"open {ledger.id}"):
            warn_of_a_dropped_cap(ledger, tuning, self._run)
            ledger.open(self._nothing(ledger.id))
            record_opening(ledger, given, identity, self._run, trial_budget(tuning))

    def _allowance(self, reply: Json, attempt: Attempt) -> Allowance:
        assert self._cap
        trial = reply["TrainingJobDefinition"]
        return allowance(self._backend.aws, self._cap, trial, attempt, self._spending.spent)

    def _cut_short_at_the_cap(self) -> History | None:
        """The trials of a search that was stopped or failed, if no money is left for the rest."""
        if not (self._cap and self._tuning):
            return None
        if not (last := latest_attempts(self._backend.files, [self._folder]).get(self._folder)):
            return None
        (status,) = self._backend.poll([last])
        if status and (not status.state.ended or status.state is JobState.COMPLETED):
            return None
        history = self._backend.earlier_part(self._tuning, _after(last))
        return (
            history if history and history.result.best and not self._can_pay_for_more(last, history) else None
        )

    def _can_pay_for_more(self, last: Attempt, history: History) -> bool:
        if not self._cap:
            return True
        if not (left := self._allowance(history.jobs[-1].reply, _after(last))).covers(1):
            self._run.log.warning(
                f"The search ends after {history.trials_spent} trials: {left.spent:.4g} of max_cost "
                f"{left.cap:g} is spent, and one more could pass it. Raise max_cost to go on."
            )
        return left.covers(1)

    def _refuse_to_pass_the_cap(self, job: Tracked) -> None:
        """A tuning job that was begun with a larger cap, or none, cannot be made smaller."""
        if not self._cap or job.attempt in self._within_the_cap or not job.status:
            return
        if reply := self._backend.last_reply(job.attempt):
            if not (left := self._allowance(reply, job.attempt)).covers(trials := trials_in(reply)):
                raise InvalidInput(
                    f"max_cost: {job.status.job_id} is under way with {trials} trials, which can bring the "
                    f"cost to {left.spent + trials * left.worst_trial:.4g}. Raise max_cost to wait for it, "
                    "or stop it with `prefect-training searches cancel` and run again."
                )
            self._within_the_cap.add(job.attempt)

    def _step(self, job: Tracked, on_progress: Callable[[TuningResult], None]) -> bool:
        if self._supervisor.refresh():
            return True
        if not (job.status and job.status.state is JobState.RUNNING):
            return False
        self._refuse_to_pass_the_cap(job)
        if "Tags" in (reply := self._backend.last_reply(job.attempt) or {}):
            current = TuningJob(self._backend.aws, reply)
            with current.aws.outlasting(Denied, "trials"):
                if not self._watch or self._watch.name != current.name:
                    self._watch = _Watch(current)
                news = self._watch.news(current)
            if news:
                on_progress(self._presented(news, current))
        return False

    def _history(self, job: Tracked) -> History:
        if (reply := self._backend.last_reply(job.attempt)) is None:
            assert job.result
            self._supervisor.write_off([job], "failed")
            raise TuningFailed(
                f"The tuning job {job.result.job_id} was cancelled before it started. Run it again.",
                self._nothing(job.result.job_id),
            )
        read: list[History] = []

        def reading() -> bool:
            with self._backend.aws.outlasting(Denied, "trials"):
                read.append(read_history(TuningJob(self._backend.aws, reply)))
            return True

        self._supervisor.repeat(reading)
        return read[0]

    def _nothing(self, name: str) -> TuningResult:
        fields: Json = {"objective": "objective", "direction": "maximize", "strategy": "", "space": {}}
        if self._tuning:
            fields = {field: getattr(self._tuning, field) for field in fields}
        return TuningResult(name=self._work.name, id=name, trials=[], **fields)

    def _presented(self, result: TuningResult, job: TuningJob) -> TuningResult:
        """With the user's own name and ranges, and without the job's secrets."""
        trials = [self._explained(trial) if trial.error else trial for trial in result.trials]
        space = self._tuning.space if self._tuning else result.space
        update = {"name": self._work.name, "space": space, "trials": trials}
        return with_costs(result.model_copy(update=update), job, self._spending, self._cap)

    def _explained(self, trial: Trial) -> Trial:
        env, name = self._work.program.env, trial.job_id
        if name not in self._causes and len(self._causes) < _MOST_CAUSES:
            tail = logs.tail(self._backend.aws, name)
            if f"{name} printed no " in trial.error:
                self._causes[name] = redact(names_seen(tail.decode().splitlines()), env) if tail else ""
            else:
                self._causes[name] = last_error(tail, env) if f"{name} failed" in trial.error else ""
        return trial.model_copy(
            update={"error": redact(trial.error, env), "cause": self._causes.get(name, "")}
        )

    def _has_budget_left(self, job: Tracked, history: History) -> bool:
        """Whether the job completed under a smaller budget than today's, and today's is not used up."""
        tuning, last = self._tuning, history.jobs[-1]
        if not (tuning and _state(job) is JobState.COMPLETED and history.result.best):
            return False
        trials, seconds = trial_budget(tuning), time_budget(tuning) or float("inf")
        trials_then, seconds_then = map(float, last.tags[BUDGET_TAG].split())
        if (
            (trials <= trials_then and seconds <= seconds_then)
            or history.trials_spent >= trials
            or seconds - history.seconds_spent < SHORTEST_SEARCH_SECONDS
        ):
            return False
        if tuning.strategy == "grid":
            raise InvalidInput(
                f"{last.name} ran part of this grid, and SageMaker cannot run only the rest. "
                "Use a new key to run it whole, or the earlier max_time to keep that result."
            )
        if job.fingerprint and (
            changes := job.fingerprint.changes_since(job.attempt.fingerprint, self._backend.files)
        ):
            changes.refuse_or_warn(f"The first part of the search, {last.name},", tuning, self._run)
        return True

    def _tries_for_instances_again(self, job: Tracked, history: History) -> bool:
        """Whether trials that got no instance are worth another tuning job, as an interruption would be."""
        tuning, last, trials = self._tuning, history.jobs[-1], history.result.trials
        if (
            _state(job) is JobState.CANCELLED
            or not any(map(got_no_instance, history.last_trials))
            or not self._work.program.retry.allows(JobState.NODE_FAILED, job.attempt.retried)
        ):
            return False
        if all(map(got_no_instance, trials)):
            return True
        return (
            tuning is not None
            and tuning.strategy != "grid"
            and bool(history.result.best)
            and history.trials_spent < trial_budget(tuning)
            and (time_budget(tuning) or float("inf")) - history.seconds_spent >= SHORTEST_SEARCH_SECONDS
            # A result that has stood for a while is not reopened.
            and since_end(last.reply) < _FRESH_SECONDS
            and not (job.changed_since and not tuning.training.retry.reuse_changed)
        )

    def _fault(self, job: Tracked, history: History) -> str:
        """Why the search has no result, if it has none."""
        last, result = history.jobs[-1], history.result
        title = f"The tuning job {last.name} in {last.aws.region}"
        failed = [self._explained(trial) for trial in result.trials if trial.error]
        reason = job.status.reason.rstrip(".") if job.status else ""
        if _state(job) is JobState.CANCELLED:
            resumes = self._tuning and self._tuning.strategy != "grid"
            return (
                f"{title} was stopped after {history.trials_spent} finished trials"
                f"{reason and f': {reason}'}. Run it again to {'do the rest' if resumes else 'start over'}."
            )
        if _state(job) is JobState.COMPLETED and result.best:
            return ""
        if failed and all(trial.error.endswith(last.no_metric) for trial in failed) and not result.best:
            cause = (
                f"{title} has no best trial, as no trial printed {last.no_metric}\n"
                "Have the script print it, or correct the expression in metrics, and run it again."
            )
        elif history.last_trials and all(map(got_no_instance, history.last_trials)):
            cause = (
                f"{title} ran no trial, as {NO_CAPACITY}. Run it again later, raise "
                "training.retry.interruptions, or choose another instance_type or region."
            )
        elif failed and len(failed) == len(result.trials):
            cause = f"{title} failed: all {len(failed)} of its trials did. Fix the cause and run it again."
        elif _state(job) is JobState.FAILED:
            cause = f"{title} failed: {reason or 'no reason was given'}. Fix the cause and run it again."
        else:
            cause = (
                f"{title} has no best trial, as none ran to its end and printed {last.no_metric}\n"
                "Raise max_time or correct the expression in metrics, and run it again."
            )
        return "\n\n".join([cause, *quote_failures(failed, self._with_log)])

    def _with_log(self, trial: Trial) -> str:
        lines = last_lines(logs.tail(self._backend.aws, trial.job_id))[-_QUOTED_LINES:]
        return "\n".join([trial.error, *([f"Last lines of {trial.log}:", *lines] if lines else [])])


def _after(attempt: Attempt) -> Attempt:
    return attempt.model_copy(update={"number": attempt.number + 1})


def _state(job: Tracked) -> JobState:
    assert job.result
    return job.result.state


Search = ServiceSearch  # Its released name.
