"""One search on a free cluster and a paid cloud, under a cap."""

import logging
import random
from contextlib import suppress

import pytest

from prefect_training import InvalidInput, JobState, Training, Tuning
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.records import Elsewhere
from prefect_training.jobs.routing import Overflow, Routed
from prefect_training.jobs.spending import Purse, Spending
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tuning.ledger import Ledger
from prefect_training.tuning.study import Study
from tests.support.memory import DAY, HOUR, Course, Killed, Site

# With its minute to stop, a job can cost 4.
LIMIT = {"time_limit": "119m"}
PRICE = 2.0


def learning(submission, queued_for=0):
    x = submission.work.hyperparameters.get("x", 0)
    return Course(HOUR, [f"loss={x + 1 / step}" for step in range(1, 10)], queued_for=queued_for)


class Lab:
    """A cluster on which each job waits so long, and a cloud on which none does."""

    def __init__(self, queue=lambda: DAY, cluster_price=0, cloud_price=PRICE):
        self.cluster = Site(lambda submission: learning(submission, queue()), poll_interval=300)
        self.cloud = Site(learning, poll_interval=300, clock=self.cluster.clock)
        self.prices = {self.cluster: cluster_price, self.cloud: cloud_price}
        self.prepared = []

    def backend(self, site):
        backend = site.backend()
        backend.name, backend.price_per_hour = "cloud" if site is self.cloud else "cluster", self.prices[site]
        return backend

    def search(self, overflow=True, **fields):
        cloud = Elsewhere(name="cloud", label="Cloud", place="cloud", block="{}")
        given = Overflow(
            self.backend(self.cloud), cloud, prepared=lambda work: self.prepared.append(work) or work
        )
        backend = Routed(
            self.backend(self.cluster), lambda _: self.backend(self.cloud), given if overflow else None
        )
        defaults = {
            "training": Training(command="fit", resources=LIMIT),
            "strategy": "random",
            "max_parallel": 3,
        }
        space = {"x": {"low": 0.0, "high": 10.0}}
        tuning = Tuning(space=space, objective="loss", direction="minimize", seed=1, **defaults | fields)
        return Study(tuning, backend, self.cluster.run("key")).drive(lambda result: None)

    @property
    def ran(self):
        return sorted(job.submission.work.name for site in self.prices for job in site.started)

    @property
    def bill(self):
        now = self.cluster.clock.seconds()
        return sum(
            (price or 0) * job.ran_for(now) / HOUR
            for site, price in self.prices.items()
            for job in site.started
        )


def places(result):
    return [trial.compute for trial in result.trials]


def test_trials_that_wait_too_long_move_and_run_once():
    lab = Lab()
    result = lab.search(max_trials=6)
    assert places(result) == ["cloud"] * 6
    assert (len(lab.cloud.started), lab.cluster.started, lab.cluster.alive) == (6, [], [])
    assert [trial.cost for trial in result.trials] == [PRICE] * 6
    assert (result.cost, result.reserved) == (lab.bill, 0)
    assert lab.cloud.started[0].starts >= 600
    assert Ledger(lab.cluster.backend().files, result.id).result() == result


def test_with_a_short_queue_nothing_is_sent_or_spent():
    lab = Lab(queue=lambda: 500)
    result = lab.search(max_trials=6, max_cost=100)
    assert (places(result), result.cost, lab.prepared, lab.cloud.files) == (["cluster"] * 6, 0, [], {})


def test_at_the_cap_the_search_goes_on_where_it_is_free():
    lab = Lab()
    result = lab.search(max_trials=8, max_cost=10)
    assert [trial.state for trial in result.trials] == ["completed"] * 8
    assert (places(result).count("cloud"), result.cost) == (4, 8)


def test_with_nowhere_free_it_ends_with_its_best_and_a_higher_cap_goes_on(caplog):
    caplog.set_level(logging.INFO, "prefect_training")
    lab = Lab(queue=lambda: 0, cluster_price=PRICE)
    result = lab.search(overflow=False, max_trials=8, max_cost=10)
    assert ([trial.state for trial in result.trials], result.cost) == (["completed"] * 4, 8)
    assert "ends after 4 of 8 trials: 8 of max_cost 10 is spent" in caplog.text
    assert (len(lab.search(overflow=False, max_trials=8, max_cost=50).trials), lab.bill) == (8, 16)


def test_a_paid_first_compute_gives_way_to_a_free_overflow():
    lab = Lab(queue=lambda: 0, cluster_price=PRICE, cloud_price=0)
    result = lab.search(max_trials=12, max_cost=6, overflow_after="30d")
    assert ([trial.state for trial in result.trials], lab.bill) == (["completed"] * 12, 4)


def test_what_waiting_trials_hold_on_a_paid_first_compute_does_not_keep_them_there():
    lab = Lab(cluster_price=PRICE)
    result = lab.search(max_trials=3, max_cost=12)
    assert (places(result), result.cost, lab.cluster.started) == (["cloud"] * 3, 6, [])


def test_a_pruned_trial_costs_what_it_ran():
    lab = Lab()
    result = lab.search(strategy="asha", max_trials=20, max_cost=100)
    assert all(0 < trial.cost < PRICE for trial in result.trials if trial.state == "pruned")
    assert "pruned" in {trial.state for trial in result.trials}
    assert (result.cost, result.reserved) == (pytest.approx(lab.bill), 0)


def test_a_retry_is_reserved_too_and_stops_at_the_cap():
    lab = Lab(queue=lambda: 0, cluster_price=PRICE)
    preempted = Course(HOUR, ending=JobState.PREEMPTED)
    lab.cluster.program = lambda submission: preempted if lab.cluster.jobs else learning(submission)
    result = lab.search(overflow=False, max_trials=2, max_parallel=1, max_cost=9)
    assert [(trial.state, trial.cost) for trial in result.trials] == [("completed", 2), ("stopped", 4)]
    assert "Raise max_cost" in result.trials[1].error


