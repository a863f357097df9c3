"""Measure a cluster, or take existing results, then plot them and name what is slow or has got worse."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import cyclopts
from prefect import flow
from prefect.settings import get_current_settings
from pydantic import Field

from prefect_training.benchmarks.history import History, check_name, find_baseline
from prefect_training.benchmarks.measurement import Measurement
from prefect_training.benchmarks.reading import load
from prefect_training.benchmarks.verdict import THRESHOLD, Verdict, check_threshold
from prefect_training.blocks.choice import ComputeChoice, load_compute
from prefect_training.blocks.compute import Compute
from prefect_training.errors import InvalidInput
from prefect_training.flows.common import DryRun, Key, Output, begin, summarise
from prefect_training.jobs.config import read_yaml, validated
from prefect_training.jobs.identity import digest
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tasks import compare_benchmarks, load_benchmarks, measure_cluster, plot_benchmarks
from prefect_training.tasks.command_line import run_command
from prefect_training.tasks.runs import current_run

What = Annotated[Measurement | None, Field(title="Measurement", description="Two local processes if unset.")]
Results = Annotated[
    list[str] | str | None,
    Field(title="Existing results", description="Files or folders on the worker, in place of measuring."),
]
Baseline = Annotated[
    str | None,
    Field(title="Baseline", description="A saved name, or a path of results. The previous run if unset."),
]
SaveAs = Annotated[str | None, Field(title="Save as", description="Make this run the baseline of this name.")]
HistoryFolder = Annotated[
    str | None,
    Field(title="History folder", description="Keeps each run's table. One in Prefect's home if unset."),
]
Threshold = Annotated[float, Field(title="Threshold", description="How much worse counts: 0.1 is 10%.")]
Fail = Annotated[bool, Field(title="Fail on regression", description="After the report is written.")]
ImageFormat = Annotated[Literal["png", "svg"], Field(title="Image format")]
BatchSize = Annotated[int, Field(title="Batch size", description="Of existing results in the copy format.")]
NodeNames = Annotated[
    list[str] | None,
    Field(title="Node names", description="Of nodes 0, 1 and so on, where existing results only number them."),
]


@flow(name="benchmark", flow_run_name="cluster benchmark")
def benchmark(
    measurement: What = None,
    results: Results = None,
    compute: ComputeChoice = None,
    output: Output = None,
    baseline: Baseline = None,
    save_as: SaveAs = None,
    history: HistoryFolder = None,
    threshold: Threshold = THRESHOLD,
    fail_on_regression: Fail = False,
    image_format: ImageFormat = "png",
    batch_size: BatchSize = 8,
    node_names: NodeNames = None,
    key: Key = None,
    dry_run: DryRun = False,
) -> Verdict | None:
    """Measure the cluster or read results, name slow nodes and regressions, and plot them."""
    measurement, block = choose_measurement(measurement, results), load_compute(compute)
    kept = Path(history).expanduser() if history else default_history(measurement, block)
    check_comparison(baseline, save_as, kept, threshold)
    if dry_run:
        current_run().log.info(plan(measurement, results, block, key))
        return None
    folder = begin("benchmark", key, output)
    if measurement:
        table = measure_cluster(measurement, folder, compute=block, key=key)
    else:
        table = load_benchmarks(results or [], batch_size=batch_size, node_names=node_names or ())
    reference = baseline and load_benchmarks(find_baseline(baseline, History(kept)), batch_size=batch_size, node_names=node_names or ())
    verdict = compare_benchmarks(table, baseline, threshold=threshold, history=kept, save_as=save_as, key=key)
    plots = plot_benchmarks(table, folder, verdict, image_format=image_format)
    summarise("The benchmark is done.", outcome(verdict, plots.page, kept))
    if fail_on_regression:
        verdict.raise_on_regression()
    return verdict
