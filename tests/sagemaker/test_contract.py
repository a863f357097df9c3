"""The rules of tests/support/contract.py, with trainings in place of jobs."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from prefect_training import InvalidInput, Job, JobFailed, JobState, StaleResult, WaitTimedOut
from prefect_training.jobs.run import Run
from prefect_training.jobs.stopping import record_jobs, stop_run
from prefect_training.jobs.supervisor import Supervisor
from tests.support.aws.instances import Outcome
from tests.support.contract import execution, run
from tests.support.processes import eventually


@pytest.fixture
def backend(scripted):
    return scripted.block().backend


@pytest.fixture
def jobs(scripted):
    return scripted.sagemaker.training_jobs


def hold(aws):
    aws.sagemaker.play = lambda job: None


def release(aws):
    aws.sagemaker.play = lambda job: Outcome()


def test_a_rerun_finds_the_finished_job_and_a_new_scope_does_not(backend, script, jobs):
    (first,), (again,) = run(backend, script()), run(backend, script())
    assert (first.state, first.exit_code) == (JobState.COMPLETED, 0)
    assert [again.job_id] == [first.job_id] == list(jobs)
    run(backend, script(), scope="tomorrow")
    assert len(jobs) == 2


def test_racing_executions_and_equal_descriptions_share_one_job(backend, script, jobs):
    training = script()
    with ThreadPoolExecutor() as pool:
        races = list(pool.map(lambda _: run(backend, training, training), range(4)))
    assert [*{result.job_id for results in races for result in results}] == list(jobs)


def test_a_wait_that_times_out_leaves_the_job_for_the_next_execution(aws, backend, script, jobs):
    hold(aws)
    with pytest.raises(WaitTimedOut):
        run(backend, script(), timeout=0.1)
    release(aws)
    assert (run(backend, script())[0].attempt, len(jobs)) == (1, 1)


def test_a_failure_is_final_in_its_execution_and_only_it_runs_again_in_the_next(aws, backend, script, jobs):
    failure = Outcome(status="Failed", fields={"FailureReason": "AlgorithmError: ExitCode 3\nthe cause"})
    aws.sagemaker.play = lambda job: failure if job["TrainingJobName"].startswith("bad") else Outcome()
    trainings, same_execution = [script(name="good"), script(name="bad")], Run("scope")
    for _ in range(2):
        with pytest.raises(JobFailed, match=r"bad .* exited with status 3.*the cause"):
            Supervisor(backend(), same_execution).run_all(trainings)
    release(aws)
    assert [result.attempt for result in run(backend, *trainings)] == [1, 2]
    assert len(jobs) == 3


def test_a_cancelled_job_fails_its_waiter_and_runs_again_in_the_next_execution(aws, backend, script, jobs):
    hold(aws)
    waiter, canceller = execution(backend), execution(backend)
    handle = waiter.start(script())
    canceller.cancel([canceller.adopt(handle)])
    assert jobs[handle.job_id]["TrainingJobStatus"] in ("Stopping", "Stopped")
    with pytest.raises(JobFailed, match="was cancelled"):
        waiter.run_all([script()])
    release(aws)
    assert (run(backend, script())[0].attempt, len(jobs)) == (2, 2)


def test_a_job_is_stopped_while_python_exits(aws, backend, script, jobs, monkeypatch):
    hold(aws)
    supervisor = execution(backend)
    handle = supervisor.start(script())
    record_jobs(backend().files, ["exiting"], [supervisor.adopt(handle).attempt])
    with monkeypatch.context() as exiting:
        exiting.setattr("concurrent.futures.thread._shutdown", True)
        stop_run(backend(), Run("exiting"), "exiting")
    assert jobs[handle.job_id]["TrainingJobStatus"] in ("Stopping", "Stopped")


def test_a_cancel_that_comes_too_late_keeps_the_result(backend, script):
    handle = execution(backend).start(script())
    run(backend, script())
    late = execution(backend)
    late.cancel([late.adopt(handle)])
    assert run(backend, script())[0].attempt == 1


def test_an_attempt_cancelled_before_submission_never_starts(backend, script, jobs):
    (job,) = execution(backend).attach([script()])
    assert backend().poll([job.attempt]) == [None]
    backend().cancel([job.attempt])
    backend().submit([job.submission])
    assert (backend().poll([job.attempt])[0].state, jobs) == (JobState.CANCELLED, {})


def test_a_cancel_that_arrives_while_create_is_on_its_way_still_stops_the_job(aws, backend, script, jobs):
    hold(aws)
    submitter = backend()
    (job,) = execution(backend).attach([script()])

    def cancel_and_die(**_):
        canceller = backend()
        canceller.aws.patience.clock.nap = sys.exit
        with suppress(SystemExit):
            canceller.cancel([job.attempt])

    submitter.aws.client("sagemaker").meta.events.register(
        "before-send.sagemaker.CreateTrainingJob", cancel_and_die
    )
    submitter.submit([job.submission])
    eventually(lambda: [record["TrainingJobStatus"] for record in jobs.values()] == ["Stopped"])


def test_changed_source_data_or_image_is_never_passed_off_as_the_new_result(aws, backend, script, jobs):
    data = {"rows": aws.put("rows.csv", b"old")}
    run(backend, script("old = 1", data=data))
    with pytest.raises(StaleResult, match=r"fit.py changed.*new key"):
        run(backend, script("new = 1", data=data))
    with pytest.raises(StaleResult, match="image changed"):
        run(aws.block(image="other:2").backend, script("old = 1", data=data))
    aws.put("rows.csv", b"new")
    with pytest.raises(StaleResult, match="'rows' changed"):
        run(backend, script("old = 1", data=data))
    with pytest.raises(InvalidInput, match="under another output_uri"):
        run(aws.block(output_uri=f"s3://{aws.bucket}/moved").backend, script("old = 1", data=data))
    assert len(jobs) == 1


def test_someone_elses_job_of_the_same_name_is_neither_adopted_nor_stopped(aws, backend, script, jobs):
    hold(aws)
    handle = execution(backend).start(script())
    jobs[handle.job_id].update(Tags=[], CreationTime=time.time() - 3600)
    with pytest.raises(InvalidInput, match="is not this one"):
        run(backend, script())
    with pytest.raises(InvalidInput, match="is not this one"):
        backend().cancel([handle.attempt])
    assert jobs[handle.job_id]["TrainingJobStatus"] == "InProgress"


def test_a_plan_and_a_refusal_write_nothing(aws, backend, script, tmp_path):
    (tmp_path / "rows.csv").write_text("rows")
    assert '"TrainingJobName": "train-' in execution(backend).plan(script().on(tmp_path / "rows.csv"))
    with pytest.raises(InvalidInput, match="finds nothing at"):
        run(backend, script(), script(name="other").on(f"s3://{aws.bucket}/absent"))
    with pytest.raises(InvalidInput, match=r"is a Job.*Training"):
        run(backend, Job(name="prep", command=["true"]))
    assert aws.keys() == []


@pytest.mark.parametrize(
    ("ending", "retry"),
    [
        (Outcome(status="Failed", fields={"FailureReason": "InternalServerError: We met an error."}), {}),
        (Outcome(status="Stopped", fields={"SecondaryStatus": "MaxRuntimeExceeded"}), {"time_limits": 1}),
    ],
)
def test_a_lost_node_or_a_time_limit_earns_an_attempt_with_the_same_checkpoints(
    aws, backend, script, jobs, ending, retry
):
    aws.sagemaker.play = lambda job: ending if job["TrainingJobName"].endswith("-1") else Outcome()
    assert run(backend, script(retry=retry))[0].attempt == 2
    first, second = jobs.values()
    assert first["CheckpointConfig"] == second["CheckpointConfig"]


def test_running_out_of_memory_moves_to_a_larger_instance(aws, backend, script, jobs):
    reason = {"FailureReason": "ClientError: Please use an instance type with more memory."}
    aws.sagemaker.play = lambda job: Outcome(status="Failed", fields=reason) if len(jobs) == 1 else Outcome()
    run(backend, script(resources={"memory": "16G"}, retry={"memory_factor": 2}))
    assert [job["ResourceConfig"]["InstanceType"] for job in jobs.values()] == [
        "ml.m5.xlarge",
        "ml.m5.2xlarge",
    ]


def test_a_quota_of_zero_is_named_at_once_and_one_in_use_is_waited_for(aws, backend, script, jobs, caplog):
    aws.sagemaker.quota = 0
    with pytest.raises(InvalidInput, match=r"(?s)'ml.m5.xlarge for training job usage' is 0.*Service Quotas"):
        run(backend, script())
    assert aws.calls.count("CreateTrainingJob") == 1

    aws.sagemaker.quota = 1
    aws.sagemaker.play = lambda job: Outcome() if "quota that is in use" in caplog.text else None
    execution(backend).start(script(name="ahead"))
    assert (run(backend, script())[0].state, len(jobs)) == (JobState.COMPLETED, 2)


def test_a_log_that_may_not_be_read_is_mentioned_and_does_not_end_the_wait(aws, backend, script, caplog):
    caplog.set_level("INFO")
    aws.refuse("DescribeLogStreams", "AccessDeniedException", times=100)
    assert run(backend, script())[0].state is JobState.COMPLETED
    assert caplog.text.count("AWS refused to find the log") == 1
