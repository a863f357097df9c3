"""Schedules in which a search has a paid overflow and a cap. Both computes share one record of jobs."""

import math
from dataclasses import replace

from prefect_training import Tuning, TuningFailed
from prefect_training.jobs.records import Elsewhere
from prefect_training.jobs.routing import Overflow, Routed
from prefect_training.tuning.study import Study
from tests.simulation.sites import FaultySite, LaggingBackend
from tests.simulation.works import RETRIES, Search
from tests.simulation.world import World
from tests.support.memory import HOUR, Course, SiteJob

# No job runs for longer, and on the overflow each second costs 1.
_LIMIT = 30
_CLOUD = Elsewhere(name="cloud", label="Cloud", place="/cloud", block="{}")


class PaidWorld(World):
    """Its violations include "overspent"."""

    def __init__(self, seed, **options):
        super().__init__(seed, **options)
        self.replay += " --paid"

    def choose(self):
        self.site = TwoComputes(self)
        self.work = PaidSearch(self.rng, self.site.keep_alive)


class TwoComputes(FaultySite):
    label = "two computes"

    def __init__(self, world):
        super().__init__(world)
        self.price_at_home = world.rng.choice([0, 0, 0.5])
        # For a second, by an attempt's name.
        self.prices = {}
        # For how long a machine of the overflow stays warm, and billed, after its job.
        self.keep_alive = world.rng.choice([0, 20, 60])
        # By the name of the attempt that left it: when a pool was taken over or released.
        self.pool_ends = {}

    def backend_for(self, process):
        """Now and then, a caller leaves the overflow out."""
        cloud = PricedBackend(self, process, "/cloud", 1)
        given = Overflow(cloud, _CLOUD) if self._rng.random() < 0.85 else None
        return Routed(PricedBackend(self, process, "/memory", self.price_at_home), lambda _: cloud, given)

    def bill(self, at_worst=False):
        """What has run so far; or that, and all that the jobs which nobody has stopped may yet run."""
        now, open_ended = self._world.now, self.left_behind() if at_worst else ()
        return sum(
            self.prices[name] * (_LIMIT if job.id in open_ended else max(job.ran_for(now), 0))
            + self.idle_seconds(name, math.inf if at_worst else now)
            for name, job in self.jobs.items()
            if job.submission
        )

    def idle_seconds(self, name, until):
        if name not in self.pool_ends or (job := self.jobs.get(name)) is None or job.ran_for(math.inf) < 0:
            return 0
        ended = job.starts + job.ran_for(math.inf)
        return max(0, min(until, self.pool_ends[name], ended + self.keep_alive) - ended)

    def is_warm(self, name):
        now = self._world.now
        is_yet_to_end = self.idle_seconds(name, math.inf) > self.idle_seconds(name, now)
        return is_yet_to_end and self.jobs[name].status(now).state.ended

    @property
    def warm_pools(self):
        return list(filter(self.is_warm, self.pool_ends))


class PricedBackend(LaggingBackend):
    seconds_to_stop = 0

    def __init__(self, site, process, root, price):
        super().__init__(site, process)
        self.files.root, self.name, self.price_per_hour = root, root[1:], price * HOUR
        self._polled = set()

    def submit(self, submissions, max_parallel=None):
        site, world = self._world.site, self._world
        for submission in submissions:
            # The referee knows a job by its records at home.
            folder = submission.attempt.folder.replace("/cloud", "/memory")
            name = submission.attempt.job_name
            if self.name == "cloud" and name not in site.pool_ends:
                world.struck["job on the overflow"] += 1
                for pool in site.warm_pools[:1]:
                    world.struck["warm pool taken over"] += 1
                    site.pool_ends[pool] = world.now
                site.pool_ends[name] = math.inf
            site.prices.setdefault(name, self.price_per_hour / HOUR)
            try:
                super().submit(
                    [replace(submission, attempt=submission.attempt.model_copy(update={"folder": folder}))]
                )
            finally:
                if (worst := site.bill(at_worst=True)) > world.work.cap:
                    world.referee.fail(
                        "overspent", f"jobs may now cost {worst}, and the cap is {world.work.cap}"
                    )

    def most_seconds(self, submission):
        return _LIMIT + self._world.site.keep_alive * (self.name == "cloud")

    def billed_seconds(self, attempt, status):
        site, name = self._world.site, attempt.job_name
        if site.is_warm(name):
            return None
        return super().billed_seconds(attempt, status) + site.idle_seconds(name, math.inf)

    def release(self):
        """As on SageMaker, a process knows only the pools of the jobs that it has asked about."""
        pools = [name for name in self._world.site.warm_pools if name in self._polled]
        for name in pools:
            with self._call("release") as site:
                self._world.struck["warm pool released"] += 1
                site.pool_ends[name] = min(site.pool_ends[name], self._world.now)
        return bool(pools)

    def poll(self, attempts):
        statuses = super().poll(attempts)
        self._polled |= {attempt.job_name for attempt in attempts}
        return statuses

    def withdraw(self, attempt):
        world = self._world
        with self._call("withdraw") as site:
            never = SiteJob(str(len(site.jobs)), None, Course(), math.inf)
            job = site.jobs.setdefault(attempt.job_name, never)
            self._heard_at[attempt.job_name] = world.now
            if job.ran_for(world.now) >= 0:
                world.struck["withdrawal that came too late"] += 1
                return False
            site.stop(job, self._process)
            world.referee.forget(job)
            return True


class PaidSearch(Search):
    def __init__(self, rng, keep_alive):
        fields = {"retry": rng.choice(RETRIES), "resources": {"memory": "1G", "time_limit": f"{_LIMIT}s"}}
        super().__init__(rng, fields, sizes=[3, 4, 6])
        self.cap = rng.choice([30, 45, 70, 200]) + keep_alive
        changes = {"max_cost": self.cap, "overflow_after": rng.choice(["1s", "5s", "15s"]), "max_time": None}
        self._tuning = Tuning(**dict(self._tuning) | changes)
        self.words += f", {changes}"

    def do(self, world, connect, run):
        is_undisturbed = world.faults.have_stopped and not world.has_two_callers
        is_done = self._drive(world, connect, run)
        if (is_undisturbed or run.clock.run_id == "last") and (pools := world.site.warm_pools):
            world.referee.fail("orphaned", f"the machine of {pools[0]} is kept warm after the search")
        return is_done

    def _drive(self, world, connect, run):
        site, referee = world.site, world.referee
        try:
            result = Study(self._tuning, connect(), run).drive(lambda result: None)
        except TuningFailed as failure:
            referee.judge_trials(failure.result.trials)
            return self._is_at_the_cap(site, failure.result)
        referee.judge_trials(result.trials)
        if len(result.trials) != self.size and not self._is_at_the_cap(site, result):
            referee.fail("false result", f"the search ended with {len(result.trials)} trials")
        world.struck["search that ended at its cap"] += len(result.trials) != self.size
        if (
            not world.has_two_callers
            and world.faults.have_stopped
            and result.cost + result.reserved < site.bill() - 1e-6
        ):
            referee.fail("false result", f"the search is said to cost {result.cost}, not {site.bill()}")
        return True

    def _is_at_the_cap(self, site, result):
        return site.price_at_home and result.cost + site.price_at_home * _LIMIT > self.cap
