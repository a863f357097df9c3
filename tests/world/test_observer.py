import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import finish, on_nodes, output_of, run

# Notes what it hears, and tells what the script leaves in the file `news`.
OBSERVER = """
import pathlib, sys
from prefect_training.world import launch

class Observer:
    def hear(self, output):
        with open("heard", "a") as heard:
            print(repr(output), file=heard)

    def news(self, status):
        if status is not None:
            return f"ended with {status}\\n"
        if not (news := pathlib.Path("news")).exists():
            return ""
        news.unlink()
        return "news\\n"

launch.main(sys.argv[1:], Observer())
"""
OBSERVED = [sys.executable, "-c", OBSERVER]
ANY_KIND = pytest.mark.parametrize("kind", [[], ["--program", "python"], ["--program", "--once", "python"]])


def read_until(launcher, end):
    data = b""
    while not data.endswith(end):
        byte = launcher.stdout.read(1)
        assert byte, data
        data += byte
    return data


@ANY_KIND
def test_a_lone_rank_is_heard_in_order_and_keeps_its_status(script, kind):
    entry = script("""
        for number in range(200):
            print(number, file=[sys.stdout, sys.stderr][number % 2])
        print(rank, os.environ.get("TORCHELASTIC_RUN_ID"), end="")
    """)
    lines = [*map(str, range(200)), "-1 None" if "--once" in kind else "0 None"]
    assert output_of(*OBSERVED, *kind, entry).splitlines() == [*lines, "ended with 0"]
    assert b"".join(map(eval, Path("heard").read_text().splitlines())).decode().splitlines() == lines


@ANY_KIND
@pytest.mark.parametrize(
    ("failure", "error"),
    [("sys.exit('no data')", "no data"), ("raise OSError('DistStoreError')", "OSError: DistStoreError")],
)
def test_a_lone_ranks_error_stays_last(script, kind, failure, error):
    status, log = run(*OBSERVED, *kind, script(f"print('loss=1')\n{failure}"))
    assert status == 1
    assert log.endswith(f"\n{error}\n")
    assert (log.count("ended with 1\n"), log.count("loss=1"), log.count("Rank")) == (1, 1, 0)


def test_only_the_first_node_has_news_and_it_knows_the_whole_jobs_status(script):
    entry = script("sys.exit(9) if rank == 1 else signal.pause()")
    (_, first), (_, second) = map(finish, on_nodes([1, 1], entry, launch=OBSERVED))
    assert re.fullmatch(r"ended with 9\n\nRank 1 on \S+ failed with status 9.*\n", first)
    assert second == ""


@pytest.mark.parametrize(("rank", "log"), [("0", "0 2\nended with 0\n"), ("1", "1 2\n")])
def test_ranks_that_another_launcher_started_keep_their_place(script, rank, log):
    ranks = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
    assert output_of(*OBSERVED, script("print(rank, os.environ['WORLD_SIZE'])"), env=ranks) == log


@pytest.mark.parametrize("count", ["1", "2"])
def test_a_bar_is_live_and_news_neither_finishes_it_nor_cuts_what_is_heard(script, count):
    entry = script("""
        for piece in ("\\rloss=0.9", "\\rloss=0.1", "23\\n") if rank == 0 else ():
            sys.stderr.write(piece)
            sys.stdin.readline()
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*OBSERVED, "--processes", count, entry], **pipes) as launcher:
        log = read_until(launcher, b"loss=0.9")
        launcher.stdin.write(b"\n")
        log += read_until(launcher, b"loss=0.1")
        Path("news").touch()
        log += read_until(launcher, b"news\n")
        log += launcher.communicate(b"\n\n")[0]
    assert log == b"\rloss=0.9\rloss=0.1\r \nnews\n\rloss=0.123\nended with 0\n"
    assert list(map(eval, Path("heard").read_text().splitlines())) == [b"\r", b"loss=0.9\r", b"loss=0.123\n"]
