"""`prepare_data`: what is unpacked, downloaded, checked or left alone."""

import gzip
import os
import shutil
import sys
from pathlib import Path

import pytest

from prefect_training import InvalidDataset, InvalidInput, prepare_data
from prefect_training.archive import BadArchive, downloads
from prefect_training.blocks import LocalMachine, SlurmCluster
from prefect_training.jobs.disk import DiskFiles
from prefect_training.tasks import prepare_coco
from prefect_training.tasks.data import plan_data
from tests.archive.making import contents, pack
from tests.archive.web import website
from tests.coco.making import write_split
from tests.support.sshd import login_node  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("prefect_server"),
    pytest.mark.xdist_group("coco-tasks"),
    pytest.mark.filterwarnings("ignore:.*without a flow run id"),
]
PICTURES = {"cat/1.png": b"miaow", "dog/1.png": b"woof"}


@pytest.fixture
def compute(tmp_path):
    return LocalMachine(work_dir=tmp_path / "work")


@pytest.fixture
def coco(tmp_path):
    write_split(tmp_path / "boxes")
    return tmp_path / "boxes"


def as_planned(data, compute, check_coco=None):
    planned = plan_data(data, compute.backend(), check_coco)
    dataset = prepare_data(data, compute=compute, check_coco=check_coco)
    assert dataset.location == planned.location
    return dataset


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def test_files_and_folders_that_need_nothing_are_left_alone(compute, tmp_path):
    zipped, tarred = (pack(tmp_path / name, PICTURES).read_bytes() for name in ("a.zip", "a.tar"))
    files = {
        **dict.fromkeys(["x.npz", "x.pt", "pytorch_model.bin", "x.pth.tar"], zipped),
        **dict.fromkeys(["x.jsonl.gz", "idx3-ubyte.gz"], gzip.compress(b"{}")),
        **dict.fromkeys(["x.csv", "x.parquet", "corpus"], b"x,y"),
        **dict.fromkeys(["shards/coco-0001.tar", "shards/coco-0002.tar", "cifar/cifar-10.tar"], tarred),
        **dict.fromkeys(["captions.json", "flickr/captions.json"], b'{"1.png": "a cat"}'),
        "pets/cat/1.png": b"miaow",
    }
    for path in folder_of(tmp_path / "data", files).iterdir():
        assert as_planned(path, compute).model_dump() == {"location": str(path), "coco": None}
    assert not (tmp_path / "work").exists()


@pytest.mark.parametrize("name", ["pets.zip", "pets.tar.gz", "pets", "pets.gz", "pets.tar.1"])
def test_an_archive_is_unpacked_into_a_folder_that_holds_nothing_else(name, compute, tmp_path):
    archive = pack(tmp_path / name, PICTURES)
    folder = Path(as_planned(archive, compute).location)
    assert (contents(folder), sorted(os.listdir(folder))) == (PICTURES, ["cat", "dog"])
    inode = (folder / "cat/1.png").stat().st_ino
    as_planned(archive, compute)
    assert (folder / "cat/1.png").stat().st_ino == inode
    shutil.rmtree(folder)
    assert contents(Path(as_planned(archive, compute).location)) == PICTURES


def test_a_zip_without_a_name_that_was_cut_short_is_refused(compute, tmp_path):
    (tmp_path / "pets").write_bytes(pack(tmp_path / "a.zip", PICTURES).read_bytes()[:60])
    with pytest.raises(BadArchive, match="cut short"):
        prepare_data(tmp_path / "pets", compute=compute)


def test_the_check_runs_on_coco_however_broken_and_on_request(coco, compute, tmp_path):
    archive = pack(tmp_path / "set.tar", contents(coco))
    assert prepare_coco(archive, compute=compute) == as_planned(archive, compute).coco
    assert as_planned(archive, compute, check_coco=False).coco is None
    (coco / "annotations/instances_train.json").write_text("")
    with pytest.raises(InvalidDataset, match=r"instances_train\.json"):
        prepare_data(coco, compute=compute)
    with pytest.raises(InvalidDataset, match="no COCO annotation file"):
        prepare_data(coco / "train", compute=compute, check_coco=True)
    (tmp_path / "half").mkdir()
    pack(tmp_path / "half/val2017.zip", {"val2017/a.jpg": b""})
    with pytest.raises(InvalidDataset, match="no COCO annotation file"):
        prepare_data(tmp_path / "half", compute=compute)


