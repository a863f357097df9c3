from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from prefect_training import Job, JobFailed, Resources
from prefect_training.slurm import poller
from prefect_training.slurm.client import Client
from tests.slurm.helpers import assert_nothing_is_left, backend_in, log_of, queued
from tests.support.contract import execution, run
from tests.support.processes import eventually
from tests.support.slurm import slurm_cluster

pytestmark = pytest.mark.xdist_group("slurm")


def test_like_jobs_share_one_sbatch_and_only_the_failed_run_again(backend, counter, shims):
    jobs = [counter.job(f"echo I am {n}; [ {n} -lt 4 -o -e fixed ]", name=f"shard-{n}") for n in range(6)]
    with pytest.raises(JobFailed, match="2 of 6") as failure:
        run(backend, *jobs)
    assert [log_of(result) for result in failure.value.results] == [f"I am {n}\n" for n in range(6)]
    (counter.folder / "fixed").touch()
    run(backend, *jobs)
    assert [counter.runs(job.name) for job in jobs] == [1, 1, 1, 1, 2, 2]
    assert [call.split("--array=")[1].split()[0] for call in shims.calls("sbatch")] == ["1-6", "1-2"]


@pytest.mark.parametrize("kinds", [1, 2, 5])
def test_the_throttle_holds_across_unlike_jobs(backend, counter, kinds):
    watch = "echo 1 >>load; sleep 0.5; echo -1 >>load"
    jobs = [counter.job(watch, name=f"n{n}", resources=Resources(cpus=1 + n % kinds)) for n in range(5)]
    run(backend, *jobs, max_parallel=2)
    changes = list(map(int, (counter.folder / "load").read_text().split()))
    assert len(changes) == 10
    assert max(sum(changes[:end]) for end in range(10)) <= 2


def test_cancelling_a_waiting_element_spares_the_others(slurm, backend, counter):
    jobs = [counter.waiting_job(name=f"some-{n}") for n in range(4)]
    supervisor = execution(backend)
    tracked = supervisor.attach(jobs, max_parallel=1)
    supervisor.refresh()
    supervisor.cancel([tracked[1]])
    slurm.run("scancel", tracked[2].status.job_id)
    supervisor.repeat(lambda: supervisor.refresh() or bool(tracked[1].result and tracked[2].result), 120)
    counter.release()
    with pytest.raises(JobFailed) as failure:
        supervisor.wait(tracked)
    assert [result.state for result in failure.value.results] == [
        "completed",
        "cancelled",
        "cancelled",
        "completed",
    ]
    assert [counter.runs(job.name) for job in jobs] == [1, 0, 0, 1]


def test_1500_jobs_where_the_largest_index_is_1000(tmp_path, shims, monkeypatch):
    with slurm_cluster(accounting=False, MaxArraySize=1001) as cluster:
        monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
        later = Resources(options={"begin": "now+1hour"})
        supervisor = execution(backend_in(tmp_path))
        supervisor.attach([Job(name=f"many-{n}", command=["true"], resources=later) for n in range(1500)])
        supervisor.refresh()
        assert [call.split("--array=")[1].split()[0] for call in shims.calls("sbatch")] == ["1-1000", "1-500"]
        assert len(queued(cluster, "many")) == 1500
        assert "JobHeldUser" not in queued(cluster, "many").values()
        # Slurm cuts a long list of ranges short unless it is told not to.
        array = min(queued(cluster, "many")).partition("_")[0]
        cluster.run("scancel", f"{array}_[{','.join(map(str, range(1, 200, 2)))}]")
        assert sum(not row.state.ended for row in Client(None).queue("").values()) == 1400
        supervisor.stop_all()
        assert_nothing_is_left(cluster, "many")
        assert len(shims.calls("scancel")) == 2


def test_more_jobs_than_the_submit_limit_go_in_by_turns(slurm, counter, tmp_path, caplog):
    slurm.run("sacctmgr", "-i", "add", "account", "limited")
    slurm.run("sacctmgr", "-i", "add", "user", "root", "account=limited", "MaxSubmitJobs=3")
    eventually(lambda: "Account=limited UserName=root" in slurm.run("scontrol", "show", "assoc_mgr"))
    jobs = [counter.waiting_job(name=f"limited-{n}") for n in range(5)]
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(run, backend_in(tmp_path, account="limited"), *jobs)
        eventually(lambda: waiter.done() or "takes no more jobs for now" in caplog.text)
        counter.release()
        waiter.result()
    assert [counter.runs(job.name) for job in jobs] == [1] * 5

    eventually(lambda: not queued(slurm, ""))
    chain = counter.job(name="limited-chain", resources=Resources(slots=20))
    execution(backend_in(tmp_path, account="limited")).run_all([chain], timeout=120)
    assert counter.runs(chain.name) == 1


def test_the_throttle_holds_while_jobs_go_in_by_turns(slurm, counter, tmp_path):
    slurm.run("sacctmgr", "-i", "add", "account", "turns")
    slurm.run("sacctmgr", "-i", "add", "user", "root", "account=turns", "MaxSubmitJobs=4")
    eventually(lambda: "Account=turns UserName=root" in slurm.run("scontrol", "show", "assoc_mgr"))
    jobs = [counter.job("echo 1 >>load; sleep 0.3; echo -1 >>load", name=f"turn-{n}") for n in range(18)]
    run(backend_in(tmp_path, account="turns"), *jobs, max_parallel=2)
    changes = list(map(int, (counter.folder / "load").read_text().split()))
    assert len(changes) == 36
    assert max(sum(changes[:end]) for end in range(36)) <= 2


def test_success_needs_no_call_and_many_waiters_share_each_call(slurm, counter, shims, tmp_path):
    backend = backend_in(tmp_path, poll_interval="1h")
    with ThreadPoolExecutor(8) as pool:
        waiters = [pool.submit(run, backend, counter.waiting_job(name=f"task-{n}")) for n in range(8)]
        eventually(lambda: all(counter.runs(f"task-{n}") for n in range(8)))
        counter.release()
        assert {waiter.result()[0].exit_code for waiter in waiters} == {0}
    assert len(shims.calls("squeue")) <= 1


def test_the_poller_backs_off_while_nothing_happens_but_keeps_its_floor(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(poller, "time", clock)
    now, pauses = 0, []
    watcher = poller.Poller(client=None, cluster="")
    for now in (1, 100, 10_000):  # noqa: B007
        pauses.append(watcher.pause(floor=5))
    watcher.expect_news()
    assert [*pauses, watcher.pause(floor=5)] == [5, 20, 60, 5]
