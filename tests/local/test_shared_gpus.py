"""The GPUs here are names alone: what is tested is who is given which, and when."""

import fcntl
import socket
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_training import InvalidInput, JobState, Resources, Training, Tuning
from prefect_training.blocks import LocalMachine
from prefect_training.flows import train
from prefect_training.jobs.run import Run
from prefect_training.local.backend import LocalBackend
from prefect_training.local.slots import Slots, release
from tests.support.contract import execution, run
from tests.support.processes import eventually

HOLD = 'echo "$CUDA_VISIBLE_DEVICES $PPID" >$1.new; mv $1.new $1.has; until [ -e go ]; do sleep 0.1; done'


def try_for(slots, wanted, max_jobs=100):
    """One try: the grant, or what it would wait for."""
    waits = []
    return slots.wait_for(wanted, max_jobs, lambda: bool(waits), waits.append) or waits[0]


def start(backend, counter, name, gpus):
    return execution(backend).start(counter.job(HOLD, name, resources=Resources(gpus=gpus))).attempt


def held_by(counter, name):
    """The job's GPUs and its wrapper's process id."""
    eventually((counter.folder / f"{name}.has").exists)
    return (counter.folder / f"{name}.has").read_text().split()


def assert_waits(backend, attempt, words):
    eventually(lambda: words in backend().poll([attempt])[0].reason)


@pytest.mark.parametrize(
    ("share", "count"),
    [(0.5, 2), (0.33, 3), (1 / 3, 3), (0.34, 2), (0.25, 4), (0.1, 10), (1 / 11, 11), (0.9, 1)],
)
def test_shares_fill_the_gpus_in_turn(share, count, tmp_path):
    slots = Slots(str(tmp_path), ["0", "MIG-a/1"])
    grants = [try_for(slots, share) for _ in range(2 * count)]
    assert [gpus for _, gpus in grants] == [["0"], ["MIG-a/1"]] * count
    assert try_for(slots, share) == f"{share:g} of a GPU to come free"
    backend = LocalBackend(str(tmp_path), gpus=["0", "1"])
    assert backend.default_parallel(Resources(gpus=share)) == 2 * count
    for locks, _ in grants:
        release(locks)


