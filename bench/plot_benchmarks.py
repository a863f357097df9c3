"""Reads and plots 128 by 128 files in the copy format, against a plain json and seaborn loop."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NODES, THREADS, REPEATS = 128, 2, 3

# The script that people write for this: one heatmap without numbers, and no checks, judging, table or report.
PLAIN = """
import json, re, sys
from pathlib import Path
import matplotlib
matplotlib.use("Agg")
import matplotlib.pyplot as plt, pandas as pd, seaborn as sns

rows = []
for path in Path(sys.argv[1]).glob("*.json"):
    source, destination = map(int, re.match(r"copy-n(\\d+)ton(\\d+)", path.name).groups())
    with open(path) as file:
        data = json.load(file)
    share = 8 * data["count"]
    time = sum(t["report"]["time"]["total"] / (t["task"]["iterations"] * share) for t in data["list"])
    rows.append((source, destination, 1e9 / time))
grid = pd.DataFrame(rows, columns=["s", "d", "rate"]).pivot(index="s", columns="d", values="rate")
plt.figure(figsize=(14, 13.5))
sns.heatmap(grid, cmap="Greens")
plt.savefig(sys.argv[2], dpi=150)
"""


def write_results(folder: Path, iterations: int) -> None:
    folder.mkdir()
    chance = random.Random(0)
    times = [round(chance.gauss(4e8, 1e7)) for _ in range(iterations)]
    lists = {"combined": times, "submission": [t // 4 for t in times], "completion": times}
    for source in range(NODES):
        for destination in range(NODES):
            total = round(sum(times) * chance.gauss(1, 0.03))
            thread = {"task": {"iterations": iterations}, "report": {"time": {"total": total, **lists}}}
            result = json.dumps({"count": THREADS, "list": [thread] * THREADS})
            (folder / f"copy-n{source}ton{destination}-1gib-4e.json").write_text(result)


def cost(*arguments: object) -> tuple[float, float]:
    """The seconds and peak megabytes of a new Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {arguments}")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    print(
        "| Iterations in a file | Program | Seconds | Time against plain | Peak MB |\n|--:|:--|--:|--:|--:|"
    )
    for iterations in (10, 100):
        with tempfile.TemporaryDirectory() as scratch:
            write_results(folder := Path(scratch, "results"), iterations)
            ours = [
                "-c",
                "from prefect_training.cli import main; main()",
                "plot",
                folder,
                "-o",
                f"{scratch}/out",
            ]
            plain = ["-c", PLAIN, folder, f"{scratch}/plain.png"]
            programs = {"plain loop": plain, "prefect-training plot": ours}
            trials = [{name: cost(*command) for name, command in programs.items()} for _ in range(REPEATS)]
            best = {name: min(trial[name] for trial in trials) for name in programs}
        for name, (seconds, megabytes) in best.items():
            ratio = seconds / best["plain loop"][0]
            print(f"| {iterations} | {name} | {seconds:.2f} | {ratio:.2f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
