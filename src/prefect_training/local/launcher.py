"""Starts a batch of local attempts as slots come free, so that a long queue costs one process.

The batch is read from standard input, a file whose lock tells watchers that this process lives.
"""

import json
import os
import sys
from functools import partial
from typing import Any

from prefect_training.local.slots import Slots, release
from prefect_training.local.wrapper import run_attempt


def launch(batch: dict[str, Any], slots: Slots) -> None:
    running = 0
    for attempt in batch["attempts"]:
        if running == batch["max_parallel"]:
            os.wait()
            running -= 1
        grant = slots.wait_for(attempt["gpus"], give_up=partial(os.path.exists, f"{attempt['prefix']}start"))
        if grant is None:
            continue
        locks, gpus = grant
        if os.fork() == 0:
            try:
                run_attempt(attempt["prefix"], gpus, attempt["time_limit"])
            finally:
                os._exit(0)
        release(locks)
        running += 1


def main() -> None:
    given = json.load(sys.stdin)
    slots = Slots(given["slots"], given["max_jobs"], given["gpus"])
    # Leave the process that started us, and its output, at once.
    if os.fork():
        os._exit(0)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    launch(given, slots)
