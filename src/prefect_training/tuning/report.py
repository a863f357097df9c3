"""The files that a search leaves in its output folder."""

import json
from pathlib import Path

import pandas as pd

from prefect_training.reporting.files import replacing
from prefect_training.reporting.report import Report, Section
from prefect_training.reporting.tables import write_csv
from prefect_training.training.model import Model, save_repeat
from prefect_training.tuning.plots import plot_history, plot_parameters
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.wording import (
    count_trials,
    describe_best,
    describe_range,
    failed_alike,
    name_trials,
)

_LEADERS = 20
_QUOTED_FAILURES = 5
_OWN_COLUMNS = {"rank", "trial", "state", "value", "seconds", "job_id", "log", "error"}


def _parameter_cells(trial: Trial, result: TuningResult) -> dict[str, object]:
    return {
        f"param_{name}" if name in _OWN_COLUMNS or name == result.objective else name: (
            json.dumps(value) if isinstance(value, list | dict) else value
        )
        for name in result.space
        for value in [trial.params.get(name)]
    }


def trials_table(result: TuningResult) -> pd.DataFrame:
    """One row a trial. `value` is the objective."""
    rows = [
        {
            "trial": trial.number,
            "state": trial.state,
            "value": trial.value,
            **_parameter_cells(trial, result),
            **{f"metric_{name}": value for name, value in trial.metrics.items() if name != result.objective},
            "seconds": trial.seconds and round(trial.seconds, 1),
            "job_id": trial.job_id,
            "log": trial.log,
            "error": trial.fault,
        }
        for trial in result.trials
    ]
    return pd.DataFrame(rows, columns=None if rows else ["trial", "state", "value"], dtype=object)


def leaderboard(result: TuningResult) -> pd.DataFrame:
    rows = [
        {
            "rank": rank,
            "trial": trial.number,
            result.objective: trial.value,
            **_parameter_cells(trial, result),
            "seconds": trial.seconds and round(trial.seconds),
        }
        for rank, trial in enumerate(result.ranked[:_LEADERS], 1)
    ]
    return pd.DataFrame(rows, dtype=object)


def write_report(result: TuningResult, model: Model | None, output: Path, note: str = "") -> Report:
    with replacing(output / "result.json") as draft:
        draft.write_bytes(result.encode())
    write_csv(trials_table(result), output / "trials.csv")
    summary = [
        f"Best: {describe_best(result)}.",
        f"Trials: {count_trials(result)}. Strategy: {result.strategy}. Search: {result.id}.",
        *(f"{name}: {amount:,.2f}" for name, amount in result.usage.items()),
        f"Model: {model.path}" if model else "No model was downloaded.",
        *([f"To repeat the best trial: bash {script}"] if (script := save_repeat(model, output)) else []),
    ]
    sections = [Section("Summary", "\n\n".join([note, *summary]))]
    if result.ranked:
        sections.append(Section("Leaderboard", table=leaderboard(result)))
    if result.trials:
        sections.append(Section("Search history", images=[plot_history(result, output / "history.png")]))
    if result.trials and result.space:
        ranges = "\n\n".join(f"{name}: {describe_range(values)}" for name, values in result.space.items())
        sections.append(
            Section("Parameters", ranges, images=[plot_parameters(result, output / "parameters.png")])
        )
    for group in failed_alike(result.trials)[:_QUOTED_FAILURES]:
        sections.append(Section(f"Why {name_trials(group)} failed", group[0].cause, code=group[0].error))
    report = Report(f"Hyperparameter search: {result.name}", sections)
    report.write_html(output / "report.html")
    return report
