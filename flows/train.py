"""Train one model on any number of ranks, fetch it and plot its metrics."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from prefect import flow

from prefect_training import tasks
from prefect_training.blocks.choice import ComputeChoice, load_compute
from prefect_training.blocks.compute import Compute
from prefect_training.cli.command_line import run_command
from prefect_training.cli.flow_command import flow_command
from prefect_training.errors import InvalidInput
from prefect_training.flows.common import (
    DryRun,
    Key,
    Output,
    aligned,
    begin,
    model_facts,
    show_plan,
    summarise,
)
from prefect_training.flows.configs import read_config
from prefect_training.flows.flags import data_flags, training_flags
from prefect_training.flows.flags import parse_setting as parse_setting
from prefect_training.flows.inputs import EXAMPLE, CheckCoco, Data, Inputs
from prefect_training.flows.naming import named_after
from prefect_training.jobs.checkouts import as_first_begun
from prefect_training.jobs.config import located_in, validated
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tasks.runs import current_run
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
    inputs.go_on_with_shapes(training, key, hyperparameters)
    if dry_run:
        show_plan(plan(training, inputs, block, key))
        return None
    inputs.check(training)
    folder = begin("train", key, output, block)
    inputs.prepare(key)
    training, note = inputs.go_on_with_numbers(inputs.prepared(training), hyperparameters, key), inputs.note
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


def plan(training: Training, data: Data | Inputs, compute: Compute, key: str | None) -> str:
    inputs = Inputs.of(training, data, compute)
    training, compute = inputs.planned(training), inputs.planner
    backend = compute.backend()
    choices = {
        **describe_program(training, {}),
        "World": plan_world(training.resources),
        "Data": inputs.describe(),
        "Compute": f"{compute.get_block_type_name()}, in {backend.files.root}",
    }
    run = current_run(key)
    request = Supervisor(backend, run).plan(as_first_begun(training, run, backend, claim=False))
    return f"Dry run: nothing was started.\n{aligned(choices)}\n\n{request}"


command = flow_command(
    train,
    training_flags,
    data_flags(lambda given: choose_training(None, given["config"], None, given["hyperparameters"])),
    preload=["coco.display"],
)


def main(argv: list[str] | None = None) -> None:
    run_command("train", command, argv)


if __name__ == "__main__":
    main()
