"""Starting real ranks, and reading what they report."""

import json
import os
import subprocess
import sys

from prefect_training.world.network import reserve_port
from prefect_training.world.probe import MARK

LAUNCH = [sys.executable, "-m", "prefect_training.world.launch"]
PROBE = [sys.executable, "-m", "prefect_training.world.probe"]


def start(*command, env=None, **options):
    """Start a program with its two streams merged, as they are in a job's log."""
    return subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def on_nodes(counts, *arguments, nodes=None, launch=LAUNCH):
    """A launcher for each of a job's nodes, with that many ranks."""
    job = {"WORLD_SIZE": str(nodes or len(counts)), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port())}
    return [
        start(*launch, "--processes", count, *arguments, env=job | {"RANK": str(node)})
        for node, count in enumerate(counts)
    ]


def finish(process):
    """The exit status and the log. The limit only ends a hang."""
    try:
        log, _ = process.communicate(timeout=300)
    finally:
        process.terminate()
    return process.returncode, log


def run(*command, **options):
    return finish(start(*command, **options))


def output_of(*command, **options):
    status, log = run(*command, **options)
    assert status == 0, log
    return log


def probed(log):
    """Each rank's report, after checking that the all-reduce summed 1, 2 and so on over all of them."""
    reports = [json.loads(line.partition(MARK)[2]) for line in log.splitlines() if MARK in line]
    assert reports, log
    assert [report["rank"] for report in reports] == list(range(len(reports)))
    assert {report["total"] for report in reports} == {sum(range(len(reports) + 1))}
    return reports


def places(log):
    return [(report["host"], report["local_rank"]) for report in probed(log)]
