"""Prices, the cap and the overflow as a user meets them, on two local machines."""

import csv
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from prefect_training import InvalidInput, Job, Resources, Training, TuningFailed
from prefect_training.blocks import LocalMachine, SageMaker, SlurmCluster
from prefect_training.blocks.compute import from_note
from prefect_training.cli import flow_command, jobs_command, main, searches_command
from prefect_training.flows.hpo import hpo
from prefect_training.flows.pipeline import PipelineResult, outcome, pipeline, with_findings
from prefect_training.flows.train import choose_training
from prefect_training.jobs.records import Elsewhere
from prefect_training.jobs.run import Run
from prefect_training.jobs.spending import format_money
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tasks import download_best_model, train, tune
from tests.support.detached import Lab
from tests.support.processes import eventually

pytestmark = pytest.mark.xdist_group("prefect")

LIMITED = {"resources": {"time_limit": "3594s"}}


@pytest.fixture
def paid(tmp_path):
    """On which a trial can cost 2."""
    return LocalMachine(work_dir=tmp_path / "paid", price_per_hour=2, max_jobs=4)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab = Lab(tmp_path, LocalMachine(work_dir=tmp_path / "free", max_jobs=1))
    for command in (jobs_command, searches_command):
        monkeypatch.setattr(command, "read_compute", lambda name: lab.block)
    yield lab
    lab.close()


@pytest.fixture
def full(lab):
    """The lab, with its only job slot taken."""
    supervisor, taken = Supervisor(lab.block.backend(), Run("other")), lab.folder / "taken"
    supervisor.start(Job(name="blocker", command=["sh", "-c", 'touch "$0"; sleep 900', taken]))
    eventually(taken.exists)
    yield lab
    supervisor.stop_all()


@pytest.mark.parametrize("price", [-1, float("nan"), float("inf")])
def test_a_price_that_is_none_is_refused(price):
    with pytest.raises(ValidationError, match="price_per_hour"):
        LocalMachine(price_per_hour=price)


def test_a_note_finds_the_block_again_without_its_secrets(tmp_path):
    block = SlurmCluster(work_dir=tmp_path, setup=["export TOKEN=s3cr3t"], price_per_hour=1.5)
    assert "s3cr3t" not in block.note()
    assert from_note(block.note()).model_dump() == block.model_dump() | {"setup": []}


