"""Carrying the trials of an earlier search over into an edited one."""

from collections import Counter

from prefect_training.errors import InvalidInput
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.run import Run
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.edits import changes_between
from prefect_training.tuning.keys import find_search, keys_of
from prefect_training.tuning.ledger import Carried, Ledger, Told
from prefect_training.tuning.space import Params, Space, point_key
from prefect_training.tuning.stored import StoredSearch

_BEST_TO_RUN_AGAIN = 3


def to_carry(ledger: Ledger, tuning: Tuning, backend: Backend, run: Run) -> Carried | None:
    """What `learn_from` asks for, unless the ledger has it already. Writes nothing."""
    if not tuning.learn_from or ledger.carried():
        return None
    if ledger.entries():
        raise InvalidInput(
            f"learn_from: the search with the key {run.scope!r} has already begun. "
            "Leave learn_from out to resume it, or use a new key."
        )
    keys = keys_of(backend.files)
    id = find_search(backend.files, tuning.learn_from, ledger.id, keys).id
    source = StoredSearch(backend, id, keys[id], run)
    if alive := source.living():
        run.log.warning(
            f"{len(alive)} trials of {id} are still under way and are not carried over. "
            f"Stop them with `prefect-training searches cancel {id}`."
        )
    return _carry_over(source, tuning, backend.check(tuning), run)


def _carry_over(source: StoredSearch, tuning: Tuning, fingerprint: Fingerprint, run: Run) -> Carried:
    """The trials that this search might have run itself. Says what is left behind, and why."""
    ended = [told for told in source.ended() if told.trial.state != "stopped"]
    earlier = source.ledger.heading().model_copy(update={"trials": [told.trial for told in ended]})
    space = Space(tuning.space)
    fixed_now = tuning.training.hyperparameters
    # Format 1 did not keep them, so they are taken to be today's.
    fixed_then = source.tuning.training.hyperparameters if source.tuning else fixed_now
    objective, *_ = tuning.objectives
    carried: dict[str, Told] = {}
    left = Counter[str]()
    misfits: dict[int, Params] = {}
    # Of two trials at one point, the one that completed is kept.
    for told in sorted(ended, key=lambda told: told.trial.state != "completed"):
        trial, given = told.trial, fixed_then | told.trial.params
        try:
            params = _point_in(space, given)
            misfits[trial.number] = params
            _require_same(given, fixed_now | params, tuning.space.keys() - trial.params.keys())
            if trial.state == "completed" and (absent := tuning.objectives.keys() - trial.metrics.keys()):
                raise ValueError(f"no {min(absent)} was kept")
            if trial.state == "pruned" and (earlier.objectives != tuning.objectives):
                raise ValueError("stopped for another objective")
        except ValueError as fault:
            left[str(fault)] += 1
            continue
        del misfits[trial.number]
        changes: dict[str, object] = {"params": params, "learned_from": trial.learned_from or source.id}
        if objective != earlier.objective:
            value = None if trial.state == "failed" else trial.metrics.get(objective)
            told, changes = told.model_copy(update={"history": []}), changes | {"value": value, "curve": {}}
        carried.setdefault(
            point_key(params), told.model_copy(update={"trial": trial.model_copy(update=changes)})
        )
    kept = [
        told.model_copy(update={"trial": told.trial.model_copy(update={"number": number})})
        for number, told in enumerate(sorted(carried.values(), key=lambda told: told.trial.number))
    ]
    promising = {point_key(at): at for trial in earlier.ranked if (at := misfits.get(trial.number))}
    again = [at for key, at in promising.items() if key not in carried][:_BEST_TO_RUN_AGAIN]
    reasons = "; ".join(f"{count}: {reason}" for reason, count in left.most_common())
    run.log.info(
        f"Carrying over {len(kept)} of the {len(ended)} finished trials of {source.id}, beside max_trials."
        + f" Left behind are {reasons}." * bool(left)
        + f" The best {len(again)} of those are run again first." * bool(again)
    )
    if kept:
        _warn_of_changes(source.ledger, kept, tuning, fingerprint, run)
    if kept and not source.tuning:
        run.log.warning(
            f"{source.id} did not keep its fixed hyperparameters and command. "
            "If they were not today's, its scores do not compare: start afresh without learn_from."
        )
    return Carried(source=source.id, told=kept, again=again)


def _point_in(space: Space, given: Params) -> Params:
    params: Params = {}
    for name, values in space.ranges.items():
        if space.is_passed(name, params):
            try:
                params[name] = values.own(given[name])
            except (KeyError, ValueError):
                raise ValueError(f"{name} is {'outside the space' if name in given else 'new'}") from None
    return dict(sorted(params.items()))


def _require_same(then: Params, now: Params, newly_searched: set[str]) -> None:
    for name in sorted(then.keys() | now.keys()):
        # A value that was fixed for every trial did nothing in those where `when` now leaves it out.
        if name not in now and name in newly_searched:
            continue
        if name not in then or name not in now or then[name] != now[name]:
            raise ValueError(f"{name} differs")


def _warn_of_changes(
    source: Ledger, kept: list[Told], tuning: Tuning, fingerprint: Fingerprint, run: Run
) -> None:
    """The user has asked for these trials, and can best judge whether their scores still compare."""
    edits = changes_between(source, tuning)
    words = [
        f"{path} changed" for path in edits if path.startswith("training.") and ".hyperparameters" not in path
    ]
    for earlier in sorted({told.attempt.fingerprint for told in kept}):
        if (changes := fingerprint.changes_since(earlier, source.files)) and not changes.harmless:
            words.append(changes.words)
    if words:
        run.log.warning(f"Their scores are kept, though since then {', '.join(dict.fromkeys(words))}.")
