"""Searches and trials in a line or two."""

from collections import Counter
from collections.abc import Mapping

from pydantic import JsonValue

from prefect_training.jobs.units import format_duration
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.space import Categorical, Range


def describe_value(value: JsonValue) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def describe_params(params: Mapping[str, JsonValue]) -> str:
    return ", ".join(f"{name}={describe_value(value)}" for name, value in params.items())


def describe_range(values: Range) -> str:
    if isinstance(values, Categorical):
        return "one of " + ", ".join(map(describe_value, values.values))
    return f"{values.type} from {values.low:g} to {values.high:g}" + (", log scale" if values.log else "")


def describe_trial(trial: Trial, objective: str) -> str:
    value = "" if trial.value is None else f" with {objective} {trial.value:.6g}"
    cause = f": {trial.error.splitlines()[0]}" if trial.error else "."
    return f"Trial {trial.number} ({describe_params(trial.params)}) {trial.state}{value}{cause}"


def describe_best(result: TuningResult) -> str:
    if (best := result.best) is None:
        return "none"
    return f"{result.objective} {best.value:.6g} in trial {best.number} ({describe_params(best.params)})"


def count_trials(result: TuningResult) -> str:
    counts = Counter(trial.state for trial in result.trials)
    return ", ".join(f"{count} {state}" for state, count in counts.most_common()) or "none"


def describe_choices(tuning: Tuning) -> dict[str, str]:
    training = tuning.training
    time_budget = f", for at most {format_duration(tuning.max_time)}" if tuning.max_time else ""
    return {
        "Script": f"{training.script} in {training.source_folder()}",
        "Objective": f"{tuning.direction} {tuning.objective}",
        "Strategy": tuning.strategy + ("" if tuning.seed is None else f", seed {tuning.seed}"),
        "Budget": f"{tuning.trial_budget} trials, {tuning.max_parallel} at a time{time_budget}",
        "Space": "\n".join(f"{name}: {describe_range(values)}" for name, values in tuning.space.items()),
        "GPUs": f"{gpus} a node"
        if (gpus := training.resources.gpus)
        else "none; ask with training.resources.gpus",
        "Fixed": describe_params(training.hyperparameters) or "nothing",
    }