def test_what_cannot_hold_is_refused_before_anything_is_written(lab, paid):
    twin = LocalMachine(work_dir=f"{lab.folder}/free/", price_per_hour=1)
    for given, words in [
        ({"overflow": twin}, "overflow: local-machine is where the search runs already"),
        ({"overflow": paid, "max_cost": 1.9}, "1.9 is less than the 2 that one job can cost"),
        ({"overflow": paid, "detach": True}, "cannot reach the overflow"),
        ({"max_cost": -1}, "max_cost"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            hpo.fn(lab.tuning(LIMITED), compute=lab.block, key="key", **given)
    with pytest.raises(InvalidInput, match="overflow: 'aws' does not name a block"):
        hpo.fn(lab.tuning(), compute=lab.block, overflow="aws")
    with pytest.raises(InvalidInput, match="3 is less than the 4"):
        pipeline.fn(lab.tuning(LIMITED), compute=paid, resources=Resources(time_limit="7194s"), max_cost=3)
    with pytest.raises(InvalidInput, match="raw request"):
        tune.fn(
            {},
            compute=SageMaker(role_arn="arn:aws:iam::123456789012:role/r", output_uri="s3://bucket/x"),
            overflow=paid,
        )
    assert not [*lab.folder.glob("free"), *lab.folder.glob("paid")]


def test_the_dry_run_gives_the_worst_case_unless_it_is_free(lab, paid, capsys):
    def plan(training=LIMITED, **given):
        hpo.fn(lab.tuning(training), compute=lab.block, dry_run=True, **given)
        return capsys.readouterr().out

    assert "Cost" not in plan()
    assert "a trial on local-machine (overflow): at most 2.00" in (words := plan(overflow=paid))
    assert "the search: at most 8.00 without retries" in words
    assert "never more than 5 (max_cost)" in plan(overflow=paid, max_cost=5)
    assert "no bound: set resources.time_limit" in plan({}, overflow=paid)


def test_hpo_sends_data_only_for_a_move_and_reports_the_cost(prefect_server, full, paid, capsys):
    lab, output = full, full.folder / "out"
    with tarfile.open(archive := lab.folder / "rows.tar", "w") as tar:
        tar.add(lab.project / "data/rows", "rows")
    lab.open(4)
    tuning = lab.tuning(LIMITED, overflow_after="1s", max_parallel=4)
    given = {"data": {"rows": str(archive)}, "compute": lab.block, "overflow": paid, "max_cost": 9}
    result = hpo(tuning, output=str(output), key="key", **given)
    assert (lab.runs, (output / "model/weights").read_text()) == ([0, 1, 2, 3], "1 rows\n")
    (sent,) = (lab.folder / "paid").rglob("rows")
    assert lab.env_of(0)["SM_CHANNEL_ROWS"] == str(sent.parent)
    saved = json.loads((output / "result.json").read_text())
    assert saved["cost_by_compute"] == {"local-machine (overflow)": pytest.approx(result.cost)}
    with open(output / "trials.csv", newline="") as file:
        assert (
            0
            < sum(float(row["cost"]) for row in csv.DictReader(file))
            == pytest.approx(result.cost, abs=1e-5)
        )
    assert "spent of max_cost 9" in (output / "report.html").read_text()

    capsys.readouterr()
    searches_command.list_searches(as_json=True)
    assert json.loads(capsys.readouterr().out)[0]["cost"] == result.cost
    searches_command.clean("key", yes=True)
    assert [Path(trial.model).exists() for trial in result.trials] == [True, False, False, False]

    unused = LocalMachine(work_dir=lab.folder / "unused", price_per_hour=1)
    heir = hpo(tuning, output=str(output), key="heir", learn_from="key", **given | {"overflow": unused})
    assert (heir.best.model, heir.cost, len(lab.runs)) == (result.best.model, 0, 4)
    assert download_best_model.fn(heir.id, lab.folder / "again", compute=lab.block).files == {"weights": 7}
    assert not (lab.folder / "unused").exists()


def test_the_commands_find_and_stop_trials_that_moved(full, paid, capsys):
    lab, tuning = full, full.tuning(LIMITED, overflow_after="1s", max_parallel=2, max_cost=9)
    with ThreadPoolExecutor() as pool:
        driver = pool.submit(tune.fn, tuning, compute=lab.block, overflow=paid, key="key")
        try:
            eventually(lambda: lab.runs == [0, 1] or driver.done())
            jobs_command.list_jobs(key="key", as_json=True)
            assert [row["state"] for row in json.loads(capsys.readouterr().out)] == ["running"] * 2
            with pytest.raises(InvalidInput, match=r"have moved to local-machine \(overflow\)"):
                lab.block.detach_tuning(tuning, Run("key"))
        finally:
            searches_command.cancel("key")
        with pytest.raises(TuningFailed, match="was stopped"):
            driver.result()
    standing = lab.search.look()
    assert (standing.is_active, standing.result.reserved) == (False, 0)
    assert standing.result.cost > 0


def test_a_detached_search_ends_at_its_cap(lab, paid):
    """After one trial, what is left could not pay for another."""
    lab.block, tuning = paid, lab.tuning(LIMITED, max_cost=2)
    paid.detach_tuning(tuning, run := Run("key"))
    with pytest.raises(InvalidInput, match="Add --detach to hand it this one"):
        paid.run_tuning(tuning.model_copy(update={"max_cost": 1}), run, print)
    lab.open(4)
    result = paid.run_tuning(tuning, run, print)
    assert (lab.runs, result.cost) == ([0], pytest.approx(2 * result.best.seconds / 3600))


def test_a_searchs_cap_also_holds_for_the_training_that_follows_it(lab):
    tuning = lab.tuning(max_cost=10)
    assert choose_training(None, str(lab.config(max_cost=10)), None, None).max_cost == 10
    found = PipelineResult(lab.folder)
    for cost, left in [(7, 2), (9, 1e-9)]:
        found.search = SimpleNamespace(best=None, cost=cost, reserved=1)
        assert with_findings(tuning.training, tuning, found).max_cost == left


def test_a_pipeline_whose_search_used_up_the_cap_ends_with_the_best_trial(prefect_server, lab, paid, caplog):
    lab.open(4)
    result = pipeline(lab.tuning(LIMITED), compute=paid, output=str(lab.folder / "out"), max_cost=2)
    assert (lab.runs, result.training, result.model.job_id) == ([0], None, result.search.best.job_id)
    assert "cannot pay for the final training" in caplog.text
    assert outcome(result, None)["Cost"] == format_money(result.search.cost)


@pytest.mark.parametrize("command", ["hpo", "train"])
def test_the_example_takes_a_cap_and_a_time_limit_as_flags(command, paid, monkeypatch, capsys):
    monkeypatch.setattr(flow_command, "read_compute", lambda name: paid)
    main([command, "--dry-run", "--max-cost", "5", "--time-limit", "3594s"])
    words = capsys.readouterr().out
    assert ("at most 2.00" in words, "never more than 5 (max_cost)" in words) == (True, True)


@pytest.mark.parametrize("cap", ["$50", "50 EUR", "", 0, -1, True, "nan", float("inf"), [5], 10**400])
def test_a_cap_that_is_no_amount_is_refused(cap):
    assert Training(command="true", max_cost=" 5e1 ").max_cost == 50
    with pytest.raises(ValidationError, match="is no cap; write a plain number above 0"):
        Training(command="true", max_cost=cap)


def test_a_single_training_is_billed(lab, paid):
    result = train.fn(Training(command="true", source=lab.project, max_cost=2, **LIMITED), compute=paid)
    assert result.cost == pytest.approx(2 * result.seconds / 3600)
    with pytest.raises(InvalidInput, match="less than the 2"):
        train.fn(Training(command="true", source=lab.project, max_cost=1, **LIMITED), compute=paid)


def test_a_record_cannot_make_ssh_run_a_program(tmp_path, monkeypatch):
    options = [
        "-p",
        "2222",
        "-o",
        "ProxyCommand=touch x",
        "-F",
        "/shared/config",
        "-oUser=ml",
        "-J",
        "-oLocalCommand=x",
    ]
    note = SlurmCluster(work_dir="/scratch", host="elm", ssh_options=options).note()
    used = []
    monkeypatch.setattr(
        SlurmCluster,
        "backend",
        lambda self: (
            used.append(self.ssh_options)
            or SimpleNamespace(label="", files=None, unpacks_in_job=False, keeps_its_nodes=True)
        ),
    )
    LocalMachine(work_dir=str(tmp_path)).routed()._reach(
        Elsewhere(name="", label="", place="elm", block=note)
    )
    assert used == [["-p2222", "-oUser=ml"]]
