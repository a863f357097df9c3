"""What users stored with a release must open in every later one. Add samples; never edit one.

A sample maps paths to the contents of real files, with `/sample` for the folder that they were in.
"""

import hashlib
import json
import os
from pathlib import Path

import pytest

from prefect_training import InvalidInput, Job, Model, Training, Tuning, TuningResult, blocks
from prefect_training.archive import records
from prefect_training.benchmarks.history import History
from prefect_training.cli import searches_command
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.local.backend import LocalBackend
from prefect_training.slurm.ledger import Claim, Ending, parse_events
from prefect_training.tuning.keys import stored_tuning
from prefect_training.tuning.stored import StoredSearch
from prefect_training.tuning.study import Study
from tests.support.memory import Course, Site
from tests.support.processes import REPOSITORY

FAILING = Job(name="failing", command=["sh", "-c", "test -e fixed"])


class Moved(LocalBackend):
    place = "/sample"


def study(work, max_trials):
    training = Training(script="code/fit.py", base_dir=work)
    space = {"lr": {"low": 0.0, "high": 1.0}}
    tuning = Tuning(training=training, space=space, objective="loss", direction="min", max_trials=max_trials)
    return Study(tuning, Moved(str(work)), Run("key")).drive(lambda result: None)


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda sample: sample.stem)
def work(request, tmp_path, monkeypatch):
    for name, content in json.loads(request.param.read_text()).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content.replace("/sample/", f"{tmp_path}/"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_study_resumes_with_its_finished_and_its_untold_trial(work):
    saved = TuningResult.decode((work / "out/result.json").read_bytes(), "")
    resumed = study(work, max_trials=3)
    assert resumed.trials[:2] == saved.trials
    assert len(resumed.ranked) == 3
    assert Model.decode((work / "out/model/prefect-training.json").read_bytes(), "").value == saved.best.value


def test_a_search_with_every_kind_of_record_opens_and_goes_on():
    """The sample was killed in its last trial, after learning from another search and a retry."""
    site = Site(lambda submission: Course(60, ["loss=9"]))
    sample = json.loads((Path(__file__).parent / "searches/format-1.json").read_text())
    site.files = {location: content.encode() for location, content in sample.items()}
    site.source["fit.py"] = "mended"
    stored = StoredSearch.find(site.backend(), "new", site.run())
    before = stored.look().result.trials
    assert [(trial.state, bool(trial.learned_from)) for trial in before[:2]] == [
        ("completed", True),
        ("completed", False),
    ]
    tuning = stored_tuning(stored.ledger, to_run=True)
    result = Study(tuning, site.backend(), site.run("new")).drive(lambda result: None)
    assert (result.id, result.trials[:-1], len(site.started)) == (stored.id, before, 1)


def test_a_failed_job_gets_its_next_attempt(work):
    (work / "fixed").touch()
    assert Supervisor(Moved(str(work)), Run("key")).run_all([FAILING])[0].result.attempt == 2


def test_slurms_records_open(work):
    assert Claim.decode((work / "slurm/1.slurm.json").read_bytes(), "").parts == ["4711_1", "4711_2"]
    assert Ending.decode((work / "slurm/1.end.json").read_bytes(), "").status.exit_code == 3
    assert [event.kind for event in parse_events((work / "slurm/1.events").read_bytes())] == [
        "started",
        "failed",
    ]


def test_an_unarchive_record_still_vouches_for_its_files(work):
    os.utime(work / "data/code/fit.py", (946684800, 946684800))
    (record,) = (work / "data/.unarchive").glob("*.json")
    entries = records.read_record(str(record)).entries
    assert "code/fit.py" in entries
    assert records.find_damage(str(work / "data"), entries) == set()


def test_a_benchmark_history_opens(work):
    (run,) = History(work / "history").before("a later run", pytest.fail)
    assert run.table[["source", "value", "unit"]].values.tolist() == [["n1", 11.8, "GB/s"]]


@pytest.mark.parametrize("kind", [blocks.LocalMachine, blocks.SlurmCluster, blocks.SageMaker])
def test_saved_blocks_load_whole(kind, work):
    saved = json.loads((work / f"blocks/{kind.get_block_type_slug()}.json").read_text())
    assert saved.items() <= kind(**saved).model_dump(mode="json").items()


def test_the_searches_command_opens_a_study(work, monkeypatch, capsys):
    monkeypatch.setattr(searches_command, "read_compute", lambda name: blocks.LocalMachine(work_dir=work))
    for command in ("list", "watch key", "export key", "cancel key"):
        searches_command.main(command.split())
    printed = capsys.readouterr().out
    assert "waiting with no driver  2       loss 0.46478" in printed
    assert "1     1      completed  0.46478" in printed
    assert "has 2 trials" in printed
    assert "run its original command with --key key" in printed
    with pytest.raises(InvalidInput, match="original command"):
        searches_command.attach("key")
    study(work, max_trials=2)
    with pytest.raises(InvalidInput, match="no terminal"):
        searches_command.clean("key")
    assert len(list(work.glob("jobs/*/1.model"))) == 2
    searches_command.clean("key", yes=True)
    assert [path.parent.name for path in work.glob("jobs/*/1.model")] == ["tune-trial-1-01c6b937d6b8"]


def test_the_examples_script_is_as_released_so_that_a_demo_resumes_after_an_upgrade():
    script = (REPOSITORY / "src/prefect_training/example/train.py").read_bytes()
    assert (
        hashlib.sha256(script).hexdigest()
        == "7238f7b752b4fc2dcd6239e2faee424642341ab7809145375832288496f0f996"
    )
