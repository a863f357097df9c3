"""What every back end that runs `Job`s must do. Subclass `JobContract` and give it a `backend` fixture: a
function that returns a new back end for the same work folder each time, as separate runs would have."""

import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefect_training import InvalidInput, Job, JobFailed, JobState, StaleResult, Training, WaitTimedOut
from prefect_training.jobs.run import Run
from prefect_training.jobs.stopping import record_jobs, stop_run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.training.result import TrainingResult
from tests.support.processes import eventually

AWKWARD = "a b 'c' \"d\" $HOME `id` %j |;&\nnew line \\ é€"


class Counter:
    """Makes jobs that leave a line each time they really run."""

    def __init__(self, folder):
        self.folder = folder

    def job(self, then="true", name="counted", **fields):
        command = ["sh", "-c", f'echo ran >>"$0/$1.runs"; cd "$0"; {then}', self.folder, name]
        return Job(name=name, command=command, **fields)

    def waiting_job(self, **fields):
        """Runs until `release` is called."""
        return self.job("until [ -e go ]; do sleep 0.1; done", **fields)

    def failing_job(self, **fields):
        """Prints "the cause" and exits with status 3, until `mend` is called."""
        return self.job("echo the cause; test -e fixed || exit 3", **fields)

    def mend(self):
        (self.folder / "fixed").touch()

    def release(self):
        (self.folder / "go").touch()

    def runs(self, name="counted"):
        file = self.folder / f"{name}.runs"
        return len(file.read_text().splitlines()) if file.exists() else 0


@pytest.fixture
def counter(tmp_path):
    counter = Counter(tmp_path)
    yield counter
    counter.release()


def execution(backend, scope="scope"):
    """A new execution in a scope, as after a crash or a click on Retry."""
    return Supervisor(backend(), Run(scope))


def run(backend, *works, scope="scope", **options):
    return [job.result for job in execution(backend, scope).run_all(works, **options)]


class OnceContract:
    """What holds whatever a job's program is."""

    def test_a_rerun_finds_the_finished_job_and_a_new_scope_does_not(self, backend, counter):
        first, again = run(backend, counter.job()), run(backend, counter.job())
        assert (first[0].state, first[0].exit_code) == (JobState.COMPLETED, 0)
        assert (again[0].job_id, counter.runs()) == (first[0].job_id, 1)
        run(backend, counter.job(), scope="tomorrow")
        assert counter.runs() == 2

    def test_racing_executions_and_equal_descriptions_share_one_job(self, backend, counter):
        with ThreadPoolExecutor() as pool:
            races = list(pool.map(lambda _: run(backend, counter.job(), counter.job()), range(4)))
        assert len({result.job_id for results in races for result in results}) == 1
        assert counter.runs() == 1

    def test_a_wait_that_times_out_leaves_the_job_for_the_next_execution(self, backend, counter):
        with pytest.raises(WaitTimedOut):
            run(backend, counter.waiting_job(), timeout=0.5)
        eventually(counter.runs)
        counter.release()
        assert run(backend, counter.waiting_job())[0].attempt == 1
        assert counter.runs() == 1

    def test_a_failure_is_final_in_its_execution_and_only_it_runs_again_in_the_next(self, backend, counter):
        jobs = [counter.job(name="good"), counter.failing_job(name="bad")]
        same_execution = Run("scope")
        for _ in range(2):
            with pytest.raises(JobFailed, match=r"(?s)bad .* exited with status 3.*the cause") as failure:
                Supervisor(backend(), same_execution).run_all(jobs)
        assert [result.exit_code for result in failure.value.results] == [0, 3]
        assert counter.runs("bad") == 1
        counter.mend()
        assert [result.attempt for result in run(backend, *jobs)] == [1, 2]
        assert (counter.runs("good"), counter.runs("bad")) == (1, 2)

    def test_a_cancelled_job_fails_its_waiter_and_runs_again_in_the_next_execution(self, backend, counter):
        waiter, canceller = execution(backend), execution(backend)
        handle = waiter.start(counter.waiting_job())
        eventually(counter.runs)
        canceller.cancel([canceller.adopt(handle)])
        for supervisor in (waiter, Supervisor(backend(), waiter.run)):
            with pytest.raises(JobFailed, match="was cancelled"):
                supervisor.run_all([counter.waiting_job()])
        counter.release()
        assert run(backend, counter.waiting_job())[0].attempt == 2
        assert counter.runs() == 2

    def test_a_job_is_stopped_while_python_exits(self, backend, counter, monkeypatch):
        supervisor = execution(backend)
        attempt = supervisor.adopt(supervisor.start(counter.waiting_job())).attempt
        record_jobs(backend().files, ["exiting"], [attempt])
        eventually(counter.runs)
        with monkeypatch.context() as exiting:
            exiting.setattr("concurrent.futures.thread._shutdown", True)
            assert stop_run(backend(), Run("exiting"), "exiting") == [attempt.job_name]
        eventually(lambda: backend().poll([attempt])[0].state is JobState.CANCELLED)

    def test_a_cancel_that_comes_too_late_keeps_the_result(self, backend, counter):
        handle = execution(backend).start(counter.job())
        run(backend, counter.job())
        late = execution(backend)
        late.cancel([late.adopt(handle)])
        assert run(backend, counter.job())[0].attempt == 1

    def test_an_attempt_cancelled_before_submission_never_starts(self, backend, counter):
        (job,) = execution(backend).attach([counter.job()])
        assert backend().poll([job.attempt]) == [None]
        backend().cancel([job.attempt])
        backend().submit([job.submission])
        eventually(lambda: backend().poll([job.attempt])[0].state is JobState.CANCELLED)
        run(backend, counter.job(name="later"))
        assert counter.runs() == 0


