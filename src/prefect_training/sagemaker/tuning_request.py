"""A search as a CreateHyperParameterTuningJob request."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import JsonValue

from prefect_training.errors import InvalidInput
from prefect_training.jobs.config import validated
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.work import Program, Work
from prefect_training.sagemaker.aws import Aws, Json
from prefect_training.sagemaker.capping import allowance
from prefect_training.sagemaker.definition import (
    Definition,
    block_fields,
    given,
    hyperparameters,
    seconds,
    shared_fields,
)
from prefect_training.sagemaker.limits import definitions, ranges_of
from prefect_training.sagemaker.names import FINGERPRINT_TAG
from prefect_training.sagemaker.results import History, TuningJob, find_job
from prefect_training.sagemaker.space import combinations, parameter_ranges
from prefect_training.tuning.description import Tuning

SHORTEST_SEARCH_SECONDS = 120
_MOST_PARENTS = 5
_MOST_RETRIES = 30
# The hyperparameters from which SageMaker's Hyperband takes its last step.
_EPOCHS = {"epochs", "numepochs", "n-epochs", "n_epochs", "num_epochs"}


class TuningRequest(Work):
    """A request that the user wrote. Its job's name is the start of the name that it gets."""

    request: dict[str, JsonValue]

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> Self:
        fields = {"name": request.get("HyperParameterTuningJobName") or "tune", "request": dict(request)}
        return validated(cls, fields, "The tuning request")

    @property
    def program(self) -> Program:
        return Program(name=self.name)

    def completed(self, aws: Aws, attempt: Attempt) -> Json:
        """The request, with the block's fields where it has none of its own."""
        request: Json = dict(self.request)

        def filled(definition: object) -> object:
            return (
                block_fields(aws.settings, attempt) | definition
                if isinstance(definition, dict)
                else definition
            )

        if "TrainingJobDefinition" in request:
            request["TrainingJobDefinition"] = filled(request["TrainingJobDefinition"])
        if isinstance(several := request.get("TrainingJobDefinitions"), list):
            request["TrainingJobDefinitions"] = list(map(filled, several))
        return request


def s3_channels(request: Json) -> Iterator[tuple[str, str]]:
    for definition in definitions(request):
        for channel in definition.get("InputDataConfig", []):
            if (uri := channel["DataSource"].get("S3DataSource", {}).get("S3Uri", "")).startswith("s3://"):
                yield channel["ChannelName"], uri


def trial_budget(tuning: Tuning) -> int:
    """No more trials than there are points to try."""
    return int(min(tuning.trial_budget, combinations(tuning.space)))


def time_budget(tuning: Tuning) -> int | None:
    return seconds(tuning.max_time) if tuning.max_time else None


def tuning_request(
    aws: Aws,
    tuning: Tuning,
    definition: Definition,
    attempt: Attempt,
    earlier: History | None,
    set_aside: float = 0,
) -> Json:
    """`earlier` is the part of this search that other tuning jobs have done; this one does the rest.
    `set_aside` is what the cap has to cover besides trials."""
    trials, time_left, seed = trial_budget(tuning), time_budget(tuning), tuning.seed
    if earlier:
        trials = max(1, trials - earlier.trials_spent)
        time_left = time_left and max(SHORTEST_SEARCH_SECONDS, round(time_left - earlier.seconds_spent))
        # The same seed would draw the same points again.
        seed = None if seed is None else (seed + len(earlier.jobs)) % 2**31
    retries = min(tuning.training.retry.interruptions, _MOST_RETRIES)
    trial = given(
        StaticHyperParameters=hyperparameters(aws, definition),
        RetryStrategy=retries > 0 and {"MaximumRetryAttempts": retries},
        **shared_fields(aws.settings, definition, attempt),
    )
    if tuning.max_cost:
        left = allowance(aws, tuning.max_cost, trial, attempt, set_aside)
        trials = left.trials_of(trials, is_grid=tuning.strategy == "grid")
    return given(
        HyperParameterTuningJobConfig=given(
            Strategy=tuning.strategy.title(),
            StrategyConfig=_strategy_config(tuning),
            HyperParameterTuningJobObjective={
                "Type": str(tuning.direction).title(),
                "MetricName": tuning.objective,
            },
            ResourceLimits=given(
                MaxNumberOfTrainingJobs=trials,
                MaxParallelTrainingJobs=min(tuning.max_parallel or 1, trials),
                MaxRuntimeInSeconds=time_left,
            ),
            ParameterRanges=parameter_ranges(tuning.space, grid=tuning.strategy == "grid"),
            TrainingJobEarlyStoppingType="Auto" if tuning.early_stopping else "Off",
            RandomSeed=seed,
        ),
        TrainingJobDefinition=trial,
        WarmStartConfig=_warm_start(aws, tuning, definition, attempt, earlier),
    )


