"""`searches attach` and `train --from-best`, through real flows."""

import json
from contextlib import suppress

import pytest

from prefect_training import JobFailed, cli
from prefect_training.blocks import LocalMachine
from prefect_training.flows.hpo import choose_tuning
from prefect_training.flows.train import train
from prefect_training.jobs.run import Run
from tests.support.memory import Killed

pytestmark = [pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]

SCRIPT = """echo "$1 $2" >>"$LAB/runs"
test "$2" != 2 -o -e "$LAB/mended" || exit 1
echo "$1 $2" >"$3/weights"
echo "loss=$(($1 + $2))"
"""
CONFIG = """training:
  command: bash fit.sh {{params.x}} {{seed}} {{model_dir}}
  env: {{LAB: '{lab}'}}
space:
  x: [20, 10]
objective: loss
direction: minimize
strategy: grid
"""


def die(result):
    if result.trials:
        raise Killed


def test_an_abandoned_search_is_finished_and_its_winner_trained_with_seeds(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.sh").write_text(SCRIPT)
    (tmp_path / "code/search.yaml").write_text(CONFIG.format(lab=tmp_path))
    key, out = tmp_path.name, tmp_path / "out"
    # As for a search that another checkout began, its identity is not the hash of its description.
    tuning = choose_tuning(None, str(tmp_path / "code/search.yaml"), None).known_as("f" * 64)
    with suppress(Killed):
        LocalMachine().run_tuning(tuning, Run(key), die)
    cli.main(["searches", "attach", key, "--output", str(out)])
    assert json.loads((out / "result.json").read_text())["id"] == "tune-ffffffffffff"
    assert (out / "model/weights").read_text() == "10 0\n"

    with pytest.raises(JobFailed, match="1 of 3 jobs"):
        train(from_best=key, seeds=3, key=key, output=str(out))
    assert json.loads((out / "seeds.json").read_text())["metrics"]["loss"]["count"] == 2
    (tmp_path / "mended").touch()
    train(from_best=key, seeds=3, key=key, output=str(out))
    assert (out / "seeds.csv").read_text().splitlines()[1] == "loss,3,12.0,1.0,11.0,13.0,10.0"
    assert "loss 12 ± 1" in (out / "report.html").read_text()
    assert (out / "model/weights").read_text() == "10 1\n"
    runs = sorted((tmp_path / "runs").read_text().splitlines())
    assert runs == ["10 0", "10 1", "10 2", "10 2", "10 3", "20 0"]
