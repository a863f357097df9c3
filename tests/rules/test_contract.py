"""The compute in memory is held to the same contract as the real ones."""

import math

import pytest

from prefect_training import Job, JobState
from prefect_training.jobs.clock import Clock
from tests.support.contract import OnceContract
from tests.support.memory import Course, Site


class MemoryCounter:
    def __init__(self):
        self.site = Site(lambda submission: self.courses[submission.work.command[0]], 0.01, Clock())
        self.courses = {
            "true": Course(exit_code=0),
            "wait": Course(math.inf),
            "fail": Course(0, ["the cause"], JobState.FAILED, 3),
        }

    def job(self, does="true", name="counted"):
        return Job(name=name, command=[does])

    def waiting_job(self):
        return self.job("wait")

    def failing_job(self, name):
        return self.job("fail", name)

    def mend(self):
        self.courses["fail"] = self.courses["true"]

    def release(self):
        for job in self.site.alive:
            job.course = self.courses["true"]
        self.courses["wait"] = self.courses["true"]

    def runs(self, name="counted"):
        return sum(job.submission.work.name == name for job in self.site.started)


class TestInMemory(OnceContract):
    @pytest.fixture
    def counter(self):
        return MemoryCounter()

    @pytest.fixture
    def backend(self, counter):
        return counter.site.backend
