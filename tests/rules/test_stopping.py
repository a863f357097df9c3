"""Finding and stopping a run's jobs from its record alone."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import pytest

from prefect_training import Job, JobState, TrainingError, WaitTimedOut
from prefect_training.jobs.run import Run
from prefect_training.jobs.stopping import living_jobs, record_jobs, stop
from prefect_training.jobs.supervisor import Supervisor
from tests.support.memory import DAY, HOUR, Course, Killed, Site


@dataclass
class RecordedRun(Run):
    id: str = ""

    def attend(self, files, attempts):
        record_jobs(files, [self.id], attempts)


def start(site, run_id, *names, timeout=60):
    jobs = [Job(name=name, command=["fit"]) for name in names]
    with suppress(WaitTimedOut):
        run = RecordedRun("shared key", clock=site.clock, id=run_id)
        Supervisor(site.backend(), run).run_all(jobs, timeout=timeout)


def cancel_run(site, run_id):
    alive = living_jobs(site.backend(), run_id)
    stop(site.backend(), site.run(), alive, "the jobs")
    return sorted(attempt.name for attempt in alive)


@pytest.fixture
def site():
    return Site(lambda submission: Course(0 if submission.work.name == "short" else 7 * DAY), 1)


def test_a_run_has_the_jobs_that_it_started_or_attached_to_and_no_others_of_its_key(site):
    start(site, "theirs", "joint", "apart")
    start(site, "ours", "short", "own")
    start(site, "ours", "joint")
    assert (cancel_run(site, "ours"), cancel_run(site, "ours")) == (["joint", "own"], [])
    assert [job.submission.work.name for job in site.alive] == ["apart"]


def test_a_job_that_another_run_has_started_again_is_spared(site):
    start(site, "ours", "fit")
    cancel_run(site, "ours")
    start(site, "theirs", "fit")
    assert (cancel_run(site, "ours"), len(site.alive)) == ([], 1)
    start(site, "ours", "fit")
    assert (cancel_run(site, "ours"), site.alive) == (["fit"], [])


def test_a_job_is_followed_through_its_retries():
    site = Site(lambda submission: Course(HOUR, ending=JobState.PREEMPTED), 600)
    start(site, "ours", "fit", timeout=2.5 * HOUR)
    assert (len(site.started), cancel_run(site, "ours"), site.alive) == (3, ["fit"], [])


def test_wherever_a_run_is_killed_its_record_has_every_job():
    for fatal in count():
        site, calls = Site(lambda submission: Course(DAY)), count()
        site.kill_the_run(lambda: next(calls) == fatal)  # noqa: B023
        with suppress(Killed):
            start(site, "ours", "one", "two")
            break
        cancel_run(site, "ours")
        assert site.alive == []
    assert fatal > 10


def test_a_site_that_stays_down_is_an_error_and_a_short_outage_is_not(site):
    start(site, "ours", "fit")
    alive, now = living_jobs(site.backend(), "ours"), site.clock.elapsed
    site.be_down(now, now + 15)
    with pytest.raises(TrainingError, match="Could not cancel fit"):
        stop(site.backend(), site.run(), alive, "fit")
    stop(site.backend(), site.run(), alive, "fit")
    assert site.alive == []
