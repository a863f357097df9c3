"""The values of metrics, from a job's log. Runs inside jobs, on Python 3.9's standard library."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from prefect_training.training.numbers import NUMBER as NUMBER
from prefect_training.training.numbers import VALUE, number_in

# Starts the lines in which a job repeats a metric that it has read itself.
MARK = "prefect-training:"
_RELAYED = re.compile(rf"{MARK} (metric|earlier) (.+)=(\S+) (?:last|min|max)=\S+")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\0\b]")
_BAR = re.compile(r"\d%\||\d/\d+ \[\d+:[\d:]+<")
_END_OF_BAR = re.compile(r"\[\d+:[\d:]+[<,](?:[^][]|\[[^][]*\])*\]")
_KERAS_BAR = re.compile(r" *(\d+)/(\d+|Unknown) +(?:\[[=>.]{2}|\u2501|\d+s )")
_COUNTER = re.compile(r"(?<![\d.])(\d{1,15})/(\d{1,15})(?![\d.])")
_NAMED_NUMBER = re.compile(rf"""(?<![\w/.@-])([A-Za-z_][\w/.@-]{{0,60}})["']?\s*[=:]\s*{VALUE}""")
_REST_OF_NUMBER = re.compile(r"[eE][-+]?\d+|\.?\u2026|")
_STEADY_DRAWS = 3
_LISTED_NAMES = 20


def check_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
    if not groups:
        raise ValueError(f"{pattern!r} captures nothing; put the number in parentheses, as in 'loss=(\\S+)'")
    return pattern


def default_pattern(name: str) -> str:
    """Matches `name=0.5`, `name: 0.5`, `"name": "0.5"` and `| name | 0.5`, but not `val_name=0.5`."""
    name, wall = re.escape(name), r"[|\u2502]"
    row_of_one_number = rf"{wall} +{name} +{wall}(?! *\S+ *{wall} *[-\d])"
    return rf"""(?:(?:^|[^\w/.@-]){name}["']?\s*[=:]|{row_of_one_number})\s*{VALUE}"""


def written_default(name: str) -> str:
    """Stands for `default_pattern` in a description. It is part of jobs' identities, so it cannot change."""
    number = r"[-+]?(?:[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?|\.[0-9]+(?:[eE][-+]?[0-9]+)?|[Nn]a[Nn]|[Ii]nf)"
    return rf"""(?:^|[^\w/.-]){re.escape(name)}["']?\s*[=:]\s*({number})"""


def taken(values: Sequence[float], take: str) -> float:
    """The value that counts. A run that diverges keeps its earlier minimum or maximum."""
    finite = [value for value in values if math.isfinite(value)] if take != "last" else []
    return (min if take == "min" else max)(finite) if finite else values[-1]


def names_seen(lines: Iterable[str]) -> str:
    """What a log does hold, in words for someone who has looked for a metric in vain."""
    names: dict[str, None] = {}
    notes = []
    for line in lines:
        if line.startswith(f"{MARK} missing "):
            notes.append(line.partition(" missing ")[2])
        elif not line.startswith(MARK):
            for match in _NAMED_NUMBER.finditer(line):
                names.pop(match[1], None)
                names[match[1]] = None
    latest = ", ".join(list(names)[-_LISTED_NAMES:])
    in_log = f"The log has numbers named {latest}." if names else "The log has no named numbers."
    return " ".join(dict.fromkeys([*notes, in_log]))


class _Steps:
    """One metric's values. A progress bar shows each many times, and a running loss that is no step at all.

    So a drawn value is a step once the bar has held it steady or has ended on it, and only once.
    """

    def __init__(self) -> None:
        self.values: list[float] = []
        self._drawn = ""  # What the bar shows now.
        self._draws = self._position = 0
        self._is_step = self._flickers = self._last_was_drawn = False
        # The lowest and highest drawn, until a second pass shows that the bar does not count epochs.
        self._extremes: list[float] | None = []

    def value(self, take: str) -> float:
        return taken([*(self._extremes or ()), *self.values], take)

    def printed(self, number: str) -> None:
        if self._drawn and _rounds_to(float(number), self._drawn):
            if self._is_step and self._last_was_drawn:
                self.values.pop()
            self._is_step = True
        self._extremes = None
        self._drawn = self._drawn if self._is_step else ""
        self.values.append(float(number))
        self._last_was_drawn = False

    def drawn(self, number: str, counter: tuple[int, int] | None, is_final: bool) -> None:
        position, total = counter or (0, 0)
        if position < self._position:
            self.settle()
            self._flickers, self._extremes = False, None
        self._position = position
        if number != self._drawn:
            self._flickers |= bool(self._drawn) and not self._is_step
            self._drawn, self._draws = number, 0
            echoes_a_line = self.values and not self._last_was_drawn and _rounds_to(self.values[-1], number)
            self._is_step = bool(echoes_a_line)
            if self._extremes is not None:
                self._extremes = [taken([*self._extremes, float(number)], take) for take in ("min", "max")]
        self._draws += 1
        if is_final or position >= total or (self._draws >= _STEADY_DRAWS and not self._flickers):
            self.settle()

    def settle(self) -> None:
        if self._drawn and not self._is_step:
            self.values.append(float(self._drawn))
            self._is_step = self._last_was_drawn = True


