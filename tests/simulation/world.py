"""One schedule: a seed decides the work, the callers, how jobs go and what strikes."""

import os
import random
import traceback
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from unittest.mock import patch

from prefect_training import InvalidInput, Job, JobState, TrainingError, TransientError
from prefect_training.jobs import stopping
from prefect_training.jobs.failures import RunCancelled
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.jobs.tracked import Tracked
from prefect_training.tuning.stored import StoredSearch
from tests.simulation.cluster import Cluster, slurm_in_memory
from tests.simulation.faults import NO_SPACE, Faults
from tests.simulation.processes import Machine, Process
from tests.simulation.referee import Referee, true_state
from tests.simulation.scheduler import Scheduler
from tests.simulation.sites import BYSTANDER, FaultySite
from tests.simulation.works import choose_work
from tests.support.memory import HOUR, Killed

KEY = "key"
_SHARE_ON_SLURM = 0.3
_TASK_RETRY_DELAYS = (5, 20, 60)
# One to report what failed while nobody was watching, and one to run that again.
_RERUNS_TO_SUCCEED = 2


@dataclass
class SimulatedRun(Run):
    """Does what `PrefectRun` and its watch do for a supervisor. Its clock is its process."""

    attended: set = field(default_factory=set)

    def raise_if_stopping(self):
        if self.clock.is_cancelled:
            raise RunCancelled("The flow run was cancelled.")

    def wants_jobs_stopped(self, error):
        return self.clock.is_cancelled

    def attend(self, files, attempts):
        self.attended |= {attempt.folder for attempt in attempts}
        stopping.record_jobs(files, [self.clock.run_id], attempts)

    def leave(self, attempts):
        self.attended -= {attempt.folder for attempt in attempts}


