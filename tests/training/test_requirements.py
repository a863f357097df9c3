"""Environments, built by the real uv from wheels on disk."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

from prefect_training import InvalidInput, Training, Tuning
from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run
from prefect_training.training import environment
from prefect_training.training.requirements import requirements_bundle
from tests.support.processes import BIN, eventually
from tests.support.wheels import write_project, write_wheel

OFFLINE = ["--no-index", "--find-links=wheels"]


@pytest.fixture
def project(tmp_path):
    write_wheel(tmp_path / "my project/wheels", "tool", needs=["torch>=2", "part"])
    for number in ("1.0", "2.0"):
        write_wheel(tmp_path / "my project/wheels", "part", number)
    return tmp_path / "my project"


def bundle(project, wanted):
    return requirements_bundle(Training(command="fit", base_dir=project, requirements=wanted))


def build_command(project, wanted):
    gathered = bundle(project, wanted)
    (project.parent / "wanted.tar.gz").write_bytes(gathered.archive)
    places = [project.parent / "wanted.tar.gz", project.parent / "built" / gathered.id, f"{BIN}/uv"]
    return [sys.executable, "-m", environment.__name__, *places]


def build(project, wanted):
    done = subprocess.run(command := build_command(project, wanted), capture_output=True, text=True)
    return done.stderr if done.returncode else str(command[-2] / done.stdout.split()[-1])


def printed(folder, code):
    return subprocess.check_output(
        [sys.executable, "-c", code], env={"PYTHONPATH": folder}, text=True
    ).strip()


def installed(folder):
    return sorted(name.removesuffix(".dist-info") for name in os.listdir(folder) if name.endswith("-info"))


def test_the_bases_torch_is_kept_though_a_newer_one_is_on_offer(project):
    write_wheel(project / "wheels", "torch", "99.0")
    assert installed(build(project, [*OFFLINE, "tool", "torch"])) == ["part-2.0", "tool-1.0"]
    assert f"torch {version('torch')} is kept" in build(project, [*OFFLINE, "torch==99.0"])


def test_another_version_of_a_base_package_wins_but_not_over_the_standard_library(project):
    files = {"dataclasses.py": "1 / 0", "hook.pth": "import sys; sys.hooked = True"}
    write_wheel(project / "wheels", "iniconfig", "99.0", files=files)
    folder = build(project, [*OFFLINE, "iniconfig>=99"])
    assert (
        printed(folder, "import dataclasses, iniconfig, sys; print(iniconfig.VERSION, sys.hooked)")
        == "99.0 True"
    )


def test_a_requirements_file_brings_the_files_that_it_names(project):
    (project / "pins").mkdir()
    (project / "pins/base.txt").write_text("--no-index\n-f ../wheels\n-c limits.txt\n")
    (project / "pins/limits.txt").write_text("part<2\n")
    write_project(project / "slow", project.parent)
    wheel = write_wheel(project / "vendor", "lone").name
    text = f"\ufeff# Ours\r\n-r pins/base.txt\r\ntool \\\r\n  >=1  # why\r\n-e ./slow\r\nvendor/{wheel}\r\n"
    (project / "requirements.txt").write_bytes(text.encode())
    assert installed(build(project, "requirements.txt")) == ["lone-1.0", "part-1.0", "slow-1.0", "tool-1.0"]


@pytest.mark.parametrize("line", ["slow @ ./slow", "-e slow --config-settings editable_mode=compat"])
def test_a_local_project_travels_however_it_is_named(line, project):
    write_project(project / "slow", project.parent)
    (project / "needs").write_text(f"--no-index\n# From C:\\\n{line}\n")
    assert installed(build(project, "needs")) == ["slow-1.0"]


def test_a_pyproject_is_installed_from_where_pip_is_told_to_look(project, monkeypatch):
    (project / "pyproject.toml").write_text(
        '[project]\nname = "a"\nversion = "1"\ndependencies = ["part<2"]\n'
    )
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", (project / "wheels").as_uri())
    assert installed(build(project, "pyproject.toml")) == ["part-1.0"]


def test_only_what_changes_the_environment_changes_its_id(project):
    (project / "requirements.txt").write_text("# Why\n\ntool>=1\n")
    first = bundle(project, "requirements.txt").id
    (project / "train.py").touch()
    assert (
        first
        == bundle(project, "tool>=1").id
        == bundle(project, ["tool>=1"]).id
        != bundle(project, ["tool"]).id
    )
    (project / "requirements.txt").write_text("# Nothing yet\n")
    assert bundle(project, "requirements.txt") is None


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ("absent.txt", "cannot read"),
        ("environment.yml", "not in pip's format"),
        ("setup.py", "part of a project"),
        ("loop.txt", "include each other"),
        ("broken.toml", "not valid TOML"),
        (["./absent"], "there is no ./absent"),
    ],
)
def test_faulty_requirements_are_refused(wanted, words, project):
    (project / "loop.txt").write_text("-r loop.txt")
    (project / "broken.toml").write_text("[")
    (project / "setup.py").touch()
    with pytest.raises(InvalidInput, match=words):
        bundle(project, wanted)


def test_a_killed_build_leaves_no_environment_and_the_next_clears_up(project, tmp_path):
    write_project(project / "slow", tmp_path)
    (tmp_path / "hold").touch()
    with subprocess.Popen(
        build_command(project, ["--no-index", "./slow"]), start_new_session=True
    ) as builder:
        eventually((tmp_path / "builds").exists)
        os.killpg(builder.pid, signal.SIGKILL)
    assert [path for path in (tmp_path / "built").glob("*/[!.]*") if path.is_dir()] == []
    (tmp_path / "hold").unlink()
    folder = build(project, ["--no-index", "./slow"])
    assert installed(folder) == ["slow-1.0"]
    assert [str(path) for path in (tmp_path / "built").glob("*/*") if path.is_dir()] == [folder]


def test_twenty_parallel_trials_of_racing_searches_build_one_environment(project, tmp_path):
    write_project(project / "slow", tmp_path)
    command = ["python", "-c", "import slow; slow.main()"]
    training = Training(command=command, base_dir=project, requirements=["--no-index", "./slow"])
    tuning = Tuning(
        training=training,
        space={"x": {"low": 1, "high": 99}},
        objective="loss",
        direction="min",
        max_trials=20,
        max_parallel=20,
    )
    compute = LocalMachine(work_dir=tmp_path / "work", max_jobs=20)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda key: compute.run_tuning(tuning, Run(key), lambda _: None), "ab"))
    assert [trial.value for result in results for trial in result.trials] == [0.25] * 40
    assert (tmp_path / "builds").read_text() == "built\n"
