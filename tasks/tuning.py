"""Tasks that search for hyperparameters, fetch the best model and report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefect_training.blocks.compute import Compute
from prefect_training.jobs.run import Run
from prefect_training.tasks.artifacts import ProgressBar, show_report
from prefect_training.tasks.coco import with_archives_unpacked
from prefect_training.tasks.defining import training_task
from prefect_training.tasks.runs import current_run
from prefect_training.training.model import Model, download
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.result import Trial, TuningFailed, TuningResult
from prefect_training.tuning.wording import describe_best, describe_trial, failed_alike

_TOLD_AT_ONCE = 10


class _Progress:
    """Tells of each trial as it ends, with the best value so far."""

    def __init__(self, budget: int, run: Run) -> None:
        self._budget = budget
        self._run = run
        self._bar = ProgressBar()
        self._told: set[int] = set()
        # One for each cause that has been told.
        self._failures: list[Trial] = []

    def __call__(self, result: TuningResult) -> None:
        ended = [trial for trial in result.trials if trial.state != "running"]
        if not (new := [trial for trial in ended if trial.number not in self._told]):
            return
        self._told |= {trial.number for trial in new}
        for trial in new[-_TOLD_AT_ONCE:]:
            like = next((group[0] for group in failed_alike([*self._failures, trial]) if group[1:]), None)
            self._failures += [trial] if trial.error and not like else []
            tell = self._run.log.warning if trial.state == "failed" else self._run.log.info
            tell(describe_trial(trial, result.objective, like))
        budget = max(self._budget, len(ended))
        count = f"{len(ended)} of {budget} trials"
        self._run.log.info(f"{count} done. Best so far: {describe_best(result)}.")
        self._bar.show(
            len(ended) / budget, count + (f", best {result.best.value:.6g}" if result.best else "")
        )


def _tune_run_name(parameters: dict[str, Any]) -> str:
    tuning = parameters["tuning"]
    return f"tune {tuning.label}" if isinstance(tuning, Tuning) else "tune from a raw request"


def _budget(tuning: Tuning | Mapping[str, Any]) -> int:
    if isinstance(tuning, Tuning):
        return tuning.trial_budget
    try:
        return int(tuning["HyperParameterTuningJobConfig"]["ResourceLimits"]["MaxNumberOfTrainingJobs"])
    except (KeyError, TypeError, ValueError):
        # A grid need not say, and the back end explains a faulty request.
        return 0


@training_task(_tune_run_name)
def tune(tuning: Tuning | Mapping[str, Any], *, compute: Compute, key: str | None = None) -> TuningResult:
    """Run a search, or resume the one that this scope already has.

    A trial that fails is recorded and the search goes on. Raises `TuningFailed`, with the trials there
    were, if it ends without a best trial. On SageMaker, `tuning` may also be a raw
    CreateHyperParameterTuningJob request.
    """
    run = current_run(key)
    if isinstance(tuning, Tuning):
        tuning = tuning.model_copy(update={"training": with_archives_unpacked(tuning.training, compute, key)})
    return compute.run_tuning(tuning, run, _Progress(_budget(tuning), run))


@training_task("download the best model")
def download_best_model(tuning: TuningResult | str, destination: str | Path, *, compute: Compute) -> Model:
    """Bring the best trial's model into a folder on the worker, unless it is there already.

    `tuning` is what `tune` returned, or the name of any search on this compute.
    """
    result = compute.find_tuning(tuning) if isinstance(tuning, str) else tuning
    if (best := result.best) is None:
        raise TuningFailed(f"{result.id} has no completed trial with a value for {result.objective}.", result)
    backend = compute.backend()
    wanted = Model(
        path=Path(destination),
        job_id=best.job_id,
        location=best.model,
        params=best.params,
        metrics=best.metrics,
        value=best.value,
        command=backend.repeat_script(best.job_id, best.model),
    )
    return download(wanted, backend.fetch_model)


@training_task("report on the search")
def report_tuning(result: TuningResult, model: Model | None, output: str | Path, *, note: str = "") -> Path:
    """Write result.json, trials.csv, the plots and report.html, and show them on the run's page."""
    # pandas and seaborn take seconds to import, and most tasks need neither.
    from prefect_training.tuning.report import write_report

    folder = Path(output).expanduser()
    report = write_report(result, model, folder, note)
    show_report(report, f"{result.name}-leaderboard")
    return folder / "report.html"