def _rounds_to(value: float, shown: str) -> bool:
    last_digit = Decimal(shown).as_tuple().exponent
    if not isinstance(last_digit, int) or abs(last_digit) > 300:
        return repr(value) == repr(float(shown))
    # Bars drop trailing zeros, so 0.5 stands for 0.500.
    return abs(value - float(shown)) <= 0.501 * min(10.0**last_digit, max(abs(value), 0.1) / 10)


class Metrics:
    """Collects every value of each metric, in order. A metric with no pattern comes from a file."""

    def __init__(self, patterns: Mapping[str, str | None]) -> None:
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items() if pattern}
        self._steps = {name: _Steps() for name in patterns}
        self.history = {name: steps.values for name, steps in self._steps.items()}
        self._fresh = set(patterns)
        self._is_redrawing = False

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.feed(f"{line}\n")

    def feed(self, text: str) -> None:
        """A piece of the log that does not end in the middle of a line or of a bar."""
        for line, end in re.findall(r"([^\r\n]*)(\r{0,3}\n|\r|\Z)", _COLOUR_CODE.sub("", text))[:-1]:
            if line.startswith(MARK):
                self._relayed(line)
            elif line:
                self._shown(line, goes_on=end == "\r")
            # tqdm wipes its bar with spaces before it writes a line of text.
            self._is_redrawing = end == "\r" and not line.isspace()

    def end(self) -> None:
        """The log is complete, so what a bar showed last stands."""
        for steps in self._steps.values():
            steps.settle()

    def value(self, name: str, take: str) -> float:
        """The one that counts, of a metric that has any."""
        return self._steps[name].value(take)

    def _shown(self, line: str, goes_on: bool) -> None:
        if keras := _KERAS_BAR.match(line):
            # Keras ends each epoch on a line that stays.
            if not goes_on and keras[1] == keras[2] and "ETA:" not in line:
                self._printed(line)
        elif goes_on:
            self._drawn(line, goes_on)
        elif not (self._is_redrawing or _BAR.search(line)):
            self._printed(line)
        elif (bar := _END_OF_BAR.search(line)) and line[bar.end() :].strip():
            # A plain print() lands behind the bar.
            self._drawn(line[: bar.end()], goes_on=True)
            self._printed(line[bar.end() :])
        else:
            self._drawn(line, goes_on)

    def _printed(self, line: str) -> None:
        for name, pattern in self._patterns.items():
            for number in _numbers(pattern, line):
                self._steps[name].printed(number)

    def _drawn(self, line: str, goes_on: bool) -> None:
        # In `Epoch 2/9 ... 30/80` the last counter counts the batches.
        counters = _COUNTER.findall(line)
        counter = (int(counters[-1][0]), int(counters[-1][1])) if counters else None
        is_final = not goes_on and (self._is_redrawing or not counter)
        for name, pattern in self._patterns.items():
            for number in _numbers(pattern, line):
                self._steps[name].drawn(number, counter, is_final)

    def _relayed(self, line: str) -> None:
        match = _RELAYED.fullmatch(line)
        if not match or match[2] in self._patterns or match[2] not in self.history:
            return
        kind, name, value = match.groups()
        # What a continued job finds in its files was told by the job before it, unless that log is not read.
        if kind == "metric":
            self._fresh.discard(name)
        if (kind == "metric" or name in self._fresh) and (number := number_in(value)):
            self.history[name].append(float(number))


def _numbers(pattern: re.Pattern[str], line: str) -> Iterator[str]:
    for match in pattern.finditer(line):
        # A pattern such as ([\d.]+) stops short of an exponent.
        rest = _REST_OF_NUMBER.match(line, max(match.end(1), 0))
        if match[1] and rest and (number := number_in(match[1] + rest[0])):
            yield number
