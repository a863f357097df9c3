"""Many trivial jobs on a real Slurm, beside a raw `sbatch --array` and submitit.

Usage: python bench/slurm_jobs.py [SIZE ...]    (100 and 1000 by default; needs root and Debian's Slurm)
"""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = ("sbatch", "squeue", "sacct", "scontrol")
NOTICE_ROUNDS = 5


def raw(folder, command, count):
    """The clock stops when the last job has left a line, which no status call could better."""
    done = folder / "done"
    done.touch()
    options = [
        f"--array=1-{count}",
        f"--output={folder}/%a.log",
        f"--wrap={shlex.join(command)}; echo >>{done}",
    ]
    started = time.monotonic()
    subprocess.run(["sbatch", *options], check=True, capture_output=True)
    while done.stat().st_size < count:
        time.sleep(0.05)
    return time.monotonic() - started, time.time()


def ours(folder, command, count):
    from prefect import flow

    from prefect_training import Job
    from prefect_training.blocks import SlurmCluster
    from prefect_training.tasks import run_jobs

    @flow
    def timed():
        started = time.monotonic()
        jobs = [Job(name=f"job-{n}", command=command) for n in range(count)]
        run_jobs(jobs, compute=SlurmCluster(work_dir=folder))
        return time.monotonic() - started, time.time()

    return timed()


def with_submitit(folder, command, count):
    import submitit

    started = time.monotonic()
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(time=5, array_parallelism=count)
    for job in executor.map_array(subprocess.check_call, [command] * count):
        job.result()
    return time.monotonic() - started, time.time()


# Each returns the seconds that it took, and the time at which it knew that all had succeeded.
RUNNERS = {"sbatch --array": raw, "prefect-training": ours, "submitit": with_submitit}


def measure(name, folder, count):
    """In a process of its own. A count of 0 measures how late a job's success is noticed."""
    if count:
        seconds, _ = RUNNERS[name](folder, ["/bin/true"], count)
    else:
        delays = []
        for round_ in range(NOTICE_ROUNDS):
            mark = folder / f"ended-{round_}"
            command = ["sh", "-c", f"sleep 1.{2 * round_}; date +%s.%N >{mark}"]
            delays.append(RUNNERS[name](folder, command, 1)[1] - float(mark.read_text()))
        seconds = statistics.median(delays)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(json.dumps([seconds, peak / 1024]))


def counted_run(cluster, scratch, name, count):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (shims := folder / "bin").mkdir()
    for command in COMMANDS:
        (shims / command).write_text(
            f'#!/bin/sh\necho {command} >>{shims}/calls\nexec {shutil.which(command)} "$@"\n'
        )
        (shims / command).chmod(0o755)
    env = cluster.env | {"PATH": f"{shims}{os.pathsep}{os.environ['PATH']}"}
    arguments = [sys.executable, __file__, "--measure", name, str(folder), str(count)]
    done = subprocess.run(arguments, env=env, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    while cluster.run("squeue", "--noheader"):
        time.sleep(0.2)
    return *json.loads(done.stdout.splitlines()[-1]), (shims / "calls").read_text().split()


def main(sizes):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.prefect_server import prefect_server_on
    from tests.support.processes import free_port
    from tests.support.slurm import slurm_cluster

    os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
    with (
        tempfile.TemporaryDirectory() as scratch,
        slurm_cluster() as cluster,
        prefect_server_on(free_port(), Path(scratch)) as url,
    ):
        os.environ.update(PREFECT_HOME=scratch, PREFECT_API_URL=url)
        print("| Jobs | Runner | Seconds | Against raw | sbatch calls | Status calls | A minute | Peak MB |")
        print("|--:|---|--:|--:|--:|--:|--:|--:|")
        for size in sizes:
            baseline = None
            for name in RUNNERS:
                # A short run is at the mercy of the scheduler's ticks; submitit's is never short.
                rounds = 3 if size <= 100 and name != "submitit" else 1
                runs = sorted(counted_run(cluster, scratch, name, size) for _ in range(rounds))
                seconds, megabytes, calls = runs[rounds // 2]
                baseline = baseline or seconds
                asked = calls.count("squeue") + calls.count("sacct")
                print(
                    f"| {size} | {name} | {seconds:.1f} | {seconds / baseline:.2f} | {calls.count('sbatch')} "
                    f"| {asked} | {60 * asked / seconds:.1f} | {megabytes:.0f} |",
                    flush=True,
                )
        print("\n| Runner | Seconds from a command's end until its success is known |\n|---|--:|")
        for name in list(RUNNERS)[1:]:
            print(f"| {name} | {counted_run(cluster, scratch, name, 0)[0]:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
    else:
        main([int(size) for size in sys.argv[1:]] or [100, 1000])
