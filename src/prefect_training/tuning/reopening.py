"""Running finished trials again after a fix, and never mixing the scores of old code with new unasked."""

import shlex
from collections.abc import Mapping

from prefect_training.errors import InvalidInput
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.records import WriteOff, write_off
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobState
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.ledger import Ledger, Told, TrialRecords
from prefect_training.tuning.time_budget import TimeBudget, spans_of


def reopen(ledger: Ledger, entries: list[TrialRecords], tuning: Tuning, now: Fingerprint, run: Run) -> Tuning:
    """Makes the entries that are to run again unfinished. Returns the search to go on with."""
    if run.notes.is_replay(f"reopen {ledger.id}"):
        return tuning.reusing_changed()
    ended = {number: entry.told for number, entry in enumerate(entries) if entry.told}
    own = {number: told for number, told in ended.items() if not told.trial.learned_from}
    scored = sorted({told.attempt.fingerprint for told in own.values() if told.trial.value is not None})
    changed = [changes for earlier in scored if (changes := now.changes_since(earlier, ledger.files))]
    again = {number: told for number, told in ended.items() if told.trial.state == "failed"}
    again = again if tuning.retry_failed else {}
    if not all(changes.harmless for changes in changed):
        fixes = (now.changes_since(fixed, ledger.files) for fixed in ledger.marks("fixed"))
        if not any(told.trial.state == "completed" for told in ended.values()):
            # They were pruned in favour of trials that never got to the end.
            again, changed = own, []
        elif tuning.retry_failed or any(not changes or changes.harmless for changes in fixes):
            ledger.mark("fixed", now.id)
            tuning = tuning.reusing_changed()
    for changes in changed:
        offer = f" With --learn-from {shlex.quote(run.scope)}, a new key keeps its trials."
        offer += " If the change is a fix, --retry-failed goes on with this one."
        changes.refuse_or_warn(f"Part of the study {ledger.id}", tuning, run, offer)
    if again:
        time = TimeBudget(tuning.max_time, ledger, run.clock)
        time.start(spans_of(ended.values()))
        if time.is_used_up:
            raise InvalidInput(f"max_time is used up, so {len(again)} trials cannot run again. Raise it.")
        _ask_again(ledger, entries, again)
        run.log.info(f"{len(again)} trials are run again.")
    return tuning


def _ask_again(ledger: Ledger, entries: list[TrialRecords], ended: Mapping[int, Told]) -> None:
    # Not in this execution's name, which would make the verdict final for it.
    verdict = WriteOff(execution="reopened", reason="rejected", state=JobState.FAILED)
    failed = [told for told in ended.values() if told.trial.state == "failed" and not told.trial.learned_from]
    write_off(ledger.files, {told.attempt: verdict for told in failed})
    for number in ended:
        entry = entries[number] = TrialRecords(entries[number].params, round=entries[number].round + 1)
        ledger.ask(number, entry.params, entry.round)
