import shutil

import pytest
from prefect import flow, task, unmapped
from prefect.client.orchestration import get_client

from prefect_training import InvalidInput, JobFailed, JobState, Training, TransientError
from prefect_training.blocks import LocalMachine, SageMaker, SlurmCluster
from prefect_training.blocks.choice import ComputeChoice, load_compute
from prefect_training.cli import jobs_command
from prefect_training.local.backend import LocalBackend
from prefect_training.tasks import (
    cancel_job,
    cancel_run,
    run_job,
    run_jobs,
    submit_job,
    train,
    wait_for_job,
)
from prefect_training.tasks.cancelling import note_of
from tests.support.processes import eventually

pytestmark = [pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]


@pytest.fixture
def compute(tmp_path):
    return LocalMachine(work_dir=tmp_path / "work")


def test_task_retries_flow_retries_subflows_and_maps_meet_one_job(compute, counter):
    faults = ["task", "flow"]

    def fail_once(kind):
        if kind in faults:
            faults.remove(kind)
            raise RuntimeError(kind)

    @task(retries=1)
    def step():
        run_job(counter.job(), compute=compute)
        fail_once("task")

    @flow
    def inner():
        run_job.map([counter.job()] * 3, compute=unmapped(compute)).result()

    @flow(retries=1)
    def outer():
        step()
        inner()
        fail_once("flow")

    outer()
    assert (faults, counter.runs()) == ([], 1)
    outer()
    assert counter.runs() == 2


def test_a_failed_job_is_not_rerun_by_task_retries_but_is_by_a_new_execution(compute, counter):
    insistent = run_job.with_options(retries=2, retry_delay_seconds=0, retry_condition_fn=lambda *_: True)

    @flow(retries=1)
    def failing():
        insistent(counter.job("exit 1"), compute=compute)

    with pytest.raises(JobFailed):
        failing()
    assert counter.runs() == 2


def test_only_an_outage_makes_prefect_retry(compute, counter, monkeypatch):
    errors = [TransientError("down"), InvalidInput("wrong"), TransientError("never reached")]

    def check(self, work):
        raise errors.pop(0)

    monkeypatch.setattr(LocalBackend, "check", check)
    with pytest.raises(InvalidInput):
        run_job.with_options(retry_delay_seconds=0.1)(counter.job(), compute=compute)
    assert len(errors) == 1


def test_submit_wait_cancel_and_many(compute, counter):
    @flow
    def by_hand():
        quick = submit_job(counter.job(name="quick"), compute=compute)
        slow = submit_job(counter.waiting_job(), compute=compute)
        assert wait_for_job(quick, compute=compute).job_id == quick.job_id
        with pytest.raises(InvalidInput, match="not on this compute"):
            wait_for_job(slow, compute=LocalMachine())
        cancel_job(slow, compute=compute)
        with pytest.raises(JobFailed) as failure:
            run_jobs([counter.waiting_job(), counter.job(name="quick")], compute=compute)
        return [result.state for result in failure.value.results], run_jobs([], compute=compute)

    assert by_hand() == ([JobState.CANCELLED, JobState.COMPLETED], [])


def test_compute_is_a_block_a_reference_its_fields_or_a_name(compute):
    @flow
    def where(compute: ComputeChoice = None):
        return load_compute(compute)

    fields = compute.model_dump(mode="json")
    reference = {"$ref": {"block_document_id": str(compute.save("choices", overwrite=True))}}
    for choice in (compute, fields, reference, "Local-Machine/choices"):
        assert where(choice).work_dir == compute.work_dir
    assert where().work_dir is None
    with pytest.raises(InvalidInput, match="no saved block local-machine/absent"):
        where("local-machine/absent")


def test_a_misspelt_block_field_is_refused():
    with pytest.raises(ValueError, match="did you mean 'work_dir'"):
        LocalMachine(workdir="/tmp")


def test_an_archive_in_a_channel_reaches_the_script_unpacked(compute, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.py").write_text(
        "import os; print('n=', len(os.listdir(os.environ['SM_CHANNEL_X'] + '/code')))"
    )
    archive = shutil.make_archive(tmp_path / "rows", "zip", tmp_path, "code")
    training = Training(script=tmp_path / "code/fit.py", data={"x": archive}, metrics={"n": r"n= (\d)"})
    assert train(training, compute=compute).metrics == {"n": 1}


def test_cancel_run_stops_what_a_finished_run_left_from_any_folder(tmp_path, counter, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    machine = LocalMachine(work_dir="work", setup=["export TOKEN=s3cr3t"])
    backend = machine.backend()
    state = flow(lambda: submit_job(counter.waiting_job(), compute=machine, key="kept"))(return_state=True)
    run_id, attempt = state.state_details.flow_run_id, state.result().attempt
    with get_client(sync_client=True) as client:
        (note,) = eventually(lambda: client.filter_flow_run_input(run_id, "training-", 9, set()))
    assert "s3cr3t" not in note.value
    monkeypatch.setattr(jobs_command, "read_compute", lambda name: machine)
    jobs_command.list_jobs(key=str(run_id))
    assert attempt.job_name in capsys.readouterr().out
    monkeypatch.chdir(tmp_path.parent)
    assert cancel_run(f" {run_id}\n") == [attempt.job_name]
    eventually(lambda: backend.poll([attempt])[0].state is JobState.CANCELLED)


def test_the_server_is_told_no_field_that_may_hold_a_secret():
    cluster = SlurmCluster(work_dir="jobs", host="login", options={"export": "ALL,TOKEN=s3cr3t"})
    role = "arn:aws:iam::123456789012:role/training"
    aws = SageMaker(role_arn=role, output_uri="s3://bucket/work", build_args={"TOKEN": "s3cr3t"})
    assert '"work_dir": "jobs"' in note_of(cluster)
    assert "s3cr3t" not in note_of(cluster) + note_of(aws)


@pytest.mark.parametrize("run_id", ["brave-otter", "00000000-0000-0000-0000-000000000000"])
def test_cancel_run_refuses_an_id_that_no_run_has(run_id):
    with pytest.raises(InvalidInput, match=f"no flow run with the id '{run_id}'"):
        cancel_run(run_id)
