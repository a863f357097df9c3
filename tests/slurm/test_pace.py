"""What a waiting search asks of the file server. The cluster is in memory, and so hours take seconds."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from prefect_training import Job, Training, Tuning
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.slurm import judging, pace, poller
from prefect_training.slurm.backend import SlurmBackend
from prefect_training.slurm.client import Client, SubmitLimit
from prefect_training.slurm.ledger import Claim
from prefect_training.slurm.replies import JobRow
from prefect_training.slurm.settings import SlurmSettings
from prefect_training.slurm.submitting import Submitter
from prefect_training.tuning.study import Study
from tests.support.filers import Filer, follow_slurm_by, run_the_agent_here
from tests.support.memory import HOUR, FakeClock, Killed


@pytest.fixture
def clock(monkeypatch):
    follow_slurm_by(clock := FakeClock(), monkeypatch)
    return clock


def looks(clock, wheel, files, seconds):
    """When each file was due."""
    wheel.load, due, end = len(files), [], clock.elapsed + seconds
    while clock.elapsed < end:
        clock.nap(0.5)
        due += [(clock.elapsed, file) for file in files if wheel.is_due(file)]
    return due


@pytest.mark.parametrize("count", [2, 16, 200])
def test_files_share_a_steady_budget_evenly(clock, count):
    due = looks(clock, pace.Pace(), list(map(str, range(count))), HOUR / 4)
    assert max(Counter(at // 10 for at, _ in due).values()) < 40
    each = Counter(file for _, file in due)
    assert len(each) == count
    assert max(each.values()) - min(each.values()) <= 1
    assert len(due) > 2.8 * HOUR / 4


def test_a_turn_brings_brisk_looks_that_soon_fade(clock):
    wheel, files = pace.Pace(), list(map(str, range(16)))
    looks(clock, wheel, files, 60)
    wheel.stir(16)
    assert len(looks(clock, wheel, files, 2)) == 4 * len(files)
    looks(clock, wheel, files, 10)
    assert len(looks(clock, wheel, files, 10)) < 40


class Cluster:
    """Starts so many jobs, each of which prints all the time, and queues others up to a limit."""

    def __init__(self, room, limit, monkeypatch):
        self.limit = limit
        self.room, self.rows, self.logs, self.questions = room, {}, [], 0
        monkeypatch.setattr(Submitter, "_send_all", self.send)
        monkeypatch.setattr(Client, "queue", self.queue)
        monkeypatch.setattr(Client, "_run", lambda *arguments: (0, "", ""))
        monkeypatch.setattr("prefect_training.slurm.controller._controllers", {})
        at_once = SimpleNamespace(
            Thread=lambda target, args, daemon: SimpleNamespace(start=lambda: target(*args))
        )
        monkeypatch.setattr(
            poller, "threading", SimpleNamespace(Lock=poller.threading.RLock, **vars(at_once))
        )

    def send(self, attempts, *arguments, **options):
        for attempt in attempts:
            if len(self.rows) == self.limit:
                raise SubmitLimit("Slurm takes no more jobs for now.")
            job_id, runs = str(len(self.rows) + 1), len(self.rows) < self.room
            self.rows[job_id] = JobRow(attempt.job_name, "RUNNING" if runs else "PENDING")
            Path(attempt.path("slurm.json")).write_bytes(Claim(job_id=job_id, name=attempt.job_name).encode())
            Path(attempt.path("events")).write_text(f"1 started {job_id} n1 0 -\n" * runs)
            self.logs += [open(attempt.path("log"), "w", buffering=1)] * runs  # noqa: SIM115
        return {}

    def queue(self, cluster):
        self.questions += 1
        return dict(self.rows)


@pytest.mark.parametrize("host", [None, "127.0.0.1"], ids=["direct", "ssh"])
@pytest.mark.parametrize(("trials", "room", "limit"), [(4, 4, 4), (16, 0, 16), (100, 100, 100), (100, 8, 20)])
def test_a_waiting_search_makes_under_five_file_operations_a_second(
    clock, monkeypatch, tmp_path, host, trials, room, limit
):
    run_the_agent_here(monkeypatch)
    cluster, filer = Cluster(room, limit, monkeypatch), Filer(tmp_path / "work", monkeypatch)
    (tmp_path / "code").mkdir()
    tuning = Tuning(
        training=Training(command="true", source=tmp_path / "code"),
        space={"lr": {"low": 0.0, "high": 1.0}},
        objective="loss",
        direction="minimize",
        strategy="asha",
        min_steps=100_000,
        max_trials=trials,
        max_parallel=trials,
    )
    operations, shown = Counter(), []
    filer.before = lambda name, path: operations.update([clock.elapsed // 20])

    def sleep(seconds):
        if int(clock.elapsed + seconds) > clock.elapsed:
            for log in cluster.logs:
                log.write("loss=1\n")
        clock.nap(seconds)
        if clock.elapsed >= 120:
            raise Killed

    run = Run("scope", clock=clock)
    monkeypatch.setattr(run, "sleep", sleep)
    with pytest.raises(Killed):
        Study(tuning, SlurmBackend(SlurmSettings(work_dir=tmp_path / "work", host=host)), run).drive(
            shown.append
        )
    for log in cluster.logs:
        log.close()
    assert max(operations[period] for period in range(1, 6)) < 5 * 20
    assert cluster.questions < 30
    # No log is further behind than one round of all the files takes.
    steps = sorted(trial.steps for trial in shown[-1].running) if room else []
    assert all(count > 120 - 10 - trials * 2 / 3 for count in steps[-room:])


def supervisor_of(count, clock, folder, max_parallel=None):
    supervisor = Supervisor(SlurmBackend(SlurmSettings(work_dir=folder)), Run("scope", clock=clock))
    jobs = supervisor.attach([Job(name=f"n{n}", command=["true"]) for n in range(count)], (), max_parallel)
    supervisor.refresh()
    return supervisor, jobs


def test_a_long_queue_is_asked_for_less_often_until_it_is_cancelled(clock, monkeypatch, tmp_path):
    monkeypatch.setattr("prefect_training.slurm.watching._ROWS_A_SECOND", 2)
    cluster = Cluster(0, 40, monkeypatch)
    supervisor, jobs = supervisor_of(40, clock, tmp_path)
    supervisor.repeat(supervisor.refresh, 70)
    assert cluster.questions == 4
    supervisor.cancel(jobs)
    cluster.questions = 0
    supervisor.repeat(supervisor.refresh, 12)
    assert cluster.questions == 3


@pytest.mark.parametrize("max_parallel", [None, 2])
def test_room_for_a_few_more_jobs_costs_no_look_at_all_that_wait(clock, monkeypatch, tmp_path, max_parallel):
    cluster = Cluster(0, 5, monkeypatch)
    supervisor, jobs = supervisor_of(200, clock, tmp_path, max_parallel)
    filer, cluster.limit = Filer(tmp_path, monkeypatch), 8
    supervisor.repeat(supervisor.refresh, 1.5)
    assert sum(bool(job.status) for job in jobs) == 8
    assert len({path for _, path in filer.calls if path.endswith("/1.sh")}) == 11


def test_elements_that_left_their_array_are_judged_without_a_search_each(monkeypatch):
    queue = {f"7_{n}": JobRow("ours", "COMPLETED") for n in range(1, 101)} | {
        "7_999": JobRow("ours", "PENDING")
    }
    snapshot, compared = poller.Snapshot(0, queue), []
    monkeypatch.setattr(Claim, "owns", lambda claim, row: not compared.append(row))
    states = {judging.judge(Claim(job_id=f"7_{n}"), [], snapshot).state for n in range(101, 201)}
    assert (states, len(compared)) == ({"cancelled"}, 100)
