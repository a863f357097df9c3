"""The flows' commands as a newcomer meets them: a new Prefect home, and no server set."""

import json
import os
import pty
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import psutil
import pytest

from prefect_training import Trial, TuningResult
from prefect_training.flows.hpo import hpo, main
from prefect_training.jobs.run import Run
from prefect_training.tasks import tuning
from tests.support.processes import eventually, is_alive, running
from tests.support.searches import flow_command, started_trials, write_search

pytestmark = pytest.mark.xdist_group("first-run")

CLI = [sys.executable, "-c", "from prefect_training.cli import main; main()"]


@pytest.fixture
def outside():
    """The proxy for every https address, so that telemetry would end here, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def used_home(tmp_path_factory):
    """Making the database takes as long as a test, so those that need no new one share this."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def env(used_home, outside, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours = ("PREFECT_API_URL", "PREFECT_SERVER_ANALYTICS_ENABLED")
    return {name: value for name, value in os.environ.items() if name not in ours} | {
        "PREFECT_HOME": str(used_home),
        "no_proxy": "127.0.0.1",
        "https_proxy": f"http://127.0.0.1:{outside.getsockname()[1]}",
    }


def servers(env):
    """Ours, and any that Prefect has started by itself."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            is_server = re.search(r"server_process|uvicorn", " ".join(process.info["cmdline"] or ()))
            if is_server and process.environ().get("PREFECT_HOME") == env["PREFECT_HOME"]:
                found.append(process)
    return found


def run(command, env):
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def has_started_a_server(env):
    return os.path.exists(f"{env['PREFECT_HOME']}/training/temporary-server.log")


def test_the_demo_is_short_tries_no_telemetry_and_keeps_its_whole_log(env, outside, tmp_path):
    env["PREFECT_HOME"] = str(tmp_path / "new")
    with running(flow_command("hpo"), tmp_path / "log", env=env) as demo:
        eventually(lambda: "--key" in (tmp_path / "log").read_text(), timeout=300)
        (server,) = servers(env)
        (port,) = {it.laddr.port for it in server.net_connections() if it.status == "LISTEN"}
        settings = httpx.get(f"http://127.0.0.1:{port}/api/admin/settings", timeout=120).json()
        assert demo.wait() == 0
    assert settings["server"]["analytics_enabled"] is False
    with pytest.raises(BlockingIOError):
        outside.accept()
    assert servers(env) == []

    printed = (tmp_path / "log").read_text()
    assert len(printed.splitlines()) < 40, printed
    assert not re.search(r"Traceback|Finished in state|View at|\x1b|\r", printed), printed
    assert re.search(r"\d of 10 trials done, about \w+ left. Best so far: val_accuracy", printed)
    assert "Warning: The data is synthetic" in printed
    key = re.search(r"--key (\w{8})\n", printed)[1]
    assert (tmp_path / f"outputs/hpo-{key}/report.html").exists()
    with closing(sqlite3.connect(tmp_path / "new/prefect.db")) as database:
        kept = [message for (message,) in database.execute("select message from log")]
    assert sum(message.startswith("Trial ") for message in kept) == 10
    assert any(message.startswith("The search is done") for message in kept)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP], ids=lambda ending: ending.name)
def test_a_killed_command_takes_its_server_along_and_leaves_its_jobs(ending, env, tmp_path):
    (tmp_path / "hold").touch()
    # As under a terminal, even if the tests run under nohup.
    hangs_up = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    command = flow_command("hpo", "--config", write_search(tmp_path))
    try:
        with running(command, tmp_path / "log", env=env, **hangs_up) as flow:
            eventually(lambda: len(started_trials(tmp_path)) >= 3, timeout=300)
            (server,) = servers(env)
            flow.send_signal(ending)
            eventually(lambda: not is_alive(server.pid))
        assert is_alive(started_trials(tmp_path)[2][1])
    finally:
        (tmp_path / "hold").unlink()


def test_a_command_that_is_killed_while_its_server_starts_leaves_none(env, tmp_path):
    with running(flow_command("job", "--", "true"), tmp_path / "log", env=env) as flow:
        (server,) = eventually(lambda: servers(env))
        flow.kill()
        eventually(lambda: not is_alive(server.pid))


def test_a_closed_pipe_ends_the_command_and_its_server(env, tmp_path):
    command = flow_command("hpo", "--config", write_search(tmp_path))
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as flow:
        assert b"temporary Prefect server" in flow.stdout.readline()
        (server,) = eventually(lambda: servers(env))
        flow.stdout.close()
    eventually(lambda: not is_alive(server.pid))
    assert servers(env) == []


def test_after_ctrl_c_the_server_still_hears_how_the_run_ended(env, used_home, tmp_path):
    (tmp_path / "hold").touch()
    command = flow_command("hpo", "--config", write_search(tmp_path), "--key", tmp_path.name)
    with running(command, tmp_path / "log", env=env) as flow:
        eventually(lambda: len(started_trials(tmp_path)) >= 3, timeout=300)
        os.killpg(flow.pid, signal.SIGINT)
        assert flow.wait(120) == 130
    assert "Traceback" not in (tmp_path / "log").read_text()
    with closing(sqlite3.connect(used_home / "prefect.db")) as database:
        query = "select state_type from flow_run where parameters ->> 'key' = ?"
        assert database.execute(query, [tmp_path.name]).fetchall() == [("CRASHED",)]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["hpo", "--dry-run"], 0, "nothing was started"),
        (["hpo", "--data", "absent.tar"], 2, "finds nothing at"),
        (["hpo", "--config", "absent.yaml"], 2, "Cannot read absent.yaml"),
        (["hpo", "--compute", "local-machine/absent"], 2, "there is no saved block"),
        (["train", "--data", "absent.tar"], 2, "finds nothing at"),
        (["pipeline", "--data", "absent.tar"], 2, "finds nothing at"),
        (["coco", "--data", "absent.tar"], 2, "finds nothing at"),
        (["benchmark", "absent.csv"], 2, "no results at absent.csv"),
        (["job", "--script", "absent.sh"], 2, "absent.sh"),
    ],
    ids=lambda given: " ".join(given) if isinstance(given, list) else "",
)
def test_a_dry_run_or_a_typing_mistake_starts_no_server(arguments, status, words, env, tmp_path):
    env["PREFECT_HOME"] = str(tmp_path / "new")
    ended = run(flow_command(*arguments), env)
    assert (ended.returncode, words in ended.stdout) == (status, True), ended.stdout
    assert "temporary" not in ended.stdout
    assert not has_started_a_server(env)


def test_a_dry_run_reads_a_saved_block_without_a_server(env, used_home, tmp_path):
    saved = run([*CLI, "block", "local-machine/saved", f"work_dir={tmp_path}/elsewhere"], env)
    assert saved.returncode == 0, saved.stdout
    (used_home / "training/temporary-server.log").unlink()
    ended = run(flow_command("hpo", "--compute", "local-machine/saved", "--dry-run"), env)
    assert f"Local Machine, in {tmp_path}/elsewhere" in ended.stdout
    assert "temporary" not in ended.stdout
    assert not has_started_a_server(env)


def test_a_server_that_cannot_start_is_explained(env, tmp_path):
    env["PREFECT_HOME"] = str(tmp_path / "new")
    (tmp_path / "new").mkdir()
    (tmp_path / "new/prefect.db").write_text("This is no database. " * 100)
    ended = run(flow_command("job", "--", "true"), env)
    log = re.search(r"did not start. See the end of (\S+),", ended.stdout)[1]
    assert (ended.returncode, "Traceback" in ended.stdout) == (1, False)
    with open(log) as file:
        assert "file is not a database" in file.read()


@pytest.mark.parametrize(("max_time", "left"), [(None, "40m"), (timedelta(minutes=25), "15m")])
def test_the_time_left_of_a_resumed_search_goes_by_its_new_trials(max_time, left, monkeypatch):
    now, drawn = [10_000], []
    monkeypatch.setattr(tuning, "time", SimpleNamespace(time=lambda: now[0]))
    progress = tuning._Progress(10, Run("key"), lambda *shown: drawn.append(shown), max_time)
    now[0] += 600
    starts = [datetime.fromtimestamp(at, UTC) for at in (0, 1000, 2000, 3000, 4000, 10_000)]
    trials = [
        Trial(number=n, state="completed", params={}, value=n + 0.5, started=at, seconds=600)
        for n, at in enumerate(starts)
    ]
    about = {"objective": "loss", "direction": "minimize", "strategy": "random", "space": {}}
    progress(TuningResult(name="a", id="a", trials=trials, **about))
    assert drawn == [(0.6, f"6 of 10 trials, best 0.5, about {left} left")]


@pytest.mark.xdist_group("prefect")
@pytest.mark.usefixtures("prefect_server")
class TestWithAServer:
    def test_a_terminal_gets_a_bar_in_place_of_lines(self, tmp_path):
        ours, theirs = pty.openpty()
        command = flow_command("hpo", "--config", write_search(tmp_path))
        env = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100"}
        shown = b""
        with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=theirs, stderr=theirs) as flow:
            os.close(theirs)
            # Linux ends a terminal's output with an error.
            with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
                while piece := terminal.read(4096):
                    shown += piece
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())
        assert flow.returncode == 0, text
        assert re.search(r"━ \d of 5 trials, best [\d.]+, about \w+ left", text), text
        assert "trials done" not in text
        assert "View at http://127.0.0.1" in text

    def test_a_long_search_is_few_lines_in_a_pipe(self, tmp_path):
        command = flow_command("hpo", "--config", write_search(tmp_path), "--max-trials", "30")
        printed = run([*command, "--output", tmp_path / "out"], None).stdout
        assert 2 <= printed.count("trials done") <= 11
        assert "30 of 30 trials done." in printed

    @pytest.mark.parametrize(
        ("setting", "shown"),
        [
            ("PREFECT_LOGGING_LEVEL=INFO", r"\| INFO +\| Task run 'run true' - Finished in state"),
            ("PREFECT_LOGGING_LEVEL=WARNING", r"\A\Z"),
            ("PREFECT_LOGGING_HANDLERS_CONSOLE_FORMATTER=json", r'"msg": ?"Finished in state'),
        ],
    )
    def test_a_users_own_logging_settings_win(self, setting, shown):
        ended = run(flow_command("job", "--", "true"), os.environ | dict([setting.split("=")]))
        assert ended.returncode == 0
        assert re.search(shown, ended.stdout), ended.stdout

    def test_a_flow_runs_id_still_serves_as_a_key(self, tmp_path):
        config = str(write_search(tmp_path))
        state = hpo(config=config, max_trials=2, output=str(tmp_path / "out"), return_state=True)
        key = str(state.state_details.flow_run_id)
        main(["--config", config, "--max-trials", "2", "--key", key, "--output", str(tmp_path / "again")])
        assert json.loads((tmp_path / "again/result.json").read_text())["id"] == state.result().id
        assert len(started_trials(tmp_path)) == 2
