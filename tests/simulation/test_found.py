"""Faults that the simulation found, each at its smallest."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count

import pytest

from prefect_training import InvalidInput, Job, JobState, Training, TransientError, Tuning, TuningFailed
from prefect_training.jobs.records import read_verdicts
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobStatus
from prefect_training.jobs.stopping import cancel, living_jobs, record_jobs, stop_run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.slurm.ledger import Claim
from prefect_training.tuning.ledger import STOPPING, Ledger, Opening
from prefect_training.tuning.stored import StoredSearch
from prefect_training.tuning.study import Study
from tests.rules.test_stopping import start
from tests.simulation.faults import WRITES
from tests.simulation.processes import Machine, Process
from tests.simulation.sites import BYSTANDER
from tests.simulation.world import World, simulating
from tests.support.memory import HOUR, Course, Site

GOOD = Course(60, ["loss=1"] * 6)


def site_of(*courses):
    """Trial N goes as the Nth course says, in each of its attempts."""
    return Site(lambda submission: courses[submission.work.hyperparameters["x"]], poll_interval=10)


def search(site, trials, backend=None, **fields):
    space = {"space": {"x": list(range(trials))}, "strategy": "grid"}
    tuning = Tuning(
        training=Training(command="fit"), objective="loss", direction="minimize", **space | fields
    )
    result = Study(tuning, backend or site.backend(), site.run("key")).drive(lambda result: None)
    return [trial.state for trial in result.trials]


def started(site):
    return [(job.submission.work.hyperparameters["x"], job.submission.attempt.number) for job in site.started]


def test_a_pruned_trial_gets_no_new_attempt_while_its_end_cannot_be_saved():
    site = site_of(GOOD, Course(60, ["loss=9"] * 6, JobState.PREEMPTED))
    backend = site.backend()
    publish = backend.files.publish

    def publish_all_but_its_end(contents, **options):
        if any(at.endswith("/1.told.json") for at in contents) and site.clock.elapsed < 300:
            raise TransientError("The site is down.")
        return publish(contents, **options)

    backend.files.publish = publish_all_but_its_end
    assert search(site, 2, backend, early_stopping=True) == ["completed", "pruned"]
    assert started(site) == [(0, 1), (1, 1)]


def test_a_trial_that_completes_while_it_is_stopped_for_time_is_not_run_again():
    site, refusals = site_of(GOOD), []

    def refuse_the_last_note_of_the_time(verb):
        if verb == "publish" and site.clock.elapsed == 50:
            refusals.append(verb)
            raise TransientError("The site is down.")

    site.fault = refuse_the_last_note_of_the_time
    with pytest.raises(TuningFailed):
        search(site, 1, max_time="50s")
    assert refusals
    assert (search(site, 1, max_time="50s"), started(site)) == (["completed"], [(0, 1)])


def test_a_driver_whose_listing_is_old_does_not_run_a_pruned_trial_again():
    site = site_of(GOOD, Course(60, ["loss=9"] * 6))
    search(site, 2, early_stopping=True)
    backend, files_before = site.backend(), len(site.files)
    names = backend.files.names
    # As NFS does, until this machine adds a file.
    backend.files.names = lambda folder: names(folder) if len(site.files) > files_before else []
    assert search(site, 2, backend, early_stopping=True) == ["completed", "pruned"]
    assert started(site) == [(0, 1), (1, 1)]


def test_a_driver_that_cannot_see_the_stop_mark_yet_fails_no_trial_for_good(monkeypatch):
    site = site_of(GOOD, GOOD, GOOD)

    def cancel_from_another_machine(verb):
        if site.clock.elapsed >= 80:
            site.fault = lambda verb: None
            StoredSearch.find(site.backend(), "key", site.run()).cancel()

    site.fault = cancel_from_another_machine
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "has_mark", lambda *_: False)
        patch.setattr(Ledger, "try_to_drive", lambda _: nullcontext(True))
        with pytest.raises(TuningFailed, match="was stopped by `searches cancel`"):
            search(site, 3)
    assert search(site, 3) == ["completed"] * 3


def test_two_drivers_that_no_lock_parts_agree_on_how_each_trial_ended():
    site, others = site_of(GOOD, Course(60, ["loss=9"] * 6)), []

    def let_another_drive_to_the_end(verb):
        if len(site.started) == 2:
            site.fault = lambda verb: None
            lock = site.locks.pop()
            others.extend(search(site, 2, early_stopping=True))
            site.locks.add(lock)

    site.fault = let_another_drive_to_the_end
    assert search(site, 2, early_stopping=True) == others == ["completed", "pruned"]


def test_a_driver_that_fell_behind_does_not_run_a_trial_that_another_has_pruned():
    site = site_of(GOOD, Course(60, ["loss=9"] * 6))

    def stall_while_another_drives_to_the_end(verb):
        if any(at.endswith("/1.asked.json") for at in site.files):
            site.fault = lambda verb: None
            lock = site.locks.pop()
            search(site, 2, early_stopping=True)
            site.locks.add(lock)

    site.fault = stall_while_another_drives_to_the_end
    assert search(site, 2, early_stopping=True) == ["completed", "pruned"]
    assert started(site) == [(0, 1), (1, 1)]


def test_a_rerun_stops_an_attempt_that_came_after_its_trial_had_ended():
    site = site_of(GOOD, Course(60, ["loss=9"] * 6))
    search(site, 2, early_stopping=True)
    pruned = site.started[-1].submission
    late = pruned.attempt.model_copy(update={"number": 2})
    site.files[late.path("attempt.json")] = late.encode()
    site.backend().submit([replace(pruned, attempt=late)])
    assert len(site.alive) == 1
    assert search(site, 2, early_stopping=True) == ["completed", "pruned"]
    assert site.alive == []


def behind_a_cache(site, *hidden):
    """A back end on a machine that goes on denying these records for a minute."""
    backend, until = site.backend(), site.clock.elapsed + 60
    read = backend.files.read
    backend.files.read = lambda paths: read(
        ["/absent" if at.endswith(hidden) and site.clock.elapsed < until else at for at in paths]
    )
    return backend


def test_a_resumed_search_does_not_run_a_trial_whose_end_a_cache_hides():
    site = site_of(GOOD, Course(60, ["loss=9"] * 6))
    search(site, 2, early_stopping=True)
    backend = behind_a_cache(site, "/1.told.json")
    assert search(site, 2, backend, early_stopping=True) == ["completed", "pruned"]
    assert started(site) == [(0, 1), (1, 1)]


@pytest.mark.parametrize("cancels", [1, 2])
def test_a_resumed_search_does_not_fail_a_trial_whose_cancel_or_next_attempt_a_cache_hides(cancels):
    site = site_of(GOOD)

    def interrupt(verb):
        if site.alive:
            site.fault = lambda verb: None
            raise KeyboardInterrupt

    for _ in range(cancels):
        site.fault = interrupt
        with pytest.raises(KeyboardInterrupt):
            search(site, 1)
    assert (len(site.started), site.alive) == (cancels, [])
    assert search(site, 1, behind_a_cache(site, "/1.verdict.json", "/2.attempt.json")) == ["completed"]
    assert len(site.started) == cancels + 1


@pytest.mark.parametrize("hidden", [1, 2])
def test_a_cancel_does_not_pass_over_a_job_that_a_cache_hides(hidden):
    endings = {1: JobState.PREEMPTED, 2: JobState.COMPLETED}
    site = Site(lambda submission: Course(HOUR, ending=endings[submission.attempt.number]))
    start(site, "ours", "fit", timeout=1.5 * HOUR)
    backend = site.backend()
    read = backend.files.read
    backend.files.read = lambda paths: read([at.replace(f"{hidden}.attempt", "absent") for at in paths])
    with pytest.raises(TransientError, match="does not see it yet"):
        living_jobs(backend, "ours")
    assert [attempt.number for attempt in living_jobs(site.backend(), "ours")] == [2]


def test_a_cancel_reaches_the_attempt_after_one_that_only_seemed_alive():
    endings = {1: JobState.PREEMPTED, 2: JobState.COMPLETED}
    site = Site(lambda submission: Course(HOUR, ending=endings[submission.attempt.number]))
    start(site, "ours", "fit", timeout=1.5 * HOUR)
    backend = site.backend()
    read, poll = backend.files.read, backend.poll
    backend.files.read = lambda paths: read([at.replace("2.attempt", "absent") for at in paths])

    def poll_stale_once(attempts):
        backend.files.read, backend.poll = read, poll
        return [JobStatus("0", JobState.RUNNING)]

    backend.poll = poll_stale_once
    stop_run(backend, site.run(), "ours")
    assert site.alive == []


def test_a_cancel_passes_over_a_job_whose_folder_was_deleted():
    site = Site()
    start(site, "ours", "fit")
    site.files = {at: content for at, content in site.files.items() if "/jobs/" not in at}
    assert living_jobs(site.backend(), "ours") == []


def test_a_search_that_begins_while_it_is_looked_for_is_not_found_yet():
    site = site_of(GOOD)

    def begin(verb):
        site.fault = lambda verb: None
        search(site, 1)

    site.fault = lambda verb: verb == "reply to names" and begin(verb)
    with pytest.raises(InvalidInput, match="No search"):
        StoredSearch.find(site.backend(), "key", site.run())


def test_a_driver_that_is_asked_to_stop_tells_a_second_driver_so():
    site = site_of(Course(HOUR))

    def ask(verb):
        if site.started:
            (study,) = (at for at in site.files if at.endswith("/study.json"))
            site.files[study.replace("study.json", "stop-1")] = b""

    site.fault = ask
    with pytest.raises(TuningFailed, match="was stopped by `searches cancel`"):
        search(site, 1)
    verdicts = read_verdicts(site.backend().files, [job.submission.attempt for job in site.started])
    assert [verdict.execution for verdict in verdicts.values()] == [STOPPING]


def test_a_cancel_also_stops_a_driver_that_began_before_the_latest_one():
    site = site_of(Course(HOUR), Course(HOUR))

    def cancel_a_later_driver_and_then_the_search(verb):
        if site.started:
            site.fault = lambda verb: None
            lock = site.locks.pop()
            found = StoredSearch.find(site.backend(), "key", site.run())
            found.ledger.extend(found.ledger.latest(Opening))
            cancel(site.backend(), site.run(), found.living())
            found.cancel()
            site.locks.add(lock)

    site.fault = cancel_a_later_driver_and_then_the_search
    with pytest.raises(TuningFailed, match="was stopped by `searches cancel`"):
        search(site, 2, max_parallel=1)
    assert started(site) == [(0, 1)]


def world_on_slurm():
    return next(world for world in map(World, count()) if world.site.label == "Slurm")


def lose():
    raise TransientError("The connection broke.")


def test_a_cancel_that_is_cut_short_at_any_write_leaves_no_job_held():
    def cancel_twice(world, fatal):
        process = Process(world, "caller", Machine())
        supervisor = Supervisor(world.site.backend_for(process), Run("key", clock=process))
        (job,) = supervisor.attach([Job(name="fit", command=["fit"])])
        world.faults.strike = lambda _, verb, is_reply: verb == "sbatch" and is_reply and lose()
        supervisor.refresh()
        assert len(world.site.left_behind()) == 1
        edges = count()
        world.faults.strike = lambda _, verb, is_reply: verb in WRITES and next(edges) == fatal and lose()
        supervisor.stop([job])
        assert next(edges) > fatal

    with simulating():
        for fatal in range(12):
            world = world_on_slurm()
            world.scheduler.spawn(partial(cancel_twice, world, fatal))
            world.scheduler.run(world.tick, lambda: False)
            assert world.site.left_behind() == [], fatal


def test_a_held_job_that_lost_its_race_does_not_use_up_the_submit_limit_for_ever():
    def submit_past_a_stray(world):
        process = Process(world, "caller", Machine())
        first, second = (Supervisor(world.site.backend_for(process), Run(key, clock=process)) for key in "ab")
        (job,) = first.attach([Job(name="fit", command=["fit"])])
        world.faults.strike = lambda _, verb, is_reply: verb == "sbatch" and is_reply and lose()
        first.refresh()
        world.faults.strike = lambda *_, **__: None
        world.site.files[job.attempt.path("slurm.json")] = Claim(job_id="7").encode()
        second.start(Job(name=BYSTANDER, command=["fit"]))

    with simulating():
        world = world_on_slurm()
        world.site.most_queued = 1
        world.scheduler.spawn(partial(submit_past_a_stray, world))
        world.scheduler.run(world.tick, lambda: world.now > 60)
    assert [job.submission.work.name for job in world.site.jobs.values()] == [BYSTANDER]


def test_a_submitter_that_is_cut_short_as_another_cancels_leaves_no_job_held():
    def submit_under_a_cancel(world):
        process = Process(world, "caller", Machine())
        supervisor = Supervisor(world.site.backend_for(process), Run("key", clock=process))
        (job,) = supervisor.attach([Job(name="fit", command=["fit"])])

        def fence_and_lose(_, verb, is_reply):
            if verb == "sbatch" and is_reply:
                world.site.files[job.attempt.path("slurm.json")] = Claim().encode()
                lose()

        world.faults.strike = fence_and_lose
        assert supervisor.refresh()

    with simulating():
        world = world_on_slurm()
        world.scheduler.spawn(partial(submit_under_a_cancel, world))
        world.scheduler.run(world.tick, lambda: False)
        assert world.site.left_behind() == []


@pytest.mark.parametrize("claim", [Claim(), Claim(job_id="101")], ids=["fenced", "claimed"])
def test_the_clean_up_removes_a_held_job_whose_cancelled_attempt_nobody_follows(claim):
    def die_and_clean_up(world):
        process = Process(world, "caller", Machine())
        backend, run = world.site.backend_for(process), Run("key", clock=process)
        supervisor = Supervisor(backend, run)
        (job,) = supervisor.attach([Job(name="fit", command=["fit"])])
        world.faults.strike = lambda _, verb, is_reply: verb == "sbatch" and is_reply and lose()
        supervisor.refresh()
        world.faults.strike = lambda *_, **__: None
        record_jobs(backend.files, ["ours"], [job.attempt])
        # Another run has given the attempt up, and begun its own.
        theirs = job.attempt.model_copy(update={"number": 2})
        world.site.files[job.attempt.path("cancel")] = b""
        world.site.files[job.attempt.path("slurm.json")] = claim.encode()
        world.site.files[theirs.path("attempt.json")] = theirs.encode()
        assert world.site.left_behind() == ["101"]
        cleaner = Process(world, "clean-up", Machine())
        assert stop_run(world.site.backend_for(cleaner), run, "ours") == []

    with simulating():
        world = world_on_slurm()
        world.scheduler.spawn(partial(die_and_clean_up, world))
        world.scheduler.run(world.tick, lambda: False)
        assert world.site.left_behind() == []
