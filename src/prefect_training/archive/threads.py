"""A small pool with a bounded queue. Importing concurrent.futures would be a tenth of a short command."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Queue

# Beyond this, threads only queue for the interpreter and for the folder's lock.
MOST_WORKERS = 16


def usable_cores() -> int:
    """The cores that Slurm, taskset or a container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = file.read().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def default_workers() -> int:
    return min(usable_cores(), MOST_WORKERS)


class Pool:
    """Runs calls on threads. The first error stops the rest, and is raised in the submitting thread.

    `spread` is for a submitter that has little to do, and calls that hold little memory. More of them may
    wait, and each thread keeps to cores of its own: on a busy machine, they are otherwise drawn onto one.
    """

    def __init__(self, workers: int, spread: bool = False) -> None:
        self.queue: Queue[Callable[[], None] | None] = Queue(maxsize=16 if spread else 2)
        self.error: BaseException | None = None
        cores = sorted(os.sched_getaffinity(0)) if spread and hasattr(os, "sched_getaffinity") else []
        self.threads = [
            threading.Thread(target=self.work, args=[cores[n::workers]], daemon=True) for n in range(workers)
        ]

    def __enter__(self) -> Pool:
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.error = self.error or error
        for _ in self.threads:
            self.queue.put(None)
        for thread in self.threads:
            thread.join()
        if self.error and not error:
            raise self.error

    def work(self, cores: list[int]) -> None:
        if cores:
            with suppress(OSError):
                os.sched_setaffinity(0, cores)
        while call := self.queue.get():
            try:
                if not self.error:
                    call()
            except BaseException as error:
                self.error = self.error or error
            del call
            self.queue.task_done()

    def submit(self, call: Callable[[], None]) -> None:
        if self.error:
            raise self.error
        self.queue.put(call)

    def wait(self) -> None:
        self.queue.join()
        if self.error:
            raise self.error
