"""A quick slice of the schedules that `bench/faults.py` runs, and proof that they can fail."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from prefect_training.jobs.attempts import Attempts
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.slurm.submitting import Submitter
from prefect_training.tuning.study import Study
from prefect_training.tuning.trials import LiveTrial
from tests.simulation.world import World, play, simulating, sweep
from tests.support.processes import REPOSITORY

SEEDS = range(300)
FAULTS = {
    *(f"crash {edge} a {call}" for edge in ("before", "after") for call in ("read", "write")),
    *(f"stale {what}" for what in ("absence", "listing", "status")),
    *(f"job {state}" for state in ("failed", "node_failed", "preempted", "timed_out", "lost", "hung")),
    *("lost request", "lost reply", "call in an outage", "write to a full disk", "stall"),
    *("clock jump forward", "clock jump back", "job on a broken node", "rerun", "task retry"),
    *("cancel by a signal, in mid-call", "cancel, seen at the next wait", "searches cancel"),
    "another caller came between two calls",
}


@pytest.fixture
def simulation():
    with simulating():
        yield


def violations(worlds):
    return {world.replay: world.violation for world in worlds if world.violation}


def test_every_kind_of_fault_strikes_and_the_promise_holds(simulation):
    worlds = [play(seed) for seed in SEEDS]
    assert violations(worlds) == {}
    assert FAULTS - sum((world.struck for world in worlds), Counter()).keys() == set()


@pytest.mark.parametrize("site", ["memory", "Slurm"])
@pytest.mark.parametrize("is_search", [False, True])
def test_a_crash_at_every_write(simulation, site, is_search):
    def fits(world):
        cuts_it_short = world.faults.chances.keys() & {"crash", "signal", "cancel", "full disk"}
        is_alone = not world.has_two_callers and not cuts_it_short
        return is_alone and (world.site.label, world.work.is_search, world.work.size) == (site, is_search, 2)

    worlds = list(sweep(next(seed for seed in range(10_000) if fits(World(seed)))))
    assert violations(worlds) == {}
    assert len(worlds) > 10


def test_a_seed_tells_the_same_story_in_another_process():
    with simulating():
        seed, world = next(
            (seed, world)
            for seed in SEEDS
            if (world := play(seed, tells=True)).work.size > 2
            and world.site.label == "Slurm"
            and world.struck["another caller came between two calls"] > 10
        )
    command, env = [sys.executable, "-m", "tests.simulation", str(seed)], os.environ | {"PYTHONHASHSEED": "7"}
    told = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True, check=True).stdout
    assert told == "\n".join([*world.story, ""])
    assert "STARTS" in told


def does_not_wait_for_the_old_attempt(attempts, old):
    attempts._backend.cancel(list(old))
    return set()


def stops_only_jobs_that_it_has_heard_of(supervisor):
    supervisor.stop([job for job in supervisor._unfinished() if job.status])


def takes_any_value_for_a_success(trial, fault=LiveTrial.fault):
    return "" if trial.metrics else fault(trial)


def never_submits_twice(supervisor, jobs, submit=Supervisor._submit):
    sent = vars(supervisor).setdefault("sent", set())
    new = [job for job in jobs if job.attempt not in sent]
    sent.update(job.attempt for job in jobs)
    submit(supervisor, new)


def forgets_the_budget_of_earlier_runs(study, *arguments, resume=Study._resume):
    resume(study, *arguments)
    study._budget += len(study._told)


def believes_that_its_own_claim_won(submitter, offers, claim=Submitter._claim):
    claim(submitter, offers)
    return dict(offers)


@pytest.mark.parametrize(
    ("owner", "method", "bug", "kind"),
    [
        (Attempts, "_stop", does_not_wait_for_the_old_attempt, "doubled"),
        (Supervisor, "stop_all", stops_only_jobs_that_it_has_heard_of, "orphaned"),
        (LiveTrial, "fault", takes_any_value_for_a_success, "false result"),
        (Supervisor, "_submit", never_submits_twice, "endless"),
        (Study, "_resume", forgets_the_budget_of_earlier_runs, "doubled"),
        (Submitter, "_claim", believes_that_its_own_claim_won, "doubled"),
    ],
)
def test_a_bug_that_is_put_in_on_purpose_is_caught(simulation, monkeypatch, owner, method, bug, kind):
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, bug)
        worlds = (World(seed) for seed in range(2000))
        fitting = (world for world in worlds if owner is not Submitter or world.site.label == "Slurm")
        caught = next((at for at in fitting if at.play().violation and at.violation.kind == kind), None)
    assert caught
    assert not play(caught.seed).violation
