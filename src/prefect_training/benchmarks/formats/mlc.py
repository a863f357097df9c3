"""Intel Memory Latency Checker. Its MB is 10^6 bytes; a matrix's row is the node that runs the threads."""

import re
from collections.abc import Iterator

from prefect_training.benchmarks.document import NUMBER, Document, Reading, printed

NAME = "Intel MLC"

# What follows "Measuring", and the benchmark, metric and unit of the values below it.
_SECTIONS = {
    r"idle latenc": ("mlc idle latency", "latency", "ns"),
    r"memory bandwidths between": ("mlc bandwidth matrix", "bandwidth", "MB/s"),
    r"peak .*bandwidth": ("mlc peak bandwidth", "bandwidth", "MB/s"),
    r"maximum .*bandwidth": ("mlc maximum bandwidth", "bandwidth", "MB/s"),
    r"loaded latenc": ("mlc loaded latency", "latency", "ns"),
    r"cache-to-cache": ("mlc cache-to-cache", "latency", "ns"),
}
_HEADER = re.compile(r"(?i)(?:writer )?(numa node|socket)((?:\s+\d+)+)")
_SINGLE = re.compile(rf"(.*(?:Reads|[Ww]rites?|like|latency))\s*[:\s]\s*({NUMBER})")
_LOADED = re.compile(rf"(\d+)\s+({NUMBER})\s+({NUMBER})")
_IDLE = re.compile(rf"Each iteration took .*clocks\s*\(\s*({NUMBER})\s*ns\)")


def read(document: Document) -> Iterator[list[Reading]]:
    benchmark = metric = unit = ""
    for number, line in enumerate(document.lines):
        if line.startswith("Measuring "):
            known = (names for words, names in _SECTIONS.items() if re.search(words, line.lower()))
            benchmark, metric, unit = next(known, ("", "", ""))
        elif idle := _IDLE.match(line):
            yield [Reading("mlc idle latency", "local latency", "ns", *printed(idle[1]))]
        elif not benchmark:
            continue
        elif line.startswith("Using") and (traffic := re.search(r"Using (.+) traffic type", line)):
            if traffic[1] != "Read-only":
                benchmark += f" ({traffic[1]})"
        elif header := _HEADER.fullmatch(line):
            kind = "Socket" if header[1].lower() == "socket" else "NUMA Node"
            yield [
                Reading(benchmark, metric, unit, *printed(cell), None, row, column, kind, kind)
                for row, column, cell in document.matrix(number, header[2].split(), benchmark)
            ]
        elif single := _SINGLE.fullmatch(line):
            yield [Reading(benchmark, " ".join(single[1].split()), unit, *printed(single[2]))]
        elif line.startswith("Remote Socket"):
            benchmark = f"mlc cache-to-cache, {' '.join(line.replace(' latency', '').split())}"
        elif "loaded" in benchmark and (loaded := _LOADED.fullmatch(line)):
            delay = f"at inject delay {int(loaded[1])}"
            yield [
                Reading(benchmark, f"latency {delay}", "ns", *printed(loaded[2])),
                Reading(benchmark, f"bandwidth {delay}", "MB/s", *printed(loaded[3])),
            ]
