"""Searches of 500 and 5,000 trials: the time to choose a trial, and the time and memory to resume.

The trials are entered into a ledger on disk. Times are the processor's.
"""

import random
import statistics
import tempfile
import time
import tracemalloc
from datetime import UTC, datetime
from pathlib import Path

from prefect_training import Training, Trial, Tuning
from prefect_training.jobs.identity import identify, label
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.local.backend import LocalBackend
from prefect_training.tuning.ledger import Ledger, Told
from prefect_training.tuning.search import Search
from prefect_training.tuning.study import Study

SPACE = {name: {"low": 1e-6, "high": 1.0, "log": True} for name in "abcdefg"} | {"kind": ["x", "y", "z"]}
STEPS = 50


def finished_trials(tuning: Tuning, folder: str, fingerprint: str) -> list[Told]:
    drawn, rng, records = Search(tuning.model_copy(update={"strategy": "random"}), ""), random.Random(0), []
    for number in range(tuning.trial_budget):
        params = drawn.suggest(number)
        steps = STEPS if tuning.strategy == "bayesian" or number % 10 == 0 else rng.choice([1, 1, 2, 4, 9])
        history = [params["a"] + rng.random() / step for step in range(1, steps + 1)]
        state = "completed" if steps == STEPS else "pruned"
        trial = Trial(number=number, state=state, params=params, value=history[-1], started=datetime.now(UTC))
        job = {"name": "trial", "kind": "Training", "identity": "", "number": 1, "scope": "key"}
        attempt = Attempt(**job, folder=f"{folder}/jobs/{number}", fingerprint=fingerprint)
        Path(attempt.folder).mkdir(parents=True)
        records.append(Told(trial=trial, history=history, attempt=attempt))
    return records


def measure(strategy: str, trials: int, folder: str) -> tuple[float, float, float]:
    Path(folder, "code").mkdir()
    training = Training(command="true", source=f"{folder}/code")
    goal = {"objective": "loss", "direction": "minimize", "strategy": strategy, "max_trials": trials}
    tuning, backend = Tuning(training=training, space=SPACE, **goal), LocalBackend(folder)
    records = finished_trials(tuning, folder, backend.check(tuning).id)
    Ledger(backend.files, label(tuning.title, identify(tuning, "key", backend.place))).enter(records)

    def resume() -> float:
        began = time.process_time()
        assert len(Study(tuning, backend, Run("key")).drive(lambda result: None).trials) == trials
        return time.process_time() - began

    seconds = min(resume(), resume())
    tracemalloc.start()
    resume()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    search, choices = Search(tuning, ""), []
    for told in records:
        search.replay(told.trial.number, told.trial.params)
        search.tell(told.trial, told.history)
    for number in range(trials, trials + 9):
        began = time.process_time()
        search.suggest(number)
        choices.append(time.process_time() - began)
    return statistics.median(choices), seconds, peak / 2**20


def main() -> None:
    print("| Strategy | Choosing, 500 / 5,000 (ms) | Resuming (s) | Ratio | Memory (MiB) | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for strategy in ("asha", "bayesian", "hyperband"):
        with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
            small, large = measure(strategy, 500, few), measure(strategy, 5000, many)
        print(
            f"| `{strategy}` | {small[0] * 1000:.0f} / {large[0] * 1000:.0f} | {small[1]:.2f} / "
            f"{large[1]:.2f} | {large[1] / small[1]:.1f} | {small[2]:.1f} / {large[2]:.1f} "
            f"| {large[2] / small[2]:.1f} |"
        )


if __name__ == "__main__":
    main()
