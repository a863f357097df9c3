"""A training's command: from text to words, and what the words name."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath

from prefect_training.world.entry import PYTHON

# A word as it was typed, or a backslash that continues the line.
_TYPED_WORD = re.compile(r"""\\\s|((?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+)""", re.DOTALL)
_OPERATOR = re.compile(r"&&?|\|[|&]?|;|[12&]?>>?(&[12])?|<")
_SHELLS = ("bash", "sh", "zsh")


def words_of(command: str | Sequence[str]) -> list[str]:
    """Text is split as a shell would split it, but nothing in it is expanded."""
    if not isinstance(command, str):
        return list(command)
    command = command.replace("\\\r\n", "\\\n")
    try:
        shlex.split(command)
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}; mend it, or give the command as a list of words") from None
    typed = [word for word in _TYPED_WORD.findall(command) if word]
    if operator := next(filter(_OPERATOR.fullmatch, typed), None):
        raise ValueError(
            f"no shell reads the command, so {operator} would be passed as an argument. "
            "Put these steps in a shell script and run that, or quote it"
        )
    return [shlex.split(word)[0] for word in typed]


def check_words(words: Sequence[str]) -> None:
    if not (words and words[0].strip()):
        raise ValueError("it is empty; name the program to run")
    if re.match(r"\w+=", words[0]):
        raise ValueError(f"no shell reads the command, so set {words[0].partition('=')[0]} in env")


def is_python(word: str) -> bool:
    return bool(PYTHON.fullmatch(PurePath(word).name))


def _operand(words: Sequence[str]) -> tuple[str, str]:
    """An interpreter's first word that is no option, and the word before it."""
    pairs = pairwise(words)
    return next(((a, b) for a, b in pairs if not (b.startswith("-") or a in ("-W", "-X", "-o"))), ("", ""))


def program_in(words: Sequence[str]) -> str:
    """The program's name, or the module's after `python -m`."""
    option, operand = _operand(words)
    return operand if is_python(words[0]) and option == "-m" else PurePath(words[0]).name


def script_in(words: Sequence[str]) -> str:
    """The file that the command runs from the folder it starts in, if that is plain to see."""
    option, file = _operand(words)
    is_interpreter = is_python(words[0]) or PurePath(words[0]).name in _SHELLS
    if not is_interpreter:
        file = words[0] if "/" in words[0] else ""
    elif re.fullmatch(r"-\w*[cm]", option):
        file = ""
    return "" if file.startswith("/") or "{" in file else file
