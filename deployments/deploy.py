"""`prefect-training deploy`: everything that a worker needs, in one step."""

import shlex

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from prefect_training.cli.command_line import run_command
from prefect_training.deployments import automations, catalogue
from prefect_training.deployments.server import connected, prepare
from prefect_training.errors import InvalidInput


def command(
    *,
    pool: str | None = None,
    compute: str | None = None,
    folder: str | None = None,
    crash_after: str | None = None,
    retries: int | None = None,
) -> None:
    """Register the block types, create the work pool, deploy every flow and install the automations.

    Running it again changes nothing, and keeps what was edited in the UI.

    Args:
        pool: The work pool, created as a process pool if it does not exist. At first, training.
        compute: A saved block, as slurm-cluster/NAME, to be every deployment's default.
        folder: Where runs work on the worker; relative paths and outputs/ start there.
            At first, training/workspace in the worker's Prefect home.
        crash_after: How long a run may send no heartbeat before it counts as crashed. At first, 10m.
        retries: How often a crashed run is retried. At first, 5.
    """
    if folder and not folder.startswith(("/", "~")):
        raise InvalidInput(f"--folder {folder} is relative. Give its path on the worker, from / or ~.")
    chosen = automations.choose(crash_after, retries)
    with connected("try `prefect-training serve`, which can start one") as client:
        used = _describe_pool(pool or catalogue.current_pool(client) or catalogue.default_pool())
        prepare(client, chosen, compute)
        print(f"{_ensure_pool(client, used):<11}work pool {used.name}")
        print(*catalogue.register_for_workers(client, used.name, bool(pool), folder, compute), sep="\n")
    print(f"\nStart a worker with: prefect worker start --pool {shlex.quote(used.name)}")


def _describe_pool(name: str) -> WorkPoolCreate:
    if name.lower().startswith("prefect"):
        raise InvalidInput(f"--pool {name!r} starts with 'prefect', which Prefect reserves. Choose another.")
    try:
        template = ProcessWorker.get_default_base_job_template()
        return WorkPoolCreate(name=name, type=ProcessWorker.type, base_job_template=template)
    except ValidationError:
        raise InvalidInput(f"--pool {name!r} cannot name a work pool. Leave out / % & > <.") from None


def _ensure_pool(client: SyncPrefectClient, pool: WorkPoolCreate) -> str:
    try:
        client.read_work_pool(pool.name)
    except ObjectNotFound:
        client.create_work_pool(pool)
        return "created"
    return "unchanged"


def main(argv: list[str] | None = None) -> None:
    run_command("deploy", command, argv)


if __name__ == "__main__":
    main()
