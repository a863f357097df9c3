"""A light search for tests of whole flows."""

import os
import sys

from tests.support.processes import REPOSITORY

SCRIPT = """import argparse, os, pathlib, time
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
lr = parser.parse_args().lr
lab = pathlib.Path(os.environ["LAB"])
with open(lab / "runs", "a") as runs:
    print(lr, os.getpid(), file=runs)
while len((lab / "runs").read_text().splitlines()) > 2 and (lab / "hold").exists():
    time.sleep(0.1)
pathlib.Path(os.environ["SM_MODEL_DIR"], "weights").write_text(str(lr))
print(f"loss={lr}")
"""
CONFIG = """training:
  script: train.py
  env: {{LAB: '{lab}'}}
space:
  lr: {{type: float, low: 1e-3, high: 1e-1, log: true}}
objective: loss
direction: minimize
max_trials: 5
max_parallel: 2
seed: 0
"""


def write_search(lab, folder="project"):
    """Its trials note themselves in lab/runs. While lab/hold exists, only the first two can end."""
    (lab / folder).mkdir()
    (lab / folder / "train.py").write_text(SCRIPT)
    (lab / folder / "search.yaml").write_text(CONFIG.format(lab=lab))
    return lab / folder / "search.yaml"


def started_trials(lab):
    lines = (lab / "runs").read_text().splitlines() if (lab / "runs").exists() else []
    return [(float(lr), int(pid)) for lr, pid in map(str.split, lines)]


def flow_command(name, *arguments):
    return [sys.executable, str(REPOSITORY / "flows" / f"{name}.py"), *map(os.fspath, arguments)]
