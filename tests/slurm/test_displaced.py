"""Jobs that Slurm takes off their nodes with the delays that real sites allow."""

import pytest

from prefect_training import Job, JobFailed, JobState, Ranks, Resources
from tests.slurm.helpers import backend_in, queued
from tests.support.contract import execution, run
from tests.support.processes import eventually
from tests.support.slurm import slurm_cluster

pytestmark = pytest.mark.xdist_group("patient-slurm")


@pytest.fixture(scope="module")
def patient():
    settings = {"KillWait": 30, "PreemptType": "preempt/partition_prio", "PreemptMode": "CANCEL"}
    with slurm_cluster(accounting=False, **settings) as cluster:
        cluster.run("scontrol", "update", "partition=cpu", "GraceTime=5")
        cluster.run("scontrol", "update", "partition=gpu-single", "PriorityTier=9")
        yield cluster


@pytest.fixture
def backend(patient, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(patient.conf))
    return backend_in(tmp_path)


def test_a_slot_that_is_slow_to_die_is_waited_for(patient, backend, counter):
    saves_slowly = "trap 'sleep 8; exit 0' TERM; touch ready; [ $(wc -l <slow.runs) = 2 ] || sleep 600 & wait"
    job = counter.job(saves_slowly, name="slow", resources=Resources(slots=3))
    handle = execution(backend).start(job)
    eventually((counter.folder / "ready").exists)
    patient.run("scancel", f"{handle.job_id}_1")
    eventually(lambda: not queued(patient, "slow"))
    with pytest.raises(JobFailed, match="was cancelled"):
        run(backend, job)
    assert counter.runs("slow") == 1


def test_a_script_that_requeues_itself_has_not_finished(patient, backend, tmp_path):
    once_more = "[[ $SLURM_RESTART_COUNT ]] || scontrol requeue $SLURM_JOB_ID"
    (tmp_path / "again.sh").write_text(f"#!/bin/bash\necho ran >>{tmp_path}/runs\n{once_more}\n")
    handle = execution(backend).start(job := Job(name="again", script=str(tmp_path / "again.sh")))
    eventually(lambda: queued(patient, "again") == {handle.job_id: "BeginTime"})
    patient.hurry_requeued(handle.job_id)
    assert run(backend, job)[0].state is JobState.COMPLETED
    assert (tmp_path / "runs").read_text().split() == ["ran", "ran"]


def test_preemption_with_a_grace_time_earns_a_new_attempt(patient, backend, counter, caplog):
    ranks = Ranks(command=counter.job("[ $(wc -l <counted.runs) = 2 ] || sleep 600").command)
    job = Job(name="humble", ranks=[ranks], resources=Resources(options={"nodelist": "n1"}))
    execution(backend).start(job)
    eventually(counter.runs)
    patient.run("sbatch", "--partition=gpu-single", "--cpus-per-task=8", "--wrap=true")
    assert run(backend, job)[0].attempt == 2
    assert "preempted" in caplog.text