class World:
    """Callers come and go while faults strike. Then the faults stop, and reruns must finish the work."""

    def __init__(self, seed, *, fatal_write=None, tells=False):
        rng = self.rng = random.Random(seed)
        self.seed = seed
        self.replay = (
            f"python -m tests.simulation {seed} {'' if fatal_write is None else fatal_write}".strip()
        )
        self.struck, self.story = Counter(), [] if tells else None
        self.referee, self.faults = Referee(self), Faults(self, fatal_write)
        self.choose()
        self.scheduler = Scheduler(self.site.clock, rng)
        self._machines = [Machine() for _ in range(rng.choice([1, 2, 2]))]
        self._numbers, self.readings = count(1), count()
        self._callers = [partial(self._call_again_and_again, name) for name in "AB"[: rng.choice([1, 2])]]
        self.has_two_callers = len(self._callers) > 1
        if self.work.is_search and rng.random() < 0.2:
            self._callers.append(self._cancel_the_search)
        self.last_caller, self.is_over, self.now = None, False, 0

    def choose(self):
        self.site = (Cluster if self.rng.random() < _SHARE_ON_SLURM else FaultySite)(self)
        self.work = choose_work(self.rng, self.site)

    @property
    def violation(self):
        return self.referee.violation

    def tell(self, process, words):
        if self.story is not None and not self.is_over:
            self.story.append(f"{self.now:5g} s  {process.name if process else '':12} {words}")

    def count(self, fault, process=None, subject=""):
        self.struck[fault] += 1
        self.tell(process, f"FAULT: {fault} {subject}".strip())

    def play(self):
        site, faults = self.site, self.faults
        self.tell(None, f"{self.work.words}; on {site.label}, {'with' if site.has_locks else 'no'} locks")
        self.tell(None, f"faults: {', '.join(faults.chances)}; caches of {faults.cache_seconds} s")
        for caller in self._callers:
            self.scheduler.spawn(partial(self._take_part, caller))
        try:
            self.scheduler.run(self.tick, lambda: self.violation)
        finally:
            self.is_over = True
            self.scheduler.unwind()
        for job in site.started:
            self.struck[f"job {true_state(job, self.now)}"] += 1
        return self

    def tick(self):
        self.now = self.site.clock.elapsed
        self.site.tick()
        if self.now > self.faults.stop_at + HOUR:
            self.referee.fail("endless", "a caller still waits an hour after the last fault")

    def _take_part(self, caller):
        try:
            caller()
            self._callers.remove(caller)
            if not self._callers:
                self._finish()
        except Killed:
            assert self.is_over or self.violation
        except Exception as error:
            self.tell(None, traceback.format_exc())
            self.referee.fail("error", repr(error))

    def _call_again_and_again(self, name):
        run_id = name
        for execution in range(self.rng.randint(1, 3)):
            if pause := self.rng.choice([0, 0, 5, 20, 60]):
                self.scheduler.sleep(pause)
            # A click on Retry, or a new run with the same key.
            run_id += "'" * (execution and self.rng.random() < 0.5)
            self.struck["rerun"] += bool(execution)
            self._execute(run_id)

    def _finish(self):
        self.faults.stop()
        self.tell(None, "THE FAULTS STOP")
        # What is under way may still fail, as it was always going to.
        lingering = [job for job in self.site.alive if job.course.ending is not JobState.COMPLETED]
        if not any(self._execute("last") for _ in range(_RERUNS_TO_SUCCEED + bool(lingering))):
            self.referee.fail("endless", "reruns do not finish the work, though nothing fails any more")
        self.referee.expect_none_left("the work is done")
        if self.work.is_search:
            self.work.judge_records(self)
        if self.site.strays():
            self.count("held job that was left for the next wait to remove")
            with self._process("bystander", "bystander") as (process, run):
                Supervisor(self.site.backend_for(process), run).run_all(
                    [Job(name=BYSTANDER, command=["fit"])]
                )
        for stray in self.site.strays():
            self.referee.fail("orphaned", f"job {stray} is still held after the next wait in its work folder")

    @contextmanager
    def _process(self, name, run_id=""):
        """Ends quietly in the ways that a fault explains."""
        machine = self.rng.randrange(len(self._machines))
        process = Process(self, f"{name}#{next(self._numbers)}", self._machines[machine], run_id)
        self.tell(process, f"begins on machine {machine}")
        try:
            yield process, SimulatedRun(KEY, process.name, process, clock=process)
        except Killed:
            if self.is_over or self.violation:
                raise
        except TrainingError as error:
            self.tell(process, f"ends with {error!r}")
            says_so = str(error).startswith(("Could not cancel", "Cancelled ")) or NO_SPACE in str(error)
            if not (isinstance(error, TransientError) or says_so):
                raise
        finally:
            process.is_dead = True

    def _execute(self, run_id):
        self.referee.begin_execution()
        has_succeeded = has_stopped = False
        with self._process(run_id, run_id) as (process, run):
            with suppress(KeyboardInterrupt, RunCancelled):
                has_succeeded = self._with_task_retries(process, run)
                self.tell(process, "SUCCEEDS" if has_succeeded else "FAILS")
            if process.is_cancelled:
                has_stopped = self._stop_jobs_of(run_id, process, run, sparing=run.attended)
        self.referee.end_execution()
        while process.is_cancelled and not has_stopped:
            # As the clean-up deployment, or a person with `jobs cancel --run`.
            self.scheduler.sleep(self.rng.choice([5, 20]))
            with self._process("clean-up") as (cleaner, run):
                has_stopped = self._stop_jobs_of(run_id, cleaner, run)
        if has_stopped:
            self.referee.expect_none_left(f"the run {run_id} was cancelled", run_id)
        return has_succeeded

    def _with_task_retries(self, process, run):
        connect = partial(self.site.backend_for, process)
        for delay in _TASK_RETRY_DELAYS:
            try:
                return self.work.do(self, connect, run)
            except TransientError:
                self.count("task retry", process)
                self.referee.note_task_retry()
                run.sleep(delay)
        return self.work.do(self, connect, run)

    def _stop_jobs_of(self, run_id, process, run, sparing=()):
        # The one cache that a cancel cannot outwit. NFS asks its server whenever a folder is opened anew.
        process.machine.listed.clear()
        stopping.stop_run(self.site.backend_for(process), run, run_id, sparing)
        return True

    def _cancel_the_search(self):
        self.scheduler.sleep(self.rng.choice([5, 15, 30, 60]))
        with self._process("canceller") as (process, run), suppress(InvalidInput):
            search = StoredSearch.find(self.site.backend_for(process), KEY, run)
            self.count("searches cancel", process)
            search.cancel()


def _by_name(name):
    return zlib.crc32(name.encode())


@contextmanager
def simulating():
    """Sets of jobs go by addresses and by Python's hash seed, so their order would differ in a replay."""
    with (
        # Each message is searched for the values of secret variables.
        patch.dict(os.environ, clear=True),
        slurm_in_memory(),
        patch.object(Tracked, "__hash__", lambda job: _by_name(job.work.name)),
        patch.object(Attempt, "__hash__", lambda attempt: _by_name(attempt.folder) + attempt.number),
    ):
        yield


def play(seed, kind=World, **options):
    """The world at the end of the schedule. Call it within `simulating`."""
    return kind(seed, **options).play()


def sweep(seed, kind=World):
    """The schedule once for each edge of each of its writes, with a crash there."""
    for fatal_write in count():
        if not (world := play(seed, kind, fatal_write=fatal_write)).struck["swept crash"]:
            return
        yield world