@settings(deadline=None)
@given(st.lists(st.sampled_from([10, 20, 25, 33, 50, 70, 100, 200, 0, -1]), max_size=30))
def test_a_job_starts_exactly_when_there_is_room(tmp_path_factory, steps):
    """Each step asks for so many hundredths, or ends the first or last job."""
    slots, running = Slots(str(tmp_path_factory.mktemp("slots")), ["0", "1"]), []
    for step in steps:
        used = {gpu: sum(size for size, _, gpus in running if gpu in gpus) for gpu in "01"}
        if step > 0:
            size, count = min(step, 100), max(step // 100, 1)
            roomy = {gpu for gpu in used if used[gpu] + size <= 100}
            grant = try_for(slots, Resources(gpus=step / 100).gpus)
            assert isinstance(grant, tuple) == (len(roomy) >= count)
            if isinstance(grant, tuple):
                assert len(roomy & set(grant[1])) == len(grant[1]) == count
                running.append((size, *grant))
        elif running:
            release(running.pop(step)[1])
    for _, locks, _ in running:
        release(locks)


def test_a_job_that_waited_for_a_slot_gets_the_gpu_that_is_emptiest_by_then(tmp_path):
    slots = Slots(str(tmp_path), ["0", "1"])
    (first, _), (second, _) = try_for(slots, 0.25), try_for(slots, 0.25)
    third, gpus = slots.wait_for(0.25, 2, lambda: False, lambda _: release(second))
    assert gpus == ["1"]
    release(first | third)


def test_the_plain_lock_of_earlier_releases_and_a_share_exclude_each_other(tmp_path):
    slots = Slots(str(tmp_path), ["0"])
    with open(tmp_path / "gpu-0", "ab") as whole:
        locks, _ = try_for(slots, 0.25)
        with pytest.raises(BlockingIOError):
            fcntl.flock(whole, fcntl.LOCK_EX | fcntl.LOCK_NB)
        release(locks)
        fcntl.flock(whole, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert try_for(slots, 0.25) == "0.25 of a GPU to come free"


def test_shares_outlive_their_worker_and_end_with_their_wrapper(counter, tmp_path):
    worker = (
        "import os, sys; from prefect_training import Job; from prefect_training.jobs.run import Run\n"
        "from prefect_training.jobs.supervisor import Supervisor\n"
        "from prefect_training.local.backend import LocalBackend\n"
        "job = Job.model_validate_json(sys.argv[2])\n"
        "Supervisor(LocalBackend(sys.argv[1], gpus=['7']), Run('key')).start(job); os.kill(os.getpid(), 9)"
    )
    job = counter.job(HOLD, "first", resources=Resources(gpus=0.75))
    assert subprocess.run([sys.executable, "-c", worker, tmp_path, job.model_dump_json()]).returncode == -9
    gpu, wrapper = held_by(counter, "first")
    backend = LocalMachine(work_dir=tmp_path, gpus=["7"]).backend
    second = start(backend, counter, "second", 0.5)
    assert_waits(backend, second, "its queue is waiting for 0.5 of a GPU to come free")
    psutil.Process(int(wrapper)).kill()
    assert held_by(counter, "second")[0] == gpu == "7"
    assert len(list(tmp_path.glob(f"slots/{socket.gethostname()}/shares-7/*"))) == 1


def test_new_shares_do_not_starve_a_job_that_wants_the_whole_gpu(counter, tmp_path):
    backend = LocalMachine(work_dir=tmp_path, gpus=["7"], max_jobs=3).backend
    start(backend, counter, "share", 0.25)
    held_by(counter, "share")
    assert_waits(backend, start(backend, counter, "whole", 1), "1 GPU to come free")
    late = start(backend, counter, "late", 0.25)
    assert_waits(backend, late, "another job that wants a GPU to start first")
    counter.release()
    eventually(lambda: backend().poll([late])[0].state is JobState.COMPLETED)
    assert counter.runs("whole") == 1


@pytest.mark.parametrize(
    ("max_jobs", "max_parallel", "cause"), [(1, None, "max_jobs"), (4, 1, "max_parallel")]
)
def test_a_limit_that_keeps_a_gpu_from_filling_is_named(max_jobs, max_parallel, cause, counter, tmp_path):
    backend = LocalMachine(work_dir=tmp_path, gpus=["7"], max_jobs=max_jobs).backend
    jobs = [counter.job(HOLD, name, resources=Resources(gpus=0.25)) for name in "ab"]
    supervisor = execution(backend)
    _, second = supervisor.attach(jobs, max_parallel=max_parallel)
    supervisor.refresh()
    assert_waits(backend, second.attempt, cause)
    assert counter.runs("b") == 0


def test_a_search_fills_the_gpus_unasked_however_few_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_training.local.backend.usable_cores", lambda: 1)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.py").write_text(
        "import os, pathlib, time\n"
        "here, env = pathlib.Path(os.environ['MEET']), os.environ\n"
        "(here / f'{os.getpid()}.in').write_text(env['CUDA_VISIBLE_DEVICES'] + '/' + env['SM_NUM_GPUS'])\n"
        "while len(list(here.glob('*.in'))) < 8: time.sleep(0.1)\n"
        "print('loss=1')\n"
    )
    resources = Resources(gpus=0.25, time_limit="2m")
    training = Training(script=tmp_path / "code/fit.py", env={"MEET": tmp_path}, resources=resources)
    space = {"x": list(range(8))}
    tuning = Tuning(training=training, space=space, strategy="grid", objective="loss", direction="min")
    machine = LocalMachine(work_dir=tmp_path / "work", gpus=["4", "5"])
    result = machine.run_tuning(tuning, Run("key"), lambda result: None)
    assert [trial.state for trial in result.trials] == ["completed"] * 8
    assert sorted(file.read_text() for file in tmp_path.glob("*.in")) == ["4/1"] * 4 + ["5/1"] * 4
    whole = training.model_copy(update={"resources": Resources(gpus=1)})
    assert Tuning(**dict(tuning) | {"training": whole}).max_parallel == 1


def test_the_command_line_takes_a_share(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    train.main(["--gpus", "0.25", "--dry-run"])
    assert "1 node with 1 process and 1 GPU" in capsys.readouterr().out


def test_a_share_of_no_gpu_is_refused(counter, tmp_path):
    with pytest.raises(
        InvalidInput, match=r"asks for 0\.25, and this machine offers 0\. Ask for fewer, or list"
    ):
        run(LocalMachine(work_dir=tmp_path, gpus=[]).backend, counter.job(resources=Resources(gpus=0.25)))
