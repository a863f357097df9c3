"""Train one model on any number of ranks, fetch it and plot its metrics."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from prefect import flow
from pydantic import JsonValue

from prefect_training import tasks
from prefect_training.blocks.choice import ComputeChoice, load_compute
from prefect_training.errors import InvalidInput
from prefect_training.flows.common import DryRun, Key, Output, aligned, begin, model_facts, summarise
from prefect_training.flows.configs import read_config
from prefect_training.flows.inputs import EXAMPLE, CheckCoco, Data, DataFlags, Inputs, parse_data
from prefect_training.flows.naming import named_after
from prefect_training.jobs.config import located_in, validated
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tasks.command_line import flow_session, run_command
from prefect_training.tasks.runs import current_run
from prefect_training.tasks.temporary_server import read_compute
from prefect_training.tasks.world import plan_world
from prefect_training.training.description import Training
from prefect_training.training.model import Model, NoModel
from prefect_training.training.result import TrainingResult
from prefect_training.training.wording import describe_program

Described = Annotated[
    Training | None,
    form_field(title="Training", description="Describe it here, or name a config file below."),
]
Config = Annotated[
    str | None,
    form_field(title="Config file", description="A training as YAML, on the worker. The example if unset."),
]
MoreResources = Annotated[
    Resources | None,
    form_field(title="Resources", description="The fields set here override the training's."),
]
Hyperparameters = Annotated[
    dict[str, Any] | None,
    form_field(title="Hyperparameters", description='Such as {"epochs": 5}. They override its own.'),
]
ProveWorld = Annotated[
    bool,
    form_field(title="Prove the world", description="First run a short all-reduce job on the same layout."),
]


@flow(name="train", flow_run_name=named_after("train", "training", "config", otherwise="the example"))
def train(
    training: Described = None,
    data: Data = None,
    compute: ComputeChoice = None,
    output: Output = None,
    config: Config = None,
    resources: MoreResources = None,
    hyperparameters: Hyperparameters = None,
    prove_world: ProveWorld = False,
    key: Key = None,
    dry_run: DryRun = False,
    check_coco: CheckCoco = None,
) -> TrainingResult | None:
    """Prepare the data, set up the world, train, fetch the model and plot the metrics."""
    training = choose_training(training, config, resources, hyperparameters).leaving_out(output)
    block = load_compute(compute)
    inputs = Inputs(training, data, block, check_coco)
    inputs.go_on_with_shapes(training, key)
    if dry_run:
        current_run().log.info(plan(training, inputs, key))
        return None
    inputs.check(training)
    folder = begin("train", key, output, block)
    inputs.prepare(key)
    training, note = inputs.prepared(training), inputs.note
    world = tasks.setup_world(training.resources, compute=block, prove=prove_world, env=training.env, key=key)
    result = tasks.train(training, compute=block, key=key)
    model = None
    try:
        with suppress(NoModel):
            model = tasks.download_model(result, folder / "model", compute=block)
    finally:
        tasks.report_training(result, model, folder, note=f"{note}\n\nWorld: {world}.")
    summarise("The training is done.", {"World": world, **outcome(result, model, folder)})
    return result


def choose_training(
    training: Training | None,
    config: str | None,
    resources: Resources | None,
    hyperparameters: dict[str, Any] | None,
) -> Training:
    if training and config:
        raise InvalidInput("Both a training and a config file were given. Give one.")
    if training is None:
        path = config or EXAMPLE / "hpo.yaml"
        fields = read_config(path)
        # A search's config serves too, so that what was tuned can be trained at full length.
        if isinstance(fields.get("training"), dict):
            fields = {"name": fields.get("name")} | fields["training"]
        if not config:
            fields.pop("resources", None)  # They suit a trial, which is one rank.
        training = validated(Training, located_in(path, fields), str(path)).leaving_out(config)
    changes = {
        "resources": dict(training.resources) | (resources.as_written() if resources else {}),
        "hyperparameters": training.hyperparameters | (hyperparameters or {}),
    }
    training = validated(Training, dict(training) | changes, "The training")
    training.entry()
    return training


def outcome(result: TrainingResult, model: Model | None, folder: Path) -> dict[str, object]:
    return {
        "Metrics": ", ".join(f"{name} {value:.6g}" for name, value in result.metrics.items()) or "none",
        **model_facts(model, folder),
        "Report": folder / "report.html",
        "Log": result.log,
    }


def plan(training: Training, inputs: Inputs, key: str | None) -> str:
    training, compute = inputs.planned(training), inputs.planner
    backend = compute.backend()
    choices = {
        **describe_program(training, {}),
        "World": plan_world(training.resources),
        "Data": inputs.describe(),
        "Compute": f"{compute.get_block_type_name()}, in {backend.files.root}",
    }
    request = Supervisor(backend, current_run(key)).plan(training)
    return f"Dry run: nothing was started.\n{aligned(choices)}\n\n{request}"


def parse_setting(setting: str, known: dict[str, JsonValue] | None = None) -> tuple[str, JsonValue]:
    """`known` are the config's own hyperparameters."""
    name, equals, text = setting.partition("=")
    if not equals:
        raise InvalidInput(f"--set {setting} has no value. Write it as NAME=VALUE, such as lr=0.01.")
    # As a number, 12.10 would lose its zero. If the config does not say, it is a version, but not 0.10.
    if re.fullmatch(r"\d+\.\d+0", text):
        own = (known or {}).get(name.strip())
        if isinstance(own, str) or (own is None and float(text) >= 1):
            return name.strip(), text
    with suppress(ValueError):
        # Numbers stay numbers in $SM_HPS; all else reaches the script as it was typed.
        if type(number := json.loads(text)) in (int, float):
            return name.strip(), number
    return name.strip(), text


