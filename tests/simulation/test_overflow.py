"""A slice of the schedules of `bench/faults.py --paid`, and proof that they can fail."""

from collections import Counter

import pytest

from prefect_training import JobState
from prefect_training.jobs.routing import Routed
from prefect_training.jobs.spending import Purse, Spending
from prefect_training.jobs.supervisor import Supervisor
from tests.simulation.overflow import PaidWorld
from tests.simulation.world import simulating

SEEDS = range(120)


def test_no_trial_runs_twice_no_cap_is_passed_and_no_paid_job_is_left():
    with simulating():
        worlds = [PaidWorld(seed).play() for seed in SEEDS]
    assert {world.replay: world.violation for world in worlds if world.violation} == {}
    struck = sum((world.struck for world in worlds), Counter())
    assert set(struck) >= {
        "job on the overflow",
        "withdrawal that came too late",
        "search that ended at its cap",
        "warm pool taken over",
        "warm pool released",
    }


def forgets_what_is_reserved(purse, amount):
    return purse.may_get(amount)


def bills_nothing(spending, number, cost, settle=Spending.settle):
    settle(spending, number, 0)


def keeps_the_overflow_warm(routed):
    return routed.first.release()


def moves_without_withdrawing(supervisor, job, to):
    job.withdrawal = type("Wish", (), {"to": to})
    supervisor._attempts.advance({job: (JobState.CANCELLED,)})
    return True


@pytest.mark.parametrize(
    ("owner", "method", "bug", "kind"),
    [
        (Purse, "has", forgets_what_is_reserved, "overspent"),
        (Spending, "settle", bills_nothing, "overspent"),
        (Routed, "release", keeps_the_overflow_warm, "orphaned"),
        (Supervisor, "withdraw", moves_without_withdrawing, "doubled"),
    ],
)
def test_a_bug_that_is_put_in_on_purpose_is_caught(monkeypatch, owner, method, bug, kind):
    monkeypatch.setattr(owner, method, bug)
    with simulating():
        violations = (PaidWorld(seed).play().violation for seed in SEEDS)
        assert any(found and found.kind == kind for found in violations)
