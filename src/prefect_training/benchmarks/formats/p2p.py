"""The CUDA sample p2pBandwidthLatencyTest. Its connectivity matrix holds no measurements and is left out."""

import re
from collections.abc import Iterator

from prefect_training.benchmarks.document import Document, Reading, printed

NAME = "p2pBandwidthLatencyTest"

_TITLE = re.compile(r"(\w+directional )?(P2P=\w+) (Bandwidth|Latency) (\(P2P \w+\) )?Matrix \((\S+)\)")
_HEADER = re.compile(r"(D\\+D|GPU|CPU)((?:\s+\d+)+)")


def read(document: Document) -> Iterator[list[Reading]]:
    title = None
    for number, line in enumerate(document.lines):
        if "Matrix" in line:
            title = _TITLE.search(line)
        elif title and (header := _HEADER.fullmatch(line)):
            benchmark = f"p2p {(title[1] or '').lower()}{title[2]} {title[4] or ''}".strip()
            metric = f"{header[1]} latency" if header[1] in ("GPU", "CPU") else title[3].lower()
            yield [
                Reading(benchmark, metric, title[5], *printed(cell), None, row, column, "GPU", "GPU")
                for row, column, cell in document.matrix(number, header[2].split(), f"{benchmark} {metric}")
            ]
