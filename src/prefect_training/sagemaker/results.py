"""Reading any tuning job, ours or not, into a `TuningResult`."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any, TypeVar

from prefect_training.errors import InvalidInput, TransientError
from prefect_training.jobs.side_by_side import side_by_side
from prefect_training.jobs.states import JobState
from prefect_training.sagemaker import logs
from prefect_training.sagemaker.aws import Aws, Json, Refused
from prefect_training.sagemaker.limits import definitions
from prefect_training.sagemaker.names import CONTINUES_TAG
from prefect_training.sagemaker.prices import billed_seconds, cost_of, instance_count
from prefect_training.sagemaker.service import training_jobs, tuning_jobs
from prefect_training.sagemaker.space import parameter_value, space_of
from prefect_training.sagemaker.statuses import NO_CAPACITY, lacked_capacity, one_line, runtime, tuning_status
from prefect_training.training.metrics import MARK
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.space import Range

T = TypeVar("T")

PAGE = 100
_THREADS = 4
_WAITS_SECONDS = (0.5, 1, 2, 4, 8, 16)
_ENDED = ("Completed", "Failed", "Stopped")
_NOT_STARTED = f"did not start, as {NO_CAPACITY}"


@dataclass(frozen=True)
class TuningJob:
    """A reply to DescribeHyperParameterTuningJob."""

    aws: Aws
    reply: Json

    @property
    def name(self) -> str:
        return str(self.reply["HyperParameterTuningJobName"])

    @property
    def config(self) -> Json:
        return dict(self.reply["HyperParameterTuningJobConfig"])

    @cached_property
    def objective(self) -> Json:
        """From the config, since the best job's own metric does not say which way is better."""
        stated = [self.config.get("HyperParameterTuningJobObjective")]
        stated += [definition.get("TuningObjective") for definition in definitions(self.reply)]
        return next(filter(None, stated), {"MetricName": "objective", "Type": "Maximize"})

    @cached_property
    def space(self) -> dict[str, Range]:
        return space_of(self.reply)

    @cached_property
    def tags(self) -> dict[str, str]:
        return self.reply.get("Tags") or _patiently(partial(tuning_jobs(self.aws).tags, self.reply))

    @property
    def no_metric(self) -> str:
        name = self.objective["MetricName"]
        patterns = [
            metric["Regex"]
            for definition in definitions(self.reply)
            for metric in definition["AlgorithmSpecification"].get("MetricDefinitions", [])
            if metric["Name"] == name and not metric["Regex"].startswith(MARK)
        ]
        return f"{name}: no line matches {patterns[0]}" if patterns else name

    def page(self, token: str | None) -> Json:
        """Newest first. Sorted by objective, the trials without one would be left out."""
        return self.aws.sagemaker(
            "list_training_jobs_for_hyper_parameter_tuning_job",
            f"list the trials of {self.name}",
            HyperParameterTuningJobName=self.name,
            SortBy="CreationTime",
            SortOrder="Descending",
            MaxResults=PAGE,
            **({"NextToken": token} if token else {}),
        )

    def ordinal(self, summary: Json) -> int | None:
        """SageMaker counts the trials in their names, from 1."""
        match = re.fullmatch(rf"{re.escape(self.name)}-(\d+)-\w+", summary["TrainingJobName"])
        return int(match[1]) if match else None

    def trial(self, number: int, summary: Json, details: Json, last_begun: datetime | None = None) -> Trial:
        """`last_begun` is when the job began its last trial, if it has ended."""
        name, objective = summary["TrainingJobName"], self.objective["MetricName"]
        metrics = {metric["MetricName"]: metric["Value"] for metric in details.get("FinalMetricDataList", [])}
        if final := summary.get("FinalHyperParameterTuningJobObjectiveMetric"):
            metrics[objective] = final["Value"]
        metrics = {metric: value for metric, value in metrics.items() if math.isfinite(value)}
        value = metrics.get(objective) if final or summary.get("ObjectiveStatus") == "Pending" else None
        state, cause = self._outcome(summary, details, value, last_begun)
        start, end = summary.get("TrainingStartTime"), summary.get("TrainingEndTime")
        tuned = summary.get("TunedHyperParameters", {})
        return Trial(
            number=number,
            state=state,
            params={key: parameter_value(text, self.space.get(key)) for key, text in sorted(tuned.items())},
            value=None if state == "failed" else value,
            metrics=metrics,
            job_id=name,
            started=start or summary["CreationTime"],
            seconds=(end - start).total_seconds() if start and end else None,
            log=logs.location(self.aws, name),
            model=details.get("ModelArtifacts", {}).get("S3ModelArtifacts", ""),
            error=cause and f"SageMaker job {name} {cause}",
            compute=self.aws.name,
            cost=cost_of(self.aws, details or self._estimate(start, end)) or 0,
        )

    def _estimate(self, start: datetime | None, end: datetime | None) -> Json:
        """For a trial whose own record has not been read. Spot makes its bill smaller."""
        machine = self.reply.get("TrainingJobDefinition", {}).get("ResourceConfig", {})
        seconds = (end - start).total_seconds() if start and end else 0
        return {"ResourceConfig": machine, "TrainingTimeInSeconds": seconds}

    def result(self, trials: list[Trial], usage: dict[str, float]) -> TuningResult:
        return TuningResult(
            name=self.name,
            id=self.name,
            objective=self.objective["MetricName"],
            direction=self.objective["Type"],
            strategy=self.config["Strategy"].lower(),
            space=self.space,
            trials=trials,
            cost=math.fsum(trial.cost for trial in trials),
            usage=usage,
        )

    def _outcome(
        self, summary: Json, details: Json, value: float | None, last_begun: datetime | None
    ) -> tuple[Any, str]:
        status, search_status = summary["TrainingJobStatus"], self.reply["HyperParameterTuningJobStatus"]
        if status == "Failed":
            what = _NOT_STARTED if lacked_capacity(summary) else "failed"
            return "failed", f"{what}: {one_line(summary.get('FailureReason', 'no reason was given'))}"
        # The service reads a trial's objective some time after its end.
        if status not in _ENDED or (
            summary.get("ObjectiveStatus") == "Pending" and search_status not in _ENDED
        ):
            return "running", ""
        prunes = (
            self.config["Strategy"] == "Hyperband"
            or self.config.get("TrainingJobEarlyStoppingType") == "Auto"
        )
        # A stopping job begins no trial, so one that ended before the last began was not cut by the stop.
        ended_before = last_begun and summary.get("TrainingEndTime", last_begun) < last_begun
        pruned = prunes and (ended_before or not search_status.startswith("Stop"))
        is_best = summary["TrainingJobName"] == self.reply.get("BestTrainingJob", {}).get("TrainingJobName")
        used_its_budget = tuning_status(self.reply, cancelled=False).state is JobState.COMPLETED
        # SageMaker may itself stop the trial that it then names the best, as Hyperband does at its last step.
        stands = search_status == "Completed" or (prunes and (used_its_budget or ended_before))
        if value is not None and (status == "Completed" or (is_best and stands)):
            return "completed", ""
        if status == "Completed":
            return "failed", f"printed no {self.no_metric}"
        if details.get("SecondaryStatus") in ("MaxRuntimeExceeded", "MaxWaitTimeExceeded"):
            return "failed", f"reached its time limit ({details['SecondaryStatus']})"
        return "pruned" if pruned else "stopped", ""


