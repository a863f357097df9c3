"""Sharing out a machine's job slots and GPUs with file locks, which a dead process gives back by itself.

job-N                  held by a running job
turn-gpus              held by the one waiter that may take GPUs or shares
gpu-ID                 held alone by a job that has the whole GPU, or jointly by those that share it
shares-ID/SIZE_RANDOM  held by a job that has that much of the GPU
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO

from prefect_training.local.markers import is_held

Held = dict[str, BinaryIO]

# A hair over 1, so that rounding cannot keep out the last share.
WHOLE_GPU = 1 + 1e-9


def release(held: Held) -> None:
    while held:
        held.popitem()[1].close()


def _lock(path: str, mode: int = fcntl.LOCK_EX) -> BinaryIO | None:
    # NFS grants a joint lock only on a file that is open for reading.
    file = open(path, "a+b")  # noqa: SIM115
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


class Slots:
    """A machine's room for jobs, shared by all launchers that use one folder."""

    def __init__(self, folder: str, gpus: Sequence[str]) -> None:
        self._folder = folder
        self._gpus = gpus
        os.makedirs(folder, exist_ok=True)
        # A folder that cannot be used should say so now, while the submitter still listens.
        release(self._take("job", ["0"], 1))

    def wait_for(
        self, wanted: float, max_jobs: int, give_up: Callable[[], bool], say_wait: Callable[[str], None]
    ) -> tuple[Held, list[str]] | None:
        """The locks for one job that wants so many GPUs, and the GPUs among them."""
        turn: Held = {}
        gpus: Held = {}
        share: Held = {}
        pause = 0.005
        while not give_up():
            # One waiter at a time collects GPUs: two with half each would wait for ever.
            if wanted:
                turn = turn or self._take("turn", ["gpus"], 1)
            if turn and wanted < 1:
                gpus, share = self._take_share(wanted)
            elif turn:
                gpus |= self._take("gpu", [g for g in self._gpus if g not in gpus], wanted - len(gpus))
            if wanted and not turn:
                say_wait("another job that wants a GPU to start first")
            elif len(gpus) < wanted:
                what = f"{wanted:g} of a GPU" if wanted < 1 else f"{wanted} GPU{'s' * (wanted > 1)}"
                say_wait(f"{what} to come free")
            elif slot := self._take("job", map(str, range(max_jobs)), 1):
                release(turn)
                return {"slot": slot.popitem()[1], **gpus, **share}, list(gpus)
            else:
                say_wait(f"a job slot ({max_jobs} in all); raise the block's max_jobs for more")
            if share:
                # By the time a slot is free, another GPU may be the emptiest.
                release(share)
                release(gpus)
            time.sleep(pause := min(pause * 1.2, 0.1))
        release(turn)
        release(gpus)
        return None

    def _take_share(self, size: float) -> tuple[Held, Held]:
        """The locks on the emptiest GPU that has room, and on a share of it."""
        in_use = {gpu: self._in_use(gpu) for gpu in self._gpus}
        for gpu in sorted(in_use, key=in_use.__getitem__):
            if in_use[gpu] + size <= WHOLE_GPU and (joint := _lock(self._path("gpu", gpu), fcntl.LOCK_SH)):
                share = _lock(f"{self._path('shares', gpu)}/{size}_{os.urandom(8).hex()}")
                assert share
                return {gpu: joint}, {"share": share}
        return {}, {}

    def _in_use(self, gpu: str) -> float:
        """Only the waiter whose turn it is makes shares, so one that it finds unheld is done with."""
        os.makedirs(folder := self._path("shares", gpu), exist_ok=True)
        total = 0.0
        for name in os.listdir(folder):
            if is_held(f"{folder}/{name}"):
                total += float(name.partition("_")[0])
            else:
                os.unlink(f"{folder}/{name}")
        return total

    def _take(self, kind: str, names: Iterable[str], count: float) -> Held:
        taken: Held = {}
        for name in names:
            if len(taken) == count:
                break
            if lock := _lock(self._path(kind, name)):
                taken[name] = lock
        return taken

    def _path(self, kind: str, name: str) -> str:
        return f"{self._folder}/{kind}-{name.replace('/', '-')}"
