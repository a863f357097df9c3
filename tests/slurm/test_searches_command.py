from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefect_training import Training, Tuning, TuningFailed
from prefect_training.blocks import SlurmCluster
from prefect_training.cli import searches_command
from prefect_training.jobs.run import Run
from tests.slurm.helpers import assert_nothing_is_left
from tests.support.processes import eventually

pytestmark = pytest.mark.xdist_group("slurm")

SCRIPT = 'echo "loss=$1"; echo 1234 >"$2/weights"; test "$1" != 3 || sleep 600'


def test_a_search_is_watched_cancelled_and_cleaned_over_ssh(slurm, login_node, tmp_path, monkeypatch, capsys):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.sh").write_text(SCRIPT)
    training = Training(command="bash fit.sh {params.x} {model_dir}", base_dir=tmp_path / "code")
    aim = {"objective": "loss", "direction": "min", "strategy": "grid", "max_parallel": 3}
    tuning = Tuning(name="watched", training=training, space={"x": [1, 2, 3]}, **aim)
    block = SlurmCluster(work_dir=tmp_path / "work", poll_interval="1s", **login_node.fields)
    monkeypatch.setattr(searches_command, "read_compute", lambda name: block)
    seen = []
    with ThreadPoolExecutor() as pool:
        driver = pool.submit(block.run_tuning, tuning, Run("key"), seen.append)
        eventually(lambda: driver.done() or (seen and len(seen[-1].trials) == 2))
        watcher = pool.submit(searches_command.watch, "key")
        searches_command.cancel("key")
        watcher.result()
        with pytest.raises(TuningFailed, match="was stopped") as stopped:
            driver.result()
    assert "key: stopped." in capsys.readouterr().out
    assert_nothing_is_left(slurm, "watched")
    searches_command.clean("key", yes=True)
    kept = [(Path(at.model).exists(), Path(at.log).exists()) for at in stopped.value.result.trials]
    assert kept == [(True, True), (False, True)]
