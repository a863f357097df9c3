"""Watches a node's ranks, and through its links the other nodes' ranks, until all have ended."""

from __future__ import annotations

import os
import selectors
import signal
import time
from itertools import accumulate
from math import inf

from prefect_training.world.endings import ECHO, FAILED, PAUSED, Ending, decisive
from prefect_training.world.log import Log, Observer
from prefect_training.world.model import World
from prefect_training.world.peers import Link
from prefect_training.world.ranks import Command, Rank, Stream

FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# How long the rank at fault has to show itself, once another has lost contact with it.
ECHO_SECONDS = 15
SECONDS_BEFORE_KILL = 10
# srun merges the nodes' output, and a line from another node can be this late.
LOG_SETTLING_SECONDS = 0.3


class RankKeeper:
    """Starts a node's ranks and sees them end together. `counts` is the number of ranks on each node."""

    def __init__(self, node: World, counts: list[int], links: list[Link], observer: Observer | None) -> None:
        self.log = Log(observer if node.node_rank == 0 else None)
        self.node = node
        self.links = links
        self.size = sum(counts)
        self.ranks_of = [range(end - count, end) for count, end in zip(counts, accumulate(counts))]
        self.running: list[Rank] = []
        self.endings: dict[int, Ending] = {}
        self.selector = selectors.DefaultSelector()
        self.warned = self.interrupted = self.stopping = False
        self.stop_at = self.kill_at = inf

    def run(self, command: Command) -> int:
        """Start this node's ranks, and return the exit status of the whole job."""
        self._listen_for_signals()
        own = self.ranks_of[self.node.node_rank]
        for local_rank, rank in enumerate(own):
            world = self.node._replace(rank=rank, size=self.size, local_rank=local_rank, local_size=len(own))
            self.running.append(Rank(world, command, self.log))
            for stream in self.running[-1].streams:
                self.selector.register(stream.source, selectors.EVENT_READ, stream)
        for link in self.links:
            self.selector.register(link.connection, selectors.EVENT_READ, link)
        while len(self.endings) < self.size:
            self._read()
            self.log.tell_news(None)
            self._reap()
            self._enforce_deadlines()
        return self._conclude()

    def _listen_for_signals(self) -> None:
        wakeups = Stream()
        os.set_blocking(wakeups.inlet, False)
        signal.set_wakeup_fd(wakeups.inlet)
        self.selector.register(wakeups.source, selectors.EVENT_READ, wakeups)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in FORWARDED:
            if number == signal.SIGUSR1 or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._forward)

    def _forward(self, number: int, _: object) -> None:
        self.warned |= number == signal.SIGUSR1
        self.interrupted |= number in (signal.SIGTERM, signal.SIGINT)
        self._signal(number)

    def _signal(self, number: int) -> None:
        for rank in self.running:
            rank.process.send_signal(number)

    def _read(self) -> None:
        for key, _ in self.selector.select(timeout=0.5):
            if isinstance(key.data, Stream):
                if key.data.pump() is None:
                    self.selector.unregister(key.fileobj)
            elif (messages := key.data.receive()) is None:
                self.selector.unregister(key.fileobj)
                self._lose(key.data)
            else:
                for message in messages:
                    self._record(Ending(*message), source=key.data)
        for rank in self.running:
            for stream in rank.streams:
                stream.show_draw()

    def _reap(self) -> None:
        for rank in [rank for rank in self.running if rank.process.poll() is not None]:
            self.running.remove(rank)
            self._record(rank.ending(self.warned, self.stopping))

    def _lose(self, link: Link) -> None:
        self.links.remove(link)
        behind = [link.node] if link.node else [n for n in range(self.node.nodes) if n != self.node.node_rank]
        for node in behind:
            host = self.node.hosts[node] if self.node.hosts else f"node {node}"
            for rank in self.ranks_of[node]:
                text = "Its launcher vanished: the node went down, or something killed the job there."
                self._record(Ending(rank, host, FAILED, 1, time.time(), text))

    def _record(self, ending: Ending, source: Link | None = None) -> None:
        if self.endings.setdefault(ending.rank, ending) is not ending:
            return
        for link in self.links:
            if link is not source:
                link.send(ending)
        if ending.kind in (FAILED, ECHO):
            self.stop_at = min(self.stop_at, time.monotonic() + (ECHO_SECONDS if ending.kind == ECHO else 0))

    def _enforce_deadlines(self) -> None:
        now = time.monotonic()
        if now >= self.kill_at:
            self._signal(signal.SIGKILL)
        elif now >= self.stop_at and not self.stopping:
            # Ranks that were told to end may be saving their work. Whoever told them sets the limit.
            if self.interrupted or decisive(self.endings.values()).kind == PAUSED:
                return
            self.stopping, self.kill_at = True, now + SECONDS_BEFORE_KILL
            self._signal(signal.SIGTERM)

    def _conclude(self) -> int:
        ending = decisive(self.endings.values())
        is_first = self.node.node_rank == 0
        # Each of SageMaker's hosts has a log of its own. Elsewhere the first node speaks for all.
        speaks = is_first or self.node.sagemaker or not self.links
        self.log.tell_news(ending.exit_status)
        if speaks and ending.kind in (FAILED, ECHO) and not self.interrupted:
            time.sleep(LOG_SETTLING_SECONDS if self.links else 0)
            as_error = self.node.sagemaker  # It takes a job's failure reason from that stream.
            if self.size > 1:
                self.log.conclude(f"\n{ending.explanation()}", as_error)
            elif ending.text and (self.log.ends_with_news or as_error):
                self.log.conclude(f"{ending.text}\n", as_error)
        # The first node leaves first, or srun might kill it before it has spoken.
        while not is_first and self.links and self.links[0].receive() is not None:
            pass
        return ending.exit_status


Supervisor = RankKeeper  # Its released name.
