"""The supervisor, with real local jobs."""

import sys
from pathlib import Path

import pytest

from prefect_training import (
    InvalidInput,
    Job,
    JobState,
    RetryPolicy,
    StaleResult,
    TrainingError,
)
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.local.backend import LocalBackend
from tests.support.contract import execution, run
from tests.support.processes import eventually


@pytest.fixture
def backend(tmp_path):
    return lambda: LocalBackend(str(tmp_path / "work"))


def test_a_refused_request_is_planned_afresh_once_the_block_is_mended(counter, tmp_path):
    class Refusing(LocalBackend):
        def submit(self, submissions, max_parallel=None):
            self.files.publish({submissions[0].attempt.path("sh"): b"exit 1"})
            raise InvalidInput("no such partition")

    same = Run("scope")
    with pytest.raises(InvalidInput):
        Supervisor(Refusing(str(tmp_path / "work")), same).run_all([counter.job()])
    Supervisor(LocalBackend(str(tmp_path / "work")), same).run_all([counter.job()])
    assert counter.runs() == 1


@pytest.mark.parametrize(("error", "state"), [(KeyboardInterrupt, "cancelled"), (SystemExit, "running")])
def test_only_a_persons_wish_stops_the_job(error, state, backend, counter, caplog):
    supervisor = execution(backend)
    handle = supervisor.start(counter.waiting_job())
    eventually(counter.runs)
    with pytest.raises(error), supervisor.guard():
        raise error
    assert backend().poll([handle.attempt])[0].state == state
    assert ("prefect-training jobs cancel" in caplog.text) == (state == "running")


class TestChangesSince:
    @pytest.fixture
    def code(self, tmp_path):
        (tmp_path / "code").mkdir()
        (tmp_path / "code/run.sh").write_text("echo old")
        return tmp_path / "code"

    def test_a_job_that_never_started_runs_the_new_source(self, backend, code):
        job = Job(name="j", command=["sh", "run.sh"], source=code)
        execution(backend).attach([job])
        (code / "run.sh").write_text("echo new")
        assert Path(run(backend, job)[0].log).read_text() == "new\n"

    def test_an_added_file_or_reuse_changed_gives_a_warning(self, backend, counter, code, caplog):
        run(backend, counter.job(source=code))
        (code / "notes.txt").touch()
        assert run(backend, counter.job(source=code))[0].changed_since == "notes.txt was added"
        (code / "run.sh").write_text("echo new")
        run(backend, counter.job(source=code, retry=RetryPolicy(reuse_changed=True)))
        assert "is reused, though since then run.sh changed" in caplog.text
        assert counter.runs() == 1

    def test_changed_data_is_refused(self, backend, counter, code):
        run(backend, counter.job(inputs={"rows": code}))
        (code / "more.csv").touch()
        with pytest.raises(StaleResult, match="the data 'rows' changed"):
            run(backend, counter.job(inputs={"rows": code}))


@pytest.mark.parametrize(
    ("content", "words"), [("", "is damaged"), ('{"format": 2}', "newer prefect-training")]
)
def test_an_unreadable_record_starts_nothing(content, words, backend, counter):
    log = run(backend, counter.job())[0].log
    Path(log).with_suffix(".attempt.json").write_text(content)
    with pytest.raises(TrainingError, match=words):
        run(backend, counter.job())
    assert counter.runs() == 1


def test_a_flood_of_output_is_passed_on_at_a_bounded_rate(backend, caplog):
    caplog.set_level("INFO")
    run(backend, Job(name="flood", command=["seq", "200000"]))
    assert "\n200000" in caplog.text
    assert "lines are only in" in caplog.text
    assert len(caplog.text.splitlines()) < 1000


def test_ctrl_c_stops_the_job_though_the_log_is_a_broken_pipe(backend, counter, monkeypatch):
    supervisor = execution(backend)
    handle = supervisor.start(counter.waiting_job())
    monkeypatch.setattr(supervisor.run.log, "warning", sys.exit)
    with pytest.raises(KeyboardInterrupt), supervisor.guard():
        raise KeyboardInterrupt
    assert backend().poll([handle.attempt])[0].state is JobState.CANCELLED


def test_jobs_in_different_folders_are_never_taken_for_one(backend, tmp_path):
    here, there = (Job(name="prep", command=["true"], base_dir=at) for at in (tmp_path, tmp_path.parent))
    with pytest.raises(InvalidInput, match="differ only in base_dir"):
        run(backend, here, there)
    run(backend, here)
    with pytest.raises(StaleResult, match="the working folder changed"):
        run(backend, there)


def test_our_own_folders_inside_the_data_do_not_change_it(backend, tmp_path):
    job = Job(name="reader", command=["true"], inputs={"all": tmp_path})
    assert run(backend, job) == run(backend, job)
