"""Any data, or none, from the flows' parameters to what a script finds in its channels."""

import gzip
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from prefect_training import InvalidDataset, InvalidInput, Training
from prefect_training.blocks import LocalMachine, SlurmCluster
from prefect_training.flows import hpo, inputs, pipeline, train
from prefect_training.flows.inputs import EXAMPLE, SYNTHETIC, Inputs, parse_data
from prefect_training.jobs.identity import identify
from prefect_training.tasks import prepare_coco
from tests.archive.making import contents, pack
from tests.archive.web import website
from tests.coco.making import write_split
from tests.support.searches import write_search
from tests.support.sshd import login_node  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("prefect_server"),
    pytest.mark.xdist_group("prefect"),
    pytest.mark.filterwarnings("ignore:.*without a flow run id"),
]

LOOK = """import json, os, pathlib
seen = {}
for name in json.loads(os.environ["SM_CHANNELS"]):
    path = pathlib.Path(os.environ["SM_CHANNEL_" + name.upper()])
    seen[name] = sorted(os.listdir(path)) if path.is_dir() else path.read_text()
pathlib.Path(os.environ["SM_MODEL_DIR"], "seen.json").write_text(json.dumps(seen))
"""
PICTURES = {"cat/1.png": b"miaow", "dog/1.png": b"woof"}


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def machine(tmp_path):
    return LocalMachine(work_dir=tmp_path / "work")


