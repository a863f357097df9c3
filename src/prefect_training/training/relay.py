"""Usage: python -m prefect_training.training.relay METRICS [what world.launch takes]

Runs the launcher, and repeats in its log each new value of the metrics, which are given as JSON. Whoever
reads the log then has them live, wherever the job's files lie. Python 3.9's standard library is enough.
"""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Mapping

from prefect_training.training.metric_files import MetricFile
from prefect_training.training.metrics import MARK, Metrics, default_pattern, taken
from prefect_training.world import launch

_SECONDS_BETWEEN_LOOKS = 0.2
# A large file is read less often, so that reading takes at most a twentieth of one core.
_REST_FOR_EACH_SECOND = 20


def relayed_pattern(name: str) -> str:
    """Captures the value that counts so far, for SageMaker, which keeps a metric's last match."""
    return rf"{MARK} (?:metric|earlier) {re.escape(name)}=\S+ \w+=(\S+)"


class Relay:
    """Follows a job's metrics, and turns new values into lines for its log."""

    def __init__(self, metrics: Mapping[str, Mapping[str, str]]) -> None:
        self._takes = {name: metric.get("take", "last") for name, metric in metrics.items()}
        self._files = {
            name: MetricFile(metric["file"], metric.get("column", name))
            for name, metric in metrics.items()
            if "file" in metric
        }
        in_log = {
            name: metric.get("pattern") or default_pattern(metric.get("column", name))
            for name, metric in metrics.items()
            if name not in self._files
        }
        self._log = Metrics(in_log)
        self._told = dict.fromkeys(in_log, 0)
        self._counting: dict[str, float] = {}
        self._next_look = 0.0
        self._unsaid = self._look("earlier", finished=False)

    def hear(self, output: bytes) -> None:
        self._log.feed(output.decode(errors="replace"))

    def news(self, status: int | None) -> str:
        lines, self._unsaid = self._unsaid, []
        if status == 0:
            self._log.end()
        for name, values in self._log.history.items():
            lines += [self._line("metric", name, value) for value in values[self._told[name] :]]
            # What counts may be none of those told: a bar rounds, and draws values that are no steps.
            if status == 0 and values:
                counts = self._log.value(name, self._takes[name])
                if self._counting.pop(name) != counts:
                    lines.append(self._line("earlier", name, counts))
            self._told[name] = len(values)
        if status is not None or time.monotonic() > self._next_look:
            lines += self._look("metric", finished=status == 0)
        if status == 0:
            silent = [file for name, file in self._files.items() if name not in self._counting]
            lines += [f"{MARK} missing {file.why_nothing()}" for file in silent]
        return "".join(f"{line}\n" for line in lines)

    def _look(self, kind: str, finished: bool) -> list[str]:
        started = time.monotonic()
        lines = [
            self._line(kind, name, value)
            for name, file in self._files.items()
            for value in file.new_values(finished=finished)
        ]
        now = time.monotonic()
        self._next_look = now + max(_SECONDS_BETWEEN_LOOKS, _REST_FOR_EACH_SECOND * (now - started))
        return lines

    def _line(self, kind: str, name: str, value: float) -> str:
        take = self._takes[name]
        self._counting[name] = taken([self._counting.get(name, value), value], take)
        return f"{MARK} {kind} {name}={value!r} {take}={self._counting[name]!r}"


if __name__ == "__main__":
    launch.main(sys.argv[2:], Relay(json.loads(sys.argv[1])))
