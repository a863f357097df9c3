"""A search of one trial, from its start to its result: with requirements that are built, and with none."""

import statistics
import tempfile
import time
from pathlib import Path

from prefect_training import Training, Tuning
from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run

ROUNDS = 9
REQUIREMENTS = ["hydra-core>=1.3"]


def seconds(folder: Path, key: str, requirements: list[str] | None) -> float:
    command = ["python", "-c", "print('loss=1')"]
    training = Training(command=command, base_dir=folder / "code", requirements=requirements)
    tuning = Tuning(training=training, space={"x": [1]}, strategy="grid", objective="loss", direction="min")
    started = time.perf_counter()
    LocalMachine(work_dir=folder / "work").run_tuning(tuning, Run(key), lambda result: None)
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "code").mkdir()
        seconds(folder, "build", REQUIREMENTS)
        pairs = [
            (seconds(folder, str(n), None), seconds(folder, str(n), REQUIREMENTS)) for n in range(ROUNDS)
        ]
    without, built = map(statistics.median, zip(*pairs, strict=True))
    print(f"No requirements: {without:.2f} s. Built earlier: {built:.2f} s. Ratio: {built / without:.2f}")


if __name__ == "__main__":
    main()
