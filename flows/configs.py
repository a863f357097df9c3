"""Reading a flow's config file so that editing it cannot give an interrupted run a second job."""

from pathlib import Path
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings

from prefect_training.jobs.claims import create_whole
from prefect_training.jobs.config import read_yaml
from prefect_training.tasks.runs import current_run
from prefect_training.tasks.watch import SHUTDOWN_MESSAGE


def read_config(path: str | Path) -> dict[str, Any]:
    """A deployed run keeps the file as it first read it, until it ends by other than a crash or a restart."""
    context = FlowRunContext.get()
    if not (context and (run := context.flow_run) and run.deployment_id):
        return read_yaml(path)
    file = Path(path).expanduser()
    kept = get_current_settings().home / "training" / "configs" / f"{run.id}-{_count_endings(run)}.yaml"
    if not kept.exists():
        read_yaml(path)  # A mistake is reported under the user's name for the file, and is not kept.
        kept.parent.mkdir(parents=True, exist_ok=True)
        create_whole(str(kept), file.read_bytes(), mode=0o600)
    elif not file.is_file() or file.read_bytes() != kept.read_bytes():
        current_run().log.warning(
            f"{path} has changed since this run started its jobs, so the run goes on with the old one "
            f"({kept}). To use the new one, cancel the run and retry it, or start another."
        )
    return read_yaml(kept)


def _count_endings(run: FlowRun) -> int:
    if run.run_count < 2:
        return 0
    with get_client(sync_client=True) as client:
        states = client.read_flow_run_states(run.id)
    return sum(s.is_final() and not s.is_crashed() and s.message != SHUTDOWN_MESSAGE for s in states)
