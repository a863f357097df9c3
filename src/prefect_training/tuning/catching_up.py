"""Seeing through a file server's caches when a search is picked up, perhaps from another machine."""

from prefect_training.jobs.files import PosixFiles, not_shown_yet
from prefect_training.tuning.ledger import Ledger

# The records that say which attempt at a job is the current one.
_DECISIVE = (".attempt.json", ".verdict.json", ".withdrawal.json")


def require_current(ledger: Ledger, name: str, identity: str, opening: int) -> None:
    """Raises while a cache hides how a trial ended or how far its job came. Acting on what is older
    would run an ended trial again, or end one that has a newer attempt."""
    if not isinstance(files := ledger.files, PosixFiles):
        return
    unfinished = {number: entry.round for number, entry in enumerate(ledger.entries()) if not entry.told}
    if not unfinished:
        return
    folders = [ledger.job_folder_of(number, name, identity) for number in unfinished]
    # A listing is sure to be fresh only once this machine has added a file, as the opening did for the study.
    files.publish({f"{folder}/picked-up-{opening}": b"" for folder in folders})
    listed = {f"{ledger.folder}/{record}" for record in files.names(ledger.folder)}
    records = [path for path in ledger.told_paths(unfinished) if path in listed]
    records += [
        f"{at}/{record}" for at in folders for record in files.names(at) if record.endswith(_DECISIVE)
    ]
    for location, content in zip(records, files.read(records), strict=True):
        if content is None:
            raise not_shown_yet(location)
