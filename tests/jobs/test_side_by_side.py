import subprocess
import sys
import threading

import pytest

from prefect_training.jobs.side_by_side import side_by_side

AT_EXIT = """
import threading
from prefect_training.jobs.side_by_side import side_by_side

def late():
    threading.main_thread().join()
    print(side_by_side(abs, [-1, -2, -3], 2))

threading.Thread(target=late).start()
"""


def test_as_many_calls_run_at_once_as_are_allowed_and_their_order_is_kept():
    together, threads = threading.Barrier(3), set()

    def double(number):
        threads.add(threading.get_ident())
        together.wait(120)
        return 2 * number

    assert side_by_side(double, range(9), 3) == list(range(0, 18, 2))
    assert len(threads) == 3


def test_an_error_is_raised_and_no_later_call_begins():
    begun = []

    def third(numbers):
        begun.append(numbers)
        return numbers[2]

    with pytest.raises(IndexError):
        side_by_side(third, ["abc", "ab", "abcd"], 1)
    assert begun == ["abc", "ab"]


def test_it_works_while_python_exits():
    assert subprocess.check_output([sys.executable, "-c", AT_EXIT], text=True) == "[1, 2, 3]\n"


def test_it_works_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert side_by_side(abs, [-1, -2, -3], 8) == [1, 2, 3]
