"""The work of following jobs grows no faster than their number."""

from prefect_training import Job
from prefect_training.jobs.supervisor import Supervisor
from tests.support.memory import Course, Site


def test_many_jobs_are_looked_at_less_often_and_the_last_few_briskly():
    site = Site(lambda given: Course(50 if given.work.name == "last" else 30), poll_interval=0.1)
    polls = []
    site.fault = lambda verb: verb == "poll" and polls.append(site.clock.elapsed)
    jobs = [Job(name=name, command=["fit"]) for name in (*map(str, range(2000)), "last")]
    Supervisor(site.backend(), site.run()).run_all(jobs)
    assert len({at for at in polls if at < 30}) == 15
    assert site.clock.elapsed < 50.3
