"""Train one model on any number of ranks, fetch it and plot its metrics."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from prefect import flow

from prefect_training import tasks
from prefect_training.blocks.choice import ComputeChoice, load_compute
from prefect_training.blocks.compute import Compute
from prefect_training.cli.command_line import run_command
from prefect_training.cli.flow_command import Arguments, flow_command
from prefect_training.cli.temporary_server import read_compute
from prefect_training.errors import InvalidInput
from prefect_training.flows.common import (
    DryRun,
    Key,
    MaxCost,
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
from prefect_training.flows.inputs import EXAMPLE, CheckCoco, Data, Inputs, runs_the_example
from prefect_training.flows.naming import named_after
from prefect_training.jobs.checkouts import as_first_begun
from prefect_training.jobs.config import located_in, validated
from prefect_training.jobs.failures import JobFailed
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.spending import format_money
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tasks.notifying import Notify, notifying
from prefect_training.tasks.runs import current_run
from prefect_training.tasks.world import plan_world
from prefect_training.training.description import Training
from prefect_training.training.model import Model, NoModel
from prefect_training.training.result import TrainingResult
from prefect_training.training.seeds import HOW_TO_PASS_IT, Seeds, is_handed_its_seed, with_seeds
from prefect_training.training.wording import describe_program
from prefect_training.tuning.winner import Winner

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
FromBest = Annotated[
    str | None,
    form_field(title="From the best of", description="A search's key. Its best trial is trained again."),
]
SeedCount = Annotated[
    int | None,
    form_field(
        title="Seeds", description="Train with so many seeds, and give each metric's mean and spread."
    ),
]


@flow(
    name="train",
    flow_run_name=named_after("train", "from_best", "training", "config", otherwise="the example"),
)
@notifying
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
    from_best: FromBest = None,
    seeds: SeedCount = None,
    notify: Notify = None,
    max_cost: MaxCost = None,
) -> TrainingResult | None:
    """Prepare the data, set up the world, train, fetch the model and plot the metrics."""
    block = load_compute(compute)
    winner = Winner(block.stored_search(from_best, current_run(key))) if from_best else None
    training = choose_training(training, config, resources, hyperparameters, winner, max_cost).leaving_out(
        output
    )
    training = training if seeds is None else ready_for_seeds(training)
    choices = describe_repeats(training, winner, seeds)
    inputs = Inputs(training, data, block, check_coco)
    inputs.go_on_with_shapes(training, key, hyperparameters)
    if dry_run:
        first, *_ = with_seeds(training, seeds).values() if seeds else [training]
        show_plan(plan(first, inputs, block, key, choices))
        return None
    inputs.check(training)
    folder = begin("train", key, output, block)
    if winner:
        winner.keep()
    if choices:
        summarise("The training:", choices)
    inputs.prepare(key)
    training, note = inputs.go_on_with_numbers(inputs.prepared(training), hyperparameters, key), inputs.note
    world = tasks.setup_world(training.resources, compute=block, prove=prove_world, env=training.env, key=key)
    note = "\n\n".join([note, f"World: {world}.", *([f"From {winner.describe()}"] if winner else [])])
    results, spread, model = {}, None, None
    if seeds:
        results = tasks.train_seeds(training, seeds, compute=block, key=key)
        spread = Seeds.of(results, winner.trial.metrics if winner else {})
        result = results[spread.best(winner.objectives if winner else {}).seed]
    else:
        result = tasks.train(training, compute=block, key=key)
    try:
        with suppress(NoModel):
            model = None if result.error else tasks.download_model(result, folder / "model", compute=block)
    finally:
        tasks.report_training(result, model, folder, note=note, seeds=spread)
    facts = {"World": world, **outcome(result, model, folder)}
    if spread:
        facts |= {
            "Metrics": "\n".join(spread.lines()),
            "Model of": result.name,
            "Table": folder / "seeds.csv",
        }
    elif winner:
        facts["Metrics"] = f"{facts['Metrics']}\nThe search had {winner.score}."
    if cost := sum(at.cost for at in results.values() or [result]):
        facts["Cost"] = format_money(cost)
    if not result.error:
        summarise("The training is done.", facts)
    if any(other.error for other in results.values()):
        raise JobFailed(list(results.values()))
    return result


def choose_training(
    training: Training | None,
    config: str | None,
    resources: Resources | None,
    hyperparameters: dict[str, Any] | None,
    winner: Winner | None = None,
    max_cost: float | None = None,
) -> Training:
    if training and config:
        raise InvalidInput("Both a training and a config file were given. Give one.")
    if training is None and (config or not winner):
        path = config or EXAMPLE / "hpo.yaml"
        fields = read_config(path)
        # A search's config serves too, so that what was tuned can be trained at full length.
        if isinstance(fields.get("training"), dict):
            fields = {name: fields.get(name) for name in ("name", "max_cost")} | fields["training"]
        if not config:
            fields.pop("resources", None)  # They suit a trial, which is one rank.
        training = validated(Training, located_in(path, fields), str(path)).leaving_out(path)
    if winner:
        training = winner.training(training)
    assert training
    changes = {
        "resources": dict(training.resources) | (resources.as_written() if resources else {}),
        "hyperparameters": training.hyperparameters | (hyperparameters or {}),
        "max_cost": training.max_cost if max_cost is None else max_cost,
    }
    # What the search chose is passed on unread, but not a value that the user has put in its place.
    sampled = tuple(name for name in training.trial.sampled if name not in (hyperparameters or {}))
    facts = training.trial._replace(sampled=sampled)
    training = validated(Training, dict(training) | changes, "The training").as_trial(facts)
    training.entry()
    return training


def ready_for_seeds(training: Training) -> Training:
    """The example takes --seed, which its config leaves out."""
    lacks_it = "seed" not in training.hyperparameters and runs_the_example(training)
    return training.with_hyperparameters({"seed": 0}) if lacks_it else training


def describe_repeats(training: Training, winner: Winner | None, seeds: int | None) -> dict[str, str]:
    choices = {"From": winner.describe()} if winner else {}
    if seeds is not None:
        unseen = f"\nOnly a variable hands them over. {HOW_TO_PASS_IT}" * (not is_handed_its_seed(training))
        choices["Seeds"] = ", ".join(map(str, with_seeds(training, seeds))) + unseen
    return choices


def outcome(result: TrainingResult, model: Model | None, folder: Path) -> dict[str, object]:
    return {
        "Metrics": ", ".join(f"{name} {value:.6g}" for name, value in result.metrics.items()) or "none",
        **model_facts(model, folder),
        "Report": folder / "report.html",
        "Log": result.log,
    }


def plan(
    training: Training, data: Data | Inputs, compute: Compute, key: str | None, more: Mapping[str, str] = {}
) -> str:
    inputs = Inputs.of(training, data, compute)
    training, compute = inputs.planned(training), inputs.planner
    backend = compute.routed()
    choices = {
        **describe_program(training, {}),
        **more,
        "World": plan_world(training.resources),
        "Data": inputs.describe(),
        "Compute": f"{compute.get_block_type_name()}, in {backend.files.root}",
    }
    run = current_run(key)
    request = Supervisor(backend, run).plan(as_first_begun(training, run, backend, claim=False))
    return f"Dry run: nothing was started.\n{aligned(choices)}\n\n{request}"


def _training_of(given: Arguments) -> Training:
    name, run = given["from_best"], current_run(given["key"])
    winner = Winner(read_compute(given["compute"]).stored_search(name, run)) if name else None
    return choose_training(None, given["config"], None, given["hyperparameters"], winner)


command = flow_command(train, training_flags, data_flags(_training_of), preload=["coco.display"])


def main(argv: list[str] | None = None) -> None:
    run_command("train", command, argv)


if __name__ == "__main__":
    main()
