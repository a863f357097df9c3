"""The real automations, against runs whose states the tests set as a worker would."""

from functools import partial

import pytest
from prefect.states import AwaitingRetry, Cancelled, Cancelling, Crashed, Failed, Pending, Running

from prefect_training.deployments import clean_up
from prefect_training.deployments.automations import TAG
from prefect_training.tasks.watch import SHUTDOWN_MESSAGE
from tests.deployments.lab import RETRIES

pytestmark = pytest.mark.xdist_group("deployments")


@pytest.fixture
def new_run(lab):
    def new_run(tag=TAG):
        lab.client.create_deployment(lab.client.create_flow_from_name("unserved"), tag, tags=[tag])
        return lab.run(f"unserved/{tag}")

    return new_run


@pytest.fixture
def settle(new_run):
    """Events are handled in order, so once a later crash has been retried, earlier ones have been seen."""

    def settle():
        run = new_run()
        go_through(run, Running(), Crashed())
        run.reaches("AwaitingRetry")

    return settle


def go_through(run, *states):
    for state in (Pending(), *states):
        run.set(state)


def test_a_run_that_keeps_crashing_is_retried_a_bounded_number_of_times(new_run, settle):
    run = new_run()
    for _ in range(RETRIES):
        go_through(run, Running(), Crashed())
        run.reaches("AwaitingRetry")
    go_through(run, Running(), Crashed())
    settle()
    assert (run.read().state_name, run.read().run_count) == ("Crashed", RETRIES + 1)


def test_a_retry_that_cannot_even_start_is_not_retried(new_run, settle):
    run = new_run()
    go_through(run, Running(), Crashed())
    run.reaches("AwaitingRetry")
    go_through(run, Crashed())
    settle()
    assert (run.read().state_name, run.read().run_count) == ("Crashed", 1)


def test_a_retry_is_repeated_if_the_server_acts_twice_on_one_silence(new_run, settle):
    run, silent = new_run(), partial(Crashed, message="No heartbeat for 10m. Its jobs were left running.")
    for _ in range(RETRIES):
        go_through(run, Running(), silent())
        run.reaches("AwaitingRetry")
        run.set(silent())
        run.reaches("AwaitingRetry")
    go_through(run, Running(), silent())
    settle()
    assert (run.read().state_name, run.states().count("AwaitingRetry")) == ("Crashed", 2 * RETRIES)


def test_a_run_that_a_busy_server_kept_from_starting_is_retried(new_run, settle):
    refusal = (
        "Failed to submit flow run to infrastructure: PrefectHTTPStatusError: Server error '{}' "
        "for url 'http://127.0.0.1:4200/api/flow_runs/fa5214c6-80cd-42dd-9c3f-8b1e1256762b/labels'"
    )
    run = new_run()
    for _ in range(2):
        go_through(run, Crashed(message=refusal.format("503 Service Unavailable")))
        run.reaches("AwaitingRetry")
    go_through(run, Crashed(message=refusal.format("500 Internal Server Error")))
    settle()
    assert (run.read().state_name, run.states().count("AwaitingRetry")) == ("Crashed", 2)


def test_deploy_can_raise_the_number_of_retries(lab, new_run):
    lab.command("deploy", "--retries", RETRIES + 1)
    try:
        run = new_run()
        for _ in range(RETRIES + 1):
            go_through(run, Running(), Crashed())
            run.reaches("AwaitingRetry")
    finally:
        lab.command("deploy", "--retries", RETRIES)


def test_changing_the_retries_forgets_no_run_under_way(lab, new_run):
    early, on_its_last_go = new_run(), new_run()
    go_through(early, Running())
    for _ in range(RETRIES):
        go_through(on_its_last_go, Running(), Crashed())
        on_its_last_go.reaches("AwaitingRetry")
    go_through(on_its_last_go, Running())
    lab.command("deploy", "--retries", RETRIES + 1)
    try:
        for run in (early, on_its_last_go):
            run.set(Crashed())
            run.reaches("AwaitingRetry")
    finally:
        lab.command("deploy", "--retries", RETRIES)


@pytest.mark.parametrize(
    ("states", "stops"),
    [
        ([Cancelling()], True),
        ([Crashed()], True),
        ([Cancelled(message=SHUTDOWN_MESSAGE)], False),
        ([Cancelled(), AwaitingRetry()], False),
    ],
)
def test_the_clean_up_spares_a_run_that_was_restarted_or_retried(states, stops, lab, new_run, monkeypatch):
    run, asked = new_run("theirs"), []
    go_through(run, Running(), *states)
    monkeypatch.setattr(clean_up, "cancel_run", asked.append)
    with lab.connected():
        clean_up.clean_up(run.id)
    assert asked == [run.id] * stops


def test_failures_cancels_and_other_peoples_runs_are_left_alone(new_run, settle):
    endings = {new_run(): Failed(), new_run(): Cancelled(), new_run("theirs"): Crashed()}
    for run, ending in endings.items():
        go_through(run, Running(), ending)
    settle()
    assert [run.read().state_name for run in endings] == ["Failed", "Cancelled", "Crashed"]
