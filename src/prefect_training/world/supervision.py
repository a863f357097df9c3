"""Watches a node's ranks, and through its links the other nodes' ranks, until all have ended."""

from __future__ import annotations

import os
import selectors
import signal
import time
from itertools import accumulate
from math import inf
from typing import Any

from prefect_training.world.endings import ECHO, FAILED, HUNG_STATUS, PAUSED, RankEnding, decisive
from prefect_training.world.log import Log, Observer
from prefect_training.world.model import World
from prefect_training.world.peers import Link
from prefect_training.world.ranks import Command, Rank, Stream
from prefect_training.world.silence import Silence, abort, freeze

FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# How long the rank at fault has to show itself, once another has lost contact with it.
ECHO_SECONDS = 15
SECONDS_BEFORE_KILL = 10
# srun merges the nodes' output, and a line from another node can be this late.
LOG_SETTLING_SECONDS = 0.3
# What the nodes tell each other, besides how their ranks ended.
ALIVE, HUNG = "alive", "hung"
# For the other nodes to freeze their ranks, before those can notice that ours are gone.
FREEZING_SECONDS = 1.0


class RankKeeper:
    """Starts a node's ranks and sees them end together. `counts` is the number of ranks on each node."""

    def __init__(
        self,
        node: World,
        counts: list[int],
        links: list[Link],
        observer: Observer | None,
        silence: Silence | None = None,
    ) -> None:
        self.log = Log(observer if node.node_rank == 0 else None)
        self.node = node
        self.links = links
        self.size = sum(counts)
        self.ranks_of = [range(end - count, end) for count, end in zip(counts, accumulate(counts))]
        self.running: list[Rank] = []
        self.endings: dict[int, RankEnding] = {}
        self.selector = selectors.DefaultSelector()
        self.silence = silence
        self.warned = self.interrupted = self.stopping = self.hung = False
        self.stop_at = self.kill_at = inf

    def run(self, command: Command) -> int:
        """Start this node's ranks, and return the exit status of the whole job."""
        self._listen_for_signals()
        if self.silence:
            os.environ["PYTHONFAULTHANDLER"] = "1"
        own = self.ranks_of[self.node.node_rank]
        for local_rank, rank in enumerate(own):
            world = self.node._replace(rank=rank, size=self.size, local_rank=local_rank, local_size=len(own))
            self.running.append(Rank(world, command, self.log))
            for stream in self.running[-1].streams:
                self.selector.register(stream.source, selectors.EVENT_READ, stream)
        for link in self.links:
            self.selector.register(link.connection, selectors.EVENT_READ, link)
        while len(self.endings) < self.size:
            was_heard = self._read() | self.log.tell_news(None)
            if self.silence and self._has_hung(self.silence, was_heard):
                return self._end_as_hung(self.silence)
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

    def _read(self) -> bool:
        """Whether a rank printed anything."""
        printed = False
        for key, _ in self.selector.select(timeout=0.5):
            if isinstance(key.data, Stream):
                if key.data.pump() is None:
                    self.selector.unregister(key.fileobj)
                else:
                    printed |= any(key.data in rank.streams for rank in self.running)
            elif (messages := key.data.receive()) is None:
                self.selector.unregister(key.fileobj)
                self._lose(key.data)
            else:
                for message in messages:
                    self._receive(message, key.data)
        for rank in self.running:
            for stream in rank.streams:
                stream.show_draw()
        return printed

    def _receive(self, message: Any, source: Link) -> None:
        if message not in (ALIVE, HUNG):
            self._record(RankEnding(*message), source)
        elif self.silence:
            self.hung |= message == HUNG
            self.silence.hear(is_own=False)
            self._tell(message, source)

    def _tell(self, message: object, source: Link | None = None) -> None:
        for link in self.links:
            if link is not source:
                link.send(message)

    def _has_hung(self, silence: Silence, was_heard: bool) -> bool:
        """Each node keeps its own count, since the one that froze may be the first."""
        if was_heard:
            silence.hear()
        if silence.tick():
            self._tell(ALIVE)
        return self.hung or (silence.is_too_long and not (self.interrupted or self.stopping))

    def _end_as_hung(self, silence: Silence) -> int:
        frozen = {rank: freeze(rank.process.pid) for rank in self.running}
        self._tell(HUNG)
        time.sleep(FREEZING_SECONDS if self.links else 0)
        rank_of = {process: rank for rank, processes in frozen.items() for process in processes}

        def show_stack(process: int) -> None:
            rank = rank_of[process]
            who = "The job" if self.size == 1 else f"Rank {rank.world.rank} on {rank.world.host}"
            part = "" if process == rank.process.pid else f"'s child process {process}"
            self.log.conclude(f"\n{who}{part} is stopped where it stands.\n", as_error=False)
            for stream in rank.streams:
                stream.drain()

        abort(list(rank_of), show_stack)
        words = f"No output and no new checkpoint for {silence.limit:g} s: stopped as hung."
        self.log.conclude(f"{words}\n", as_error=self.node.sagemaker)
        return HUNG_STATUS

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
                self._record(RankEnding(rank, host, FAILED, 1, time.time(), text))

    def _record(self, ending: RankEnding, source: Link | None = None) -> None:
        if self.endings.setdefault(ending.rank, ending) is not ending:
            return
        self._tell(ending, source)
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
