"""search.py's regret with real processes, on this machine and on a real Slurm, which needs root.

search_real.py [SEEDS]    Each step takes a second, and trials print their steps in bursts of three.
"""

import logging
import marshal
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _curves import TASKSET, WORKERS, read_table, write_tables
from _ours import search_over

from prefect_training import Training, TuningFailed
from prefect_training.blocks import Compute, LocalMachine, SlurmCluster
from prefect_training.jobs.run import Run

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.slurm import slurm_cluster

SECONDS = 200
SCRIPT = """import marshal, math, sys, time
with open(sys.argv[1], "rb") as file:
    rows = marshal.loads(file.read())
point = list(map(float, sys.argv[3::2]))
_, curve = min(rows, key=lambda row: math.dist(row[0], point))
for first in range(0, len(curve), 3):
    time.sleep(len(burst := curve[first : first + 3]))
    print("\\n".join(f"loss={loss}" for loss in burst))
"""


def regret(compute: Compute, strategy: str, file: Path, seed: int) -> float:
    table = read_table(file)
    training = Training(
        command=["python", "fit.py", file.with_suffix(".rows")],
        source=file.with_name("code"),
        resources={"cpus": 1, "memory": "100M"},
    )
    tuning = search_over(table, training, strategy, SECONDS, seed)
    try:
        best = compute.run_tuning(tuning, Run("bench"), lambda result: None).best
    except TuningFailed:
        return 1.0
    return table.regret([(0, best.value)])[-1]


def main() -> None:
    logging.disable(logging.WARNING)
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 3)
    with tempfile.TemporaryDirectory() as temporary, slurm_cluster(accounting=False) as cluster:
        os.environ.update(cluster.env)
        (code := Path(temporary, "code")).mkdir()
        (code / "fit.py").write_text(SCRIPT)
        files = write_tables(Path(temporary), TASKSET)[:4]
        for file, table in zip(files, map(read_table, files), strict=True):
            rows = list(zip(table.points.tolist(), table.curves.tolist(), strict=True))
            file.with_suffix(".rows").write_bytes(marshal.dumps(rows))
        computes = {
            "local": LocalMachine(work_dir=f"{temporary}/local", max_jobs=WORKERS * len(files)),
            "Slurm": SlurmCluster(work_dir=f"{temporary}/slurm"),
        }
        print(f"Regret after {SECONDS} s on {', '.join(file.stem for file in files)}.")
        for strategy in ("asha", "hyperband"):
            regrets = {name: [] for name in computes}
            for seed in seeds:
                # The trials only sleep, so all tasks run side by side in both places.
                with ThreadPoolExecutor(len(computes) * len(files)) as pool:
                    for name, compute in computes.items():
                        regrets[name] += [pool.submit(regret, compute, strategy, at, seed) for at in files]
            for name, futures in regrets.items():
                values = [future.result() for future in futures]
                error = statistics.stdev(values) / len(values) ** 0.5
                print(f"{strategy}, {name}: {statistics.mean(values):.2f} ± {error:.2f}", flush=True)


if __name__ == "__main__":
    main()
