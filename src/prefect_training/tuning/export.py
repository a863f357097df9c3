"""Copying a search into an Optuna storage, for optuna-dashboard and Optuna's own plots."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from pydantic import JsonValue
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from prefect_training.errors import InvalidInput
from prefect_training.jobs.identity import digest
from prefect_training.jobs.secrets import redact
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.samplers import quiet_optuna
from prefect_training.tuning.space import Categorical, Integer, Range

_STATES = {"completed": TrialState.COMPLETE, "failed": TrialState.FAIL, "running": TrialState.RUNNING}
# Among a trial's system attributes: a digest of what it was made from.
_MARK = "prefect-training"


def storage_url(storage: str) -> str:
    """A file's name means SQLite."""
    if "://" in storage:
        return storage
    return URL.create("sqlite", database=str(Path(storage).expanduser().absolute())).render_as_string()


def export(
    name: str, key: str, result: TuningResult, histories: Mapping[int, Sequence[float]], url: str
) -> int:
    """Make the study `name` hold the search's trials, and return how many there are."""
    trials = sorted([*result.trials, *result.running], key=lambda trial: trial.number)
    try:
        with quiet_optuna():
            wanted = [_frozen(trial, result, histories.get(trial.number, ())) for trial in trials]
            storage = optuna.storages.RDBStorage(url)
            try:
                _write(storage, name, key, result, wanted)
            finally:
                storage.engine.dispose()
    except (SQLAlchemyError, ImportError, RuntimeError, ValueError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise InvalidInput(
            redact(f"Cannot export to {url}: {cause}. ", {})
            + "Name a file in a folder that exists, or the URL of a database whose driver is installed."
        ) from None
    return len(wanted)


def _write(
    storage: optuna.storages.BaseStorage, name: str, key: str, result: TuningResult, wanted: list[FrozenTrial]
) -> None:
    present = []
    with suppress(KeyError):
        present = storage.get_all_trials(storage.get_study_id_from_name(name), deepcopy=False)
    marks = [trial.system_attrs.get(_MARK) for trial in present]
    if not all(marks):
        raise InvalidInput(f"its study {name} has trials that were not exported. Name another storage")
    # Optuna lets no finished trial change, so one that was running or was run again means a new copy.
    if marks != [trial.system_attrs[_MARK] for trial in wanted[: len(marks)]]:
        optuna.delete_study(study_name=name, storage=storage)
        marks = []
    directions = list(result.objectives.values())
    study = optuna.create_study(storage=storage, study_name=name, directions=directions, load_if_exists=True)
    study.set_metric_names(list(result.objectives))
    study.set_user_attr("key", key)
    study.add_trials(wanted[len(marks) :])


def _frozen(trial: Trial, result: TuningResult, history: Sequence[float]) -> FrozenTrial:
    values = [trial.value, *map(trial.metrics.get, result.other_objectives)]
    known = [value for value in values if value is not None]
    # Optuna has no "stopped", and nothing complete without its values.
    state = _STATES.get(trial.state, TrialState.PRUNED)
    state = TrialState.FAIL if state is TrialState.COMPLETE and known != values else state
    distributions = {name: _distribution(result.space.get(name), at) for name, at in trial.params.items()}
    steps = {step: at for step, at in enumerate(history, 1) if math.isfinite(at)} or trial.curve
    facts = {"trial": trial.number, "state": trial.state, "job_id": trial.job_id, "log": trial.log}
    facts |= {"model": trial.model, "error": trial.fault, "learned_from": trial.learned_from}
    # A metric may well be called "cost".
    bill = {name: at for name, at in {"compute": trial.compute, "cost": trial.cost}.items() if at}
    frozen = optuna.trial.create_trial(
        state=state,
        values=known if known == values and state in (TrialState.COMPLETE, TrialState.PRUNED) else None,
        params={name: _as_choice(at, distributions[name]) for name, at in trial.params.items()},
        distributions=distributions,
        intermediate_values=steps,
        user_attrs=bill | trial.metrics | {name: at for name, at in facts.items() if at != ""},
        system_attrs={_MARK: digest(trial.model_dump(mode="json"))},
    )
    if trial.started:
        # Optuna's times are local and carry no zone.
        start = frozen.datetime_start = datetime.fromtimestamp(trial.started.timestamp())
        frozen.datetime_complete = (
            start + timedelta(seconds=trial.seconds or 0) if state.is_finished() else None
        )
    return frozen


def _distribution(values: Range | None, value: JsonValue) -> BaseDistribution:
    if values is None or isinstance(values, Categorical):
        choices = values.values if values else (value,)
        # Optuna holds no lists or mappings, and takes 1, 1.0 and True for one choice.
        is_plain = not any(isinstance(at, list | dict) for at in choices) and len({*choices}) == len(choices)
        plain: Any = choices
        return CategoricalDistribution(plain if is_plain else [json.dumps(at) for at in choices])
    if isinstance(values, Integer):
        return IntDistribution(values.low, values.at(values.count - 1), log=values.log, step=values.step)
    high = values.at(values.count - 1) if values.step else values.high
    return FloatDistribution(values.low, high, log=values.log, step=values.step)


def _as_choice(value: JsonValue, distribution: BaseDistribution) -> JsonValue:
    is_written_out = isinstance(distribution, CategoricalDistribution) and value not in distribution.choices
    return json.dumps(value) if is_written_out else value
