"""A key names one search: keeping its description, and finding it and its jobs again."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prefect_training.errors import InvalidInput, TrainingError, TransientError
from prefect_training.files.location import relative_path_of, resolved
from prefect_training.jobs.config import validated
from prefect_training.jobs.files import Files
from prefect_training.jobs.records import Attempt, job_folder, latest_attempts
from prefect_training.jobs.run import Run
from prefect_training.jobs.secrets import holds_secret
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.ledger import Described, Ledger, Opening, trial_name


def describe(tuning: Tuning) -> Described:
    training = tuning.training
    secrets = [name for name, value in training.env.items() if holds_secret(name, value)]
    env = {name: value for name, value in training.env.items() if name not in secrets}
    training = training.model_copy(update={"env": env, "base_dir": str(training.on_worker("."))})
    kept = tuning.model_copy(update={"training": training, "learn_from": None, "retry_failed": False})
    written = {name: path for name, at in tuning.training.data.items() if (path := relative_path_of(at))}
    fields = kept.model_dump(mode="json", exclude_defaults=True) | _ranges(kept)
    return Described(tuning=fields, secrets=secrets, data_as_written=written)


def _ranges(tuning: Tuning) -> dict[str, Any]:
    """With their types, which are defaults and yet needed to read them."""
    space = tuning.model_dump(mode="json", exclude_defaults=True)["space"]
    return {"space": {name: {"type": tuning.space[name].type, **fields} for name, fields in space.items()}}


def warn_of_a_dropped_cap(ledger: Ledger, tuning: Tuning, run: Run) -> None:
    if not tuning.max_cost and (last := ledger.latest(Opening)) and last.max_cost:
        run.log.warning(f"This search had max_cost {last.max_cost:g}, and now goes on with no cap.")


def record_opening(ledger: Ledger, tuning: Tuning, identity: str, run: Run, budget: int) -> int:
    """Returns the opening's number."""
    ledger.append(describe(tuning), ledger.count(Described) + 1, private=True)
    return ledger.extend(
        Opening(key=run.scope, identity=identity, at=run.clock.now(), budget=budget, max_cost=tuning.max_cost)
    )


def stored_tuning(ledger: Ledger, *, to_run: bool = False) -> Tuning | None:
    """The search as it was last given; None for one that format 1 stored and nothing has resumed since.

    `to_run` it, the secret variables must be in this process's environment.
    """
    described, opening = ledger.latest(Described), ledger.numbered(Opening, 1)
    if not (described and opening):
        return None
    fields = described.tuning
    if to_run:
        if missing := [name for name in described.secrets if name not in os.environ]:
            raise InvalidInput(
                f"The search {ledger.id} needs {missing[0]}, a secret that is not kept. Export it."
            )
        env = fields["training"].get("env", {}) | {name: os.environ[name] for name in described.secrets}
        fields = fields | {"training": fields["training"] | {"env": env}}
    tuning = validated(Tuning, fields, ledger.folder)
    data = {
        name: resolved(at, described.data_as_written.get(name, ""))
        for name, at in tuning.training.data.items()
    }
    training = tuning.training.model_copy(update={"data": data})
    return tuning.model_copy(update={"training": training}).known_as(opening.identity)


def keys_of(files: Files) -> dict[str, str]:
    """Each search's key, by its id. It is empty where format 1, or damage, left no way to tell."""
    ledgers = Ledger.all(files)
    keys, names = {ledger.id: "" for ledger in ledgers}, {}
    paths, openings = [ledger.series_path(Opening, 1) for ledger in ledgers], {}
    with _passing_over_damage():
        openings = dict(zip(ledgers, Opening.read(files, paths), strict=True))
    for ledger in ledgers:
        with _passing_over_damage():
            opening = openings[ledger] if openings else ledger.numbered(Opening, 1)
            keys[ledger.id] = opening.key if opening else ledger.key_of_format_1()
            if not keys[ledger.id] and ledger.entries():
                names[ledger.id] = ledger.heading().name
    # One with no finished trial has the key that no other search accounts for.
    for id, name in names.items():
        with _passing_over_damage():
            spare = _keys_of_first_trials(files, name) - set(keys.values())
            if len(spare) == list(names.values()).count(name) == 1:
                keys[id] = spare.pop()
    return keys


@contextmanager
def _passing_over_damage() -> Iterator[None]:
    """One search's bad record must not stand in the way of every other search."""
    try:
        yield
    except TransientError:
        raise
    except (TrainingError, OSError):
        pass


def _keys_of_first_trials(files: Files, name: str) -> set[str]:
    stem = job_folder(files.root, trial_name(name, 0), "")
    folders = [
        at for job in files.names(f"{files.root}/jobs") if (at := f"{files.root}/jobs/{job}")[:-12] == stem
    ]
    return {attempt.scope for attempt in latest_attempts(files, folders).values()}


def began_otherwise(files: Files, key: str, tuning: Tuning) -> bool:
    """Whether the key has trials of a search with this name, but no search with this strategy."""
    if key not in _keys_of_first_trials(files, tuning.name):
        return False
    headings = [Ledger(files, id).heading() for id, own in keys_of(files).items() if own == key]
    return (tuning.name, tuning.strategy) not in [(at.name, at.strategy) for at in headings]


def find_search(
    files: Files, key: str, other_than: str = "", keys: Mapping[str, str] | None = None
) -> Ledger:
    """By its key or its id."""
    key, keys = key.strip(), keys_of(files) if keys is None else keys
    found = [Ledger(files, id) for id, own in keys.items() if key in (id, own.strip()) and id != other_than]
    if not (key and found):
        raise InvalidInput(
            f"No search in {files.root} has the key {key!r}. "
            "See `prefect-training searches list`, and give --compute if it ran elsewhere."
        )
    # A search that came to nothing leaves its key to the next.
    if found[1:] and len(useful := [ledger for ledger in found if ledger.has_completed_trial()]) < 2:
        dated = {opening.at: ledger for ledger in found if (opening := ledger.latest(Opening))}
        found = useful or ([dated[max(dated)]] if dated else found)
    if found[1:]:
        ids = ", ".join(ledger.id for ledger in found)
        raise InvalidInput(f"{len(found)} searches have the key {key!r}. Give an id in its place: {ids}.")
    return found[0]


def trial_attempts(ledger: Ledger, numbers: Sequence[int], key: str) -> dict[int, Attempt]:
    if not numbers:
        return {}
    files, name = ledger.files, ledger.heading().name
    if opening := ledger.numbered(Opening, 1):
        folders = {ledger.job_folder_of(at, name, opening.identity): at for at in numbers}
        return {folders[folder]: at for folder, at in latest_attempts(files, list(folders)).items()}
    # Format 1 did not keep a search's whole identity, so its jobs are known by name and key.
    stems = {job_folder(files.root, trial_name(name, at), ""): at for at in numbers}
    every = (f"{files.root}/jobs/{job}" for job in files.names(f"{files.root}/jobs"))
    found = latest_attempts(files, [folder for folder in every if folder[:-12] in stems])
    return {stems[folder[:-12]]: attempt for folder, attempt in found.items() if attempt.scope == key}
