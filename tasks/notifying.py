"""Telling a notification block that a flow run has finished, has failed or is stuck, once each."""

import asyncio
import inspect
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar

import httpx
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.logging import get_run_logger
from prefect.settings import get_current_settings

from prefect_training.errors import InvalidInput
from prefect_training.jobs.failures import RunCancelled
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.identity import slug
from prefect_training.jobs.secrets import redact
from prefect_training.jobs.stuck import stuck_listener
from prefect_training.jobs.work import Work
from prefect_training.tasks.cancelling import has_used_a_compute

P = ParamSpec("P")
R = TypeVar("R")

Notify = Annotated[
    str | None,
    form_field(
        title="Notify",
        description="A saved block, such as slack-webhook/NAME, to tell of the end and of trouble.",
    ),
]

_SEND_SECONDS = 30
# With the link, this fits Discord's 2,000 characters.
_LONGEST_TEXT = 1700
# Where a service would begin a tag, a mention or a link, or a custom webhook a placeholder for its secrets.
_MARKUP = re.compile(r"<(?=\S)|\{(?=\{)|\](?=\()|@(?=everyone|here|channel|all\b)")
_summaries = ContextVar[list[str]]("summaries")


def load_notifier(name: str) -> NotificationBlock:
    kind, _, own = (name := name.strip().lower()).partition("/")
    try:
        block = Block.load(name) if kind and own else None
    except (ValueError, KeyError, RuntimeError):
        block = None
    if not isinstance(block, NotificationBlock):
        raise InvalidInput(
            # A webhook's URL that was pasted here is a secret.
            f"notify: {name.partition('://')[0]!r} names no saved notification block whose package is "
            "installed here. Write it as slack-webhook/NAME or the like; see `prefect block ls`."
        )
    return block


def note_summary(words: str) -> None:
    """A flow's last summary is what is sent when it finishes."""
    _summaries.get([]).append(words)


def notifying(flow_code: Callable[P, R]) -> Callable[P, R]:
    """Goes under `@flow`, for a flow that has a parameter `notify`."""

    @wraps(flow_code)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        given = inspect.signature(flow_code).bind(*args, **kwargs).arguments
        context = FlowRunContext.get()
        if not (given.get("notify") and context and context.flow_run):
            return flow_code(*args, **kwargs)
        try:
            notifier = _Notifier(load_notifier(given["notify"]), context.flow_run, given.values())
        except InvalidInput as refusal:
            if not has_used_a_compute(context.flow_run.id):
                raise
            # It has come back to its jobs, which matter more than a block that was deleted meanwhile.
            get_run_logger().warning(f"{refusal} This run goes on, and sends nothing.")
            return flow_code(*args, **kwargs)
        if given.get("dry_run"):
            return flow_code(*args, **kwargs)
        summaries = [""]
        hearing = stuck_listener.set(lambda kind, why: notifier.send("is stuck", why, kind))
        noting = _summaries.set(summaries)
        try:
            result = flow_code(*args, **kwargs)
        except Exception as error:
            is_last_try = context.flow_run.run_count > (context.flow_run.empirical_policy.retries or 0)
            if is_last_try and not isinstance(error, RunCancelled):
                notifier.send("failed", f"{type(error).__name__}: {error}")
            raise
        finally:
            stuck_listener.reset(hearing)
            _summaries.reset(noting)
        notifier.send("finished", summaries[-1])
        return result

    return run


class _Notifier:
    """Sends one flow run's messages. Nothing that goes wrong with them reaches the run."""

    def __init__(self, block: NotificationBlock, flow_run: FlowRun, parameters: Iterable[object]) -> None:
        self._block, self._flow_run, self._log = block, flow_run, get_run_logger()
        self._env = {n: v for at in parameters if isinstance(at, Work) for n, v in at.program.env.items()}
        self._sent: set[str] = set()

    def send(self, event: str, words: str, kind: str = "") -> None:
        if (key := slug(f"training notified {event} {kind}", 80)) in self._sent:
            return
        self._sent.add(key)
        sender = threading.Thread(
            target=copy_context().run, args=(self._once, key, event, words), daemon=True
        )
        sender.start()
        sender.join(_SEND_SECONDS)
        if sender.is_alive():
            self._log.warning(f"The notification block gave no answer within {_SEND_SECONDS} s. Going on.")

    def _once(self, key: str, event: str, words: str) -> None:
        run_id, ui = self._flow_run.id, get_current_settings().ui_url
        try:
            with get_client(sync_client=True) as client:
                client.create_flow_run_input(run_id, key, "true")
        except Exception as error:
            # While the server is down, a message is worth the risk of a second.
            if (
                isinstance(error, httpx.HTTPStatusError)
                and error.response.status_code == httpx.codes.CONFLICT
            ):
                return
        link = f"\n{ui}/runs/flow-run/{run_id}" if ui else ""
        try:
            self._deliver(self._as_text(f"{self._flow_run.name} {event}"), self._as_text(words) + link)
        except Exception as error:
            # Not its words, which quote the URL, and that is the block's secret.
            cause = (
                error.response.status_code
                if isinstance(error, httpx.HTTPStatusError)
                else type(error).__name__
            )
            self._log.warning(f"Could not say that this run {event} ({cause}). Check the notification block.")
            with suppress(Exception), get_client(sync_client=True) as client:
                client.delete_flow_run_input(run_id, key)

    def _deliver(self, subject: str, body: str) -> None:
        with self._block.raise_on_failure():
            sending: Any = self._block.notify(body or subject, subject)
            if inspect.iscoroutine(sending):
                asyncio.run(sending)

    def _as_text(self, words: str) -> str:
        text = redact(words, self._env)
        # The cause is at the start, and a script's last words are at the end.
        if len(text) > _LONGEST_TEXT:
            text = f"{text[: _LONGEST_TEXT // 2]}\n[...]\n{text[-_LONGEST_TEXT // 2 :]}"
        return _MARKUP.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)
