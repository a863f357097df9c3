"""A site's limits: what fits goes in, what must wait says so, and what never can is refused."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from prefect_training import InvalidInput, Job, JobFailed, JobState, Resources, Training, Tuning, WaitTimedOut
from prefect_training.blocks import SlurmCluster
from prefect_training.jobs.run import Run
from prefect_training.slurm import admission
from prefect_training.slurm.judging import judge
from prefect_training.slurm.ledger import Claim
from prefect_training.slurm.poller import Snapshot
from prefect_training.slurm.replies import JobRow
from prefect_training.tuning.result import TuningFailed
from tests.slurm.helpers import assert_nothing_is_left, backend_in, queued
from tests.support.contract import execution, run
from tests.support.detached import Lab
from tests.support.processes import eventually

pytestmark = pytest.mark.xdist_group("strict-slurm")

LATER = ["sbatch", "--parsable", "--begin=now+1hour", "--wrap=true"]


@pytest.fixture
def backend(strict, tmp_path):
    return backend_in(tmp_path)


@pytest.fixture
def prompt_doubts(monkeypatch):
    monkeypatch.setattr(admission, "_REFUSALS_BETWEEN_DOUBTS", 1)


def limited(strict, kind, **limits):
    return {kind.replace("department", "account"): getattr(strict, kind)(**limits)}


def test_a_chain_takes_the_room_there_is_and_gets_the_rest_as_room_frees(strict, counter, tmp_path, caplog):
    caplog.set_level("INFO")
    account = strict.account(MaxSubmitJobs=5)
    other = strict.run(*LATER, f"--account={account}").strip()
    # Each slot is warned at once, as if its time were up. The other job ends during the first.
    pauses = (
        f"scancel {other}; echo $SLURM_ARRAY_TASK_COUNT >>queued; trap 'exit 75' USR1; "
        "kill -USR1 $SLURM_TASK_PID; sleep 600 & wait"
    )
    with pytest.raises(JobFailed, match="reached its time limit") as failure:
        run(backend_in(tmp_path, account=account), counter.job(pauses, resources=Resources(slots=7)))
    assert (counter.folder / "queued").read_text().split() == ["4"] * 4 + ["3"] * 3
    assert failure.value.result.attempt == 2
    assert "the site took only 4 of its 7 slots" in caplog.text


def test_chains_share_the_room(strict, counter, tmp_path):
    supervisor = execution(backend_in(tmp_path, qos=strict.qos(MaxSubmitJobsPerUser=5)))
    supervisor.attach([counter.waiting_job(name=name, resources=Resources(slots=20)) for name in "ab"])
    supervisor.refresh()
    assert len(queued(strict, "")) == 5
    eventually(lambda: counter.runs("a") and counter.runs("b"))


def test_many_jobs_go_in_as_room_frees(strict, counter, tmp_path, caplog, prompt_doubts):
    qos = strict.qos(MaxSubmitJobsPerUser=5)
    strict.qos(MaxSubmitJobsPerUser=0)
    strict.run(*LATER, f"--qos={qos}")
    jobs = [counter.waiting_job(name=f"many-{n}") for n in range(10)]
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(run, backend_in(tmp_path, qos=qos), *jobs)
        eventually(lambda: waiter.done() or "no more jobs for now (" in caplog.text)
        waiting = len(queued(strict, ""))
        counter.release()
        waiter.result()
    assert waiting == 5
    assert "QOSMaxSubmitJobPerUserLimit" in caplog.text
    assert [counter.runs(job.name) for job in jobs] == [1] * 10


def test_a_search_that_is_wider_than_the_limit_runs_each_trial_once(strict, tmp_path, caplog):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.sh").write_text(f'echo "$1" >>{tmp_path}/runs; echo "loss=$1"')
    training = Training(command="bash fit.sh {params.x}", base_dir=tmp_path / "code")
    aim = {"objective": "loss", "direction": "min", "strategy": "grid", "max_parallel": 4}
    block = SlurmCluster(
        work_dir=tmp_path / "work", poll_interval="1s", qos=strict.qos(MaxSubmitJobsPerUser=2)
    )
    tuning = Tuning(training=training, space={"x": [1, 2, 3, 4, 5]}, **aim)
    result = block.run_tuning(tuning, Run("key"), lambda news: None)
    assert [trial.state for trial in result.trials] == ["completed"] * 5
    assert sorted((tmp_path / "runs").read_text().split()) == list("12345")
    assert "no more jobs for now" in caplog.text


@pytest.mark.parametrize(
    ("kind", "limit", "words"),
    [
        ("account", "MaxSubmitJobs", "AssocMaxSubmitJobLimit"),
        ("account", "GrpSubmitJobs", "AssocGrpSubmitJobsLimit"),
        ("department", "GrpSubmitJobs", "AssocGrpSubmitJobsLimit"),
        ("qos", "MaxSubmitJobsPerUser", "QOSMaxSubmitJobPerUserLimit"),
        ("qos", "GrpSubmitJobs", "QOSGrpSubmitJobsLimit"),
    ],
)
def test_a_submit_limit_of_none_is_a_refusal(strict, counter, tmp_path, prompt_doubts, kind, limit, words):
    strict.run(*LATER)
    backend = backend_in(tmp_path, **limited(strict, kind, **{limit: 0}))
    with pytest.raises(InvalidInput, match=f"Slurm refused counted: .*{words}.*no job at all"):
        run(backend, counter.job(resources=Resources(slots=20)), timeout=60)


@pytest.mark.parametrize(
    ("limits", "options", "reason"),
    [
        (None, {"partition": "short", "time": "20"}, "PartitionTimeLimit"),
        (None, {"partition": "short", "nodes": "2"}, "PartitionNodeLimit"),
        (("qos", "MaxWall", 10), {"time": "20"}, "QOSMaxWallDurationPerJobLimit"),
        (("qos", "MaxTRESPerJob", "cpu=2"), {"cpus-per-task": "4"}, "QOSMaxCpuPerJobLimit"),
        (("qos", "MaxTRESPerUser", "gres/gpu=1"), {"gres": "gpu:2"}, "QOSMaxGRESPerUser"),
        (("qos", "MaxTRESPerUser", "mem=1G"), {"mem": "2G"}, "QOSMaxMemoryPerUser"),
        (("qos", "GrpTRES", "node=1"), {"nodes": "2"}, "QOSGrpNodeLimit"),
        (("qos", "MaxJobsPerUser", 0), {}, "QOSMaxJobsPerUserLimit"),
        (("account", "MaxWall", 10), {"time": "20"}, "AssocMaxWallDurationPerJobLimit"),
        (("account", "GrpTRES", "gres/gpu=1"), {"gpus": "2"}, "AssocGrpGRES"),
        (("department", "GrpTRES", "cpu=2"), {"cpus-per-task": "4"}, "AssocGrpCpuLimit"),
    ],
)
def test_what_would_pend_for_ever_is_refused_before_release(
    strict, backend, counter, shims, limits, options, reason
):
    options = options | (limited(strict, limits[0], **{limits[1]: limits[2]}) if limits else {})
    with pytest.raises(InvalidInput, match=rf"Slurm refused counted: {reason} \("):
        run(backend, counter.job(resources=Resources(options=options)), timeout=60)
    assert not any("release" in call for call in shims.calls("scontrol"))
    assert_nothing_is_left(strict, "")
    # Slurm itself gives the same reason.
    job = strict.run(
        "sbatch", "--parsable", "--hold", *(f"--{k}={v}" for k, v in options.items()), "--wrap=true"
    )
    strict.run("scontrol", "release", job.strip(), check=False)
    eventually(lambda: list(queued(strict, "").values()) == [reason], timeout=30)


@pytest.mark.parametrize(
    ("resources", "field"),
    [
        (Resources(gpus=1, gpu_type="absent"), r"gpus \(--gpus-per-node=absent:1"),
        (Resources(memory="9T"), r"memory \(--mem=9216G"),
        (Resources(gpus=3, slots=3), r"gpus \(--gpus-per-node=3"),
        (Resources(cpus=9), r"cpus \(--cpus-per-task=9"),
        (Resources(nodes=3, gpus=1), r"nodes \(--nodes=3"),
        (Resources(options={"gres": "gpumem:50g"}), r"options \(--gres=gpumem:50g"),
    ],
)
def test_what_no_node_has_is_refused_before_release(strict, backend, counter, shims, resources, field):
    with pytest.raises(InvalidInput, match=rf"configuration is not available \(.*resources\.{field}"):
        run(backend, counter.job(resources=resources), timeout=60)
    assert not any("release" in call for call in shims.calls("scontrol"))
    assert_nothing_is_left(strict, "")


def test_what_only_looks_impossible_runs(strict, backend, counter):
    account = strict.account(MaxWall=5)
    shapes = [
        Resources(partition="short,cpu", time_limit="20m"),
        Resources(partition="short", time_limit="20m", options={"time-min": "5"}),
        Resources(partition="short", time_limit="20m", qos=strict.qos(Flags="PartitionTimeLimit")),
        Resources(account=account, time_limit="20m", qos=strict.qos(MaxWall=30)),
        Resources(qos=strict.qos(MaxTRESPerJob="cpu=2,gres/gpu=2"), cpus=2, gpus=2),
        Resources(account=strict.department(GrpTRES="cpu=2"), cpus=2),
        Resources(memory="8000M", options={"gres": "gpumem:40g"}),
    ]
    results = run(
        backend, *(counter.job(name=f"fits-{n}", resources=shape) for n, shape in enumerate(shapes))
    )
    assert {result.state for result in results} == {JobState.COMPLETED}


@pytest.mark.parametrize(("has_least_time", "state"), [(False, JobState.FAILED), (True, JobState.PENDING)])
def test_a_limit_that_slurm_may_yet_shorten_is_waited_for(has_least_time, state):
    claim = Claim(job_id="7", name="fit", partition="short", has_least_time=has_least_time)
    queue = {"7": JobRow("fit", "PENDING", reason="PartitionTimeLimit")}
    assert judge(claim, [], Snapshot(0, queue)).state is state


def test_a_job_for_drained_nodes_waits_for_them(strict, backend, counter):
    job = counter.job(resources=Resources(partition="gpu-single", gpus=2))
    strict.run("scontrol", "update", "node=n1", "state=DRAIN", "reason=repair")
    try:
        with pytest.raises(WaitTimedOut):
            run(backend, job, timeout=2)
    finally:
        strict.run("scontrol", "update", "node=n1", "state=RESUME")
    assert run(backend, job)[0].attempt == 1


@pytest.mark.parametrize(
    ("limits", "resources", "words"),
    [
        ({"MaxTRESPerNode": "cpu=1"}, {"cpus": 2}, r"Slurm will never start it \(QOSMaxCpuPerNode"),
        ({}, {"gpus": 1, "exclude_nodes": ["n1", "n2"]}, r"no node has what it asks for \(BadConstraints"),
    ],
)
def test_what_shows_only_after_the_release_ends_the_wait(strict, backend, limits, resources, words):
    job = Job(name="late", command=["true"], resources=Resources(qos=strict.qos(**limits), **resources))
    with pytest.raises(JobFailed, match=words):
        run(backend, job, timeout=60)
    assert_nothing_is_left(strict, "")


def lab_under(account, folder):
    return Lab(folder, SlurmCluster(work_dir=folder / "work", poll_interval="1s", account=account))


def test_a_detached_search_gives_up_a_spare_driver_for_its_trials_and_outlasts_a_kill(strict, tmp_path):
    lab = lab_under(account := strict.account(MaxSubmitJobs=4), tmp_path)
    other = strict.run(*LATER, f"--account={account}").strip()
    lab.block.detach_tuning(lab.tuning(max_trials=2), Run("key"))
    eventually(lambda: lab.runs == [0])
    lab.driver(1).kill()
    lab.driver(2)
    lab.open(2)
    assert (lab.at_rest().state, lab.runs) == ("finished", [0, 1])
    assert list(queued(strict, "")) == [other]


def test_a_detached_search_whose_drivers_alone_fill_the_limit_is_refused(strict, tmp_path):
    lab = lab_under(strict.account(MaxSubmitJobs=2), tmp_path)
    with pytest.raises(TuningFailed, match=r"no room for a trial.*without --detach.*AssocMaxSubmitJobLimit"):
        lab.detach_and_wait()
    assert lab.runs == []
    assert_nothing_is_left(strict, "")
