"""Many trivial jobs on a real Slurm, beside a raw `sbatch --array` and submitit.

It needs root and Debian's Slurm. `1000 10000 --without submitit` takes about 20 minutes.
"""

import argparse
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


def batch_script_alone(folder, command, count):
    """Our jobs, held until all is written and then followed by nobody: what no worker could better."""
    from prefect_training import Job, Resources
    from prefect_training.jobs.run import Run
    from prefect_training.jobs.supervisor import Supervisor
    from prefect_training.slurm.backend import SlurmBackend
    from prefect_training.slurm.settings import SlurmSettings

    held = Resources(options={"hold": True})
    supervisor = Supervisor(SlurmBackend(SlurmSettings(work_dir=folder)), Run("bench"))
    jobs = supervisor.attach([Job(name=f"job-{n}", command=command, resources=held) for n in range(count)])
    supervisor.refresh()
    arrays = {job.status.job_id.partition("_")[0] for job in jobs}
    started = time.monotonic()
    subprocess.run(["scontrol", "release", ",".join(arrays)], check=True)
    for job in jobs:
        while "completed" not in Path(job.attempt.path("events")).read_text():
            time.sleep(0.05)
    return time.monotonic() - started, time.time()


def with_submitit(folder, command, count):
    import submitit

    started = time.monotonic()
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(time=5, array_parallelism=count)
    for job in executor.map_array(subprocess.check_call, [command] * count):
        job.result()
    return time.monotonic() - started, time.time()


# Each returns the seconds that it took, and the time at which it knew that all had succeeded.
RUNNERS = {"raw": raw, "script": batch_script_alone, "run_jobs": ours, "submitit": with_submitit}


def measure(name, folder, count, command):
    """In a process of its own. A count of 0 measures how late a job's success is noticed."""
    if count:
        seconds, _ = RUNNERS[name](folder, shlex.split(command), count)
    else:
        delays = []
        for round_ in range(NOTICE_ROUNDS):
            mark = folder / f"ended-{round_}"
            command = ["sh", "-c", f"sleep 1.{2 * round_}; date +%s.%N >{mark}"]
            delays.append(RUNNERS[name](folder, command, 1)[1] - float(mark.read_text()))
        seconds = statistics.median(delays)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(json.dumps([seconds, peak / 1024, time.process_time()]))


def counted_run(cluster, scratch, name, count, job=""):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (shims := folder / "bin").mkdir()
    for command in COMMANDS:
        (shims / command).write_text(
            f'#!/bin/sh\necho {command} >>{shims}/calls\nexec {shutil.which(command)} "$@"\n'
        )
        (shims / command).chmod(0o755)
    env = cluster.env | {"PATH": f"{shims}{os.pathsep}{os.environ['PATH']}"}
    arguments = [sys.executable, __file__, "--measure", name, str(folder), str(count), job]
    done = subprocess.run(arguments, env=env, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    while cluster.run("squeue", "--noheader"):
        time.sleep(0.2)
    return *json.loads(done.stdout.splitlines()[-1]), (shims / "calls").read_text().split()


def compare(cluster, scratch, names, size, options):
    runs = {name: [] for name in names}
    # In turns, so that a busy moment falls on all alike. submitit's run is never short.
    for turn in range(options.rounds or (3 if size <= 1000 else 1)):
        for name in (name for name in names if name != "submitit" or not turn):
            runs[name].append(counted_run(cluster, scratch, name, size, options.command))
    medians = {name: sorted(results)[len(results) // 2] for name, results in runs.items()}
    for name, (seconds, megabytes, processor, calls) in medians.items():
        asked = calls.count("squeue") + calls.count("sacct")
        print(
            f"| {size:,} | {name} | {seconds:.1f} | {seconds / medians['raw'][0]:.2f} "
            f"| {calls.count('sbatch')} | {asked} | {processor:.1f} | {megabytes:.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--without", nargs="*", choices=list(RUNNERS)[1:], default=[])
    parser.add_argument("--rounds", type=int, help="3 for up to 1,000 jobs, else 1")
    parser.add_argument("--command", default="/bin/true", help="what each job runs")
    options = parser.parse_args()
    names = [name for name in RUNNERS if name not in options.without]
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
        print("| Jobs | Runner | Seconds | Ratio | sbatch calls | Status calls | Processor (s) | Peak MB |")
        print("|--:|---|--:|--:|--:|--:|--:|--:|")
        for size in options.sizes:
            compare(cluster, scratch, names, size, options)
        print("\n| Runner | Seconds from a command's end until its success is known |\n|---|--:|")
        for name in (name for name in names if name not in ("raw", "script")):
            print(f"| {name} | {counted_run(cluster, scratch, name, 0)[0]:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
    else:
        main()
