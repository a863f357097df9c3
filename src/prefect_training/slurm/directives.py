"""sbatch options by their long names, from a batch script's #SBATCH lines or from a mapping."""

import re
import shlex
from collections.abc import Mapping

from prefect_training.errors import InvalidInput

Options = dict[str, str | bool]

_SHORT_WITH_VALUE = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus",
    "i": "input", "J": "job-name", "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes",
    "n": "ntasks", "o": "output", "p": "partition", "q": "qos", "S": "core-spec", "t": "time",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip
_SHORT_FLAGS = {
    "H": "hold", "k": "no-kill", "O": "overcommit", "Q": "quiet", "s": "oversubscribe", "v": "verbose",
    "W": "wait",
}  # fmt: skip
# sbatch takes any clear start of a name. These are the names that matter when options are merged.
_ABBREVIATED = (
    *_SHORT_WITH_VALUE.values(),
    *("mem", "mem-per-cpu", "mem-per-gpu", "gres", "gpus-per-node", "gpus-per-task", "ntasks-per-node"),
    *("signal", "hold", "wait", "wrap", "test-only"),
)
_ALIASES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir"}
_IGNORED = ("job-name", "parsable", "quiet", "verbose", "wait")
_REFUSED = {
    "array": "give run_jobs one job for each element, and they travel as an array",
    "wrap": "give the job a command",
    "test-only": "use a dry run",
}


def long_options(given: Mapping[str, str | bool], origin: str) -> Options:
    """Options in one spelling, without those that are ours to set. False unsets a default."""
    options = {}
    for typed, value in given.items():
        name = typed.strip().lstrip("-").replace("_", "-")
        name = (_SHORT_WITH_VALUE | _SHORT_FLAGS).get(name) or _ALIASES.get(name.lower(), name.lower())
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise InvalidInput(f"{origin}: {typed!r} is not an sbatch option. Give its long name alone.")
        if name not in _ABBREVIATED and len(full := [n for n in _ABBREVIATED if n.startswith(name)]) == 1:
            name = full[0]
        if name in _REFUSED and value is not False:
            raise InvalidInput(f"{origin}: --{name} cannot be used here; {_REFUSED[name]}.")
        if name not in _IGNORED:
            options[name] = value
    return options


def script_options(script: str, origin: str) -> list[Options]:
    """One set for each component. Like sbatch, this reads no further than the first command."""
    components: list[Options] = [{}]
    for number, line in enumerate(script.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if not line.startswith("#SBATCH"):
            continue
        where = f"{origin}, line {number}"
        try:
            words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
        except ValueError as error:
            raise InvalidInput(f"{where}: {error}. Correct the #SBATCH line.") from None
        if words and words[0].lower() in ("hetjob", "packjob"):
            components.append({})
        else:
            components[-1] |= long_options(_pairs(words, where), where)
    return components


def _pairs(words: list[str], where: str) -> Options:
    pairs: Options = {}
    while words:
        word = words.pop(0)
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            follows = not equals and words and not words[0].startswith("-")
            pairs[name] = words.pop(0) if follows else value if equals else True
        elif word[:1] == "-" and word[1:2] in _SHORT_FLAGS:
            pairs[word[1]] = True
            words[:0] = [f"-{word[2:]}"] if word[2:] else []
        elif word[:1] == "-" and word[1:2] in _SHORT_WITH_VALUE and (word[2:] or words):
            pairs[word[1]] = word[2:] or words.pop(0)
        else:
            raise InvalidInput(f"{where}: {word!r} is not an sbatch option. Write it as --name=value.")
    return pairs
