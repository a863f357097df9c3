"""asha stops real processes, on this machine and on Slurm, also when their steps arrive in a burst."""

import pytest

from prefect_training import Training, Tuning
from prefect_training.blocks import LocalMachine, SlurmCluster
from prefect_training.jobs.run import Run

# A bad trial stays at step 12 of 40 until it is stopped.
SCRIPT = """import sys, time
x = float(sys.argv[2])
print("\\n".join(f"loss={x + 1 / step}" for step in range(1, 13 if x else 41)), flush=True)
while x > 1:
    time.sleep(1)
"""


@pytest.mark.parametrize("place", ["local", "slurm"])
def test_trials_that_are_behind_are_stopped(place, tmp_path, request):
    if place == "slurm":
        request.getfixturevalue("slurm")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.py").write_text(SCRIPT)
    tuning = Tuning(
        training=Training(command="python fit.py", source=tmp_path / "code"),
        space={"x": [0, 5, 9]},
        first=[{"x": 0}, {"x": 5}, {"x": 9}],
        objective="loss",
        direction="minimize",
        strategy="asha",
    )
    compute = (LocalMachine if place == "local" else SlurmCluster)(work_dir=str(tmp_path / "work"))
    result = compute.run_tuning(tuning, Run("key"), lambda result: None)
    assert [trial.state for trial in result.trials] == ["completed", "pruned", "pruned"]
    assert (result.best.steps, result.best.curve[40]) == (40, 1 / 40)
