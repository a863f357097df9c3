import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from prefect_training import Resources
from prefect_training.archive import BadArchive
from prefect_training.blocks import LocalMachine, SlurmCluster
from prefect_training.coco.check import InvalidDataset
from prefect_training.errors import InvalidInput
from prefect_training.flows import coco as coco_flow
from prefect_training.jobs.disk import DiskFiles
from prefect_training.tasks import prepare_coco, prepare_data, unarchive
from tests.archive.making import contents, pack, times, write_zip
from tests.archive.web import website
from tests.coco.making import write_split
from tests.support.sshd import login_node  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("prefect_server"),
    pytest.mark.xdist_group("coco-tasks"),
    pytest.mark.filterwarnings("ignore:.*without a flow run id"),
]


@pytest.fixture
def compute(tmp_path):
    return LocalMachine(work_dir=tmp_path / "work")


@pytest.fixture
def folder(tmp_path):
    for name in ("train", "val"):
        write_split(tmp_path / "data/coco", f"annotations/instances_{name}.json", name)
    return tmp_path / "data"


@pytest.fixture
def archive(folder, tmp_path):
    return pack(tmp_path / "my coco's.tar", contents(folder))


def test_an_archive_gives_typed_paths_and_a_page(archive, compute, tmp_path):
    @flow
    def prepare():
        return prepare_coco(archive, compute=compute), flow_run.id

    dataset, run_id = prepare()
    root, val = Path(dataset.location), dataset.split("val")
    assert root.parent == tmp_path / "work/data"
    assert (val.image_folder, val.images, val.classes) == (root / "coco/val", 2, {"café": 2})
    assert val.annotation_file == root / "coco/annotations/instances_val.json"
    with get_client(sync_client=True) as client:
        found = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run_id]}))
    shown = {artifact.type: artifact.data for artifact in found}
    assert shown["progress"] == 100
    assert "| val | instances | 2 | 2 | 1 |" in shown["markdown"]
    assert shown["markdown"].count("data:image/") == 2


def test_mending_keeps_the_place_and_the_fingerprint_that_jobs_see(archive, compute):
    first = unarchive(archive, compute=compute)
    stamp = DiskFiles("/").stamp(str(first.path))
    shutil.rmtree(first.path / "coco/val")
    assert unarchive(archive, compute=compute) == first._replace(action="mended")
    assert DiskFiles("/").stamp(str(first.path)) == stamp


def test_a_folder_is_used_in_place_even_beside_its_archive(folder, archive, compute):
    shutil.copy(archive, folder)
    before = times(folder), os.listdir(folder)
    assert prepare_coco(folder, compute=compute).location == str(folder)
    assert (times(folder), os.listdir(folder)) == before


def test_errors_raise_after_the_report_is_written(folder, compute, tmp_path):
    (folder / "coco/val/a.jpg").unlink()
    (folder / "coco/train/a.jpg").write_text("no picture")
    with pytest.raises(InvalidDataset, match=r"images missing from .*a\.jpg"):
        prepare_coco(folder, compute=compute, output=tmp_path / "out")
    assert "images missing" in (tmp_path / "out/report.html").read_text()


def test_with_resources_the_work_is_a_job_whose_answer_serves_once(archive, compute, tmp_path):
    def as_job():
        return unarchive(archive, tmp_path / "there", compute=compute, resources=Resources(cpus=1), key="k")

    (as_job().path / "coco/val/a.jpg").unlink()
    assert as_job().action == "mended"
    os.truncate(archive, 3000)
    with pytest.raises(BadArchive, match="cut short"):
        as_job()


def test_the_flow_runs_from_its_command_line(archive, tmp_path, capsys):
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    arguments = ["--data", str(archive), "--destination", str(tmp_path / "there"), "--sha256", digest]
    arguments += ["--output", str(tmp_path / "out"), "--deep"]
    coco_flow.main([*arguments, "--dry-run"])
    assert str(tmp_path / "there") in capsys.readouterr().out
    assert not (tmp_path / "there").exists()
    with pytest.raises(SystemExit):
        coco_flow.main([*arguments, "--max-members", "1"])
    coco_flow.main(arguments)
    assert (tmp_path / "there/coco/val/b.jpg").exists()
    assert {"report.html", "classes.png", "samples.jpg"} <= set(os.listdir(tmp_path / "out"))


