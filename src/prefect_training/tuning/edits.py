"""Telling an edit of a key's search from a search that is new, and saying what changed."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prefect_training.errors import InvalidInput
from prefect_training.jobs.config import validated
from prefect_training.jobs.files import Files
from prefect_training.jobs.run import Run
from prefect_training.jobs.secrets import is_secret, redact
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.keys import describe, keys_of
from prefect_training.tuning.ledger import Described, Ledger, Opening

_NAMED_CHANGES = 6
_LONGEST_VALUE = 80
_ABSENT = object()


class SearchChanged(InvalidInput):
    """The key names a search that was described otherwise."""


def _rivals(files: Files, own_id: str, run: Run) -> list[Ledger]:
    """If this search is new: the others under its key, but for those that this run has come to as well."""
    if run.searches is None or own_id in (keys := keys_of(files)):
        return []
    return [Ledger(files, id) for id, key in keys.items() if key == run.scope and id not in run.searches]


def renewed_identity(tuning: Tuning, own_id: str, files: Files, run: Run) -> str:
    """That of the key's search, if this one differs only in the values of secrets. Tokens do expire."""
    secrets = describe(tuning).secrets
    for earlier in _rivals(files, own_id, run) if secrets else ():
        if (opening := earlier.numbered(Opening, 1)) and not changes_between(earlier, tuning):
            run.log.warning(f"Going on with {earlier.id}, which began with another {' or '.join(secrets)}.")
            return opening.identity
    return ""


def refuse_edit(
    tuning: Tuning, ledger: Ledger, run: Run, holds_work: Callable[[Ledger], bool], offer: str
) -> None:
    """Refuse a new search under a key whose search `holds_work`."""
    for earlier in _rivals(ledger.files, ledger.id, run):
        changes = changes_between(earlier, tuning)
        # A search with another name and other settings is another search.
        if not ("name" in changes and len(changes) > 1) and holds_work(earlier):
            words = "; ".join(list(changes.values())[:_NAMED_CHANGES]) or "its training, or a secret in it"
            more = f"; and {len(changes) - _NAMED_CHANGES} more" * (len(changes) > _NAMED_CHANGES)
            raise SearchChanged(
                f"The key {run.scope!r} names the search {earlier.id}, and this one differs: "
                f"{redact(words, tuning.training.env)}{more}. Nothing was started or overwritten.\n"
                f"To go on with it, undo the edit; only max_trials, max_time and max_parallel may change.\n"
                f"For a new search, use a new key. {offer}"
            )


def changes_between(earlier: Ledger, tuning: Tuning) -> dict[str, str]:
    """For each field that differs, the words that say how."""
    if described := earlier.latest(Described):
        before, now = _comparable(described), _comparable(describe(tuning))
    else:
        kept = {"name", "objective", "direction", "strategy", "space"}
        before, now = (form.model_dump(mode="json", include=kept) for form in (earlier.heading(), tuning))
    return {path: _change(path, old, new) for path, old, new in _differences("", before, now)}


def _comparable(described: Described) -> dict[str, Any]:
    tuning = validated(Tuning, described.tuning, "The stored search")
    outside: dict[str, Any] = dict.fromkeys(tuning.outside_identity, True)
    fields = tuning.model_dump(
        mode="json", exclude=outside | {"training": set(tuning.training.outside_identity)}
    )
    fields["training"]["data"] |= described.data_as_written
    fields["training"]["env"] |= dict.fromkeys(described.secrets, "***")
    return fields


def _differences(path: str, before: object, now: object) -> Iterator[tuple[str, object, object]]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        if path.startswith("space.") and before.get("type") != now.get("type"):
            before, now = {"type": before.get("type")}, {"type": now.get("type")}
        for name in {**before, **now}:
            old, new = before.get(name, _ABSENT), now.get(name, _ABSENT)
            yield from _differences(f"{path}.{name}".lstrip("."), old, new)
    elif _ABSENT in (before, now) or json.dumps(before) != json.dumps(now):
        yield path, before, now


def _change(path: str, before: object, now: object) -> str:
    if _ABSENT in (before, now):
        return f"{path} was {'added' if before is _ABSENT else 'removed'}"
    old, new = (json.dumps(value, ensure_ascii=False) for value in (before, now))
    # A mapping may hold a secret under a name of its own, and a URL in its query.
    may_hold_secret = is_secret(path.rpartition(".")[2]) or re.search(r'":|://\S*[?@]', old + new)
    if may_hold_secret or max(len(old), len(new)) > _LONGEST_VALUE:
        return f"{path} changed"
    return f"{path} was {old} and is now {new}"
