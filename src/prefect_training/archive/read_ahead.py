"""One stream made of ranges that are fetched side by side."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing
from queue import SimpleQueue
from typing import Any, NamedTuple

RANGE_BYTES = 8 << 20
PIECE_BYTES = 1 << 18


class Range(NamedTuple):
    """Part of a file on its way. `pieces` gives views of `memory`, and then None or an error."""

    start: int
    end: int
    memory: memoryview
    pieces: SimpleQueue[memoryview | Exception | None]


class ReadAhead:
    """Gives the bytes in order, so a file that they are added to is always a start to carry on from.

    `get(start, end)` opens a range. Each stream has one range's worth of memory, which it uses again and
    again: fresh memory would cost more than the network. So a piece is good only until the next `read`.
    """

    def __init__(self, get: Callable[[int, int], Any], start: int, end: int, streams: int) -> None:
        self.get = get
        self.spans = ((at, min(at + RANGE_BYTES, end)) for at in range(start, end, RANGE_BYTES))
        self.ranges: deque[Range] = deque()
        self.closed = False
        for _ in range(streams):
            self.begin_next(None)

    def read(self, _size: int) -> memoryview | bytes:
        while self.ranges:
            if isinstance(piece := self.ranges[0].pieces.get(), Exception):
                raise piece
            if piece:
                return piece
            self.begin_next(self.ranges.popleft().memory)
        return b""

    def close(self) -> None:
        self.closed = True
        self.ranges.clear()

    def begin_next(self, memory: memoryview | None) -> None:
        if span := next(self.spans, None):
            self.ranges.append(
                new := Range(*span, memory or memoryview(bytearray(RANGE_BYTES)), SimpleQueue())
            )
            threading.Thread(target=self.fill, args=new, daemon=True).start()

    def fill(self, start: int, end: int, memory: memoryview, pieces: SimpleQueue[Any]) -> None:
        """A range that breaks off is taken up at once, as long as each try gets further."""
        while start < end and not self.closed:
            tried_from = start
            try:
                with closing(self.get(start, end)) as body:
                    while not self.closed and (data := body.read(PIECE_BYTES)):
                        piece, memory = memory[: len(data)], memory[len(data) :]
                        piece[:] = data
                        pieces.put(piece)
                        start += len(data)
            except Exception as error:
                if start == tried_from:
                    pieces.put(error)
                    return
        pieces.put(None)
