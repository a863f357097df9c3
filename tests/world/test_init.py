import os
import re
import shutil
import socket
import sys

import pytest

from prefect_training import world
from prefect_training.world.group import choose
from prefect_training.world.network import reserve_port
from tests.support.processes import BIN
from tests.support.ranks import LAUNCH, PROBE, finish, output_of, probed, run, start


@pytest.mark.parametrize(
    ("facts", "gpus", "asked", "chosen"),
    [
        ({}, 0, {}, ("gloo", "cpu")),
        ({}, 4, {}, ("nccl", "cuda:0")),
        ({"local_rank": 2, "local_size": 3}, 4, {}, ("nccl", "cuda:2")),
        ({"local_rank": 3, "local_size": 4, "launcher": "slurm"}, 1, {}, ("nccl", "cuda:0")),
        ({"local_rank": 3, "local_size": 4}, 2, {"backend": "gloo"}, ("gloo", "cuda:1")),
        ({"local_rank": 1, "local_size": 2, "smddp": True}, 2, {}, ("smddp", "cuda:1")),
        ({"smddp": True}, 0, {}, ("gloo", "cpu")),
        ({"smddp": True}, 8, {"backend": "nccl"}, ("nccl", "cuda:0")),
        ({}, 2, {"device": "cpu"}, ("gloo", "cpu")),
        ({}, 2, {"device": "cuda:1"}, ("nccl", "cuda:1")),
    ],
)
def test_backend_and_device(facts, gpus, asked, chosen):
    assert choose(world.World(**facts), gpus, **asked) == chosen


@pytest.mark.parametrize(
    ("gpus", "asked", "problem"),
    [
        (1, {}, "2 ranks .* see 1 GPU"),
        (0, {"backend": "nccl"}, "needs a GPU"),
        (0, {"device": "cuda"}, "needs a GPU"),
    ],
)
def test_too_few_gpus(gpus, asked, problem):
    with pytest.raises(world.WorldError, match=problem):
        choose(world.World(size=2, local_size=2, launcher="torchrun"), gpus, **asked)


def test_a_lone_process_gets_a_group_and_leaves_nothing_behind():
    import torch.distributed as dist

    before = dict(os.environ)
    with pytest.raises(ZeroDivisionError), world.init(device="cpu") as w:  # noqa: PT012
        assert (dist.get_world_size(), os.environ["RANK"], w.device.type, w.backend) == (
            1,
            "0",
            "cpu",
            "gloo",
        )
        assert world.detect() == w
        w.once_per_node(divmod, 1, 0)
    assert not dist.is_initialized()
    assert os.environ == before


def test_a_time_out_names_the_address_and_what_to_check(monkeypatch):
    port = reserve_port()
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    with (
        pytest.raises(world.RendezvousError, match=rf"(?s)Rank 0 of 2 .* at 127.0.0.1:{port}.*firewall"),
        world.init(device="cpu", timeout=1),
    ):
        pass


def test_two_local_jobs_at_once_do_not_collide():
    jobs = [start(*LAUNCH, "--processes", 2, PROBE[-1]) for _ in range(2)]
    assert [len(probed(finish(job)[1])) for job in jobs] == [2, 2]


def test_all_reduce_under_torchrun():
    torchrun = [
        BIN / "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={reserve_port()}",
    ]
    assert [r["launcher"] for r in probed(output_of(*torchrun, *PROBE[1:]))] == ["torchrun"] * 2


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun, from Open MPI or MPICH")
def test_all_reduce_under_mpirun():
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    is_open_mpi = re.search("Open ?(MPI|RTE)", output_of("mpirun", "--version", env=as_root))
    log = output_of("mpirun", "-n", 2, *["--oversubscribe"] * bool(is_open_mpi), *PROBE, env=as_root)
    assert [r["launcher"] for r in probed(log)] == ["openmpi" if is_open_mpi else "pmi"] * 2


ONCE = """
import os, pathlib, time
from prefect_training import world

def unpack(node):
    time.sleep(0.5)
    with open(f"node-{node}", "x"):
        return os.environ["RANK"]

with world.init() as w:
    leader = w.once_per_node(unpack, w.node_rank)
    print(f"rank {w.rank} got {leader}", pathlib.Path(f"node-{w.node_rank}").exists())
    w.once_per_node(lambda: 1 / (1 - w.node_rank))
    print("went on")
"""


def test_once_per_node_runs_once_shares_its_result_and_spreads_its_failure(tmp_path):
    (tmp_path / "once.py").write_text(ONCE)
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port())}
    job |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    nodes = [
        start(*LAUNCH, "--processes", count, "once.py", env=job | {"RANK": str(node)}, cwd=tmp_path)
        for node, count in enumerate([2, 1])
    ]
    (first, log), (second, other_log) = map(finish, nodes)
    assert (first, second) == (1, 1)
    lines = sorted(re.findall("^rank .*|went on", log + other_log, re.MULTILINE))
    assert lines == ["rank 0 got 0 True", "rank 1 got 0 True", "rank 2 got 2 True"]
    assert log.endswith("ZeroDivisionError: division by zero\n")


TWICE = """
import time
from prefect_training import world

def train(stage):
    with world.init(device="cpu", timeout=60) as w:
        print("got", w.once_per_node(lambda: time.sleep(0.5) or stage))
        time.sleep(w.is_main)  # The other rank reaches the next block first.

train("first")
train("second")
"""


def test_a_second_block_does_not_see_the_first_one_s_results(tmp_path):
    (tmp_path / "twice.py").write_text(TWICE)
    log = output_of(*LAUNCH, "--processes", 2, "twice.py", cwd=tmp_path)
    assert sorted(re.findall(r"got (\w+)", log)) == ["first", "first", "second", "second"]


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        job = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        status, log = run(*LAUNCH, "this", env=job | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port})
    assert status == 1
    assert f"127.0.0.1:{port}" in log
    assert "already in use" in log


def test_the_world_needs_only_the_standard_library(tmp_path):
    package = tmp_path / "prefect_training"
    shutil.copytree(os.path.dirname(world.__path__[0]), package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "show.py").write_text("from prefect_training import world\nprint(world.detect().size)")
    bare = [sys.executable, "-S", "-E"]
    assert output_of(*bare, *LAUNCH[1:], "--script-mode", "--processes=1", "show.py", cwd=tmp_path) == "1\n"
    modules = [f"prefect_training.world.{file.stem}" for file in (package / "world").glob("[a-z]*.py")]
    assert output_of(*bare, "-c", f"import {', '.join(modules)}", cwd=tmp_path) == ""
