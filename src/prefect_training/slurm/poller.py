"""One look at the controller serves every waiting task of the process."""

import math
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from prefect_training.errors import TrainingError
from prefect_training.slurm.client import Client
from prefect_training.slurm.replies import PROLOG_ERROR, JobRow, base_id

LONGEST_PAUSE_SECONDS = 60.0


@dataclass(frozen=True)
class Snapshot:
    """What the queue and the accounting said at one look."""

    # On the monotonic clock, from just before the question was asked.
    taken: float = -math.inf
    queue: dict[str, JobRow] = field(default_factory=dict)
    history: dict[str, JobRow] = field(default_factory=dict)
    # The ids that were looked for in accounting if the queue lacked them.
    asked: frozenset[str] = frozenset()
    history_failed: bool = False
    # The users whose jobs are kept from us, so that it means nothing if the queue lacks one.
    hidden_users: frozenset[str] = frozenset()
    # The work folders whose stray jobs someone has cancelled on the strength of this snapshot.
    swept: set[str] = field(default_factory=set)

    @cached_property
    def living_arrays(self) -> dict[str, list[JobRow]]:
        """By an array's id, its elements that have not ended."""
        arrays: dict[str, list[JobRow]] = {}
        for id, row in self.queue.items():
            if "_" in id and not row.state.ended:
                arrays.setdefault(base_id(id), []).append(row)
        return arrays


class Poller:
    """Asks in the background, so that a slow controller delays no news that arrives by file."""

    def __init__(self, client: Client, cluster: str) -> None:
        self._client = client
        self._cluster = cluster
        self._lock = threading.Lock()
        self._asking = False
        self._wanted: set[str] = set()
        self._last_asked = -math.inf
        self._last_news = time.monotonic()
        self._failures = 0
        self.latest = Snapshot()
        # Why the last question got no answer.
        self.trouble = ""

    def expect_news(self) -> None:
        self._last_news = time.monotonic()

    def watch(self, ids: Collection[str], floor: float) -> None:
        """Have these jobs in the next snapshot, and start on it if it is due."""
        with self._lock:
            self._wanted.update(ids)
            if not self._asking and time.monotonic() >= self._last_asked + self.pause(floor):
                self._asking = True
                wanted, self._wanted = frozenset(self._wanted), set()
                threading.Thread(target=self._ask, args=[wanted], daemon=True).start()

    def pause(self, floor: float) -> float:
        """A fifth of the time for which nothing has happened, and doubling while there is no answer."""
        quiet = (time.monotonic() - self._last_news) / 5
        return max(floor, min(max(quiet, floor * 2 ** min(self._failures, 2)), LONGEST_PAUSE_SECONDS))

    def _look_into_launches(self, queue: dict[str, JobRow], followed: Collection[str]) -> None:
        """When a prolog fails, Slurm requeues the job without its node, or cancels it without a reason."""
        why_drained = cache(
            lambda nodes: self._client.ask("sinfo", self._cluster, "-hR", "-n", nodes, "-o%E")
        )
        for id, row in queue.items():
            if row.failed_to_launch and base_id(id) in followed:
                queue[id] = replace(row, node=self._client.last_node(self._cluster, id))
            elif row.word == "CANCELLED" and row.node and base_id(id) in followed:
                queue[id] = (
                    replace(row, reason=PROLOG_ERROR) if PROLOG_ERROR in why_drained(row.node) else row
                )

    def _ask(self, wanted: frozenset[str]) -> None:
        taken = time.monotonic()
        try:
            queue = self._client.queue(self._cluster)
            history = self._client.history(self._cluster, wanted - queue.keys())
            self._look_into_launches(queue, set(map(base_id, wanted)))
            hidden = self._client.hidden_users(self._cluster)
            self.latest = Snapshot(taken, queue, history or {}, wanted, history is None, hidden)
            self.trouble, self._failures = "", 0
        except TrainingError as error:
            self.trouble, self._failures = str(error).rstrip("."), self._failures + 1
        finally:
            self._last_asked, self._asking = time.monotonic(), False
