"""Programs that srun starts."""

import json
import subprocess

import pytest
from pydantic import ValidationError

from prefect_training import InvalidInput, Job, JobFailed, Ranks, Resources
from prefect_training.local.backend import LocalBackend
from prefect_training.slurm import steps
from tests.slurm.helpers import log_of
from tests.support.contract import AWKWARD, run

pytestmark = pytest.mark.xdist_group("slurm")


def says(word, count=None):
    report = f"echo $SLURM_PROCID {word} $SLURMD_NODENAME $OMP_NUM_THREADS"
    return Ranks(command=["sh", "-c", report], count=count)


def lines(backend, **fields):
    (result,) = run(backend, Job(name="ranked", **fields))
    return sorted(line.split() for line in log_of(result).splitlines() if not line.startswith("srun"))


def test_one_program_on_all_ranks_with_threads(backend):
    seen = lines(backend, ranks=[says("a")], threads=2, resources=Resources(nodes=2, cpus=4))
    assert [(rank, threads) for rank, _, _, threads in seen] == [(str(rank), "2") for rank in range(4)]
    assert len({node for _, _, node, _ in seen}) == 2


@pytest.mark.parametrize(
    ("ranks", "tasks", "expected"),
    [
        ([says("a", 1), says("b", 2)], None, "abb"),
        ([says("a", 1), says("b", 2)], 5, "abb"),
        ([says("a", 1), says("b"), says("c", 1)], 5, "abbbc"),
    ],
)
def test_several_programs_in_one_world(backend, ranks, tasks, expected):
    seen = lines(backend, ranks=ranks, resources=Resources(tasks=tasks))
    assert [line[:2] for line in seen] == [[str(rank), word] for rank, word in enumerate(expected)]


@pytest.mark.parametrize("second", [{"tasks": 3, "cpus": 6}, {"processes_per_node": 3, "cpus": 6}])
def test_ranks_are_laid_over_the_groups_of_a_heterogeneous_job(backend, second):
    groups = [Resources(gpus=1, partition="gpu-single"), Resources(options={"nodelist": "n3"}, **second)]
    seen = lines(backend, ranks=[says("a", 2), says("b")], groups=groups)
    assert list(map(" ".join, seen)) == ["0 a n1 1", "1 a n3 2", "2 b n3 2", "3 b n3 2"]


def test_a_rank_that_fails_stops_the_others(backend):
    ranks = [Ranks(command=["sleep", "600"], count=1), Ranks(command=["false"], count=1)]
    with pytest.raises(JobFailed, match=r"exited with status 1 on n.*: rank 1 failed first"):
        run(backend, Job(name="failing", ranks=ranks))


def test_serial_commands_each_run_once_though_one_fails(backend, counter):
    commands = [counter.job(f"echo {n} $SLURM_PROCID; [ {n} != 1 ]", name=f"c{n}").command for n in range(5)]
    with pytest.raises(JobFailed, match="Command 2 exited with status 1") as failure:
        run(backend, Job(name="serial", commands=commands, resources=Resources(tasks=2)))
    assert [counter.runs(f"c{n}") for n in range(5)] == [1] * 5
    assert {f"{n} {n % 2}" for n in range(5)} <= set(log_of(failure.value.result).splitlines())


def test_users_text_reaches_ranks_and_serial_commands_unchanged(backend):
    command = ["python", "-c", "import json, os, sys; print(json.dumps([*sys.argv[1:], os.environ['V']]))"]
    command += [AWKWARD, ":", ""]
    jobs = [
        Job(name="text", ranks=[Ranks(command=command)], env={"V": AWKWARD}),
        Job(
            name="text",
            commands=[command],
            env={"V": AWKWARD},
            resources=Resources(options={"export": "NONE"}),
        ),
    ]
    assert [json.loads(log_of(result)) for result in run(backend, *jobs)] == [[AWKWARD, ":", "", AWKWARD]] * 2


@pytest.mark.parametrize(("word", "option"), [("HET", "--het-group"), ("PACK", "--pack-group")])
def test_group_sizes_come_from_the_allocation(tmp_path, word, option):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        f"SLURM_{word}_SIZE": "3",
        f"SLURM_NTASKS_{word}_GROUP_0": "4",
    }
    env |= {f"SLURM_JOB_NUM_NODES_{word}_GROUP_{group}": "2" for group in range(3)}

    def launch(count):
        script = "\n".join(steps.srun_lines(Job(name="n", ranks=[says("a", count)]), "job.sh"))
        return subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)

    assert [part.split()[:3] for part in launch(5).stdout.split(" : ")] == [
        [f"{option}=0", "--nodes=2", "--ntasks=4"],
        [f"{option}=1", "--nodes=1", "--ntasks=1"],
    ]
    assert "has 9 ranks, but its allocation has room for 8" in launch(9).stderr


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"resources": Resources(tasks=4)}, "has 5 ranks, but room for 4"),
        ({"groups": [Resources(tasks=2), Resources(nodes=2)]}, "has 5 ranks, but room for 4"),
        ({"resources": Resources(cpus=8), "threads": 2}, "5 ranks of 2 threads on a node, but asks for 8"),
    ],
)
def test_too_many_ranks_are_refused(backend, fields, message):
    with pytest.raises(InvalidInput, match=message):
        run(backend, Job(name="crowd", ranks=[says("a", 2), says("b", 3)], **fields))


def test_serial_cannot_mix_with_parallel_nor_two_programs_take_the_rest():
    with pytest.raises(ValidationError, match="serial commands cannot share a job with parallel ranks"):
        Job(name="mixed", ranks=[says("a")], commands=[["true"]])
    with pytest.raises(ValidationError, match="only one program can take the remaining ranks"):
        Job(name="greedy", ranks=[says("a"), says("b")])


def test_the_local_machine_refuses_what_only_slurm_can_do(tmp_path):
    job = Job(name="n", ranks=[says("a")], image="x.sif", resources=Resources(after=[1]))
    with pytest.raises(InvalidInput, match=r"ranks, image, resources\.after: n asks for what only Slurm"):
        LocalBackend(str(tmp_path)).check(job)
