"""Keeping secret values out of logs, errors and dry runs."""

import os
import re
import shlex
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"SECRET|PASSW|CREDENTIAL|AUTHORIZATION|(TOKEN|KEY|AUTH)(?![A-Z])", re.IGNORECASE)
# Where those words mean a field's name, a piece of text or a file. Any other name stays secret.
_HARMLESS = re.compile(
    r"""(?<![A-Z0-9])(
        (METRIC|OBJECTIVE|MONITOR|LOSS|SCORE|REWARD|SORT|GROUP|JOIN|PARTITION|FOREIGN|COLUMN|FIELD|DICT
            |LABEL|TARGET|FEATURE|INPUT|OUTPUT|TEXT|CAPTION|PROMPT|SPLIT|PUBLIC)[_-]?KEY
        |(BOS|EOS|PAD|UNK|SEP|CLS|MASK|STOP|SPECIAL|PLACEHOLDER)[_-]?TOKEN
        |(KEY|TOKEN|AUTH)[_-](FILE|PATH|DIR|SOCK|NAME|TYPE|METHOD|COLUMN|FIELD|SIZE|LENGTH|LIMIT|BUDGET)$
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# As a `setup` line, `set -x` or `env` writes it. A value that the shell has yet to work out is no secret.
_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]*)=(?:'([^'\n]+)'|"([^"$`\n]+)"|([^\s'"$`;]+))""")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^\s/@:]*:[^\s/@]+(?=@)")
# Masking "1" or "true" would garble every log.
_SHORTEST_SECRET = 6


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(_HARMLESS.sub("_", name)))


def holds_secret(name: str, value: str) -> bool:
    return is_secret(name) or bool(_LOGIN_IN_URL.search(value))


def asked_of_caller(name: str) -> str:
    """A shell's word for a variable that whoever runs the script must have exported."""
    return f'"${{{name}?is a secret that is not kept here. Export it first.}}"'


def without_assigned_secrets(shell_line: str) -> str:
    return _ASSIGNMENT.sub(
        lambda at: f"{at[1]}={asked_of_caller(at[1])}" if holds_secret(at[1], at[0]) else at[0], shell_line
    )


def redact(text: str, env: Mapping[str, str]) -> str:
    """Mask the values of variables named like secrets: the job's, the worker's and those set in the text."""
    assigned = ((name, "".join(forms)) for name, *forms in _ASSIGNMENT.findall(text))
    values = {value for name, value in (*os.environ.items(), *env.items(), *assigned) if is_secret(name)}
    for value in sorted(values, key=len, reverse=True):
        for form in (shlex.quote(value), value, *value.splitlines()):
            if len(form) >= _SHORTEST_SECRET:
                text = text.replace(form, "***")
    return _LOGIN_IN_URL.sub("***", text)
