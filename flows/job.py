"""Run a command or a batch script once."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from prefect import flow

from prefect_training.blocks.choice import ComputeChoice, load_compute
from prefect_training.blocks.compute import Compute
from prefect_training.errors import InvalidInput
from prefect_training.flows.common import (
    DryRun,
    Key,
    aligned,
    make_output_folder,
    say_how_to_resume,
    summarise,
)
from prefect_training.flows.configs import read_config
from prefect_training.flows.naming import named_after
from prefect_training.jobs.config import located_in, validated
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.job import Job
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.states import JobResult
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tasks import run_job
from prefect_training.tasks.command_line import flow_session, run_command
from prefect_training.tasks.runs import current_run
from prefect_training.tasks.temporary_server import read_compute

Described = Annotated[
    Job | None, form_field(title="Job", description="Describe it here, or name a config file below.")
]
Config = Annotated[str | None, form_field(title="Config file", description="A job as YAML, on the worker.")]
Output = Annotated[
    str | None,
    form_field(
        title="Output folder", description="On the worker. If unset, the output stays on the compute."
    ),
]


@flow(name="job", flow_run_name=named_after("run", "job", "config", otherwise="a job"))
def job(
    job: Described = None,
    compute: ComputeChoice = None,
    output: Output = None,
    config: Config = None,
    key: Key = None,
    dry_run: DryRun = False,
) -> JobResult | None:
    """Run a command or a batch script once, and fetch what it wrote to its output folder."""
    if job and config:
        raise InvalidInput(
            f"Both a job ({job.name}) and a config file were given. To use the file, set Job to "
            '"Not set" in the form, or pass --param job=null.'
        )
    if not (job or config):
        raise InvalidInput("Give either a job or a config file.")
    return run(job or choose_job(config, {}, {}), load_compute(compute), output, key, dry_run)


def run(job: Job, compute: Compute, output: str | None, key: str | None, dry_run: bool) -> JobResult | None:
    if dry_run:
        current_run().log.info(plan(job, compute, key))
        return None
    compute.backend().check(job)
    say_how_to_resume(key)
    folder = make_output_folder(output) if output else None
    result = run_job(job, compute=compute, key=key)
    if folder:
        compute.backend().files.fetch(result.output, folder)
    summarise(
        "The job is done.", {"Job": result.job_id, "Log": result.log, "Output": folder or result.output}
    )
    return result


def choose_job(config: str | None, fields: dict[str, Any], resources: dict[str, Any]) -> Job:
    """The config file's job, with what was typed laid over it."""
    saved: dict[str, Any] = {}
    if config:
        described = read_config(config)
        named = {"name": Path(config).stem} if "name" not in map(str.lower, map(str, described)) else {}
        saved = dict(validated(Job, located_in(config, named | described), config).leaving_out(config))
    elif not (fields.get("command") or fields.get("script")):
        raise InvalidInput("There is nothing to run. Give a command after --, or --script, or --config.")
    typed = {name: value for name, value in fields.items() if value}
    if typed.keys() & {"command", "script"}:
        saved |= {"command": (), "script": None, "ranks": (), "commands": ()}
        saved.setdefault("name", Path(typed.get("script") or typed["command"][0]).stem or "job")
    # What is typed is relative to where it is typed, and not to the config file.
    typed |= {
        n: str(Path(typed[n]).expanduser().absolute()) for n in ("script", "source") if config and n in typed
    }
    typed["env"] = saved.get("env", {}) | typed.get("env", {})
    given = {name: value for name, value in resources.items() if value is not None}
    typed["resources"] = dict(saved.get("resources", Resources())) | given
    return validated(Job, saved | typed, "The job")


def plan(job: Job, compute: Compute, key: str | None) -> str:
    backend = compute.backend()
    choices = {
        "Job": f"{job.name}: {job.script or shlex.join(job.command) or 'started by srun'}",
        "Compute": f"{compute.get_block_type_name()}, in {backend.files.root}",
    }
    request = Supervisor(backend, current_run(key)).plan(job)
    return f"Dry run: nothing was started.\n{aligned(choices)}\n\n{request}"


def command(
    *words: Annotated[str, Parameter(name="COMMAND")],
    script: str | None = None,
    config: str | None = None,
    name: str | None = None,
    source: str | None = None,
    env: Annotated[list[str] | None, Parameter(negative=())] = None,
    compute: str | None = None,
    nodes: int | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    memory: str | None = None,
    time_limit: str | None = None,
    partition: str | None = None,
    key: str | None = None,
    output: str | None = None,
    dry_run: bool = False,
) -> None:
    """Run a command or a batch script once.

    Args:
        words: The program and its arguments, after --.
        script: A batch script, in place of a command.
        config: A YAML file that describes the job. The other options override it.
        name: Shown in logs and in the scheduler.
        source: A folder of code. The job runs in a snapshot of it.
        env: A variable for the job, as NAME=VALUE. May be repeated.
        compute: A saved block, as slurm-cluster/NAME. This machine if unset.
        nodes: How many machines.
        cpus: Cores on each node.
        gpus: GPUs on each node, or a share of one such as 0.25.
        memory: On each node, such as 32G.
        time_limit: Such as 2h or 11:00:00.
        partition: Slurm partition, or a comma list.
        key: Finds the job that has this key, or starts it.
        output: A folder into which the job's output is fetched.
        dry_run: Print the script and start nothing.
    """
    if any("=" not in setting for setting in env or ()):
        raise InvalidInput("--env needs a value. Write it as NAME=VALUE.")
    variables = dict(setting.split("=", 1) for setting in env or ())
    fields = {"command": words, "script": script, "name": name, "source": source, "env": variables}
    resources = {"nodes": nodes, "cpus": cpus, "gpus": gpus, "memory": memory}
    # A mistake is refused before Prefect's server has to start.
    chosen = choose_job(config, fields, resources | {"time_limit": time_limit, "partition": partition})
    if dry_run:
        print(plan(chosen, read_compute(compute), key))
        return
    with flow_session(key, lambda: read_compute(compute).backend().check(chosen)) as key:
        # A flow's parameters are kept on the server, and the job's variables may be secrets.
        run_name = named_after("run", otherwise=chosen.name)
        as_flow = flow(name="job", flow_run_name=run_name, description=job.description)
        as_flow(lambda: run(chosen, load_compute(compute), output, key, dry_run=False))()


def main(argv: list[str] | None = None) -> None:
    run_command("job", command, argv)


if __name__ == "__main__":
    main()
