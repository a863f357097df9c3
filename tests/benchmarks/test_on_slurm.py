"""The flow on a real three-node cluster. Its timings are real too, so only their shape is checked."""

import itertools

import pandas as pd
import pytest

from prefect_training import Job, Resources
from prefect_training.benchmarks import Measurement
from prefect_training.blocks import SlurmCluster
from prefect_training.flows.benchmark import benchmark
from prefect_training.tasks import compare_benchmarks, load_benchmarks, run_job
from tests.benchmarks.samples import copy_folder, noisy_rates

pytestmark = [pytest.mark.usefixtures("prefect_server", "slurm"), pytest.mark.xdist_group("benchmark-flow")]

NODES = ["n1", "n2", "n3"]


def test_two_runs_are_measured_plotted_and_compared(tmp_path):
    measurement = Measurement(
        resources=Resources(nodes=3), sizes=["256KiB"], all_reduce_sizes=["1KiB", "64KiB"], repeats=3
    )
    options = {"compute": SlurmCluster(work_dir=tmp_path / "work"), "history": str(tmp_path / "history")}
    first, second = (benchmark(measurement, output=str(tmp_path / run), **options) for run in "ab")

    assert first.peers_judged
    assert first.changes is None
    copies = second.changes.query("benchmark == 'copy between nodes (gloo)' and metric == 'bandwidth'")
    assert sorted(zip(copies["source"], copies["destination"], strict=True)) == list(
        itertools.permutations(NODES, 2)
    )
    assert second.compared == 16
    assert list(second.changes["baseline"]) == pytest.approx(
        list(pd.read_csv(tmp_path / "a/benchmarks.csv")["value"])
    )
    assert (second.changes["value"] != second.changes["baseline"]).any()
    assert len(list(tmp_path.glob("b/change-in-*.png"))) == 3


def test_a_job_keeps_off_the_node_that_was_named(tmp_path):
    table = load_benchmarks(
        copy_folder(tmp_path / "in", noisy_rates(3, noise=0.01, slow_node=0)), node_names=NODES
    )
    resources = Resources(nodes=2, exclude_nodes=compare_benchmarks(table).exclude_nodes)
    job = Job(name="where", command=["printenv", "SLURM_JOB_NODELIST"], resources=resources)
    with open(run_job(job, compute=SlurmCluster(work_dir=tmp_path / "work")).log) as log:
        assert "n[2-3]" in log.read().split()
