"""How good a result each search has found by when, on tables of learning curves. Ours run the real Study.

search.py [--methods asha optuna-tpe-halving] [--seeds 20] [--keep FOLDER] [--plot FILE]
"""

import argparse
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import matplotlib.figure
import numpy as np
from _curves import HORIZON, TASKSET, Table, read_table, write_tables
from _ours import search_over
from _peers import HORIZONS, replay
from uv import find_uv_bin

from prefect_training import Training, TuningFailed
from prefect_training.tuning.study import Study

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.memory import Course, Site

OURS = ["asha", "bayesian", "hyperband"]
OPTUNA = [
    f"optuna-{sampler}-{pruner}" for sampler in ("random", "tpe") for pruner in ("halving", "hyperband")
]
PEERS = [*OPTUNA, "syne-asha", "syne-mobster"]
# The last release with MOBSTER among its baselines. It needs numpy 1, so uv gives it a Python of its own.
SYNE_TUNE = "syne-tune[gpsearchers]==0.13.0"
TIMES = [100, 200, 300, 600]


def our_search(strategy: str, table: Table, seed: int) -> list[tuple[float, float]]:
    def program(submission) -> Course:
        curve = table.curve(submission.work.hyperparameters)
        return Course(len(curve), [f"loss={loss}" for loss in curve], queued_for=1)

    site = Site(program, poll_interval=1)
    tuning = search_over(table, Training(command="fit"), strategy, HORIZON, seed)
    try:
        result = Study(tuning, site.backend(), site.run()).drive(lambda result: None)
    except TuningFailed as failure:
        print(f"{strategy} failed with seed {seed}: {str(failure).splitlines()[0]}")
        return []
    ends = {job.id: job.starts + job.course.seconds for job in site.started}
    return [(ends[trial.job_id], trial.value) for trial in result.trials if trial.state == "completed"]


def kept_at(method: str, file: Path, seed: int) -> Path:
    return file.with_name(f"{method}.{file.stem}.{seed}.json")


def completed(method: str, file: Path, seed: int) -> list[tuple[float, float]]:
    """When each trial completed, and its loss. Kept beside the table, since some peers take hours."""
    kept = kept_at(method, file, seed)
    if not kept.exists():
        if method.startswith("syne"):
            python = [
                find_uv_bin(),
                "run",
                "--isolated",
                "--no-project",
                "--python",
                "3.11",
                "--with",
                SYNE_TUNE,
            ]
            command = [*python, Path(__file__).with_name("_peers.py"), method, file, str(seed)]
            one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
            kept.write_text(subprocess.check_output(command, text=True, env=one_thread).splitlines()[-1])
        else:
            search = our_search if method in OURS else replay
            kept.write_text(json.dumps(search(method, read_table(file), seed)))
    return json.loads(kept.read_text())


def regrets_of(method: str, tasks: list[Path], seeds: Sequence[int]) -> np.ndarray:
    regrets = np.array(
        [[read_table(task).regret(completed(method, task, at)) for at in seeds] for task in tasks]
    )
    regrets[..., HORIZONS.get(method, HORIZON) + 1 :] = math.nan
    return regrets


def mean_and_error(regrets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each time, from regrets by task, seed and time. The error is that of the seeds, on these tasks."""
    tasks, seeds, _ = regrets.shape
    variance = regrets.var(axis=1, ddof=1).sum(axis=0) / seeds / tasks**2 if seeds > 1 else math.nan
    return regrets.mean(axis=(0, 1)), np.sqrt(variance) * np.ones(HORIZON + 1)


def print_family(family: str, regrets: dict[str, np.ndarray]) -> None:
    print(f"\n| {family} | Seeds | {' | '.join(map(str, TIMES))} |\n|---|--:|{'--:|' * len(TIMES)}")
    summary = {method: mean_and_error(runs) for method, runs in regrets.items()}
    for method, (mean, error) in summary.items():
        cells = " | ".join(f"{mean[at]:.3f} ± {error[at]:.3f}" if mean[at] >= 0 else "" for at in TIMES)
        print(f"| {method} | {regrets[method].shape[1]} | {cells} |")
    print()
    for peer in (method for method in PEERS if {method, "asha"} <= summary.keys()):
        (ours, our_error), (theirs, their_error) = summary["asha"], summary[peer]
        if len(ahead := np.flatnonzero(ours - theirs > np.hypot(our_error, their_error))):
            print(
                f"{peer} is ahead by more than the error at {len(ahead)} times "
                f"from {ahead[0]} to {ahead[-1]}, by up to {(ours - theirs)[ahead].max():.3f}."
            )


def plot(families: dict[str, dict[str, np.ndarray]], file: Path) -> None:
    figure = matplotlib.figure.Figure(figsize=(11, 4.6), layout="constrained")
    for axes, (family, regrets) in zip(
        figure.subplots(1, len(families), squeeze=False)[0], families.items(), strict=True
    ):
        for method, runs in regrets.items():
            mean, error = mean_and_error(runs)
            colour = "black" if method == "asha" else f"C{[*OURS, *PEERS].index(method) - 1}"
            axes.plot(mean, colour, label=method, linewidth=2.2 if method == "asha" else 1.2)
            axes.fill_between(range(len(mean)), mean - error, mean + error, color=colour, alpha=0.1, lw=0)
        axes.set(title=family, xlabel="Time, in steps", ylabel="Regret", yscale="log", xlim=(0, HORIZON))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_yticks([at for at in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1) if at >= axes.get_ylim()[0]])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--mobster-seeds", type=int, default=2, help="One search takes it minutes.")
    parser.add_argument("--taskset", type=Path, default=TASKSET, help="The folder of TaskSet's curves.")
    parser.add_argument("--keep", type=Path, help="A folder for finished searches, which are not run again.")
    parser.add_argument("--kept-only", action="store_true", help="Report on that folder, and run no search.")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    if not given.taskset.is_dir():
        print(f"Skipping TaskSet's curves: {given.taskset} is absent.")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := given.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        files, families = defaultdict(list), {}
        for file in write_tables(folder, given.taskset):
            files[file.name.partition("-")[0]].append(file)
        for family, tasks in files.items():
            families[family] = {}
            for method in given.methods:
                seeds = range(given.mobster_seeds if method == "syne-mobster" else given.seeds)
                if given.kept_only:
                    seeds = [at for at in seeds if all(kept_at(method, task, at).exists() for task in tasks)]
                if seeds:
                    families[family][method] = regrets_of(method, tasks, seeds)
            print_family(family, families[family])
    if given.plot:
        plot(families, given.plot)


if __name__ == "__main__":
    main()
