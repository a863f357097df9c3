"""The flow on a real Prefect server, with real ranks."""

import httpx
import pytest

from prefect_training import benchmarks
from prefect_training.benchmarks import Measurement
from prefect_training.blocks import LocalMachine
from prefect_training.errors import InvalidInput
from prefect_training.flows.benchmark import benchmark, main
from prefect_training.tasks.benchmarks import REGRESSION_EVENT, SLOW_EVENT
from tests.benchmarks.samples import copy_folder, noisy_rates
from tests.support.processes import eventually

pytestmark = [pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("benchmark-flow")]

SMALL = {"sizes": ["256KiB"], "all_reduce_sizes": ["1KiB", "64KiB"], "warmup": 1, "repeats": 3}


@pytest.fixture
def folders(tmp_path):
    return {"output": str(tmp_path / "out"), "history": str(tmp_path / tmp_path.name)}


def payloads(server, event, history_name):
    query = {"event": {"name": [event]}, "resource": {"labels": {"prefect.resource.name": history_name}}}
    return [
        e["payload"] for e in httpx.post(f"{server}/events/filter", json={"filter": query}).json()["events"]
    ]


def test_a_regression_is_announced_reported_and_can_fail_the_run(prefect_server, tmp_path, folders):
    good = copy_folder(tmp_path / "good", noisy_rates(4, noise=0.01))
    bad = copy_folder(tmp_path / "bad", noisy_rates(4, 1, 0.01, slow_node=2))
    options = {"node_names": list("abcd"), "fail_on_regression": True, **folders}
    assert benchmark(results=str(good), save_as="accepted", **options).changes is None
    with pytest.raises(benchmarks.BenchmarkRegression, match="6 of 12 values regressed against the run of"):
        benchmark(results=str(bad), **options)

    (regression,) = eventually(lambda: payloads(prefect_server, REGRESSION_EVENT, tmp_path.name))
    (slow,) = eventually(lambda: payloads(prefect_server, SLOW_EVENT, tmp_path.name))
    assert (regression["count"], slow["exclude_nodes"]) == (6, ["c"])
    artifact = httpx.get(f"{prefect_server}/artifacts/benchmarks/latest").json()["data"]
    assert "Node c is slow" in artifact
    assert artifact.count("data:image/png") == 2

    assert benchmark(results=str(bad), **options).regressions.empty
    with pytest.raises(benchmarks.BenchmarkRegression, match="against accepted"):
        benchmark(results=str(bad), baseline="accepted", **options)


def test_local_ranks_are_measured_once_for_a_key(tmp_path, folders):
    options = {"compute": LocalMachine(work_dir=tmp_path / "work"), "key": "tonight", **folders}
    benchmark(Measurement(**SMALL), **options)
    first = benchmarks.read(tmp_path / "out")
    assert first.groupby(["benchmark", "metric"]).size().to_dict() == {
        ("all-reduce (gloo, 2 ranks)", "bus bandwidth"): 2,
        ("all-reduce (gloo, 2 ranks)", "time"): 2,
        ("copy between ranks (gloo)", "bandwidth"): 2,
        ("copy between ranks (gloo)", "latency"): 2,
    }
    sweep = first[first["size_bytes"] == 65536].set_index("metric")["value"]
    assert sweep["bus bandwidth"] * 1e9 == pytest.approx(65536 / (sweep["time"] / 1e6))
    assert benchmark(Measurement(**SMALL), **options).changes is None
    assert benchmarks.read(tmp_path / "out").equals(first)


def test_the_users_own_command_is_read_from_its_log_and_its_files(tmp_path, folders):
    (tmp_path / "run.sh").write_text(
        "printf '# OSU MPI Latency Test\\n# Size Latency (us)\\n8 2.50\\n'\n"
        "printf 'metric,unit,value\\nwrite,MB/s,%s\\n' $SPEED > $PREFECT_TRAINING_OUTPUT_DIR/disk.csv\n"
    )
    (tmp_path / "benchmark.yaml").write_text("script: run.sh\nenv: {SPEED: 480}\n")
    main(["--config", str(tmp_path / "benchmark.yaml"), *(f"--{k}={v}" for k, v in folders.items())])
    assert sorted(benchmarks.read(tmp_path / "out")["value"]) == [2.5, 480]


@pytest.mark.parametrize(
    ("mistake", "problem"),
    [
        ({"baseline": "typo"}, "neither a saved name nor a path"),
        ({"save_as": "../up"}, "cannot be a file's name"),
        ({"threshold": 10}, "is a share"),
        ({"results": "logs"}, "Give one"),
    ],
)
def test_mistakes_are_refused_before_a_job_starts(tmp_path, folders, mistake, problem):
    with pytest.raises(InvalidInput, match=problem):
        benchmark(Measurement(), compute=LocalMachine(work_dir=tmp_path / "work"), **folders, **mistake)
    assert not (tmp_path / "work/jobs").exists()


def test_a_history_among_the_results_is_refused(tmp_path, folders):
    with pytest.raises(InvalidInput, match="old runs would be read as new"):
        benchmark(results=str(tmp_path), **folders)
