import json
import re
import signal
import sys
from pathlib import Path

import pytest

from prefect_training.world.entry import PYTHON
from tests.support.ranks import LAUNCH, PROBE, finish, on_nodes, output_of, probed, run, start

pytestmark = pytest.mark.usefixtures("script")
ANY_COUNT = pytest.mark.parametrize("count", [1, 2])
SHOW = ["python", "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def test_which_names_are_python():
    names = ["python", "python3", "python3.11", "python3.13t", "python3-config", "pythonic", "ipython"]
    assert list(filter(PYTHON.fullmatch, names)) == names[:4]


@ANY_COUNT
@pytest.mark.parametrize("program", ["python train.py", "-- python3 -m train", "sh run.sh"])
def test_a_program_runs_as_each_rank_with_this_python_and_its_own_arguments(script, program, count):
    script("print(json.dumps([rank, sys.prefix, *sys.argv[1:]]))")
    Path("run.sh").write_text('python train.py "$@"')
    arguments = ["--once", "a b; $c", "", "--", "--help"]
    command = [*LAUNCH, "--program", "--processes", count, *program.split(), *arguments]
    lines = sorted(output_of(*command, env={"PATH": "/usr/bin:/bin"}).splitlines())
    assert list(map(json.loads, lines)) == [[rank, sys.prefix, *arguments] for rank in range(count)]


@ANY_COUNT
def test_a_closed_pipe_ends_its_writer_quietly_as_under_a_shell(count):
    assert output_of(*LAUNCH, "--program", "--processes", count, "sh", "-c", "yes | head -1") == "y\n" * count


@ANY_COUNT
@pytest.mark.parametrize(
    ("program", "mode", "text", "message"),
    [
        ("absent", 0o755, "", "'absent' is not on PATH. Install it"),
        ("bin/absent", 0o755, "", "'bin/absent' is not a file"),
        ("go", 0o755, "#!/bin/sh\n", "write ./go"),
        ("./go", 0o644, "#!/bin/sh\n", "'./go' is not executable"),
        ("./go", 0o755, "echo\n", "'./go' has no #! line"),
        ("./go", 0o755, "#!/bin/sh\r\n", "'./go' has no #! line"),
        ("/", 0o755, "", "'/' cannot be started: Permission denied"),
    ],
)
def test_a_program_that_cannot_start_is_explained_once(program, mode, text, message, count):
    Path("go").write_text(text)
    Path("go").chmod(mode)
    status, log = run(*LAUNCH, "--program", "--processes", count, program)
    assert (status, log.count("\n")) == (2, 1)
    assert message in log


@pytest.mark.parametrize("option", ["--once", "--processes=1"])
def test_the_master_port_is_still_held_once_the_launcher_has_become_the_program(script, option):
    entry = script("import socket; socket.socket().bind(('127.0.0.1', int(os.environ['MASTER_PORT'])))")
    assert "Address already in use" in run(*LAUNCH, "--program", option, "python", entry)[1]


@ANY_COUNT
def test_the_time_warning_reaches_a_program(script, count):
    entry = script("""
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(75))
        print("ready")
        while True:
            time.sleep(0.05)
    """)
    launcher = start(*LAUNCH, "--program", "--processes", count, "python", entry)
    assert [launcher.stdout.readline() for _ in range(count)] == ["ready\n"] * count
    launcher.send_signal(signal.SIGUSR1)
    assert finish(launcher) == (75, "")


@pytest.mark.parametrize("program", ["python train.py", "python -m train", "sh run.sh"])
def test_the_log_ends_with_the_error_of_the_program_at_fault(script, program):
    script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(40):
            print(f"\\r{step}/40", end="", file=sys.stderr)
        dist.barrier()
        if rank == 1:
            raise KeyError("bad label")
        dist.all_reduce(torch.ones(1))
    """)
    Path("run.sh").write_text("python train.py 2>&1")
    status, log = run(*LAUNCH, "--program", "--processes", 2, *program.split())
    quote = re.split(r"Rank 1 on \S+ failed", log)[1]
    assert status != 0
    assert re.search(r"stopped.\n.*Traceback(.*\n)+.*KeyError: 'bad label'\n", quote)
    assert "Connection" not in quote
    assert "38/40" not in quote


def test_a_lone_process_that_starts_its_own_ranks_is_told_only_where_they_may_meet():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n1", "SLURM_PROCID": "0"}
    step |= {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1"}
    seen = json.loads(output_of(*LAUNCH, "--program", "--once", *SHOW, env=step | {"SM_NUM_GPUS": "4"}))
    hidden = "RANK LOCAL_RANK NODE_RANK WORLD_SIZE TORCHELASTIC_RUN_ID SLURM_NTASKS SLURM_NTASKS_PER_NODE"
    assert not set(hidden.split()) & set(seen)
    assert seen["MASTER_ADDR"] == seen["PET_MASTER_ADDR"] == "127.0.0.1"
    assert seen["MASTER_PORT"] == seen["PET_MASTER_PORT"] != "29500"
    assert (seen["PET_NNODES"], seen["PET_NODE_RANK"]) == ("1", "0")


def test_once_is_refused_where_it_would_be_more_than_once():
    ranks = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
    assert "or drop --once" in run(*LAUNCH, "--program", "--once", "true", env=ranks)[1]
    assert "Drop either" in run(*LAUNCH, "--program", "--once", "--processes", 2, "true")[1]


def test_two_torchruns_on_one_machine_keep_apart(script):
    entry = script("""
        pathlib.Path(f"port-{os.environ['MASTER_PORT']}").touch()
        while len(list(pathlib.Path().glob("port-*"))) < 2:
            time.sleep(0.05)
        print("ranks:", os.environ["WORLD_SIZE"])
    """)
    command = [*LAUNCH, "--program", "--once", "torchrun", entry]
    for status, log in map(finish, [start(*command, env={"PET_NPROC_PER_NODE": "2"}) for _ in range(2)]):
        assert (status, log.count("ranks:")) == (0, 2), log


def test_a_plain_torchrun_joins_the_nodes():
    (status, log), (other, _) = map(finish, on_nodes([1, 1], "--program", "--once", "torchrun", *PROBE[1:]))
    assert (status, other) == (0, 0), log
    assert [report["launcher"] for report in probed(log)] == ["torchrun"] * 2


@pytest.mark.parametrize(
    ("last_words", "is_advised"),
    [("terminate called without an active exception", True), ("double free or corruption", False)],
)
def test_an_abort_at_shutdown_fails_and_names_the_way_round(script, last_words, is_advised):
    entry = script(f"""
        if rank == 1:
            print({last_words!r}, file=sys.stderr)
            os.abort()
    """)
    status, log = run(*LAUNCH, "--program", "--processes", 2, "python", entry)
    assert status == 128 + signal.SIGABRT
    assert ("atexit.register(time.sleep" in log) == is_advised
