"""Held jobs that an sbatch left behind when its reply was lost, its caller died or it lost a race."""

from collections.abc import Mapping

from prefect_training.jobs.files import Files
from prefect_training.jobs.states import JobState
from prefect_training.slurm.batch import name_in
from prefect_training.slurm.client import Client
from prefect_training.slurm.ledger import Claim, FinalStatus, parse_events, prefixes_of
from prefect_training.slurm.replies import JobRow, base_id

# Each costs a question, and a user may keep thousands of other jobs on hold.
_NEWEST_JOBS = 50


def prefixes(files: Files, client: Client | None, cluster: str, rows: Mapping[str, JobRow]) -> dict[str, str]:
    """By id, the start of the names of the files of the attempt that each job was sent for. A site may have
    changed a job's name and comment, but its script still says."""
    times = {base_id(id): row.submit_time for id, row in rows.items()}
    newest = sorted(times, key=times.__getitem__)[-_NEWEST_JOBS:]
    sent_as = {job: name_in(client.script_of(cluster, job, times[job])) for job in newest if client}
    names = {id: sent_as.get(base_id(id)) or row.name for id, row in rows.items()}
    return prefixes_of(files, names) if names else {}


def held_jobs(
    files: Files, queue: Mapping[str, JobRow], client: Client | None = None, cluster: str = ""
) -> dict[str, str]:
    held = {id: row for id, row in queue.items() if row.held and row.state is JobState.PENDING}
    return prefixes(files, client, cluster, held)


def cancel_strays(files: Files, client: Client, cluster: str, queue: Mapping[str, JobRow]) -> None:
    """A claim never changes, so a job that it does not name can never run, and neither can one whose
    attempt is cancelled. Any other may be another process's submission in progress."""
    found = held_jobs(files, queue, client, cluster)
    claims = Claim.read(files, [f"{prefix}slurm.json" for prefix in found.values()])
    marks = files.read([f"{prefix}cancel" for prefix in found.values()]) if found else []
    strays = [
        id
        for id, claim, mark in zip(found, claims, marks, strict=True)
        if mark is not None or (claim and id not in claim.parts)
    ]
    # Slurm requeues a job whose end it missed, and a caller may die before it cancels a failed launch.
    unlaunched = [id for id in found if queue[id].failed_to_launch]
    endings = FinalStatus.read(files, [f"{found[id]}end.json" for id in unlaunched])
    notes = files.read([f"{found[id]}events" for id in unlaunched]) if unlaunched else []
    for id, ending, content in zip(unlaunched, endings, notes, strict=True):
        if ending or any(event.kind == "completed" for event in parse_events(content or b"")):
            strays.append(id)
    client.cancel(cluster, strays)
