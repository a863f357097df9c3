"""One folder as a snapshot, as data on a disk, and as an upload. The pinned values are the release's own."""

import os
import shutil

import pytest

from prefect_training import Job
from prefect_training.jobs.disk import DiskFiles
from prefect_training.slurm import agent
from prefect_training.training.bundle import source_bundle
from tests.slurm.helpers import backend_in
from tests.support.sshd import login_node  # noqa: F401

DATA = [".gitignore", "a.b", "a/.zarray", "a/é.txt", "link.csv", "rows.csv", "slurm-1.out"]
PRIVATE = [".env", "prod.env", ".git/HEAD", "py/pyvenv.cfg", "__pycache__/x.pyc"]
RELEASED = {
    "ssh": {
        "": "uploads/3bd2c1117bbde9994bf553afd23450e3/data",
        "a": "uploads/03d878c4e294717d28e2d74ad1b894cb/a",
        "rows.csv": "uploads/b61aa9aa5f30db6a513f77914fba2580/rows.csv",
    },
    "s3": {
        "": "data/0ded89c84903c7c3d43bfaa97f8f3801/",
        "a": "data/274097327f1b91cae7709484a510f84e/",
        "rows.csv": "data/ffc154979dc4901843d864f5ad3936da/rows.csv",
    },
}


def data_in(parent):
    data = parent / "data"
    for name in {*DATA, *PRIVATE} - {"link.csv"}:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_text("*" if name == ".gitignore" else name)
        os.utime(data / name, (5, 5))
    for link, target in {"loop": ".", "dangling": "nowhere", "link.csv": "rows.csv"}.items():
        (data / link).symlink_to(target)
    return data


@pytest.fixture(params=[pytest.param("ssh", marks=pytest.mark.xdist_group("slurm")), "s3"])
def remote(request, tmp_path):
    """Its kind, a maker of its files, and data that only the worker has."""
    if request.param == "s3":
        aws = request.getfixturevalue("aws")
        return "s3", lambda: aws.block().backend().files, data_in(tmp_path)
    node = request.getfixturevalue("login_node")
    if not node.worker_only:
        pytest.skip("hiding a folder from the login node needs a mount namespace")
    backend = backend_in(tmp_path, **node.fields)
    return "ssh", lambda: backend().files, data_in(node.worker_only / tmp_path.name)


def test_an_upload_holds_all_the_data_and_names_what_stays_behind(remote, caplog):
    _, files, data = remote
    (data / "innocent").symlink_to(".env")
    at = files().stage(str(data)).rstrip("/")
    names = [*DATA, *PRIVATE, "innocent"]
    found = files().read([f"{at}/{name}" for name in names])
    assert [name for name, content in zip(names, found, strict=True) if content] == DATA
    assert "leaves out innocent, prod.env, py, .env, .git:" in caplog.text

    (data / ".git/HEAD").write_text("another commit")
    assert files().staged_at(str(data)).rstrip("/") == at
    assert files().read([files().stage(str(data / "prod.env"))]) == [b"prod.env"]


def test_a_snapshot_leaves_out_the_same_and_job_logs(tmp_path):
    (data_in(tmp_path) / ".gitignore").write_text("")
    assert sorted(source_bundle(Job(name="j", command=["true"], source=tmp_path / "data")).files) == DATA[:-1]


def test_uploads_keep_their_released_addresses(remote):
    kind, files, data = remote
    root, released = files().root, RELEASED[kind]
    for name in ("a", "rows.csv"):
        assert files().staged_at(str(data / name)) == f"{root}/{released[name]}"

    # The release sent more of this folder, so its address holds only where that copy exists.
    assert files().staged_at(str(data)) != f"{root}/{released['']}"
    mark = f"{released[''][:-1]}.json" if kind == "s3" else f"{released['']}/rows.csv"
    files().publish({f"{root}/{mark}": b""})
    assert files().stage(str(data)) == f"{root}/{released['']}"
    assert files().stamp(str(data)) == released[""].split("/")[1]


def test_data_on_a_file_system_keeps_its_released_stamps(tmp_path):
    data = str(data_in(tmp_path))
    assert DiskFiles("work").stamp(data) == "990facac4b9a6e57459be410fab118d6f94c78b61e8a686058401dcdc5ec2be2"
    assert agent.stamp(data)[0] == "9a24de35ce65cb5ec61c96e9fa78f1760a4a4fa5a85b2b2d32fe5a2c5010ef73"


def test_a_listing_tells_which_file_changed(remote, tmp_path):
    _, files, data = remote
    # Both sides see this one.
    shared = shutil.copytree(data / "a", tmp_path / "shared")
    for folder in (data, shared):
        before, after = files(), files()
        before.stamp(str(folder))
        (folder / "NOTES.md").write_text("new")
        after.stamp(str(folder))
        assert dict(after.listing(str(folder)).items() ^ before.listing(str(folder)).items()).keys() == {
            "NOTES.md"
        }
