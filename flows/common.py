"""What the flows share: their common parameters, the output folder, and the closing summary."""

import shlex
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from prefect.context import FlowRunContext
from prefect.runtime import deployment

from prefect_training.blocks.compute import Compute
from prefect_training.blocks.local import workspace
from prefect_training.cli.flow_command import end_rehearsal
from prefect_training.jobs.disk import make_ignored_folder
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.identity import digest, slug
from prefect_training.tasks.notifying import note_summary
from prefect_training.tasks.runs import current_run
from prefect_training.training.model import Model

Key = Annotated[
    str | None,
    form_field(
        title="Key", description="Runs with the same key share their jobs. If unset, this run has its own."
    ),
]
Output = Annotated[
    str | None,
    form_field(title="Output folder", description="On the worker. A new folder under outputs/ if unset."),
]
MaxCost = Annotated[
    float | None,
    form_field(title="Spending cap", description="Overrides max_cost. No job starts that could pass it."),
]
DryRun = Annotated[bool, form_field(title="Dry run", description="Show the choices and start nothing.")]


def show_plan(plan: str) -> None:
    """A command's dry run is no flow run, and so has no log."""
    with suppress(BrokenPipeError):
        (current_run().log.info if FlowRunContext.get() else print)(plan)


def say_how_to_resume(key: str | None) -> None:
    end_rehearsal()
    run = current_run(key)
    if not deployment.id:
        run.log.info(f"To resume this run, give the same command with --key {shlex.quote(run.scope)}")


def begin(flow_name: str, key: str | None, output: str | Path | None, compute: Compute) -> Path:
    """Say how to resume this run, and make its output folder, before anything is spent."""
    say_how_to_resume(key)
    return output_folder(flow_name, key, output, compute)


def output_folder(flow_name: str, key: str | None, output: str | Path | None, compute: Compute) -> Path:
    run = current_run(key, compute)
    if not output:
        make_output_folder("outputs")
        # Two keys must not share a folder just because they look alike as file names.
        name = run.scope if slug(run.scope) == run.scope else f"{slug(run.scope)}-{digest(run.scope)[:6]}"
        # Subflows share their caller's scope, but not their results.
        if (context := FlowRunContext.get()) and context.flow_run and context.flow_run.parent_task_run_id:
            name += f"-{digest(context.flow_run.parameters)[:8]}"
        output = f"outputs/{flow_name}-{name}"
    return make_output_folder(output)


def make_output_folder(output: str | Path) -> Path:
    """A relative path starts from the current folder, unless a worker will delete that after the run."""
    here, temporary = Path.cwd(), Path(tempfile.gettempdir()).resolve()
    doomed = any(up.parent == temporary and up.match("tmp*prefect") for up in (here, *here.parents))
    folder = (workspace() if doomed else here) / Path(output).expanduser()
    make_ignored_folder(folder)
    return folder


def aligned(facts: Mapping[str, object]) -> str:
    width = max(map(len, facts)) + 2
    return "\n".join(
        f"  {name:<{width}}" + str(value).replace("\n", "\n" + " " * (width + 2))
        for name, value in facts.items()
    )


def model_facts(model: Model | None, folder: Path) -> dict[str, object]:
    if model is None:
        return {"Model": "none: the script saved nothing under {model_dir}, which is $SM_MODEL_DIR"}
    repeat = {"Repeat": shlex.join(["bash", str(folder / "repeat.sh")])} if model.command else {}
    return {"Model": model.path, **repeat}


def summarise(heading: str, facts: Mapping[str, object]) -> None:
    current_run().log.info(words := f"{heading}\n{aligned(facts)}")
    note_summary(words)
