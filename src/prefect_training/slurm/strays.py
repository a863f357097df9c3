"""Held jobs that an sbatch left behind when its reply was lost, its caller died or it lost a race."""

from collections.abc import Mapping

from prefect_training.jobs.files import Files
from prefect_training.jobs.states import JobState
from prefect_training.slurm.client import Client
from prefect_training.slurm.ledger import Claim, prefixes_of
from prefect_training.slurm.replies import JobRow


def held_jobs(files: Files, queue: Mapping[str, JobRow]) -> dict[str, str]:
    """By id, the start of the names of the files of the attempt that each held job was sent for."""
    held = {id: row.name for id, row in queue.items() if row.held and row.state is JobState.PENDING}
    return prefixes_of(files, held) if held else {}


def cancel_strays(files: Files, client: Client, cluster: str, queue: Mapping[str, JobRow]) -> None:
    """A claim never changes, so a job that it does not name can never run. Without a claim, the job may be
    another process's submission in progress."""
    held = held_jobs(files, queue)
    claims = Claim.read(files, [f"{prefix}slurm.json" for prefix in held.values()])
    client.cancel(
        cluster, [id for id, claim in zip(held, claims, strict=True) if claim and id not in claim.parts]
    )
