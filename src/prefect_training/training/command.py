"""A training's command: from text to words, and what the words name."""

import re
import shlex
from collections.abc import Sequence
from itertools import dropwhile, pairwise
from pathlib import PurePath

from prefect_training.world.entry import PYTHON

# A backslash that continues the line, a comment, a new line, or a word as it was typed.
_PIECE = re.compile(r"""\\\s|#[^\n]*|(\n|(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+|\S)""", re.DOTALL)
_OPERATOR = re.compile(r"""(&&?|\|[|&]?)$|[12&]?>|<(?![^<>]+>)|.*(?<!\\);$""")
_SHELLS = ("bash", "sh", "zsh")
_USE_A_SCRIPT = "Put these steps in a shell script and run that"


def words_of(command: str | Sequence[str]) -> list[str]:
    """Text is split as a shell would split it, but nothing in it is expanded."""
    if not isinstance(command, str):
        return list(command)
    pieces = list(filter(None, _PIECE.findall(command.replace("\\\r\n", "\\\n"))))
    typed = [piece for piece in pieces if piece != "\n"]
    try:
        words = [shlex.split(word)[0] for word in typed]
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}; mend it, or give the command as a list of words") from None
    if operator := next(filter(_OPERATOR.match, typed), None):
        raise ValueError(
            f"no shell reads the command, so {operator} would be passed as an argument. "
            f"{_USE_A_SCRIPT}, or quote it"
        )
    for before, word in pairwise(dropwhile(str.isspace, pieces)):
        if before == "\n" and (is_python(word) or word in (*_SHELLS, "torchrun")):
            raise ValueError(
                f"the line that starts with {word} would be passed as arguments. "
                f"{_USE_A_SCRIPT}, or end the line before it with a backslash"
            )
    return words


def check_words(words: Sequence[str]) -> None:
    if not (words and words[0].strip()):
        raise ValueError("it is empty; name the program to run")
    if re.match(r"\w+=", words[0]):
        raise ValueError(f"no shell reads the command, so set {words[0].partition('=')[0]} in env")
    if words[0] in ("cd", "export", "source", "module"):
        raise ValueError(f"no shell reads the command, and only a shell knows {words[0]}. {_USE_A_SCRIPT}")


def is_python(word: str) -> bool:
    return bool(PYTHON.fullmatch(PurePath(word).name))


def _operand(words: Sequence[str]) -> tuple[str, str]:
    """An interpreter's first word that is no option, and the word before it."""
    takes_a_value = re.compile(r"-[WX]|-[a-z]*o").fullmatch
    return next(((a, b) for a, b in pairwise(words) if not (b.startswith("-") or takes_a_value(a))), ("", ""))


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
