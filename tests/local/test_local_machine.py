import re
import sys
from pathlib import Path

import psutil
import pytest

from prefect_training import (
    InvalidInput,
    Job,
    JobFailed,
    JobState,
    Resources,
    RetryPolicy,
    Training,
    TrainingError,
)
from prefect_training.local import process_tree
from prefect_training.local.backend import LocalBackend
from prefect_training.training.result import TrainingResult
from tests.support.contract import execution, run
from tests.support.processes import eventually, is_alive

# Notes how many jobs are inside at once, and which GPUs each has.
CROWD = (
    'mkdir "in-$$"; echo "$(ls -d in-* | wc -l) [$CUDA_VISIBLE_DEVICES]" >>crowd; sleep 0.3; rmdir "in-$$"'
)


def machine(tmp_path, **fields):
    return lambda: LocalBackend(str(tmp_path / "work"), **fields)


def crowd(tmp_path):
    rows = [line.split() for line in (tmp_path / "crowd").read_text().splitlines()]
    return max(int(count) for count, _ in rows), [gpus for _, gpus in rows]


def test_the_cap_holds_across_separate_submissions(counter, tmp_path):
    backend = machine(tmp_path, max_jobs=2)
    jobs = [counter.job(CROWD, name=f"j{n}") for n in range(6)]
    for job in jobs:
        execution(backend).start(job)
    run(backend, *jobs)
    assert crowd(tmp_path)[0] <= 2


def test_jobs_within_the_cap_run_together(counter, tmp_path):
    meet = "until [ -e a.runs ] && [ -e b.runs ]; do sleep 0.05; done"
    results = run(machine(tmp_path, max_jobs=2), counter.job(meet, "a"), counter.job(meet, "b"), timeout=60)
    assert [result.name for result in results] == ["a", "b"]


def test_max_parallel_throttles_one_batch(counter, tmp_path):
    run(machine(tmp_path, max_jobs=4), *(counter.job(CROWD, f"j{n}") for n in range(3)), max_parallel=1)
    assert crowd(tmp_path) == (1, ["[]"] * 3)


def test_no_gpu_is_given_to_two_jobs_at_once(counter, tmp_path):
    hold = 'set -e; g=$(echo $CUDA_VISIBLE_DEVICES | tr , " "); mkdir $g; echo $g; sleep 0.2; rmdir $g'
    jobs = [counter.job(hold, f"j{n}", resources=Resources(gpus=n % 2 + 1)) for n in range(6)]
    backend = machine(tmp_path, max_jobs=6, gpus=["4", "5", "7"])
    for job in jobs:
        execution(backend).start(job)
    given = [Path(result.log).read_text().split() for result in run(backend, *jobs)]
    assert [len(gpus) for gpus in given] == [1, 2] * 3
    assert {gpu for gpus in given for gpu in gpus} <= {"4", "5", "7"}


@pytest.mark.parametrize(
    ("asked", "field"), [({"gpus": 2}, "resources.gpus"), ({"nodes": 2}, "resources.nodes")]
)
def test_more_than_the_machine_has_is_refused(asked, field, counter, tmp_path):
    with pytest.raises(InvalidInput, match=field):
        run(machine(tmp_path, gpus=["0"]), counter.job(resources=Resources(**asked)))


def test_a_time_limit_ends_the_job_and_a_retry_finds_the_checkpoint(counter, tmp_path):
    resume = 'cd "$PREFECT_TRAINING_CHECKPOINT_DIR"; [ -e saved ] || { touch saved; sleep 600; }'
    limit = Resources(time_limit="2s")
    with pytest.raises(JobFailed, match=r"reached its time limit .*asked for 2s"):
        run(machine(tmp_path), counter.job(resume, "once", resources=limit))
    again = counter.job(resume, resources=limit, retry=RetryPolicy(time_limits=3))
    assert run(machine(tmp_path), again)[0].attempt > 1


def test_cancel_stops_the_whole_tree(counter, tmp_path):
    spawn = (
        "sleep 600 & echo $! >>pids; "
        "(setsid env -i sleep 600 & echo $! >>pids); "
        "(trap '' TERM; exec sleep 600) & echo $! >>pids; "
        "trap 'exit 0' TERM; touch ready; wait"
    )
    supervisor = execution(machine(tmp_path))
    handle = supervisor.start(counter.job(spawn))
    eventually((tmp_path / "ready").exists)
    supervisor.stop_all()
    eventually(lambda: supervisor.backend.poll([handle.attempt])[0].state is JobState.CANCELLED)
    assert [is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split()] == [False] * 3


