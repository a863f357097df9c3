"""Optuna's and Syne Tune's own schedulers, on a table of curves.

Syne Tune needs numpy 1, so this also runs by itself: `_peers.py METHOD TABLE SEED` prints what completed.
"""

import json
import logging
import math
import sys
from datetime import datetime
from pathlib import Path

from _curves import HORIZON, WORKERS, Table, read_table

# MOBSTER takes half a second for a trial at first, and ever longer.
HORIZONS = {"syne-mobster": 300}


class Optuna:
    def __init__(self, table: Table, seed: int, sampler: str, pruner: str) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        samplers = {"random": optuna.samplers.RandomSampler, "tpe": optuna.samplers.TPESampler}
        self._names, self._states, self._trials = table.names, optuna.trial.TrialState, {}
        self._study = optuna.create_study(
            study_name=str(seed),
            sampler=samplers[sampler](seed=seed),
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1)
            if pruner == "halving"
            else optuna.pruners.HyperbandPruner(min_resource=1, max_resource=table.curves.shape[1]),
        )

    def start(self, number: int) -> dict:
        trial = self._trials[number] = self._study.ask()
        return {name: trial.suggest_float(name, 0, 1) for name in self._names}

    def goes_on(self, number: int, step: int, loss: float, is_last: bool) -> bool:
        trial = self._trials[number]
        trial.report(loss, step)
        if is_last and math.isfinite(loss):
            self._study.tell(trial, loss)
        elif is_last or trial.should_prune():
            self._study.tell(trial, state=self._states.FAIL if is_last else self._states.PRUNED)
        else:
            return True
        return False


class SyneTune:
    def __init__(self, table: Table, seed: int, name: str) -> None:
        from syne_tune.config_space import uniform
        from syne_tune.optimizer.baselines import ASHA, MOBSTER

        logging.disable(logging.WARNING)
        self._trials = {}
        self._scheduler = {"asha": ASHA, "mobster": MOBSTER}[name](
            {name: uniform(0, 1) for name in table.names},
            metric="loss",
            mode="min",
            resource_attr="step",
            max_t=table.curves.shape[1],
            type="stopping",
            random_seed=seed,
            # MOBSTER refits its kernel for every tenth trial; its default, each one, is too slow to repeat.
            search_options={"debug_log": False, "opt_skip_init_length": 30, "opt_skip_period": 10},
        )

    def start(self, number: int) -> dict:
        from syne_tune.backend.trial_status import Trial

        self._trials[number] = Trial(number, self._scheduler.suggest(number).config, datetime.now())
        self._scheduler.on_trial_add(self._trials[number])
        return self._trials[number].config

    def goes_on(self, number: int, step: int, loss: float, is_last: bool) -> bool:
        trial, result = self._trials[number], {"loss": loss, "step": step}
        # Its rungs and its model take no NaN, so a script that diverges fails at once.
        if not math.isfinite(loss):
            self._scheduler.on_trial_error(trial)
            return False
        decision = self._scheduler.on_trial_result(trial, result)
        if is_last:
            self._scheduler.on_trial_complete(trial, result)
        elif decision != "CONTINUE":
            self._scheduler.on_trial_remove(trial)
        return decision == "CONTINUE" and not is_last


def replay(method: str, table: Table, seed: int) -> list[tuple[float, float]]:
    """When each trial completed, and its loss. A step takes one unit of time, and a start one more."""
    library, *options = method.split("-")
    peer = {"optuna": Optuna, "syne": SyneTune}[library](table, seed, *options)
    running, completed, started, horizon = {}, [], 0, HORIZONS.get(method, HORIZON)
    for now in range(horizon + 1):
        for number, (start, curve) in list(running.items()):
            if step := now - start - 1:
                if step == len(curve) and math.isfinite(curve[-1]):
                    completed.append((now, curve[-1]))
                if not peer.goes_on(number, step, curve[step - 1], step == len(curve)):
                    del running[number]
        # A trial that starts later cannot complete.
        while len(running) < WORKERS and now + table.curves.shape[1] < horizon:
            running[started] = now, table.curve(peer.start(started))
            started += 1
    return completed


if __name__ == "__main__":
    print(json.dumps(replay(sys.argv[1], read_table(Path(sys.argv[2])), int(sys.argv[3]))))