class JobContract(OnceContract):
    def test_an_attempt_is_either_withdrawn_or_run(self, backend, counter):
        supervisor = execution(backend)
        jobs = supervisor.attach([counter.job(name=name) for name in ("early", "racing", "late")])
        early, racing, late = (job.attempt for job in jobs)
        assert backend().withdraw(early)
        backend().submit([job.submission for job in jobs])
        is_withdrawn = backend().withdraw(racing)
        eventually(lambda: counter.runs("late"))
        assert [backend().withdraw(at) for at in (early, racing, late)] == [True, is_withdrawn, False]
        supervisor.repeat(supervisor.refresh)
        assert [counter.runs(job.work.name) for job in jobs] == [0, not is_withdrawn, 1]
        assert [job.result.state is JobState.COMPLETED for job in jobs] == [False, not is_withdrawn, True]
        billed = [backend().billed_seconds(job.attempt, job.status) for job in jobs]
        ran_for = jobs[2].result.seconds
        assert (billed[0], billed[2]) == (0, math.inf if ran_for is None else ran_for)

    def test_changed_source_is_never_passed_off_as_the_new_result(self, backend, counter, tmp_path, caplog):
        source = tmp_path / "code"
        source.mkdir()
        (source / "part.py").write_text("old")
        job = counter.waiting_job(source=source)
        execution(backend).start(job)
        (source / "part.py").write_text("new")
        with pytest.raises(WaitTimedOut):
            run(backend, job, timeout=0.1)
        assert "still under way with its old source" in caplog.text
        counter.release()
        (source / "part.py").write_text("old")
        run(backend, job)
        (source / "part.py").write_text("new")
        with pytest.raises(StaleResult, match=r"part.py changed.*new key"):
            run(backend, job)
        assert counter.runs() == 1

    def test_users_text_arrives_unchanged(self, backend, tmp_path):
        source = tmp_path / "my $code 100%"
        source.mkdir()
        (source / "echo.py").write_text(
            "import json, os, sys\n"
            "with open(os.environ['PREFECT_TRAINING_OUTPUT_DIR'] + '/seen.json', 'w') as file:\n"
            "    json.dump([sys.argv[1:], os.environ['VALUE']], file)\n"
        )
        command = [sys.executable, "echo.py", AWKWARD, ""]
        (result,) = run(backend, Job(name=AWKWARD, command=command, env={"VALUE": AWKWARD}, source=source))
        backend().files.fetch(result.output, tmp_path / "fetched")
        assert json.loads((tmp_path / "fetched/seen.json").read_text()) == [[AWKWARD, ""], AWKWARD]
        assert result.name == AWKWARD

    def test_secrets_stay_out_of_plans_logs_and_errors(self, backend, caplog):
        job = Job(
            name="leaky", command=["sh", "-c", "echo got $HUB_TOKEN; exit 1"], env={"HUB_TOKEN": "s3cr3t'x"}
        )
        caplog.set_level("INFO")
        with pytest.raises(JobFailed, match=r"got \*\*\*") as failure:
            run(backend, job)
        assert "s3cr3t" not in str(failure.value) + caplog.text + execution(backend).plan(job)

    def test_a_plan_and_a_refusal_write_nothing(self, backend, counter, tmp_path):
        assert "echo ran" in execution(backend).plan(counter.job())
        with pytest.raises(InvalidInput, match="finds nothing at"):
            run(backend, counter.job(), counter.job(name="other", inputs={"data": tmp_path / "absent"}))
        assert backend().files.names(f"{backend().files.root}/jobs") == []

    def test_a_training_follows_script_mode(self, backend, tmp_path):
        (tmp_path / "code").mkdir()
        (tmp_path / "data").mkdir()
        (tmp_path / "data/a.txt").write_text("rows")
        (tmp_path / "code/fit.py").write_text(
            "import json, os, sys\n"
            "from prefect_training import world\n"
            "given = json.loads(os.environ['SM_HPS'])\n"
            "rows = open(os.environ['SM_CHANNEL_TRAINING'] + '/a.txt').read()\n"
            "with open(os.environ['SM_MODEL_DIR'] + '/seen.json', 'w') as file:\n"
            "    json.dump([sys.argv[1:], given, rows, world.detect().size], file)\n"
            "print('loss=2'); print('loss=1e-3', end='')\n"
        )
        given = {"batch-size": 8, "note": AWKWARD, "version": "1.10"}
        training = Training(
            script=tmp_path / "code/fit.py", hyperparameters=given, metrics={"loss": r"loss=(\S+)"}
        )
        supervisor = execution(backend)
        (job,) = supervisor.run_all([training.on(tmp_path / "data")])
        result = TrainingResult.of(job, supervisor.backend)
        assert result.history == {"loss": [2, 0.001]}
        backend().fetch_model(result.model, tmp_path / "model")
        flags = ["--batch-size", "8", "--note", AWKWARD, "--version", "1.10"]
        assert json.loads((tmp_path / "model/seen.json").read_text()) == [flags, given, "rows", 1]