def test_a_trial_that_starts_as_it_is_withdrawn_stays():
    lab = Lab()

    def start_now(verb):
        for job in lab.cluster.alive if verb == "withdraw" else ():
            job.starts = min(job.starts, lab.cluster.clock.seconds())

    lab.cluster.fault = start_now
    assert (places(lab.search(max_trials=4)), lab.cloud.jobs) == (["cluster"] * 4, {})


@pytest.mark.parametrize("seed", range(30))
def test_crashes_double_nothing_and_pass_no_cap(seed):
    chance, result = random.Random(seed), None
    lab = Lab(queue=lambda: chance.choice([0, 600, 900, DAY]))
    while not result:
        for site in lab.prices:
            site.kill_the_run(lambda: chance.random() < 0.01)
        with suppress(Killed):
            result = lab.search(max_trials=10, max_cost=13)
        spending = Spending(Site.backend(lab.cluster).files, f"/memory/studies/{study_of(lab)}")
        lab.cluster.fault = lambda verb: None
        spending.read()
        assert lab.bill <= spending.spent + spending.reserved <= 13
    assert lab.ran == sorted(f"tune-trial-{number}" for number in range(10))
    assert ([trial.state for trial in result.trials], result.cost) == (["completed"] * 10, lab.bill)


def study_of(lab):
    return next((at.split("/")[3] for at in lab.cluster.files if at.startswith("/memory/studies/")), "none")


def test_a_rerun_without_the_overflow_follows_what_has_moved():
    lab = Lab()
    lab.cluster.kill_the_run(lambda: len(lab.cloud.started) == 3)
    with pytest.raises(Killed):
        lab.search(max_trials=4)
    assert places(lab.search(overflow=False, max_trials=4)) == ["cloud"] * 3 + ["cluster"]
    assert len(lab.ran) == 4


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_cost": 3.9}, "3.9 is less than the 4 that one job can cost on cloud"),
        ({"max_cost": 50, "training": Training(command="fit")}, "Set resources.time_limit"),
    ],
)
def test_a_cap_that_cannot_hold_is_refused_before_anything_starts(fields, words):
    lab = Lab()
    with pytest.raises(InvalidInput, match=words):
        lab.search(**fields)
    assert not lab.cluster.jobs


def test_every_verb_is_passed_on():
    verbs = {name for name, it in vars(Backend).items() if callable(it) or isinstance(it, property)}
    assert verbs - vars(Routed).keys() == {"poll_afresh"}
    # The others' prices are asked of them, through the verbs.
    facts = Backend.__annotations__.keys() - {"price_per_hour", "seconds_to_stop"}
    assert facts <= vars(Routed(Site(learning).backend(), reach=None)).keys() | vars(Routed).keys()


def test_a_trial_that_was_yet_to_be_sent_comes_back_when_the_overflow_is_left_out():
    lab = Lab()
    lab.cloud.kill_the_run(lambda: bool(lab.prepared))
    with pytest.raises(Killed):
        lab.search(max_trials=2)
    result = lab.search(overflow=False, max_trials=2)
    assert (places(result), result.cost, result.reserved) == (["cluster"] * 2, 0, 0)
    assert len(lab.ran) == 2


def train(lab, *names, **fields):
    trainings = [Training(name=name, command="fit", resources=LIMIT, **fields) for name in names]
    jobs = Supervisor(lab.backend(lab.cloud), lab.cloud.run("key")).run_all(trainings)
    return [job.result.cost for job in jobs]


def test_a_single_training_says_its_cost_also_when_it_is_found_again():
    lab = Lab()
    assert train(lab, "fit") == train(lab, "fit", max_cost=4) == [lab.bill] == [PRICE]


def test_seeds_share_one_cap_and_go_on_under_a_higher_one():
    lab = Lab()
    with pytest.raises(InvalidInput, match="4 of max_cost 7 is spent, and c could cost 4 more"):
        train(lab, *"abc", max_cost=7)
    assert (lab.ran, lab.cloud.alive) == (["a", "b"], [])
    assert (train(lab, *"abc", max_cost=8), lab.bill) == ([PRICE] * 3, 6)


def test_the_retries_of_a_single_training_stop_at_its_cap():
    lab = Lab()
    lab.cloud.program = lambda submission: Course(HOUR, ending=JobState.PREEMPTED)
    with pytest.raises(InvalidInput, match="Raise max_cost"):
        train(lab, "fit", max_cost=7)
    assert lab.bill == 4


@pytest.mark.parametrize(("price", "words"), [(None, "price of cloud is not known"), (3, "less than the 6")])
def test_a_single_training_is_refused_unless_its_cap_can_hold(price, words):
    lab = Lab(cloud_price=price)
    with pytest.raises(InvalidInput, match=words):
        train(lab, "fit", max_cost=5)
    assert not lab.cloud.files


def test_two_callers_cannot_both_take_the_last_of_the_money():
    lab = Lab()
    purses = [
        Purse(backend, Spending(backend.files, "/memory/s"), 7)
        for backend in map(lab.backend, [lab.cloud] * 2)
    ]
    supervisor = Supervisor(lab.backend(lab.cloud), lab.cloud.run())
    one, other = (
        supervisor.first_submission(Training(name=name, command="fit", resources=LIMIT)) for name in "ab"
    )
    assert [purses[0].reserve(one), purses[1].reserve(other), purses[1].reserve(one)] == [True, False, True]
