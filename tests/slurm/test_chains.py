"""Trainings that outlast their time limit. The shortest limit is a minute, so all wait for it together."""

from pathlib import Path

import pytest

from prefect_training import InvalidInput, Job, JobFailed, JobState, Resources, RetryPolicy, Training
from tests.slurm.helpers import assert_nothing_is_left, backend_in, log_of, queued
from tests.support.contract import execution, run
from tests.support.processes import eventually

pytestmark = pytest.mark.xdist_group("slurm")

SCRIPT = """
import os, signal, sys, time
from pathlib import Path

manner = sys.argv[2]
checkpoint = Path(os.environ["PREFECT_TRAINING_CHECKPOINT_DIR"], "rank" + os.environ["RANK"])
resumed = checkpoint.exists()
if manner in ("pauses", "endless"):
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(75))
if manner == "finishes-when-warned":
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
if manner == "exits-0-when-killed":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
with checkpoint.open("a") as file:
    file.write("slot\\n")
if manner.isdecimal():
    sys.exit(int(manner))
if not resumed or manner == "endless":
    time.sleep(600)
print("finished as", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
"""


def training(folder, manner, name=None, **resources):
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code/fit.py").write_text(SCRIPT)
    return Training(
        name=name or f"chain-{manner}",
        script=folder / "code/fit.py",
        hyperparameters={"manner": manner},
        resources=Resources(**{"time_limit": "1m", **resources}),
    )


def slots_used(attempt):
    file = Path(attempt.checkpoints, "rank0")
    return len(file.read_text().splitlines()) if file.exists() else 0


def test_real_time_limits(slurm, tmp_path):
    backend = backend_in(tmp_path)
    once_more = 'cd "$PREFECT_TRAINING_CHECKPOINT_DIR"; echo >>rank0; [ $(wc -l <rank0) = 2 ] || sleep 600'
    limited = {"command": ["sh", "-c", once_more], "resources": Resources(time_limit="1m")}
    completed, timed_out = JobState.COMPLETED, JobState.TIMED_OUT
    cases = [
        (training(tmp_path, "pauses"), completed, 2),
        (training(tmp_path, "pauses", "chain-wide-pauses", nodes=2, processes_per_node=2), completed, 2),
        (training(tmp_path, "ignores"), completed, 2),
        (training(tmp_path, "ignores", "chain-wide-ignores", nodes=2), completed, 2),
        (training(tmp_path, "exits-0-when-killed"), completed, 2),
        (training(tmp_path, "exits-0-when-killed", "chain-wide-exits", nodes=2), completed, 2),
        (training(tmp_path, "finishes-when-warned"), completed, 1),
        (training(tmp_path, "endless", slots=2), timed_out, 2),
        (Job(name="chain-of-none", **limited), timed_out, 1),
        (Job(name="chain-by-retry", retry=RetryPolicy(time_limits=1), **limited), completed, 2),
    ]
    works = [work for work, _, _ in cases]
    starter = execution(backend)
    jobs = starter.attach(works)
    starter.refresh()
    # No orchestrator is alive while the chains go on.
    eventually(lambda: not queued(slurm, "chain-"), timeout=400)
    assert [slots_used(job.attempt) for job in jobs[:-1]] == [slots for _, _, slots in cases[:-1]]

    with pytest.raises(JobFailed) as failure:
        run(backend, *works)
    results = failure.value.results
    assert [(r.state, slots_used(job.attempt)) for r, job in zip(results, jobs, strict=True)] == [
        (state, slots) for _, state, slots in cases
    ]
    assert [result.attempt for result in results] == [1] * 9 + [2]
    assert "finished as 3 of 4" in log_of(results[1])
    assert "DUE TO TIME LIMIT" in log_of(results[2])
    assert "all 2 slots are used up" in results[7].error
    assert "reached its time limit" in results[8].error


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_training_that_finishes_gives_its_slots_back(slurm, backend, tmp_path, nodes):
    handle = execution(backend).start(work := training(tmp_path, "0", nodes=nodes))
    eventually(lambda: not queued(slurm, "chain-0"))
    assert run(backend, work)[0].job_id == handle.job_id
    assert slots_used(handle.attempt) == 1


@pytest.mark.parametrize("status", [3, 75])
def test_a_failure_ends_the_chain_and_so_does_75_without_a_warning(slurm, backend, tmp_path, status):
    handle = execution(backend).start(work := training(tmp_path, str(status), time_limit="1h"))
    eventually(lambda: not queued(slurm, f"chain-{status}"))
    with pytest.raises(JobFailed, match=f"exited with status {status} on n"):
        run(backend, work)
    assert slots_used(handle.attempt) == 1


@pytest.mark.parametrize("target", ["{}", "{}_1"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_cancelling_a_chain_or_its_running_slot_ends_it(slurm, backend, tmp_path, target, nodes):
    handle = execution(backend).start(work := training(tmp_path, "ignores", time_limit="1h", nodes=nodes))
    eventually(lambda: slots_used(handle.attempt))
    assert len(queued(slurm, "chain-ignores")) == 20
    slurm.run("scancel", target.format(handle.job_id))
    assert_nothing_is_left(slurm, "chain-ignores")
    with pytest.raises(JobFailed, match="was cancelled"):
        run(backend, work)
    assert slots_used(handle.attempt) == 1


def test_a_heterogeneous_job_cannot_be_chained(backend):
    job = Job(name="het", command=["true"], groups=[Resources(), Resources()], resources=Resources(slots=2))
    with pytest.raises(InvalidInput, match=r"resources\.slots"):
        run(backend, job)
