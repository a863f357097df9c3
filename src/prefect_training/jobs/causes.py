"""Finding a script's own last error at the end of its log."""

import re
from collections.abc import Iterator, Mapping, Sequence

from prefect_training.jobs.logs import last_lines
from prefect_training.jobs.secrets import redact

_RANK = re.compile(r"^\[(rank|default)? ?\d+\]:? ?")
_FRAME = re.compile(r'\s+File ".*", line \d+')
# What launchers and frameworks add once the script has failed.
_AFTERMATH = re.compile(
    r"srun: |slurmstepd|Set the environment variable HYDRA_FULL_ERROR|Rank \d+ .*(stopped|status|killed)"
    r"|[\w.]*(ChildFailedError|ProcessRaisedException)|subprocess\.CalledProcessError: .*python"
    r"|\[?[WI]\d{3,4} \d\d:|\[?E\d{3,4} .*(torch/distributed|ProcessGroup)|wandb: |Extension modules: |\W*$"
)
_BAR = re.compile(r".*\d%\|[^]]*\]?")
_HEADLINE = re.compile(r"\S+: error: |Fatal Python error: ")
_TOOLKIT = re.compile(r"[\d :,-]+ sagemaker-training-toolkit ")
_SOUNDS_LIKE_AN_ERROR = re.compile(r"error\b|fatal|could not|cannot|not found|no such|denied", re.IGNORECASE)
_LINES_AFTER_A_TRACEBACK = 80
_LINES_AFTER_AN_ERROR = 8
_LONGEST = 300


def last_error(tail: bytes, env: Mapping[str, str]) -> str:
    """In one line: the last exception, else a late line that sounds like an error, else the last line."""
    lines = [_RANK.sub("", line) for line in redact("\n".join(last_lines(tail)), env).split("\n")]
    # On SageMaker, AWS's toolkit has the last word.
    ends = [n for n, line in enumerate(lines) if _TOOLKIT.match(line) and "Reporting training" in line]
    lines = [line for line in lines[: min(ends, default=None)] if not _TOOLKIT.match(line)]
    lines = [line[bar.end() :] if (bar := _BAR.match(line)) else line for line in _without_ignored(lines)]
    own = [line for line in lines if not _AFTERMATH.match(line)]
    late = [line for line in own[-_LINES_AFTER_AN_ERROR:] if _SOUNDS_LIKE_AN_ERROR.search(line)]
    found = [*own, *late, *_exceptions(lines[-_LINES_AFTER_A_TRACEBACK:])]
    return " ".join(found[-1].split())[:_LONGEST] if found else ""


def likeness(cause: str) -> str:
    """Equal for failures that differ only in their numbers, such as sizes, times and job ids."""
    return re.sub(r"[0-9a-f]{12}|-?\d[\d.e-]*", "#", cause)


def _without_ignored(lines: Sequence[str]) -> Iterator[str]:
    """Python reports errors in finalizers as it exits, after the one that ended the script."""
    ignoring = False
    for line in lines:
        if line.startswith("Exception ignored "):
            ignoring = True
        elif not ignoring:
            yield line
        elif line[:1].strip() and not line.startswith("Traceback"):
            ignoring = False


def _exceptions(lines: Sequence[str]) -> list[str]:
    found, in_traceback = [], False
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if _HEADLINE.match(line) and not _AFTERMATH.match(line):
            found.append(line)
        elif in_traceback and line[:1].strip():
            if not _AFTERMATH.match(line):
                found.append(f"{line} {following}" if line.rstrip().endswith(":") else line)
            in_traceback = False
        in_traceback |= bool(_FRAME.match(line))
    return found