def _strategy_config(tuning: Tuning) -> Json | None:
    if tuning.strategy != "hyperband":
        return None
    if not tuning.max_steps and not _EPOCHS & tuning.training.hyperparameters.keys():
        raise InvalidInput(
            f"SageMaker's hyperband must know how often a whole trial prints {tuning.objective}. "
            "Set max_steps, or a hyperparameter named epochs."
        )
    return given(HyperbandStrategyConfig=given(MinResource=tuning.min_steps, MaxResource=tuning.max_steps))


def _warm_start(
    aws: Aws, tuning: Tuning, definition: Definition, attempt: Attempt, earlier: History | None
) -> Json | None:
    parents = [find_job(aws, name) for name in tuning.warm_start]
    for parent in parents:
        _require_fit_parent(parent, tuning)
    # Only the Bayesian strategy learns from earlier trials.
    if earlier and tuning.strategy == "bayesian":
        parents += [job for job in earlier.jobs if "BestTrainingJob" in job.reply]
    if not (parents := parents[-_MOST_PARENTS:]):
        return None
    uris = {name: data.uri for name, data in definition.data.items()}
    identical = all(
        parent.tags.get(FINGERPRINT_TAG) == attempt.fingerprint
        and uris.items() <= set(s3_channels(parent.reply))
        and definitions(parent.reply)[0]["AlgorithmSpecification"].get("TrainingImage") == definition.image
        for parent in parents
    )
    return {
        "ParentHyperParameterTuningJobs": [
            {"HyperParameterTuningJobName": parent.name} for parent in parents
        ],
        "WarmStartType": "IdenticalDataAndAlgorithm" if identical else "TransferLearning",
    }


def _require_fit_parent(parent: TuningJob, tuning: Tuning) -> None:
    status = parent.reply["HyperParameterTuningJobStatus"]
    goal = f"{parent.objective['Type'].lower()} {parent.objective['MetricName']}"
    names = set()
    for definition in definitions(parent.reply):
        names |= {
            entry["Name"] for entries in ranges_of(parent.reply, definition).values() for entry in entries
        }
        names |= definition.get("StaticHyperParameters", {}).keys()
    names ^= tuning.space.keys() | tuning.training.hyperparameters.keys()
    theirs = _kinds(*(ranges_of(parent.reply, definition) for definition in definitions(parent.reply)))
    ours = _kinds(parameter_ranges(tuning.space, grid=tuning.strategy == "grid"))
    if status not in ("Completed", "Stopped", "Failed"):
        fault = f"is {status}. Wait until it has finished"
    elif goal != f"{tuning.direction} {tuning.objective}":
        fault = f"was to {goal}. Use the same objective and direction"
    elif others := sorted(name for name in names if not name.startswith(("sagemaker_", "_tuning_"))):
        fault = f"and this search differ in {', '.join(others)}. Give both the same hyperparameter names"
    elif changed := next((name for name, kind in ours.items() if theirs.get(name, kind) != kind), None):
        fault = (
            f"has {changed} as {theirs[changed]} and this search as {ours[changed]}, and SageMaker lets no "
            "type change. To it, lists and all of a grid are categorical. Give both the same type"
        )
    else:
        return
    raise InvalidInput(f"warm_start: {parent.name} {fault}, or leave it out.")


def _kinds(*ranges: Json) -> dict[str, str]:
    return {
        entry["Name"]: kind.removesuffix("ParameterRanges").lower()
        for by_kind in ranges
        for kind, entries in by_kind.items()
        for entry in entries
    }
