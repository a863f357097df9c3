"""Searches over commands, on the local machine."""

import csv
import os
import subprocess
import sys

import pytest

from prefect_training import Tuning, TuningFailed
from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run
from prefect_training.tasks.tuning import _Progress
from prefect_training.tuning.report import write_report

BARS = """import sys
from tqdm import tqdm
batch = int(sys.argv[2])
bar = tqdm(total=256 // batch, mininterval=0, miniters=1)
for loss in {64: [0.9, 0.7, 0.6, 0.5], 16: [0.8, 0.5, 0.3, 0.1]}[batch]:
    bar.reset()
    for _ in range(bar.total):
        bar.update()
    bar.set_postfix(loss=loss)
"""


@pytest.fixture
def compute(tmp_path):
    return LocalMachine(work_dir=tmp_path / "work")


@pytest.fixture
def search(tmp_path):
    def described(script, training=(), **fields):
        (tmp_path / "code").mkdir()
        (tmp_path / "code/fit.py").write_text(script)
        training = {"command": "python fit.py", "base_dir": tmp_path / "code", **dict(training)}
        usual = {"space": {"x": [1, 2]}, "strategy": "grid", "objective": "loss", "direction": "min"}
        return Tuning(training=training, **usual | fields)

    return described


def tuned(compute, tuning, on_progress=lambda result: None):
    return compute.run_tuning(tuning, Run("key"), on_progress)


def test_a_trial_that_draws_more_often_is_not_pruned_for_it(compute, search, tmp_path):
    result = tuned(compute, search(BARS, space={"batch": [64, 16]}, early_stopping=True))
    assert result.best.value == 0.1
    told = (tmp_path / "work/studies" / result.id / f"{result.best.number}.told.json").read_text()
    assert '"history": [0.8,0.5,0.3,0.1]' in told.replace("\n  ", "").replace("\n ", "")


def test_a_metric_in_a_file_is_live_enough_to_prune_on(compute, search):
    script = (
        "import sys, time\n"
        "bad = sys.argv[1] == '7'\n"
        "open('log.csv', 'w').write('loss\\n' + f'{9 if bad else 1}\\n' * 9)\n"
        "time.sleep(600 * bad)\n"
    )
    training = {"command": "python fit.py {trial}", "metrics": {"loss": {"file": "log.csv"}}}
    result = tuned(compute, search(script, training, space={"x": list(range(8))}, early_stopping=True))
    assert [trial.state for trial in result.trials] == ["completed"] * 7 + ["pruned"]


def test_a_missing_objective_lists_the_names_that_were_seen(compute, search):
    with pytest.raises(TuningFailed, match=r"printed no loss. The log has numbers named val_loss, acc"):
        tuned(compute, search("print('val_loss=0.5 acc: 1')"))


def test_trials_that_fail_alike_stop_the_search_and_their_cause_is_told_once(
    compute, search, tmp_path, caplog
):
    script = "import sys\nraise ValueError('no <room> for ' + sys.argv[2])"
    with pytest.raises(TuningFailed, match="first 5 trials all failed") as failure:
        tuned(compute, search(script, space={"x": list(range(20))}), _Progress(20, Run("key")))
    assert "Trials 0, 1, 2, 3 and 4 failed alike: ValueError: no <room>" in str(failure.value)
    assert str(failure.value).count("Traceback") == caplog.text.count("ValueError: no <room>") == 1
    assert caplog.text.count("failed as trial 0 did") == 4

    write_report(failure.value.result, None, tmp_path)
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert all(row["error"].endswith(f"ValueError: no <room> for {row['x']}") for row in rows)
    assert "Why trials 0, 1, 2, 3 and 4 failed" in (tmp_path / "report.html").read_text()
    assert "ValueError: no &lt;room&gt;" in (tmp_path / "report.html").read_text()


def test_the_repeat_script_runs_the_trial_as_it_was_and_keeps_no_secret(
    compute, search, tmp_path, monkeypatch
):
    script = (
        "import os, sys\n"
        "print('loss:', sys.argv[-1], sys.argv[2], os.environ['HUB_TOKEN'], os.listdir(sys.argv[1]))\n"
        "open(sys.argv[1] + '/weights', 'w')"
    )
    training = {"command": "python fit.py {model_dir} {trial}", "env": {"HUB_TOKEN": "s3cr3t-value"}}
    best = tuned(compute, search(script, training)).best
    (tmp_path / "code/fit.py").write_text("1 / 0")
    repeat = compute.backend().repeat_script(best.job_id, best.model)
    assert "s3cr3t" not in repeat
    assert "HUB_TOKEN" in subprocess.run(["bash", "-c", repeat], capture_output=True, text=True).stderr
    monkeypatch.setenv("HUB_TOKEN", "mine")
    for _ in range(2):
        assert f"loss: 1 {best.number} mine []" in subprocess.check_output(["bash", "-c", repeat], text=True)


def test_the_repeat_script_asks_for_logins_and_for_secrets_of_the_set_up(compute, search, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "prefect")
    compute = compute.model_copy(update={"setup": ["export HUB_TOKEN=s3cr3t-1"], "python": sys.executable})
    script = "import os\nprint('loss=1', os.environ['HUB_TOKEN'], os.environ['INDEX'])"
    best = tuned(compute, search(script, {"env": {"INDEX": "https://me:s3cr3t-2@localhost/simple"}})).best
    repeat = compute.backend().repeat_script(best.job_id, best.model)
    assert "s3cr3t" not in repeat
    env = os.environ | {"HUB_TOKEN": "mine", "INDEX": "ours"}
    assert "loss=1 mine ours" in subprocess.check_output(["bash", "-c", repeat], text=True, env=env)


def test_the_repeat_script_masks_a_secret_among_the_arguments(compute, search, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "s3cr3t-value")
    best = tuned(compute, search("print('loss=1')", {"hyperparameters": {"hub": "s3cr3t-value"}})).best
    repeat = compute.backend().repeat_script(best.job_id, best.model)
    assert "s3cr3t" not in repeat
    assert "Put a secret back" in repeat


def test_the_dry_run_shows_a_trials_exact_words(compute, search):
    tuning = search(
        "import shlex, sys\nprint('loss=1', shlex.join(sys.argv))", {"command": "python fit.py {model_dir}"}
    )
    planned = compute.plan_tuning(tuning, Run("key")).splitlines()[1].strip().removeprefix("python ")
    with open(tuned(compute, tuning).trials[0].log) as log:
        assert log.read() == f"loss=1 {planned}\n"
