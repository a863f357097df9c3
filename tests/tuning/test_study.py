import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefect_training import StaleResult, Training, Tuning, TuningFailed
from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run
from prefect_training.tuning.result import Trial
from prefect_training.tuning.search import Search

PRELUDE = """import json, os, sys, time
globals().update(json.loads(os.environ["SM_HPS"]))
with open(os.environ["RUNS"], "a") as runs:
    print(os.environ["SM_HPS"], file=runs)
"""


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.compute = LocalMachine(work_dir=folder / "work", max_jobs=4)
        (folder / "code").mkdir()
        self.write("print(f'loss={(x - 3) ** 2}')")

    def write(self, body):
        (self.folder / "code/fit.py").write_text(PRELUDE + body)

    def tuning(self, **fields):
        training = Training(script=self.folder / "code/fit.py", env={"RUNS": self.folder / "runs"})
        defaults = {"space": {"x": {"low": -10.0, "high": 10.0}}, "direction": "minimize", "seed": 1}
        return Tuning(training=training, objective="loss", **defaults | fields)

    def tune(self, key="key", on_progress=lambda result: None, **fields):
        return self.compute.run_tuning(self.tuning(**fields), Run(key), on_progress)

    @property
    def runs(self):
        return (self.folder / "runs").read_text().splitlines()


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def params(result):
    return [trial.params for trial in result.trials]


@pytest.mark.parametrize(("direction", "best"), [("minimise", 3), ("Maximize", 1)])
def test_a_grid_tries_each_point_once(direction, best, lab):
    space = {"x": {"low": 1, "high": 4}, "flag": [1, True, "1"]}
    result = lab.tune(strategy="grid", space=space, direction=direction, max_trials=99, max_parallel=4)
    assert len(set(lab.runs)) == len(lab.runs) == 12
    assert result.best.params["x"] == best


def test_bayesian_search_beats_random_search(lab):
    def best_of(strategy, seed):
        space = {name: {"low": -10.0, "high": 10.0} for name in "xy"}
        search, losses = Search(lab.tuning(strategy=strategy, seed=seed, space=space), "id"), []
        for number in range(40):
            point = search.suggest(number)
            losses.append((point["x"] - 3) ** 2 + point["y"] ** 2)
            search.tell(Trial(number=number, state="completed", params=point, value=losses[-1]), [])
        return min(losses)

    assert 2 * sum(best_of("bayesian", s) for s in range(5)) < sum(best_of("random", s) for s in range(5))


def test_ranges_hold_and_log_scales_spread(lab):
    space = {"lr": {"low": 1e-6, "high": 1.0, "log": True}, "n": {"low": 2, "high": 4}, "c": [[1, 2], None]}
    search = Search(lab.tuning(strategy="random", space=space), "id")
    points = [search.suggest(number) for number in range(60)]
    assert 15 < sum(1e-6 <= point["lr"] < 1e-3 for point in points) < 45
    assert {point["n"] for point in points} == {2, 3, 4}
    assert {str(point["c"]) for point in points} == {"[1, 2]", "None"}


def test_a_search_is_found_again_by_its_id(lab):
    result = lab.tune(max_trials=2)
    assert lab.compute.find_tuning(result.id) == result


def test_bad_trials_are_recorded_and_the_study_goes_on(lab):
    lab.write(
        "if x == 0: sys.exit('broken')\nif x != 1: print('loss=9'); print('loss=' + ['nan', '1'][x - 2])"
    )
    result = lab.tune(strategy="grid", space={"x": [0, 1, 2, 3]})
    assert [trial.state for trial in result.trials] == ["failed"] * 3 + ["completed"]
    causes = ["broken", "printed no loss", "ended with loss = nan", ""]
    assert all(cause in trial.error for cause, trial in zip(causes, result.trials, strict=True))
    assert result.best.value == 1
    lab.tune(strategy="grid", space={"x": [0, 1, 2, 3]})
    assert len(lab.runs) == 4


@pytest.mark.parametrize("body", ["sys.exit('no such layer')", "print('no such layer')"])
def test_a_broken_script_stops_early_and_the_mended_one_repeats_those_trials(body, lab):
    lab.write(body)
    with pytest.raises(TuningFailed, match=r"(?s)first 5 trials all failed.*no such layer") as failure:
        lab.tune(max_trials=50)
    assert len(lab.runs) == 5
    lab.write("print('loss=1')")
    result = lab.tune(max_trials=6)
    assert [trial.state for trial in result.trials] == ["completed"] * 6
    assert params(result)[:5] == params(failure.value.result)


def test_two_drivers_make_one_study(lab):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: lab.tune(max_trials=5, max_parallel=2), range(2))
    assert first == second
    assert len(lab.runs) == 5


def test_trials_of_old_code_are_not_mixed_with_new(lab):
    lab.tune(max_trials=2)
    lab.write("print('loss=0')")
    with pytest.raises(StaleResult, match=r"fit\.py changed"):
        lab.tune(max_trials=3)
    assert len(lab.runs) == 2


def test_an_edit_in_mid_study_does_not_reach_its_trials(lab):
    result = lab.tune(max_trials=4, on_progress=lambda _: lab.write("sys.exit(1)"))
    assert [trial.state for trial in result.trials] == ["completed"] * 4


@pytest.mark.parametrize("body", ["sys.exit(1)", "pass"])
def test_trials_that_failed_before_an_interruption_are_repeated_with_the_mended_script(body, lab):
    def crash_after_two(result):
        if len(result.trials) == 2:
            raise SystemExit

    lab.write(body)
    with pytest.raises(SystemExit):
        lab.tune(max_trials=2, on_progress=crash_after_two)
    lab.write("print('loss=1')")
    assert [trial.state for trial in lab.tune(max_trials=3).trials] == ["completed"] * 3


def test_a_log_or_the_flow_file_beside_the_script_does_not_block_a_resume(lab, monkeypatch, caplog):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(lab.folder / "code/flow.py"), raising=False)
    for budget in (1, 2):
        for name in ("run.log", ".fit.py.swp", "flow.py"):
            (lab.folder / "code" / name).write_text(f"max_trials={budget}")
        lab.tune(max_trials=budget)
    assert len(lab.runs) == 2
    assert "since then flow.py changed." in caplog.text
