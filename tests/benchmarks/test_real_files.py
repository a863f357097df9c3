"""The tools' real output."""

import re

import pandas as pd
import pytest

from prefect_training import benchmarks

pytestmark = pytest.mark.filterwarnings("error::prefect_training.benchmarks.BenchmarkWarning")

GIB = 2**30
OUT, IN = "bus bandwidth out-of-place", "bus bandwidth in-place"
TO_DEVICE = "nvbandwidth host_to_device_memcpy_ce"


def link(source, destination, **more):
    return {"source": str(source), "destination": str(destination), **more}


VALUES = [
    ("nccl/superbench_allreduce.log", {"size_bytes": GIB, "metric": OUT}, 230.29, "GB/s"),
    ("nccl/superbench_allreduce.log", {"size_bytes": GIB, "metric": IN}, 229.81, "GB/s"),
    ("nccl/superbench_alltoall.log", {"size_bytes": GIB, "metric": OUT}, 216.71, "GB/s"),
    ("nccl/superbench_alltoall.log", {"size_bytes": GIB, "metric": IN}, 219.81, "GB/s"),
    ("nccl/pkb_output.txt", {"size_bytes": GIB, "metric": OUT}, 0.61, "GB/s"),
    ("nccl/aws_efa_mpi_prefix.log", {"size_bytes": GIB, "metric": OUT}, 42.48, "GB/s"),
    ("nccl/aws_efa_mpi_prefix.log", {"size_bytes": GIB, "metric": IN}, 42.46, "GB/s"),
    ("nvbandwidth/readme_d2d_write.txt", link(1, 0), 276.07, "GB/s"),
    ("nvbandwidth/superbench.log", link(0, 2, benchmark=TO_DEVICE, source_kind="CPU"), 412.11, "GB/s"),
    ("nvbandwidth/superbench.log", {"benchmark": "nvbandwidth host_device_latency_sm"}, 772.58, "ns"),
    ("nvbandwidth/dcgm_full.json", {"benchmark": TO_DEVICE}, 12.3964, "GB/s"),
    ("p2p/a100_x8_one_matrix.txt", link(0, 1), 274.55, "GB/s"),
    ("p2p/a100_x8_one_matrix.txt", link(0, 0), 1581.48, "GB/s"),
    ("mlc/superbench_bandwidth_matrix.txt", link(0, 1), 76679.9, "MB/s"),
    ("mlc/superbench_latency_matrix.txt", link(0, 1), 101.0, "ns"),
    ("mlc/vsc_ivybridge_mlc.txt", link(1, 0, benchmark="mlc bandwidth matrix"), 25279.7, "MB/s"),
    ("mlc/vsc_ivybridge_mlc.txt", link(0, 1, benchmark="mlc idle latency"), 115.1, "ns"),
    ("mlc/vsc_ivybridge_mlc.txt", {"metric": "3:1 Reads-Writes"}, 93339.7, "MB/s"),
    ("mlc/vsc_ivybridge_mlc.txt", {"metric": "latency at inject delay 200"}, 85.1, "ns"),
    ("osu/pkb_bw.txt", {"size_bytes": 8}, 1.19, "MB/s"),
    ("osu/pkb_latency.txt", {"size_bytes": 8}, 25.03, "us"),
    ("osu/pkb_allreduce.txt", {"size_bytes": 8, "metric": "avg latency"}, 118.95, "us"),
    ("osu/pkb_barrier.txt", {"metric": "avg latency"}, 41.14, "us"),
]
FILES = sorted({name for name, *_ in VALUES})
SPOILERS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "colour": lambda text: re.sub(r"\d+\.\d+|#.*", "\x1b[1;32m\\g<0>\x1b[0m", text).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "srun labels": lambda text: re.sub(r"(?m)^(\[\S+:)?", " 0: ", text).encode(),
    "timestamps": lambda text: re.sub(r"(?m)^", "2026-03-01T02:00:07.123Z ", text).encode(),
}


@pytest.fixture
def real(shared_data):
    return shared_data / "benchmarks"


@pytest.mark.parametrize(("name", "where", "value", "unit"), VALUES)
def test_values(real, name, where, value, unit):
    rows = benchmarks.read(real / name)
    for column, wanted in where.items():
        rows = rows[rows[column] == wanted]
    assert rows[["value", "unit", "run"]].to_numpy().tolist() == [[value, unit, 1]]


def test_what_was_not_measured_is_not_zero(real):
    matrix = benchmarks.read(real / "nvbandwidth/readme_d2d_write.txt")
    assert matrix["value"].isna().equals(matrix["source"] == matrix["destination"])
    assert benchmarks.read(real / "nccl/superbench_alltoall.log")["size_bytes"].min() == 32
    assert benchmarks.read(real / "nccl/pkb_output.txt")["size_bytes"].nunique() == 11
    assert benchmarks.read(real / "osu/pkb_barrier.txt")["size_bytes"].isna().all()
    tests = benchmarks.read(real / "nvbandwidth/dcgm_full.json")
    assert tests["benchmark"].nunique() == 15
    assert tests.attrs["notes"][0].endswith("15 tests passed, 17 waived")


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_log_reads_the_same_however_it_was_captured(real, tmp_path, spoil):
    for name in FILES:
        (tmp_path / "log").write_bytes(spoil((real / name).read_text()))
        clean, spoiled = benchmarks.read(real / name), benchmarks.read(tmp_path / "log")
        pd.testing.assert_frame_equal(spoiled.drop(columns="file"), clean.drop(columns="file"), obj=name)


@pytest.mark.parametrize("name", FILES)
def test_runs_in_one_log_stay_apart(real, tmp_path, name):
    (tmp_path / "log").write_text(((real / name).read_text() + "\n") * 2)
    once = benchmarks.read(real / name).drop(columns=["file", "run"])
    runs = benchmarks.read(tmp_path / "log").groupby("run")
    assert list(runs.groups) == [1, 2]
    for _, rows in runs:
        pd.testing.assert_frame_equal(rows[once.columns].reset_index(drop=True), once)


def test_one_log_may_hold_every_tool(real, tmp_path):
    (tmp_path / "log").write_text("\n".join((real / name).read_text() for name in FILES))
    together, apart = benchmarks.read(tmp_path / "log"), benchmarks.read(real)
    assert sorted(together["value"].dropna()) == sorted(apart["value"].dropna())


def test_healthy_machines_are_not_accused(real):
    table = benchmarks.read(real)
    verdict = benchmarks.judge(table, table)
    assert verdict.peers_judged
    assert not verdict.slow
    assert verdict.compared > 700
    assert verdict.regressions.empty
