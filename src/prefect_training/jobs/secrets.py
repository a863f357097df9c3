"""Keeping secret values out of logs, errors and dry runs."""

import os
import re
import shlex
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"SECRET|PASSW|CREDENTIAL|AUTHORIZATION|(TOKEN|KEY|AUTH)(?![A-Z])", re.IGNORECASE)
# Masking "1" or "true" would garble every log.
_SHORTEST_SECRET = 6


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def redact(text: str, env: Mapping[str, str]) -> str:
    """Mask the values of variables named like secrets: the job's, and the worker's that it may inherit."""
    values = {value for name, value in (*os.environ.items(), *env.items()) if is_secret(name)}
    for value in sorted(values, key=len, reverse=True):
        for form in (shlex.quote(value), value, *value.splitlines()):
            if len(form) >= _SHORTEST_SECRET:
                text = text.replace(form, "***")
    return text
