import json
import re
import signal

import psutil
import pytest

from prefect_training.world.network import reserve_port
from tests.support.processes import eventually, is_alive
from tests.support.ranks import LAUNCH, finish, on_nodes, output_of, run, start

pytestmark = pytest.mark.usefixtures("script")
ANY_COUNT = pytest.mark.parametrize("count", [1, 2])


def started(count, entry):
    """A launcher whose ranks have each printed a first line."""
    launcher = start(*LAUNCH, "--processes", count, entry)
    for _ in range(count):
        assert launcher.stdout.readline() == "ready\n"
    return launcher


@ANY_COUNT
@pytest.mark.parametrize("entry", ["my app/train.py", "my app/train.py:go", "plain", "plain:go"])
def test_entry_points_get_their_arguments_unchanged(script, tmp_path, entry, count):
    (tmp_path / "my app").mkdir()
    (tmp_path / "my app/sibling.py").touch()
    body = """
        def go():
            print(json.dumps(sys.argv[1:]))
        if __name__ == "__main__":
            import pickle
            pickle.loads(pickle.dumps(go))()
    """
    script(body, "plain.py")
    script(body + "    import sibling", "my app/train.py")
    arguments = ["--processes", "9", "a b; $c", "", "--help"]
    log = output_of(*LAUNCH, "--processes", count, entry, *arguments)
    assert [json.loads(line) for line in log.splitlines()] == [arguments] * count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the entry point"),
        (["absent.py"], "'absent.py' is not a file"),
        (["--processes", "0", "train.py"], "--processes needs a whole number"),
        (["--proceses", "2", "train.py"], "no option --proceses"),
        (["train.py:absent"], "no function 'absent'"),
        (["absent"], "No module named absent"),
    ],
)
def test_mistakes_are_explained(script, arguments, message):
    script("")
    status, log = run(*LAUNCH, *arguments)
    assert status != 0
    assert message in log
    assert "Traceback" not in log


@ANY_COUNT
def test_the_status_is_the_scripts(script, count):
    assert run(*LAUNCH, "--processes", count, script("sys.exit(7)"))[0] == 7
    assert run(*LAUNCH, "--processes", count, script("def go(): return 3") + ":go")[0] == 3
    assert run(*LAUNCH, "--processes", count, script("def go(): return 0.9") + ":go")[0] == 0


def test_uneven_nodes_number_their_ranks_in_order(script):
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE"
    nodes = on_nodes([1, 2, 1], script(f"print(*(os.environ[name] for name in {names.split()}))"))
    lines = sorted(line for node in nodes for line in finish(node)[1].splitlines())
    assert lines == ["0 4 0 1 0 3", "1 4 0 2 1 3", "2 4 1 2 1 3", "3 4 0 1 2 3"]


@pytest.mark.skipif(not psutil.LINUX, reason="needs a second loopback address")
@pytest.mark.parametrize(
    "pod",
    [
        "RANK={node} WORLD_SIZE=2 MASTER_ADDR={address} MASTER_PORT={port} "
        "LOCAL_RANK=0 HOSTNAME=job-{role}-0",
        "PET_NODE_RANK={node} PET_NNODES=2 PET_MASTER_ADDR={address} PET_MASTER_PORT={port}",
        "RANK={node} WORLD_SIZE=2 MASTER_ADDR={address} MASTER_PORT={port} "
        "LOCAL_RANK=0 LOCAL_SIZE=1 CROSS_RANK={node} CROSS_SIZE=2",
    ],
)
def test_launchers_meet_though_the_first_was_told_localhost(script, pod):
    entry = script("from prefect_training import world; print(*world.detect()[:6])")
    port, launchers = reserve_port(), []
    for node, (role, address) in enumerate([("master", "localhost"), ("worker", "127.0.0.2")]):
        told = pod.format(node=node, role=role, address=address, port=port).split()
        launchers.append(start("env", *told, *LAUNCH, "--processes", 2, entry))
    lines = sorted(line for launcher in launchers for line in finish(launcher)[1].splitlines())
    assert lines == ["0 4 0 2 0 2", "1 4 1 2 0 2", "2 4 0 2 1 2", "3 4 1 2 1 2"]


def test_one_rank_for_each_gpu_by_default(script):
    log = output_of(*LAUNCH, script("print(rank)"), env={"CUDA_VISIBLE_DEVICES": "2,5,GPU-ab"})
    assert sorted(log.split()) == ["0", "1", "2"]


@ANY_COUNT
def test_the_master_port_is_kept_from_others_until_a_server_wants_it(script, count):
    entry = script("""
        import socket
        address = "127.0.0.1", int(os.environ["MASTER_PORT"])
        if rank == 0:
            try:
                socket.socket().bind(address)
            except OSError:
                print("held")
            socket.create_server(("" if sys.platform == "darwin" else address[0], address[1]))
    """)
    assert output_of(*LAUNCH, "--processes", count, entry) == "held\n"


def test_lines_stay_whole_and_unprefixed(script):
    entry = script("""
        for _ in range(100):
            for piece in (f"loss{rank}=", str(rank) * 9000, "\\n"):
                sys.stdout.write(piece)
        sys.stdout.write("unfinished")
    """)
    lines = output_of(*LAUNCH, "--processes", 3, entry).splitlines()
    assert (
        sorted(lines)
        == [f"loss{r}={str(r) * 9000}" for r in range(3) for _ in range(100)] + ["unfinished"] * 3
    )


