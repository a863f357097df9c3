"""The flows and the `jobs` command, with saved blocks on a real Prefect server."""

import json
import signal
import subprocess
import sys
from uuid import uuid4

import pytest

from prefect_training import InvalidInput, Resources
from prefect_training.blocks import LocalMachine, SlurmCluster
from prefect_training.cli import main
from prefect_training.flows.job import choose_job
from tests.slurm.helpers import queued
from tests.support.contract import AWKWARD, execution, run
from tests.support.processes import REPOSITORY, eventually, running

pytestmark = pytest.mark.xdist_group("slurm")


def saved(block):
    block.save(name := f"test-{uuid4().hex}")
    return f"{block.get_block_type_slug()}/{name}"


@pytest.fixture
def block(slurm, prefect_server, tmp_path):
    return SlurmCluster(work_dir=tmp_path / "work", poll_interval="1s", time_limit="11:00:00")


@pytest.fixture
def cli(capsys):
    def output_of(*words):
        capsys.readouterr()
        main(list(map(str, words)))
        return capsys.readouterr().out

    return output_of


def test_the_job_flow_survives_kill_9_and_ctrl_c_cancels(slurm, block, counter, tmp_path):
    def flow(key):
        then = 'echo streamed; until [ -e go ]; do sleep 0.1; done; echo 42 >"$PREFECT_TRAINING_OUTPUT_DIR/a"'
        options = ["--compute", compute, "--name", "flowing", "--key", key, "--output", tmp_path / "out"]
        return [sys.executable, REPOSITORY / "flows/job.py", *options, "--", *counter.job(then).command]

    compute, log = saved(block), tmp_path / "flow.log"
    with (
        running(flow("first"), log) as killed,
        running(flow("second"), tmp_path / "other.log") as interrupted,
    ):
        eventually(lambda: counter.runs() == 2 and "streamed" in log.read_text())
        killed.kill()
        interrupted.send_signal(signal.SIGINT)
        assert interrupted.wait() != 0
    assert len(queued(slurm, "flowing")) == 1
    counter.release()
    subprocess.run(flow("first"), check=True)
    assert ((tmp_path / "out/a").read_text(), counter.runs()) == ("42\n", 2)


def test_a_search_whose_trials_are_slurm_jobs_over_ssh(slurm, prefect_server, login_node, tmp_path, cli):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.py").write_text(
        "import os, sys\nprint('loss=' + sys.argv[2])\n"
        "open(os.environ['SM_MODEL_DIR'] + '/by.txt', 'w').write(os.environ['SLURM_JOB_NAME'])\n"
    )
    (tmp_path / "code/hpo.yaml").write_text(
        "name: light\nobjective: loss\ndirection: minimize\nmax_trials: 3\nmax_parallel: 2\n"
        "space: {x: {low: 0.0, high: 1.0}}\n"
        "training: {script: fit.py, metrics: {loss: 'loss=(\\S+)'}, data: {a: '~/.profile'}}\n"
    )
    compute = saved(SlurmCluster(work_dir=tmp_path / "work", poll_interval="1s", **login_node.fields))
    search = ["hpo", "--config", tmp_path / "code/hpo.yaml", "--compute", compute]
    assert "--array" not in cli(*search, "--dry-run")
    cli(*search, "--output", tmp_path / "out")
    best = json.loads((tmp_path / "out/result.json").read_text())["best"]
    assert best["value"] == best["params"]["x"]
    assert (tmp_path / "out/model/by.txt").read_text().startswith("light-trial-")
    assert [row["state"] for row in json.loads(cli("jobs", "list", "--json", "--compute", compute))] == [
        "completed"
    ] * 3


def test_a_dry_run_prints_the_script_and_starts_nothing(block, cli, tmp_path):
    options = ["--compute", saved(block), "--gpus", "2", "--env", "API_KEY=hush-hush", "--dry-run"]
    plan = cli("job", *options, "--", "echo", "--help")
    assert all(part in plan for part in ("--gpus-per-node=2", "--time=11:00:00", "exec -- echo --help"))
    assert "hush" not in plan
    assert not (tmp_path / "work").exists()


def test_typed_options_override_a_config_file(tmp_path):
    (tmp_path / "prep.yaml").write_text("command: [echo, 1]\nenv: {A: a}\nresources: {cpus: 2, memory: 1G}\n")
    job = choose_job(str(tmp_path / "prep.yaml"), {"env": {"B": "b"}}, {"cpus": 4, "gpus": None})
    assert (job.name, job.command, job.env) == ("prep", ("echo", "1"), {"A": "a", "B": "b"})
    assert job.resources == Resources(cpus=4, memory="1G")
    with pytest.raises(InvalidInput, match="nothing to run"):
        choose_job(None, {}, {})


@pytest.mark.parametrize("on_slurm", [True, False])
def test_jobs_whose_run_is_gone_are_listed_read_and_cancelled(block, counter, cli, tmp_path, on_slurm):
    block = block if on_slurm else LocalMachine(work_dir=tmp_path / "work", max_jobs=9)
    where = ["--compute", saved(block)]

    def states():
        return [row["state"] for row in json.loads(cli("jobs", "list", "--json", *where))]

    assert "no jobs" in cli("jobs", "list", *where)
    scopes = ["a", "b", AWKWARD, AWKWARD]
    works = [counter.waiting_job(name=name) for name in ("twin", "twin", "one", "two")]
    handles = [execution(block.backend, scope).start(work) for scope, work in zip(scopes, works, strict=True)]
    failed = execution(block.backend).start(counter.job("echo the cause; exit 3", name="bad"))
    execution(block.backend).attach([counter.job(name="unsent")])
    eventually(lambda: states() == ["running"] * 4 + ["failed", "not submitted"])
    assert len(cli("jobs", "list", *where).splitlines()) == 7
    for name in ("bad", failed.job_id, failed.attempt.job_name):
        assert cli("jobs", "logs", name, "--follow", *where) == "the cause\n"

    for mistake in (["twin"], ["absent"], ["--key", "absent"], []):
        with pytest.raises(SystemExit, match="2"):
            cli("jobs", "cancel", *mistake, *where)
    assert "already ended" in cli("jobs", "cancel", "bad", *where)
    cli("jobs", "cancel", handles[0].attempt.job_name, "unsent", *where)
    cli("jobs", "cancel", "--key", AWKWARD, *where)
    eventually(lambda: states() == ["cancelled", "running", "cancelled", "cancelled", "failed", "cancelled"])
    cli("jobs", "cancel", handles[1].job_id, *where)
    eventually(lambda: "running" not in states())
    counter.release()
    assert run(block.backend, works[0], scope="a")[0].attempt == 2