@dataclass(frozen=True)
class History:
    """A tuning job and those that it continues, oldest first, read as one search."""

    jobs: Sequence[TuningJob]
    result: TuningResult
    # Trials that were stopped half-way, or got no instance, are not held against the budget.
    trials_spent: int

    @property
    def last_trials(self) -> list[Trial]:
        """Those of the last job."""
        last = self.jobs[-1]
        return [trial for trial in self.result.trials if last.ordinal({"TrainingJobName": trial.job_id})]

    @property
    def seconds_spent(self) -> float:
        return sum(runtime(job.reply) for job in self.jobs)


def got_no_instance(trial: Trial) -> bool:
    return f"{trial.job_id} {_NOT_STARTED}" in trial.error


def find_job(aws: Aws, name: str) -> TuningJob:
    name = name.strip().rpartition("hyper-parameter-tuning-job/")[2]
    if not name or (reply := _patiently(partial(tuning_jobs(aws).describe, name))) is None:
        raise InvalidInput(f"There is no tuning job {name!r} in {aws.region}. Check the name and the region.")
    return TuningJob(aws, reply)


def read_history(last: TuningJob) -> History:
    jobs = [last]
    while (earlier := jobs[0].tags.get(CONTINUES_TAG)) and earlier not in [job.name for job in jobs]:
        jobs.insert(0, find_job(last.aws, earlier))
    trials: list[Trial] = []
    billed: list[Json] = []
    for job in jobs:
        listed = {summary["TrainingJobName"]: summary for summary in _items(job.page, "TrainingJobSummaries")}
        summaries = sorted(listed.values(), key=lambda s: (job.ordinal(s) or 0, s["CreationTime"]))
        details = _details(job, summaries)
        has_ended = job.reply["HyperParameterTuningJobStatus"] in _ENDED
        last_begun = max((summary["CreationTime"] for summary in summaries if has_ended), default=None)
        for summary, detail in zip(summaries, details, strict=True):
            trials.append(job.trial(len(trials), summary, detail, last_begun))
        billed += details
    spent = sum(trial.state not in ("stopped", "running") and not got_no_instance(trial) for trial in trials)
    # After a warm start the best of all may be a parent's trial, which this search did not pay for.
    overall = last.reply.get("OverallBestTrainingJob")
    if overall and overall["TrainingJobName"] not in {trial.job_id for trial in trials}:
        inherited = last.trial(len(trials), overall, _describe_trial(last.aws, overall))
        trials.append(inherited.model_copy(update={"cost": 0}))
    costs = [cost_of(last.aws, record) for record in billed]
    total = {"Cost": math.fsum(filter(None, costs))} if costs and None not in costs else {}
    usage = usage_of(billed) | total
    return History(jobs, last.result(trials, usage), spent)


