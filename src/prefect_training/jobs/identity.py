"""What makes two requests the same job. Changing anything here would double users' running jobs."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping

from prefect_training.jobs.work import Work

_VERSION = 1


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def kind_of(work: Work) -> str:
    """A user's subclass is still a Job, a Training or a Tuning."""
    return next(
        base for base in type(work).__mro__ if base.__module__.startswith("prefect_training.")
    ).__name__


def identify(work: Work, scope: str, place: str) -> str:
    facts = {"kind": kind_of(work), "place": place, "scope": scope, "work": work.as_written()}
    return work.given_identity or identify_part(facts)


def identify_part(facts: Mapping[str, object]) -> str:
    return digest({"version": _VERSION, **facts})


def slug(text: str, length: int = 40) -> str:
    """Letters, digits and inner hyphens: safe as a file name and in every scheduler."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:length].rstrip("-") or "job"


def label(name: str, identity: str) -> str:
    return f"{slug(name)}-{identity[:12]}"
