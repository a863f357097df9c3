"""Sharing out a machine's job slots and GPUs with file locks, which a dead process gives back by itself."""

import fcntl
import os
import time
from collections.abc import Callable, Iterable, Sequence
from io import BufferedWriter

Held = dict[str, BufferedWriter]


def release(held: Held) -> None:
    for lock in held.values():
        lock.close()


class Slots:
    def __init__(self, folder: str, max_jobs: int, gpus: Sequence[str]) -> None:
        self._folder = folder
        self._max_jobs = max_jobs
        self._gpus = gpus
        os.makedirs(folder, exist_ok=True)
        # A folder that cannot be used should say so now, while the submitter still listens.
        release(self._take("job", ["0"], 1))

    def wait_for(self, gpu_count: int, give_up: Callable[[], bool]) -> tuple[Held, list[str]] | None:
        """The locks for one job, and the GPUs among them."""
        turn: Held = {}
        gpus: Held = {}
        pause = 0.005
        while not give_up():
            # One waiter at a time collects GPUs: two with half each would wait for ever.
            if gpu_count:
                turn = turn or self._take("turn", ["gpus"], 1)
            if turn:
                gpus |= self._take("gpu", [g for g in self._gpus if g not in gpus], gpu_count - len(gpus))
            if len(gpus) == gpu_count and (slot := self._take("job", map(str, range(self._max_jobs)), 1)):
                release(turn)
                return {"slot": slot.popitem()[1], **gpus}, list(gpus)
            time.sleep(pause := min(pause * 1.2, 0.1))
        release(turn)
        release(gpus)
        return None

    def _take(self, kind: str, names: Iterable[str], count: int) -> Held:
        taken: Held = {}
        for name in names:
            if len(taken) == count:
                break
            lock = open(f"{self._folder}/{kind}-{name.replace('/', '-')}", "ab")  # noqa: SIM115
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                taken[name] = lock
            except BlockingIOError:
                lock.close()
        return taken
