import io
import os
import subprocess
import tarfile

import pytest

from prefect_training import InvalidInput, Training
from prefect_training.jobs.disk import DiskFiles
from prefect_training.training.bundle import source_bundle
from prefect_training.training.materials import Materials


def tree(folder, *names, **contents):
    for name, content in {**dict.fromkeys(("train.py", *names), "x"), **contents}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return Training(script=folder / "train.py")


def test_equal_files_give_equal_bytes(tmp_path):
    first, second = tree(tmp_path / "a", "lib/é.py", "run.sh"), tree(tmp_path / "b", "run.sh", "lib/é.py")
    os.utime(tmp_path / "b/train.py", (5, 5))
    (tmp_path / "a/run.sh").chmod(0o700)
    (tmp_path / "b/run.sh").chmod(0o775)
    assert source_bundle(first).archive == source_bundle(second).archive
    with tarfile.open(fileobj=io.BytesIO(source_bundle(first).archive)) as tar:
        assert {m.name: m.mode for m in tar} == {"lib/é.py": 0o644, "run.sh": 0o755, "train.py": 0o644}


def test_it_holds_what_git_would(tmp_path):
    names = [
        "a.log",
        "keep.log",
        "data/x",
        "lib/data",
        "lib/b.tmp",
        "lib/top",
        "top",
        "lib/deep/c.log",
        "d.bak",
    ]
    tree(tmp_path, **{".gitignore": "*.bak\n"})
    rules = {
        ".gitignore": "\ufeff*.log\r\n!keep.log\r\ndata/\r\n/top\r\n",
        "lib/.gitignore": "*.tmp\n!c.log\n",
    }
    training = tree(tmp_path / "project", *names, **rules)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    by_git = subprocess.run(listing, cwd=tmp_path / "project", capture_output=True, text=True, check=True)
    assert sorted(source_bundle(training).files) == sorted(by_git.stdout.split())
    assert "d.bak" not in by_git.stdout


def test_secrets_repositories_and_environments_never_travel(tmp_path):
    hidden = [".env", "sub/.env.local", ".git/config", "py/pyvenv.cfg", "py/lib/x.py", "conda/conda-meta/h"]
    training = tree(tmp_path, *hidden, **{".gitignore": "!.env\n!.git\n"})
    (tmp_path / "innocent").symlink_to(".env")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "dangling").symlink_to("nowhere")
    assert sorted(source_bundle(training).files) == [".gitignore", "train.py"]


def test_data_channels_and_the_work_folder_stay_out(tmp_path):
    training = tree(tmp_path, "images/1.jpg").on(tmp_path / "images")
    DiskFiles(str(tmp_path / "work")).publish({f"{tmp_path}/work/record": b""})
    assert list(source_bundle(training).files) == ["train.py"]


def test_a_large_source_is_refused_by_name(tmp_path):
    training = tree(tmp_path, "runs/big.pt")
    os.truncate(tmp_path / "runs/big.pt", 101 << 20)
    with pytest.raises(
        InvalidInput, match=r"more than 100M; the largest so far: runs \(101.0M\).*\.gitignore"
    ):
        source_bundle(training)


def test_an_ignored_script_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"script: train\.py is left out"):
        Materials(DiskFiles(str(tmp_path))).fingerprint(tree(tmp_path, **{".gitignore": "*.py"}))


@pytest.mark.parametrize(
    ("fields", "entry"),
    [
        ({"script": "pkg/fit.py"}, "fit.py"),
        ({"script": "pkg/fit.py:main", "source": "."}, "pkg/fit.py:main"),
        ({"script": "fit.py", "source": "pkg"}, "fit.py"),
        ({"script": "pkg/fit.py", "source": "pkg"}, "fit.py"),
        ({"script": "pkg.fit"}, "pkg.fit"),
    ],
)
def test_entry_points(fields, entry, tmp_path):
    tree(tmp_path, "pkg/fit.py")
    assert Training(**fields, base_dir=tmp_path).entry()[0] == entry