def test_a_dead_rank_stops_every_node_and_its_traceback_ends_the_log(script):
    entry = script("""
        if rank == 3:
            raise KeyError("bad label")
        signal.pause()
    """)
    (first, log), (second, _), (third, _) = map(finish, on_nodes([2, 1, 1], entry))
    assert (first, second, third) == (1, 1, 1)
    assert re.search(r"Rank 3 on \S+ failed .*\nTraceback .*\n  File \S+train.py", log)
    assert log.endswith("KeyError: 'bad label'\n")


def test_a_long_traceback_still_ends_by_naming_its_rank(script):
    entry = script("""
        def ping(depth): return pong(depth - 1) / depth
        def pong(depth): return ping(depth) if depth else 1 / (1 - rank)
        ping(20)
    """)
    log = run(*LAUNCH, "--processes", 2, entry)[1]
    assert re.search(r"ZeroDivisionError: .*\n\(The above is from rank 1 on \S+\)\n\Z", log)


def test_the_cause_is_quoted_even_when_its_echo_comes_first(script):
    entry = script("""
        if rank == 0:
            pathlib.Path("pid").write_text(str(os.getpid()))
            raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
        import psutil
        while psutil.pid_exists(int(os.path.exists("pid") and open("pid").read() or os.getpid())):
            time.sleep(0.05)
        sys.exit("out of disk")
    """)
    status, log = run(*LAUNCH, "--processes", 2, entry)
    assert status == 1
    assert re.search(r"Rank 1 on \S+ failed with status 1.*\nout of disk\n\Z", log)
    assert "Connection closed" not in log


def test_a_killed_rank_is_named_and_one_that_ignores_sigterm_is_killed(script):
    entry = script("""
        if rank == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            pathlib.Path("deaf").touch()
            signal.pause()
        while not os.path.exists("deaf"):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    hurried = "from prefect_training.world import launch, supervision\n"
    hurried += "supervision.SECONDS_BEFORE_KILL = 0; launch.main()"
    status, log = run(LAUNCH[0], "-c", hurried, "--processes", 2, entry)
    assert status == 137
    assert re.search("Rank 1 on .* was killed by signal 9", log)


def test_a_lost_node_ends_the_job_and_leaves_no_rank_behind(script):
    first, second = on_nodes([1, 1], script("print(os.getpid()); signal.pause()"))
    orphan = int(second.stdout.readline())
    second.kill()
    status, log = finish(first)
    assert status == 1
    assert "Its launcher vanished" in log
    finish(second)
    if psutil.LINUX:
        eventually(lambda: not is_alive(orphan))


def test_a_node_that_never_comes_is_named(script):
    [(status, log)] = map(finish, on_nodes([1], "--timeout", 1, script(""), nodes=2))
    assert status == 1
    assert re.search(r"at 127.0.0.1:\d+ .*node 1 did not arrive", log)


@ANY_COUNT
def test_the_time_warning_does_not_harm_a_script_with_no_handler(script, tmp_path, count):
    launcher = started(count, script("print('ready')\nwhile not os.path.exists('go'): time.sleep(0.05)"))
    launcher.send_signal(signal.SIGUSR1)
    (tmp_path / "go").touch()
    assert finish(launcher) == (0, "")


@ANY_COUNT
@pytest.mark.parametrize(("name", "status"), [("SIGUSR1", 75), ("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_reaches_every_rank_and_a_slow_one_may_finish_saving(script, count, name, status):
    entry = script(f"""
        def leave(*_):
            time.sleep(rank * 0.5)
            print("saved")
            sys.exit({status})
        signal.signal(signal.{name}, leave)
        print("ready")
        while True:
            time.sleep(0.05)
    """)
    launcher = started(count, entry)
    launcher.send_signal(getattr(signal, name))
    assert finish(launcher) == (status, "saved\n" * count)


def test_script_mode_imitates_sagemaker_without_claiming_to_be_it(script):
    entry = script("""
        from prefect_training import world
        print(json.dumps({**os.environ, "world": world.detect()._asdict()}))
    """)
    given = {"SM_HPS": '{"lr": 0.1}', "SM_CHANNELS": '["training"]', "SM_CHANNEL_TRAINING": "/data"}
    inherited = {"PREFECT_TRAINING_LOCAL": "1", "SLURM_PROCID": "5", "SLURM_STEP_ID": "0", "RANK": "5"}
    seen = json.loads(output_of(*LAUNCH, "--script-mode", entry, env=given | inherited))
    training = json.loads(seen["SM_TRAINING_ENV"])
    assert json.loads(seen["SM_HOSTS"]) == [seen["SM_CURRENT_HOST"]] == training["hosts"]
    assert (training["hyperparameters"], training["channel_input_dirs"]) == (
        {"lr": 0.1},
        {"training": "/data"},
    )
    assert (seen["SM_NUM_GPUS"], int(seen["SM_NUM_CPUS"]) > 0) == ("0", True)
    assert (seen["world"]["sagemaker"], seen["world"]["size"], seen["RANK"]) == (False, 1, "0")
