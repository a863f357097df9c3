"""The task that writes one report on all the stages of a pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from prefect_training.tasks.artifacts import show_report
from prefect_training.tasks.defining import training_task
from prefect_training.tuning.wording import count_trials, describe_best, describe_params

if TYPE_CHECKING:
    from prefect_training.benchmarks.verdict import Verdict
    from prefect_training.coco.dataset import CocoDataset
    from prefect_training.training.model import Model
    from prefect_training.training.result import TrainingResult
    from prefect_training.tuning.result import TuningResult


@dataclass
class PipelineResult:
    """A stage that did not run is None. Each stage's own files are in a folder of its name in `output`."""

    output: Path
    cluster: Verdict | None = None
    data: CocoDataset | None = None
    search: TuningResult | None = None
    training: TrainingResult | None = None
    model: Model | None = None


@training_task("report on the pipeline")
def report_pipeline(result: PipelineResult, note: str) -> Path:
    import pandas as pd

    from prefect_training.reporting.report import Report, Section
    from prefect_training.tuning.report import leaderboard

    def plots(stage: str) -> list[Path]:
        return sorted((result.output / stage).glob("*.png"))

    model = f"Model: {result.model.path}" if result.model else "No model was fetched."
    sections = [Section("Summary", f"{note}\n\n{model}")]
    if result.cluster:
        sections.append(
            Section("Cluster", "\n\n".join(result.cluster.conclusions()), images=plots("cluster"))
        )
    if result.data:
        shown = ["name", "kind", "images", "annotations", "categories"]
        splits = pd.DataFrame([dict(split) for split in result.data.splits], columns=shown)
        text = "\n\n".join([f"Location: {result.data.location}", *result.data.warnings])
        sections.append(Section("Data", text, splits, plots("data")))
    if result.search:
        text = f"Best: {describe_best(result.search)}.\n\nTrials: {count_trials(result.search)}."
        sections.append(Section("Search", text, leaderboard(result.search), plots("search")))
    if trained := result.training:
        text = f"Job {trained.job_id}, with {describe_params(trained.hyperparameters) or 'no parameters'}."
        last = pd.DataFrame(trained.metrics.items(), columns=["metric", "value"])
        sections.append(Section("Training", text, last, plots("training")))
    report = Report("Training pipeline", sections)
    show_report(report, "pipeline")
    return report.write_html(result.output / "report.html")
