"""Names in braces, such as {model_dir}. Runs inside jobs, on Python 3.9's standard library."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from prefect_training.errors import InvalidInput

FOLDERS = ("model_dir", "output_dir", "checkpoint_dir")
NAMES = (*FOLDERS, "args", "params_file", "trial", "seed")

# With a format, as in {params.lr:.3f}, a name is still found, so that it can be refused.
_NAME = r"(?:(?:params|data)\.[\w.+~/@-]+|trial|seed)(?::[\w.<>]{1,9})?|[A-Za-z_][\w.-]*"
# ${name} is the shell's or Hydra's, and {{name}} is how to write {name} itself.
_BRACED = re.compile(rf"(?<!\$)\{{(?:\{{({_NAME})\}}|({_NAME}))\}}", re.ASCII)


def is_ours(name: str) -> bool:
    return name in NAMES or name.startswith(("params.", "data."))


def braced_in(value: Any) -> Iterator[str]:
    """Every name in single braces, in a text or in the texts that a list or mapping holds."""
    if isinstance(value, str):
        yield from (match[2] for match in _BRACED.finditer(value) if match[2])
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from braced_in(item)


def filled(value: Any, known: Mapping[str, Any], text: Callable[[Any], str], *, typed: bool = False) -> Any:
    """Fill in one pass, so that what is put in is never read. A lone placeholder keeps its value's type.

    A value may hold templates of its own, so only in a `typed` command does every {{name}} lose a pair.
    """

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}" if typed or is_ours(match[1]) else match[0]
        return text(known[match[2]]) if match[2] in known else match[0]

    if isinstance(value, dict):
        return {key: filled(item, known, text) for key, item in value.items()}
    if isinstance(value, list):
        return [filled(item, known, text) for item in value]
    if not isinstance(value, str):
        return value
    if (lone := _BRACED.fullmatch(value)) and lone[2] in known:
        return known[lone[2]]
    return _BRACED.sub(replacement, value)


def refuse_unknown(field: str, name: str, known: Collection[str], *, typed: bool) -> None:
    """Outside a `typed` command, braces are the script's own if they look like no placeholder."""
    if name == "args":
        raise InvalidInput(f"{field}: {{args}} is several words. Put it in the command, by itself.")
    if ":" in name:
        raise InvalidInput(f"{field}: a placeholder takes no format. Write {{{name.partition(':')[0]}}}.")
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.6 if typed else 0.85)
    if name in known or not (typed or close or is_ours(name)):
        return
    if name.startswith("data.") and not (close and close[0].startswith("data.")):
        advice = f"Give that channel with --data {name[5:]}=LOCATION or in `data`"
    else:
        names = [*known, *(f"{kind}.NAME" for kind in ("params", "data") if not name.startswith(f"{kind}."))]
        advice = f"Did you mean {{{close[0]}}}? If not, use" if close else "Use"
        advice += f" one of {', '.join(f'{{{other}}}' for other in dict.fromkeys(names))}"
    literal = f", or write {{{{{name}}}}} for the braces themselves" * (typed or is_ours(name))
    raise InvalidInput(f"{field}: there is no placeholder {{{name}}}. {advice}{literal}.")
