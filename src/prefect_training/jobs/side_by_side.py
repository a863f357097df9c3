"""Calls in threads that also work while Python exits, when a cancelled run stops its jobs.

`ThreadPoolExecutor` takes no more work by then."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item], most: int) -> list[Result]:
    """The results in the order of `items`. After an error no further call begins, and the first is raised."""
    calls = [(item, Future[Result]()) for item in items]
    waiting = deque(calls)

    def work() -> None:
        with suppress(IndexError):
            while True:
                item, outcome = waiting.popleft()
                try:
                    outcome.set_result(function(item))
                except Exception as error:
                    waiting.clear()
                    outcome.set_exception(error)

    helpers = []
    try:
        # Python 3.12 before 3.12.3 starts no thread while it exits. This one then makes every call.
        with suppress(RuntimeError):
            for _ in range(min(most, len(calls)) - 1):
                (helper := threading.Thread(target=work)).start()
                helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    return [outcome.result(timeout=0) for _, outcome in calls]
