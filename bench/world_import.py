"""What the world costs a job at start-up, beside bare Python, submitit and torchrun."""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import prefect_training

ROUNDS = 30
SLOW_ROUNDS = 3
IMPORT_BUDGET_MS = 50
LAUNCH = ["-m", "prefect_training.world.launch", "--script-mode", "--processes"]
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node"]
IMPORT = ["-c", "import prefect_training.world"]

# The label, Python's arguments, and how many times to run them.
CASES = [
    ("bare Python", ["empty.py"], ROUNDS),
    ("import prefect_training.world", IMPORT, ROUNDS),
    ("the same, with no site-packages", ["-S", *IMPORT], ROUNDS),
    ("launcher, 1 rank", [*LAUNCH, "1", "empty.py"], ROUNDS),
    ("launcher, 2 ranks", [*LAUNCH, "2", "empty.py"], ROUNDS),
    ("torchrun, 2 ranks", [*TORCHRUN, "2", "empty.py"], SLOW_ROUNDS),
]
if importlib.util.find_spec("submitit"):
    CASES.insert(3, ("import submitit.helpers", ["-c", "import submitit.helpers"], ROUNDS))


def milliseconds(arguments: list[str], folder: str) -> float:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, env=env, check=True, capture_output=True)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    times: dict[str, list[float]] = {label: [] for label, _, _ in CASES}
    with tempfile.TemporaryDirectory() as folder:
        # As in a source bundle: a copy of the package beside the script.
        shutil.copytree(prefect_training.__path__[0], Path(folder, "prefect_training"))
        Path(folder, "empty.py").touch()
        for turn in range(ROUNDS):  # Interleaved, so that a busy spell slows all alike.
            for label, arguments, rounds in CASES:
                if turn < rounds:
                    times[label].append(milliseconds(arguments, folder))
    medians = {label: statistics.median(values) for label, values in times.items()}
    bare = medians["bare Python"]
    print("| Start-up | Median, ms | Over bare Python, ms | Ratio to bare Python |\n|---|--:|--:|--:|")
    for label, median in medians.items():
        print(f"| {label} | {median:.1f} | {median - bare:.1f} | {median / bare:.2f} |")
    cost = medians["import prefect_training.world"] - bare
    if cost >= IMPORT_BUDGET_MS:
        sys.exit(f"The import takes {cost:.0f} ms, over its budget of {IMPORT_BUDGET_MS} ms.")


if __name__ == "__main__":
    main()
