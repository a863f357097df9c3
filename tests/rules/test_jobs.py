"""Retries, chains, outages and crashes, over days."""

import pickle
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from prefect_training import Job, JobFailed, JobState, TransientError, WaitTimedOut
from prefect_training.jobs.supervisor import Supervisor
from tests.support.memory import DAY, HOUR, Course, Killed, Site


def job(name="fit", **fields):
    return Job(name=name, command=["fit"], **fields)


def ending_as(*endings, seconds=HOUR):
    """Each attempt ends as listed, and those beyond the list as the last."""
    return Site(
        lambda given: Course(seconds, ending=endings[min(given.attempt.number, len(endings)) - 1]), 600
    )


def run(site, *jobs, **options):
    return [job.result for job in Supervisor(site.backend(), site.run()).run_all(jobs, **options)]


@pytest.mark.parametrize(
    ("state", "retry", "runs"),
    [
        (JobState.FAILED, {}, 1),
        (JobState.CANCELLED, {}, 1),
        (JobState.NODE_FAILED, {}, 4),
        (JobState.PREEMPTED, {"interruptions": 1}, 2),
        (JobState.TIMED_OUT, {}, 1),
        (JobState.TIMED_OUT, {"time_limits": 2}, 3),
        (JobState.OUT_OF_MEMORY, {}, 1),
        (JobState.LOST, {}, 1),
        (JobState.LOST, {"lost": 1}, 2),
    ],
)
def test_retry_goes_by_cause(state, retry, runs):
    with pytest.raises(JobFailed) as failure:
        run(site := ending_as(state), job(retry=retry))
    assert (failure.value.result.state, failure.value.result.attempt, len(site.started)) == (
        state,
        runs,
        runs,
    )


def test_out_of_memory_is_retried_with_more():
    with pytest.raises(
        JobFailed, match=r"ran out of memory .*\(asked for 16G\).\nRaise resources.memory"
    ) as e:
        run(ending_as(JobState.OUT_OF_MEMORY), job(resources={"memory": "4G"}, retry={"memory_factor": 2}))
    assert str(pickle.loads(pickle.dumps(e.value))) == str(e.value)


def test_a_chain_runs_for_a_week_and_a_preemption_costs_it_no_link():
    endings = [*[JobState.TIMED_OUT] * 3, JobState.PREEMPTED, *[JobState.TIMED_OUT] * 2, JobState.COMPLETED]
    (result,) = run(site := ending_as(*endings, seconds=DAY), job(retry={"time_limits": 5}))
    assert result.attempt == 7
    assert 7 * DAY <= site.clock.elapsed < 7 * DAY + 2 * HOUR


def test_a_crash_does_not_renew_the_retries():
    site = ending_as(JobState.NODE_FAILED)
    site.kill_the_run(lambda: len(site.started) == 3)
    with pytest.raises(Killed):
        run(site, job())
    with pytest.raises(JobFailed):
        run(site, job())
    assert len(site.started) == 4


def test_an_outage_of_days_is_ridden_out_and_told_once(caplog):
    site = ending_as(JobState.COMPLETED)
    site.be_down(60, 3 * DAY)
    assert run(site, job())[0].attempt == 1
    assert caplog.text.count("The site is down. Still trying") == 1
    assert site.clock.elapsed <= 3 * DAY + site.poll_interval


def test_a_wait_ends_at_its_timeout_even_in_an_outage():
    site = ending_as(JobState.COMPLETED, seconds=DAY)
    site.be_down(60, 3 * DAY)
    with pytest.raises(WaitTimedOut):
        run(site, job(), timeout=HOUR + 1)
    assert (site.clock.elapsed, len(site.alive)) == (HOUR + 1, 1)


@pytest.mark.parametrize("error", [Killed, TransientError])
def test_a_crash_or_lost_reply_at_any_call_doubles_nothing(error):
    jobs = [job("a"), job("b")]
    for fateful in count():
        site, calls = ending_as(JobState.PREEMPTED, JobState.COMPLETED, seconds=900), count()

        def fault(verb, calls=calls, fateful=fateful):
            if next(calls) == fateful:
                raise error("No reply.")

        site.fault = fault
        with suppress(error):
            run(site, *jobs)
        if next(calls) <= fateful:
            break
        assert [(result.state, result.attempt) for result in run(site, *jobs)] == [("completed", 2)] * 2
        assert Counter(job.submission.work.name for job in site.started) == {"a": 2, "b": 2}
    assert fateful > 50
