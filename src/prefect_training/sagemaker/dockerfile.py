"""Finding the image that a Dockerfile's last stage is really built on."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from prefect_training.errors import InvalidInput

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])((?:[^{}]|\{[^{}]*\})*))?\})")
_ASSIGNMENT = re.compile(r"""(\w+)(?:=((?:"[^"]*"|'[^']*'|\S)*))?""")
_HEREDOC = re.compile(r"""(?:^|\s)\d*<<-?["']?([A-Za-z_]\w*)""")


def require_base(dockerfile: str, expected: str, build_args: Mapping[str, str]) -> None:
    """`expected` may leave out the registry and the tag, and may hold wildcards."""
    try:
        text = Path(dockerfile).expanduser().read_text(encoding="utf-8-sig")
        base = base_image(text, build_args)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"dockerfile: cannot tell the base image of {dockerfile}: {error}.") from None
    patterns = [start + expected + end for start in ("", "*/") for end in ("", ":*", "@*")]
    if not any(fnmatchcase(base, pattern) for pattern in patterns):
        raise InvalidInput(
            f"dockerfile: {dockerfile} is built on {base}, not on {expected}. Change its FROM, or base_image."
        )


def base_image(text: str, build_args: Mapping[str, str]) -> str:
    values: dict[str, str] = {}
    stages: dict[str, str] = {}
    base = ""
    for keyword, rest in _instructions(text):
        # FROM sees only the arguments that come before the first stage.
        if keyword == "ARG" and not base:
            for name, default in _ASSIGNMENT.findall(rest):
                values[name] = build_args.get(name, _expanded(default, values))
        elif keyword == "FROM":
            written, *alias = [word for word in rest.split() if not word.startswith("--")] or [""]
            image = _expanded(written, values)
            if not re.fullmatch(r"\w(\S*\w)?", image):
                raise ValueError(
                    f"FROM {written} comes to {image!r}; give its ARG a default, or set build_args"
                )
            base = stages.get(image.lower(), image)
            if len(alias) > 1:
                stages[alias[1].lower()] = base
    if not base:
        raise ValueError("it has no FROM line")
    return base


def _expanded(word: str, values: Mapping[str, str]) -> str:
    def value_of(match: re.Match[str]) -> str:
        value, other = values.get(match[1] or match[2], ""), _expanded(match[4] or "", values)
        return (value and other) if match[3] == "+" else (value or other)

    return re.sub("[\"']", "", _VARIABLE.sub(value_of, word))


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Whole instructions: without comments, with continued lines joined and here-documents passed over."""
    directive = re.match(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*`", text, re.IGNORECASE)
    escape = "`" if directive else "\\"
    lines = iter(text.splitlines())
    unfinished = ""
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        unfinished += line.rstrip()
        if unfinished.endswith(escape):
            unfinished = unfinished[:-1]
            continue
        keyword, *rest = unfinished.split(maxsplit=1)
        yield keyword.upper(), "".join(rest)
        for end in _HEREDOC.findall(unfinished):
            any(inner.strip() == end for inner in lines)
        unfinished = ""
