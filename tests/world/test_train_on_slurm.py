import re
from pathlib import Path

import pytest

from prefect_training import JobFailed, Resources, Training
from prefect_training.blocks import SlurmCluster
from prefect_training.flows.train import train
from prefect_training.tasks import setup_world

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("slurm", "prefect_server")]

# The example, held at the start of its second epoch until Slurm's warning comes, however fast the machine.
OUTLASTS_ITS_LIMIT = """
from prefect_training.example import train

def held(run, crops, warned, go_on=train.Run.train_epoch):
    if (run.epoch, run.step) == (1, 0):
        warned.wait()
    return go_on(run, crops, warned)

train.Run.train_epoch = held
train.main()
"""
DIES = """
import os, signal
if os.environ["RANK"] == "3":
    raise OSError("the disk is on fire")
signal.pause()
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code").mkdir()
    return SlurmCluster(work_dir=tmp_path / "work")


def test_the_proof_reports_each_ranks_host_and_device(cluster):
    plan = setup_world(Resources(nodes=2), compute=cluster, prove=True)
    assert [(rank.rank, rank.device) for rank in plan.ranks] == [(0, "cpu"), (1, "cpu")]
    assert len({rank.host for rank in plan.ranks} & {"n1", "n2", "n3"}) == 2


def test_a_dead_rank_on_the_second_node_fails_the_job_with_its_traceback(cluster):
    Path("code/dies.py").write_text(DIES)
    layout = Resources(nodes=2, processes_per_node=2)
    with pytest.raises(JobFailed, match=r"(?s)Rank 3 on n\d failed.*OSError: the disk is on fire") as failure:
        train(Training(script="code/dies.py", resources=layout, data={"training": "code"}), compute=cluster)
    assert failure.value.result.exit_code == 1


def test_the_example_on_two_nodes_resumes_after_a_real_time_limit(cluster):
    Path("code/held.py").write_text(OUTLASTS_ITS_LIMIT)
    training = Training(
        script="code/held.py",
        hyperparameters={"epochs": 2, "width": 8},
        metrics={"val_accuracy": r"val_accuracy=(\S+)"},
        resources=Resources(nodes=2, time_limit="1m", slots=8),
    )
    result = train(training, compute=cluster, output="out")
    log = Path(result.log).read_text()
    assert "2 rank(s)" in log
    assert re.search(r"(?s)Time is nearly up: saved after (.*?)\n.*Resuming after \1\n", log), log
    assert result.metrics["val_accuracy"] > 0.35
    assert Path("out/model/model.pt").is_file()