def test_what_a_finished_job_left_behind_is_stopped(counter, tmp_path):
    run(machine(tmp_path), counter.job("sleep 600 & echo $! >pid"))
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_a_job_whose_wrapper_is_killed_is_waited_for_and_never_called_a_success(counter, tmp_path):
    backend = machine(tmp_path)
    attempt = (
        execution(backend)
        .start(counter.job("echo $PPID >wrapper; until [ -e go ]; do sleep 0.1; done"))
        .attempt
    )
    psutil.Process(
        int(eventually(lambda: (tmp_path / "wrapper").exists() and (tmp_path / "wrapper").read_text()))
    ).kill()
    eventually(lambda: "wrapper was killed" in backend().poll([attempt])[0].reason)
    assert backend().poll([attempt])[0].state is JobState.RUNNING
    counter.release()
    eventually(lambda: backend().poll([attempt])[0].state is JobState.LOST)
    assert process_tree.processes_of(attempt.path("")) == []


def test_a_queue_whose_launcher_is_killed_is_started_again_once(counter, tmp_path):
    backend = machine(tmp_path, max_jobs=1)
    jobs = [counter.job("echo $PPID >wrapper; until [ -e go ]; do sleep 0.1; done", "first"), counter.job()]
    supervisor = execution(backend)
    _, queued = supervisor.attach(jobs)
    supervisor.refresh()
    wrapper = eventually(lambda: (tmp_path / "wrapper").exists() and (tmp_path / "wrapper").read_text())
    psutil.Process(int(wrapper)).parent().kill()
    eventually(lambda: backend().poll([queued.attempt]) == [None])
    counter.release()
    run(backend, *jobs)
    assert (counter.runs("first"), counter.runs()) == (1, 1)


def test_python_means_the_blocks_and_set_up_lines_come_first(tmp_path):
    job = Job(
        name="which", command=["python", "-c", "import os, sys; print(sys.executable, os.environ['X'])"]
    )
    backend = machine(tmp_path, python=sys.executable, setup=["export X=loaded"])
    assert Path(run(backend, job)[0].log).read_text() == f"{sys.executable} loaded\n"
    with pytest.raises(JobFailed, match="no-such-module: command not found"):
        run(machine(tmp_path, setup=["no-such-module load"]), job, scope="other")


def test_a_batch_script_from_windows_runs(tmp_path):
    (tmp_path / "job.sh").write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\n#SBATCH -t 5\r\necho fine\r\n")
    (result,) = run(machine(tmp_path), Job(name="windows", script=tmp_path / "job.sh"))
    assert Path(result.log).read_text() == "fine\n"


def test_a_continued_training_keeps_the_metrics_of_its_earlier_attempts(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.py").write_text(
        "import os, pathlib, time\n"
        "saved = pathlib.Path(os.environ['PREFECT_TRAINING_CHECKPOINT_DIR'], 'saved')\n"
        "if not saved.exists():\n"
        "    print('loss=2'); saved.touch(); time.sleep(600)\n"
        "print('loss=1')\n"
    )
    fields = {"resources": {"time_limit": "3s"}, "retry": {"time_limits": 5}, "metrics": {"loss": "loss=(.)"}}
    supervisor = execution(machine(tmp_path))
    (job,) = supervisor.run_all([Training(script=tmp_path / "code/fit.py", **fields)])
    assert TrainingResult.of(job, supervisor.backend).history == {"loss": [2, 1]}


def test_a_work_folder_that_cannot_hold_slots_is_an_error_and_not_a_wait(counter, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/slots").touch()
    with pytest.raises(TrainingError, match="another work_dir"):
        run(machine(tmp_path), counter.job(), timeout=60)


def test_a_secret_that_a_setup_line_sets_is_masked_in_the_plan_and_in_a_trace(tmp_path):
    setup = [
        "set -x",
        "export HUB_TOKEN=s3cr3t-one; DB_PASSWORD='s3cr3t two'",
        'export CLIENT_SECRET="s3cr3t three" DATA_HOME=/data/sets',
        "export API_KEY=$(echo s3cr3t-four | tr a-z A-Z)",
    ]
    job = Job(name="leaky", command=["false"])
    plan = execution(machine(tmp_path, setup=setup[:3])).plan(job)
    with pytest.raises(JobFailed, match=r"API_KEY=\*\*\*") as failure:
        run(machine(tmp_path, setup=setup), job)
    assert "DATA_HOME=/data/sets" in plan
    assert "s3cr3t" not in plan
    assert not {"s3cr3t-one", "two", "three", "S3CR3T-FOUR"} & set(re.findall(r"[\w-]+", str(failure.value)))