def trial_records(job: TuningJob) -> list[Json]:
    listed = {summary["TrainingJobName"]: summary for summary in _items(job.page, "TrainingJobSummaries")}
    return _details(job, list(listed.values()))


def _details(job: TuningJob, summaries: Sequence[Json]) -> list[Json]:
    """Each trial's full record. Search gives 100 a call, but lags and needs a permission of its own."""

    def search(token: str | None) -> Json:
        ours = {
            "Name": "TuningJobArn",
            "Operator": "Equals",
            "Value": job.reply["HyperParameterTuningJobArn"],
        }
        return job.aws.sagemaker(
            "search",
            f"search the trials of {job.name}",
            Resource="TrainingJob",
            SearchExpression={"Filters": [ours]},
            MaxResults=PAGE,
            **({"NextToken": token} if token else {}),
        )

    found = {}
    with suppress(Refused):
        for hit in _items(search, "Results"):
            record = hit["TrainingJob"]
            if record.get("TrainingJobStatus") in _ENDED and "BillableTimeInSeconds" in record:
                found[record["TrainingJobName"]] = record
    return side_by_side(
        lambda s: found.get(s["TrainingJobName"]) or _describe_trial(job.aws, s), summaries, _THREADS
    )


def _describe_trial(aws: Aws, summary: Json) -> Json:
    return _patiently(partial(training_jobs(aws).describe, summary["TrainingJobName"])) or {}


def usage_of(jobs: Sequence[Json]) -> dict[str, float]:
    def hours(seconds: Callable[[Json], float]) -> float:
        return sum(seconds(job) * instance_count(job) for job in jobs if math.isfinite(seconds(job))) / 3600

    usage = {"Billable instance-hours": (billable := hours(billed_seconds))}
    ran = hours(lambda job: job.get("TrainingTimeInSeconds", 0))
    if ran and any(job.get("EnableManagedSpotTraining") for job in jobs):
        usage["Spot savings (%)"] = 100 * (1 - billable / ran)
    return usage


def _items(read_page: Callable[[str | None], Json], field: str) -> Iterator[Json]:
    token = None
    while True:
        page = _patiently(partial(read_page, token))
        yield from page.get(field, [])
        if not (token := page.get("NextToken")):
            return


def _patiently(call: Callable[[], T]) -> T:
    """One throttled call among hundreds must not send the reading back to its start."""
    for seconds in _WAITS_SECONDS:
        try:
            return call()
        except TransientError:
            time.sleep(seconds)
    return call()