def test_the_flow_takes_the_encoding_of_a_zips_names(folder, tmp_path, capsys):
    files = {name.encode("cp437"): data for name, data in {**contents(folder), "Öl.txt": b"1"}.items()}
    arguments = [str(write_zip(tmp_path / "a.zip", files)), "--destination", str(tmp_path / "there")]
    arguments += ["--output", str(tmp_path / "out")]
    with pytest.raises(SystemExit):
        coco_flow.main([*arguments, "--metadata-encoding", "western"])
    assert "'western' is not an encoding" in capsys.readouterr().err
    coco_flow.main([*arguments, "--metadata-encoding", "cp437"])
    assert (tmp_path / "there/Öl.txt").read_bytes() == b"1"


def test_over_ssh_the_work_is_done_on_the_cluster(login_node, archive, folder, tmp_path):  # noqa: F811
    if not login_node.worker_only:
        pytest.skip("hiding a folder from the login node needs `unshare --mount`")
    bare_python = tmp_path / "python"
    bare_python.write_text(f'#!/bin/sh\nexec {os.path.realpath(sys.executable)} -S "$@"\n')
    bare_python.chmod(0o755)
    cluster = SlurmCluster(work_dir=str(tmp_path / "work"), python=str(bare_python), **login_node.fields)
    on_worker = Path(shutil.copy(archive, login_node.worker_only))

    first = prepare_coco(on_worker, compute=cluster, output=tmp_path / "out")
    assert Path(first.location).parent == tmp_path / "work/data"
    assert contents(Path(first.location)) == contents(folder)
    assert (tmp_path / "out/samples.jpg").exists()
    assert len(list((tmp_path / "work/uploads").glob("*/*.tar"))) == 1

    pack(on_worker, {name: data for name, data in contents(folder).items() if name != "coco/val/a.jpg"})
    with pytest.raises(InvalidDataset, match=f"images missing from {first.location}"):
        prepare_coco(on_worker, compute=cluster)
    with pytest.raises(InvalidInput, match="Neither the worker nor the compute"):
        prepare_coco("nowhere.tar", compute=cluster)


def test_on_sagemaker_a_checked_archive_stays_one_object(aws, archive, folder):
    block = aws.block()
    dataset = prepare_coco(archive, compute=block)
    assert block.backend().files.read([dataset.location]) == [archive.read_bytes()]
    assert dataset.split("val").image_folder == Path("coco/val")

    in_s3 = prepare_coco(dataset.location, compute=block)
    assert (in_s3.location, "unchecked" in in_s3.warnings[0]) == (dataset.location, True)
    with website() as site:
        site.files["/coco.tar"] = archive.read_bytes()
        fetched = prepare_coco(f"{site.url}/coco.tar", compute=block)
    assert block.backend().files.read([fetched.location]) == [archive.read_bytes()]
    with pytest.raises(InvalidInput, match="each job unpacks"):
        unarchive(archive, compute=block)
    with pytest.raises(InvalidInput, match="know an archive by its name"):
        prepare_coco(archive.rename(archive.with_suffix("")), compute=block)


def test_on_sagemaker_parts_are_refused_before_any_upload(aws, archive, tmp_path):
    (parts := tmp_path / "parts").mkdir()
    (parts / "coco.tar.aa").write_bytes(archive.read_bytes()[:999])
    (parts / "coco.tar.ab").write_bytes(archive.read_bytes()[999:])
    for prepare, data in ((prepare_coco, parts), (prepare_data, parts / "coco.tar.aa")):
        with pytest.raises(InvalidInput, match="neither join parts"):
            prepare(data, compute=aws.block())
    assert aws.keys() == []


def test_a_job_gets_the_encoding_and_gives_back_the_kind_of_its_error(compute, tmp_path):
    archive = write_zip(tmp_path / "a.zip", {"淺.jpg".encode("gbk"): b"1"})
    in_job = {"compute": compute, "resources": Resources(cpus=1)}
    with pytest.raises(BadArchive, match="metadata_encoding"):
        unarchive(archive, **in_job)
    assert contents(unarchive(archive, metadata_encoding="gbk", **in_job).path) == {"淺.jpg": b"1"}


def test_on_sagemaker_nothing_is_uploaded_of_a_bad_data_set(aws, folder):
    (folder / "coco/val/a.jpg").unlink()
    with pytest.raises(InvalidDataset):
        prepare_coco(folder, compute=aws.block())
    files = aws.block().backend().files
    assert files.names(files.root) == []
