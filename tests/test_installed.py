"""The package as users get it: from an sdist, through a wheel, away from the checkout."""

import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.processes import REPOSITORY
from tests.support.searches import write_search

pytestmark = pytest.mark.xdist_group("installed")


def build(target, project, output):
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", output]
    subprocess.run(command, cwd=project, check=True)
    (built,) = output.glob("*.whl" if target == "wheel" else "*.tar.gz")
    return built


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    with tarfile.open(build("sdist", REPOSITORY, folder)) as sdist:
        sdist.extractall(folder / "sdist", filter="data")
    (project,) = (folder / "sdist").iterdir()
    zipfile.ZipFile(build("wheel", project, folder)).extractall(folder / "site")
    return folder / "site"


def python(site, code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(site)}, text=True, **options)


def test_the_wheel_holds_one_package_with_its_data_files(site):
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["prefect_training"]
    for name in ("py.typed", "flows/hpo.py", "example/hpo.yaml", "deployments/prefect.yaml"):
        assert (site / "prefect_training" / name).is_file()


def test_what_every_worker_imports_is_light(site):
    modules = python(site, "import sys, prefect_training.blocks; print(*sys.modules)").split()
    assert not {"torch", "pandas", "optuna", "boto3", "matplotlib", "seaborn"} & set(modules)


def test_every_export_loads(site):
    names = python(site, "from prefect_training import *; print(*dir())").split()
    assert {"Job", "JobFailed", "Resources", "Training", "Tuning"} <= set(names)


def test_the_installed_command_tunes_with_no_server(site, tmp_path, monkeypatch):
    """Prefect's temporary server is given no time at all to start, as if the machine were cold."""
    monkeypatch.delenv("PREFECT_API_URL")
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "1")
    flags = ["hpo", "--config", write_search(tmp_path), "--max-trials", "2", "--output", "out"]
    code = "import prefect_training.cli as cli; print(cli.__file__); cli.main()"
    assert python(site, code, *flags, cwd=tmp_path).startswith(str(site))
    assert len(json.loads((tmp_path / "out/result.json").read_text())["trials"]) == 2
