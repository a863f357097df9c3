"""Ports, waiting and child processes, for tests that drive real programs."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

REPOSITORY = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
_claims = []

# A shell's `&` ignores Ctrl-C, and the children that tests send it to would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def free_port():
    """Below those that ranks meet on and that the kernel gives to connections; kept from other tests."""
    for port in random.Random().sample(range(10000, 15000), 1000):
        claim = socket.socket(socket.AF_UNIX)
        with suppress(OSError), socket.socket() as probe:
            claim.bind(f"\0prefect-training-port-{port}")
            probe.bind(("127.0.0.1", port))
            _claims.append(claim)
            return port
        claim.close()
    raise AssertionError("No port is free.")


def eventually(condition, timeout=120, interval=0.05):
    """Return the first true value of `condition()`. The limit only ends a hang; it measures nothing."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(interval)
    return value


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running(command, log, **options):
    """Run a program for the length of the block, with its output in the file `log`."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def skip_unless_required(variable, reason):
    """For a program that is missing. CI sets `variable` to 1, so that no test is left out unseen."""
    (pytest.fail if os.environ.get(variable) == "1" else pytest.skip)(reason)
