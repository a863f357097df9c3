"""The options that all our tasks share."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State

from prefect_training.errors import TransientError
from prefect_training.tasks.tracebacks import shorten_our_errors

P = ParamSpec("P")
R = TypeVar("R")

# On import, since a flow can fail before its first task.
shorten_our_errors()


def _is_transient(task: object, task_run: object, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def training_task(run_name: str | Callable[..., str]) -> Callable[[Callable[P, R]], Task[P, R]]:
    """A task that is never cached and is retried only after an outage. `run_name` is a format string over
    its arguments, or a function of `parameters`."""

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        return task(
            task_run_name=run_name,
            cache_policy=NO_CACHE,
            retries=3,
            retry_delay_seconds=[5, 20, 60],
            retry_condition_fn=_is_transient,
        )(function)

    return decorate
