"""The measuring program: times copies between every pair of ranks, and all-reduce, and writes a tidy CSV.

It runs inside jobs, once for each rank, and needs only torch and Python 3.9.
"""

from __future__ import annotations

import argparse
import csv
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prefect_training import world
from prefect_training.errors import InvalidInput

RESULTS_FILE = "measured.csv"
PING_BYTES = 4


class Row(NamedTuple):
    """One measured value."""

    benchmark: str
    metric: str
    unit: str
    size_bytes: int
    value: float
    noise: float
    source: str = ""
    destination: str = ""
    source_kind: str = ""
    destination_kind: str = ""
    format_version: int = 1


def rounds(ranks: int) -> Iterator[list[tuple[int, int]]]:
    """A round-robin tournament: every pair meets once, and no rank is in two pairs of a round."""
    seats = list(range(ranks + ranks % 2))
    for _ in seats[1:]:
        pairs = [(seats[seat], seats[-1 - seat]) for seat in range(len(seats) // 2)]
        yield [pair for pair in pairs if max(pair) < ranks]
        seats.insert(1, seats.pop())


def median_and_noise(samples: list[float]) -> tuple[float, float]:
    """The median and its standard error, neither of which minds a stray slow repeat."""
    middle = statistics.median(samples)
    deviation = 1.48 * statistics.median(abs(sample - middle) for sample in samples)
    return middle, 1.25 * deviation / math.sqrt(len(samples))


def between_nodes(rows: list[Row], backend: str) -> Iterator[Row]:
    """Each pair of nodes, as the median of the pairs of their ranks."""
    by_pair = defaultdict(list)
    for row in rows:
        source, destination = row.source.rpartition(":")[0], row.destination.rpartition(":")[0]
        if source != destination:
            by_pair[row._replace(source=source, destination=destination, value=0, noise=0)].append(row)
    for pair, links in by_pair.items():
        yield pair._replace(
            benchmark=f"copy between nodes ({backend})",
            value=statistics.median(link.value for link in links),
            noise=statistics.median(link.noise for link in links),
            source_kind="Node",
            destination_kind="Node",
        )


class Timer:
    """Times operations on this rank's device."""

    def __init__(self, here: world.ActiveWorld, options: argparse.Namespace) -> None:
        import torch

        self.torch, self.dist = torch, torch.distributed
        self.here, self.options = here, options
        largest = max(PING_BYTES, *options.sizes, *options.all_reduce_sizes)
        self.buffer = torch.zeros(largest // 4, dtype=torch.float32, device=here.device)
        self.receipt = torch.zeros(1, dtype=torch.float32, device=here.device)
        self.names = self.gathered(f"{here.host}:{here.local_rank}")

    def gathered(self, own: Any) -> list[Any]:
        everyones = [None] * self.here.size
        self.dist.all_gather_object(everyones, own)
        return everyones

    def links(self) -> Iterator[Row]:
        """The rows of the copies that this rank sends."""
        schedule = list(rounds(self.here.size))
        for number, pairs in enumerate(schedule, start=1):
            if self.here.is_main:
                print(f"Copies: round {number} of {len(schedule)}", flush=True)
            self.dist.barrier()
            for first, second in (pair for pair in pairs if self.here.rank in pair):
                yield from self._link(first, second)
                yield from self._link(second, first)

    def all_reduce(self) -> Iterator[Row]:
        """Each repeat counts as long as its slowest rank took."""
        ranks = self.here.size
        name = f"all-reduce ({self.here.backend}, {ranks} ranks)"
        for size in self.options.all_reduce_sizes:
            self.dist.barrier()
            own = self._seconds(self.dist.all_reduce, self.buffer[: size // 4])
            seconds = list(map(max, *self.gathered(own)))
            on_the_wire = size * 2 * (ranks - 1) / ranks  # As nccl-tests defines bus bandwidth.
            yield Row(name, "time", "us", size, *median_and_noise([each * 1e6 for each in seconds]))
            rates = [on_the_wire / each / 1e9 for each in seconds]
            yield Row(name, "bus bandwidth", "GB/s", size, *median_and_noise(rates))

    def _link(self, source: int, destination: int) -> Iterator[Row]:
        name = f"copy between ranks ({self.here.backend})"
        ends = (self.names[source], self.names[destination], "Rank", "Rank")
        trips = self._seconds(self._copy, PING_BYTES, source, destination)
        rows = [
            Row(name, "latency", "us", PING_BYTES, *median_and_noise([t / 2 * 1e6 for t in trips]), *ends)
        ]
        for size in self.options.sizes:
            rates = [size / each / 1e9 for each in self._seconds(self._copy, size, source, destination)]
            rows.append(Row(name, "bandwidth", "GB/s", size, *median_and_noise(rates), *ends))
        yield from rows if self.here.rank == source else ()

    def _copy(self, size: int, source: int, destination: int) -> None:
        """A send returns once the data is buffered, so only a receipt shows that it has arrived."""
        if self.here.rank == source:
            self.dist.send(self.buffer[: size // 4], destination)
            self.dist.recv(self.receipt, destination)
        else:
            self.dist.recv(self.buffer[: size // 4], source)
            self.dist.send(self.receipt, source)

    def _seconds(self, step: Callable[..., object], *arguments: object) -> list[float]:
        seconds = []
        for _ in range(self.options.warmup + self.options.repeats):
            start = time.perf_counter()
            step(*arguments)
            if self.here.device.type == "cuda":
                self.torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return seconds[self.options.warmup :]


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",") if size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=_sizes, required=True)
    parser.add_argument("--all-reduce-sizes", type=_sizes, default=[])
    parser.add_argument("--warmup", type=int, required=True)
    parser.add_argument("--repeats", type=int, required=True)
    parser.add_argument("--device")
    options = parser.parse_args()

    with world.init(device=options.device) as here:
        if here.size < 2:
            raise InvalidInput("One rank has nobody to copy to. Ask for more nodes or processes.")
        timer = Timer(here, options)
        links = [Row(*row) for own in timer.gathered([tuple(row) for row in timer.links()]) for row in own]
        rows = [*between_nodes(links, here.backend), *(links if here.size > here.nodes else ())]
        rows += timer.all_reduce()
    if here.is_main:
        # The model folder is the one that every kind of compute brings back.
        path = os.path.join(os.environ.get("SM_MODEL_DIR", "."), RESULTS_FILE)
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([Row._fields, *rows])
        print(f"Wrote {len(rows)} values to {path}")


if __name__ == "__main__":
    main()