def test_an_s3_prefix_is_downloaded_once_and_kept_up_to_date(aws, compute):
    for name, content in (PICTURES | {"cat": b"", "empty/": b""}).items():
        aws.put(f"pets.v2/{name}", content)
    aws.put("pets.v2-old/cat/2.png")
    uri = f"s3://{aws.bucket}/pets.v2"
    folder = Path(as_planned(uri, compute).location)
    assert (contents(folder), sorted(os.listdir(folder))) == (PICTURES, ["cat", "dog"])

    stamp = DiskFiles("/").stamp(str(folder))
    shutil.rmtree(folder / "dog")
    aws.calls.clear()
    as_planned(uri, compute)
    as_planned(uri, compute)
    assert [call for call in aws.calls if ".png" in call] == [f"GET /{aws.bucket}/pets.v2/dog/1.png"]
    assert DiskFiles("/").stamp(str(folder)) == stamp

    aws.put("pets.v2/cat/1.png", b"purr")
    aws.s3.delete_object(Bucket=aws.bucket, Key="pets.v2/dog/1.png")
    as_planned(uri, compute)
    assert (contents(folder), os.listdir(folder)) == ({"cat/1.png": b"purr"}, ["cat"])


def test_other_things_in_s3(aws, coco, compute, tmp_path):
    file = Path(as_planned(aws.put("tables/rows", b"x,y"), compute).location)
    assert (file.name, file.read_bytes()) == ("rows", b"x,y")
    for name, content in contents(coco).items():
        aws.put(f"boxes/{name}", content)
    assert as_planned(f"s3://{aws.bucket}/boxes/", compute).coco.split("train").images == 2
    aws.put("zips/train2017.zip", pack(tmp_path / "a.zip", contents(coco)).read_bytes())
    uri = f"s3://{aws.bucket}/zips"
    assert as_planned(uri, compute).coco == prepare_coco(uri, compute=compute)
    with pytest.raises(InvalidInput, match="There is nothing at"):
        plan_data(f"s3://{aws.bucket}/box", compute.backend(), None)
    aws.put("odd/../up.txt")
    with pytest.raises(InvalidInput, match="cannot be a path in a folder"):
        prepare_data(f"s3://{aws.bucket}/odd", compute=compute)


def test_a_web_file_resumes_and_then_outlives_its_server(compute, monkeypatch):
    monkeypatch.setattr(downloads, "PAUSES", (0,))
    with website() as site:
        site.files, site.drops = {"/my%20rows.csv": b"x,y\n" * 100, "/in.csv": b"<!DOCTYPE html>"}, [50]
        url = f"{site.url}/my%20rows.csv"
        file = Path(as_planned(url, compute).location)
        as_planned(url, compute)
        assert (file.name, file.read_bytes(), site.starts) == ("my rows.csv", b"x,y\n" * 100, [0, 50])
        with pytest.raises(InvalidInput, match="is a web page"):
            prepare_data(f"{site.url}/in.csv", compute=compute)
        site.status = 503
        assert as_planned(url, compute).location == str(file)


def test_over_ssh_a_job_starts_only_if_names_cannot_tell(login_node, coco, tmp_path):  # noqa: F811
    cluster = SlurmCluster(work_dir=str(tmp_path / "work"), python=sys.executable, **login_node.fields)
    pets = folder_of(tmp_path / "pets", PICTURES)
    for path in (pets, pets / "cat/1.png"):
        assert as_planned(path, cluster).location == str(path)
    assert not (tmp_path / "work").exists()

    assert as_planned(coco, cluster).coco.split("train").images == 2
    assert (
        contents(Path(prepare_data(pack(tmp_path / "blob", PICTURES), compute=cluster).location)) == PICTURES
    )
    with website() as site:
        site.files["/rows.csv"] = b"x,y"
        assert Path(as_planned(f"{site.url}/rows.csv", cluster).location).read_bytes() == b"x,y"


def test_sagemaker_reads_s3_itself_and_is_sent_the_rest(aws, tmp_path):
    block, uri = aws.block(), aws.put("pets/cat/1.png").removesuffix("/cat/1.png")
    assert as_planned(uri, block).location == f"{uri}/"
    assert aws.keys() == ["pets/cat/1.png"]
    with website() as site:
        site.files["/rows.csv"] = b"x,y"
        rows = prepare_data(f"{site.url}/rows.csv", compute=block).location
    assert (rows.endswith("/rows.csv"), block.backend().files.read([rows])) == (True, [b"x,y"])
    assert prepare_data(pack(tmp_path / "blob", PICTURES), compute=block).location.endswith(".tar")