@pytest.fixture
def training(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/look.py").write_text(LOOK)
    return Training(script="look.py", base_dir=tmp_path / "code")


@pytest.fixture
def coco(tmp_path):
    write_split(tmp_path / "coco")
    return tmp_path / "coco"


@pytest.fixture(params=["local", "slurm", "ssh", "sagemaker"])
def place(request, tmp_path):
    """A block, and a folder for the user's data, which a cluster behind SSH cannot see."""
    work = str(tmp_path / "work")
    if request.param == "sagemaker":
        return request.getfixturevalue("aws").block(), tmp_path
    if request.param == "local":
        return LocalMachine(work_dir=work), tmp_path
    request.getfixturevalue("slurm")
    if request.param == "slurm":
        return SlurmCluster(work_dir=work), tmp_path
    node = request.getfixturevalue("login_node")
    (folder := (node.worker_only or tmp_path) / tmp_path.name).mkdir()
    return SlurmCluster(work_dir=work, python=sys.executable, **node.fields), folder


def prepared(training, data, compute, **options):
    found = Inputs(training, data, compute, **options)
    found.prepare(None)
    return found.prepared(training)


def test_channels_of_every_kind_reach_the_script_and_the_dry_run_names_that_very_job(
    place, training, coco, tmp_path
):
    compute, folder = place
    (folder / "rows.csv").write_text("x,y")
    (folder / "shards").mkdir()
    for number in range(2):
        pack(folder / f"shards/part-00{number}.tar", {"0.cls": b"1"})
    data = {
        "training": str(shutil.copytree(coco, folder / "boxes")),
        "pictures": str(pack(folder / "pets.zip", PICTURES)),
        "rows": str(folder / "rows.csv"),
        "shards": str(folder / "shards"),
    }
    plan = train.plan(training, data, compute, "k")
    assert compute.backend().files.names(compute.backend().files.root) == []

    result = train.train(training, data, compute, "out", key="k")
    assert json.loads(Path("out/model/seen.json").read_text()) == {
        "training": ["annotations", "train"],
        "pictures": ["cat", "dog"],
        "rows": "x,y",
        "shards": ["part-000.tar", "part-001.tar"],
    }
    assert re.search(r"train-[0-9a-f]{12}", result.model)[0] in plan
    assert f"rows={folder}/rows.csv" in Path("out/report.html").read_text()


def test_a_searchs_dry_run_is_the_script_that_is_then_run(machine, tmp_path, capsys):
    machine.save(name := "any-data", overwrite=True)
    flags = ["--config", str(write_search(tmp_path)), "--compute", f"local-machine/{name}", "--key", "k"]
    pack(tmp_path / "a=b.tar", PICTURES)
    with website() as site:
        site.files["/rows.csv"] = b"x,y"
        flags += [
            "--max-trials",
            "1",
            "--data",
            "a=b.tar",
            "--data",
            f"rows={site.url}/rows.csv?token=s3cr3t",
        ]
        hpo.main([*flags, "--dry-run"])
        plan = capsys.readouterr().out
        assert (site.logins, (tmp_path / "work").exists()) == ([], False)
        hpo.main([*flags, "--output", "out"])
    (script,) = (tmp_path / "work").rglob("1.sh")
    assert script.read_text() in plan
    assert "s3cr3t" not in plan + Path("out/report.html").read_text()


@pytest.mark.parametrize("form", ["archive", "folder", "annotations", "download", "link"])
@pytest.mark.parametrize("kind", ["local", "sagemaker"])
def test_coco_is_where_prepare_coco_puts_it(form, kind, coco, training, machine, tmp_path, request):
    compute = machine if kind == "local" else request.getfixturevalue("aws").block()
    (tmp_path / "zips").mkdir()
    archive = pack(tmp_path / "zips/export.zip", contents(coco))
    with website() as site:
        site.files["/ds/Xy3"] = archive.read_bytes()
        forms = {"archive": archive, "folder": coco, "download": archive.parent, "link": f"{site.url}/ds/Xy3"}
        data = str(forms.get(form, coco / "annotations/instances_train.json"))
        found = Inputs(training, data, compute)
        planned, checked = found.planned(training), found.prepare(None)
        released = prepare_coco(data, compute=compute)
    assert checked == released
    assert found.prepared(training).data == training.on(released).data
    assert form == "link" or planned.data == training.on(released).data


def test_broken_coco_is_refused_unless_the_check_is_off(coco, training, machine):
    (coco / "train/a.jpg").unlink()
    with pytest.raises(InvalidDataset, match=r"(?s)images missing.*--no-check-coco"):
        train.train(training, str(coco), machine)
    assert prepared(training, str(coco), machine, check_coco=False).data == {"training": str(coco)}


def test_annotations_in_a_channel_of_their_own_stay_what_they_are(coco, training, machine):
    data = {"boxes": str(coco / "annotations/instances_train.json"), "images": str(coco / "train")}
    assert prepared(training, data, machine).data == data


def test_a_scripts_own_channels_stay_as_written_and_are_checked_on_request(coco, training, machine):
    own = training.on("../coco")
    assert prepared(own, None, machine, check_coco=True) == own
    (coco / "train/a.jpg").unlink()
    assert prepared(own, None, machine) == own
    with pytest.raises(InvalidDataset):
        prepared(own, None, machine, check_coco=True)


def test_a_scripts_own_archive_is_planned_where_it_is_unpacked(training, machine, tmp_path):
    own = training.on(pack(tmp_path / "pets.tar", PICTURES))
    plan = train.plan(own, None, machine, "k")
    assert Path(train.train(own, compute=machine, key="k").log).with_suffix(".sh").read_text() in plan


@pytest.mark.parametrize("kind", ["local", "sagemaker"])
def test_a_commands_own_channels_are_prepared_and_move_only_if_they_must(
    kind, coco, training, machine, aws, tmp_path
):
    training = Training(command="python look.py", base_dir=training.base_dir)
    compute = machine if kind == "local" else aws.block()
    (tmp_path / "code/rows.jsonl.gz").write_bytes(gzip.compress(b"{}"))
    pack(tmp_path / "code/pets", PICTURES)
    written = {"training": "../coco", "rows": "rows.jsonl.gz", "pets": "pets", "far": aws.put("a/b.csv")}
    data = prepared(training.model_copy(update={"data": written}), None, compute).data
    moved = {name for name in data if data[name] != written[name]}
    assert moved == ({"pets", "far"} if kind == "local" else {"pets"})
    assert all(compute.backend().files.stamp(data[name]) for name in moved)


def test_with_no_data_only_the_example_gets_shapes(training, machine, tmp_path):
    found = Inputs(training, None, machine)
    assert (found.note, found.describe(), prepared(training, None, machine)) == ("", "none", training)

    copy = shutil.copytree(EXAMPLE, tmp_path / "copy")
    for config in (None, str(copy / "hpo.yaml")):
        example = hpo.choose_tuning(None, config, None)
        found = Inputs(example.training, None, machine)
        assert found.note == SYNTHETIC
        assert [split.name for split in found.prepare(None).splits] == ["train2017", "val2017"]
        released = example.on(prepare_coco(inputs.drawn_shapes(), compute=machine))
        assert identify(found.prepared(example), "k", "here") == identify(released, "k", "here")


def test_data_beside_the_script_stays_out_of_the_snapshot(training, machine, tmp_path):
    pack(tmp_path / "code/pets.zip", PICTURES)
    found = Inputs(training, {"pets": "code/pets.zip"}, machine)
    assert sorted(machine.backend().materials.source(found.planned(training)).files) == ["look.py"]


def test_the_pipeline_reports_on_coco_beside_other_channels(coco, machine, tmp_path):
    (tmp_path / "rows.csv").write_text("x,y")
    given = {"config": str(write_search(tmp_path)), "search": False, "hyperparameters": {"lr": 1}}
    data = {"training": "coco", "rows": "rows.csv"}
    result = pipeline.pipeline(data=data, compute=machine, output="out", **given)
    assert result.data.location == str(coco)
    assert ">Data<" in Path("out/report.html").read_text()
    assert Path("out/data/report.html").exists()


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        (["a.tar"], "a.tar"),
        (["year=2024"], "year=2024"),
        (["./day=3/x"], "./day=3/x"),
        (["https://host/get?id=3"], "https://host/get?id=3"),
        (["val=s3://b/day=3"], {"val": "s3://b/day=3"}),
        (["val=v", "year=2024"], {"val": "v", "training": "year=2024"}),
        ([""], None),
    ],
)
def test_a_flag_names_a_channel_only_if_it_is_no_path(flags, meant, training, tmp_path):
    (tmp_path / "year=2024").mkdir()
    assert parse_data(flags, training) == meant


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data", "val=absent.csv"], "finds nothing at"),
        (["--data", "my set=project"], "'my set' cannot name a channel"),
        (["--data", "val="], "has no location"),
        (["--data", "project", "--data", "training=project"], "'training' twice"),
        (["--data", "val=project", "--data", "VAL=project"], "both $SM_CHANNEL_VAL"),
        (["--data", "gs://bucket/x"], "gs:// is not supported"),
        (["--check-coco"], "no data to check"),
    ],
)
@pytest.mark.parametrize("flow", [hpo, train, pipeline], ids=lambda flow: flow.__name__.rpartition(".")[2])
def test_a_mistake_is_refused_by_the_dry_run(flow, flags, words, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        flow.main(["--config", str(write_search(tmp_path)), *flags, "--dry-run"])
    assert words in capsys.readouterr().err


def test_a_missing_channel_is_refused_before_another_is_unpacked(training, machine, tmp_path):
    data = {"training": str(pack(tmp_path / "pets.zip", PICTURES)), "val": "absent"}
    with pytest.raises(InvalidInput, match="finds nothing at"):
        train.train(training, data, machine, "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["code", "pets.zip"]