def parse_settings(settings: list[str] | None, config: str | None) -> dict[str, JsonValue]:
    fields = read_config(config) if config and settings else {}
    training = fields["training"] if isinstance(fields.get("training"), dict) else fields
    # Not validated yet: a command may name a parameter that only --set gives.
    known = training.get("hyperparameters")
    return dict(
        parse_setting(setting, known if isinstance(known, dict) else None) for setting in settings or ()
    )


def command(
    *,
    config: str | None = None,
    data: DataFlags = None,
    compute: str | None = None,
    nodes: int | None = None,
    gpus: float | None = None,
    processes_per_node: int | None = None,
    settings: Annotated[list[str] | None, Parameter(name="--set", negative=())] = None,
    prove_world: bool = False,
    key: str | None = None,
    output: str | None = None,
    dry_run: bool = False,
    check_coco: bool | None = None,
) -> None:
    """Train one model, on one node or many, fetch it and plot its metrics.

    Args:
        config: A YAML file that describes your training. The example if unset.
        data: A folder, file, archive or URI. Repeat it as NAME=LOCATION for several channels.
        compute: A saved block, as slurm-cluster/NAME or sagemaker/NAME. This machine if unset.
        nodes: How many machines.
        gpus: GPUs on each node, or a share of one such as 0.25.
        processes_per_node: Ranks on each node. One for each GPU if unset, else one.
        settings: A hyperparameter, as NAME=VALUE. May be repeated.
        prove_world: First run a short all-reduce job on the same layout.
        key: Resumes the training that has this key, or starts it.
        output: The folder for results. A new one under outputs/ if unset.
        dry_run: Show the choices and start nothing.
        check_coco: Check the data as COCO. If unset, it is checked when it looks like COCO.
    """
    layout = {"nodes": nodes, "gpus": gpus, "processes_per_node": processes_per_node}
    resources = validated(Resources, layout, "The command line")
    hyperparameters = parse_settings(settings, config)
    # A mistake in the config is refused before Prefect's server has to start.
    training = choose_training(None, config, resources, hyperparameters).leaving_out(output)
    channels = parse_data(data, training)

    def inputs() -> Inputs:
        return Inputs(training, channels, read_compute(compute), check_coco)

    if dry_run:
        print(plan(training, inputs(), key))
        return
    with flow_session(key, lambda: inputs().check(training), ["coco.display"]) as key:
        train(
            None,
            channels,
            compute,
            output,
            config,
            resources,
            hyperparameters,
            prove_world,
            key,
            check_coco=check_coco,
        )


def main(argv: list[str] | None = None) -> None:
    run_command("train", command, argv)


if __name__ == "__main__":
    main()
