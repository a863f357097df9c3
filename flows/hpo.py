"""Tune a training script, fetch the best model and plot the results."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from prefect import flow
from prefect.runtime import deployment

from prefect_training.blocks.choice import ComputeChoice, OverflowChoice, load_compute
from prefect_training.blocks.compute import NO_DETACHED_OVERFLOW, Compute
from prefect_training.cli.command_line import run_command
from prefect_training.cli.flow_command import flow_command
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
from prefect_training.flows.flags import data_flags
from prefect_training.flows.inputs import EXAMPLE, CheckCoco, Data, Inputs
from prefect_training.flows.naming import named_after
from prefect_training.jobs.config import located_in, validated
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.resources import Resources
from prefect_training.tasks import download_best_model, report_tuning, tune
from prefect_training.tasks.notifying import Notify, notifying
from prefect_training.tasks.overflow import with_overflow
from prefect_training.tasks.runs import current_run
from prefect_training.training.description import Training
from prefect_training.training.model import Model, NoModel
from prefect_training.tuning.costs import cost_facts
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.keys import began_otherwise
from prefect_training.tuning.result import TuningFailed, TuningResult
from prefect_training.tuning.wording import count_trials, describe_best, describe_choices, describe_front

SLOW_IMPORTS = ("coco.display", "tuning.study")

Search = Annotated[
    Tuning | None, form_field(title="Search", description="Describe it here, or name a config file below.")
]
Config = Annotated[
    str | None,
    form_field(title="Config file", description="A search as YAML, on the worker. The example if unset."),
]
MaxTrials = Annotated[
    int | None, form_field(title="Trials", description="Overrides the search's own budget.")
]
LearnFrom = Annotated[
    str | None,
    form_field(
        title="Learn from", description="An earlier search's key. Its trials that still fit are kept."
    ),
]
RetryFailed = Annotated[
    bool,
    form_field(title="Retry failed trials", description="After a fix: run this key's failed trials again."),
]
TrialTimeLimit = Annotated[
    str | None,
    form_field(title="Longest trial", description="Such as 2h. Overrides the search's resources.time_limit."),
]
Detach = Annotated[
    bool,
    form_field(
        title="Detach",
        description="Drive the search from a job on the compute. A command returns at once; "
        "a deployed run waits without holding its worker.",
    ),
]


@flow(name="hpo", flow_run_name=named_after("tune", "tuning", "config", otherwise="the example"))
@notifying
def hpo(
    tuning: Search = None,
    data: Data = None,
    compute: ComputeChoice = None,
    output: Output = None,
    config: Config = None,
    max_trials: MaxTrials = None,
    key: Key = None,
    dry_run: DryRun = False,
    check_coco: CheckCoco = None,
    learn_from: LearnFrom = None,
    retry_failed: RetryFailed = False,
    detach: Detach = False,
    notify: Notify = None,
    overflow: OverflowChoice = None,
    max_cost: MaxCost = None,
    time_limit: TrialTimeLimit = None,
) -> TuningResult | None:
    """Prepare the data, tune a script on it, fetch the best model and plot the results."""
    if (leaves := detach and not deployment.id) and notify:
        raise InvalidInput(
            "notify needs a run that waits, and with detach this one ends at once. "
            "Give --notify to `searches attach`, or start the search from a deployment."
        )
    if detach and overflow:
        raise InvalidInput(NO_DETACHED_OVERFLOW)
    is_example = not (tuning or config)
    tuning, block = choose_tuning(tuning, config, max_trials, output), load_compute(compute)
    tuning = tuning.model_copy(
        update={
            "learn_from": learn_from or tuning.learn_from,
            "retry_failed": retry_failed or tuning.retry_failed,
        }
    )
    tuning = bounded(tuning, max_cost, time_limit)
    tuning = example_on(block, tuning, key) if is_example else tuning
    if overflow:
        block = overflowing(
            block, load_compute(overflow, field="overflow"), tuning.training, data, check_coco, key
        )
    inputs = Inputs(tuning.training, data, block, check_coco)
    inputs.go_on_with_shapes(tuning, key)
    if dry_run:
        show_plan(plan(tuning, inputs, block, key))
        return None
    inputs.check(tuning)
    costs = inputs.planner.forecast_costs(inputs.planned(tuning), current_run(key))
    folder = begin("hpo", key, output, block)
    summarise("The search:", describe_choices(tuning) | costs)
    inputs.prepare(key)
    tuning, note = inputs.prepared(tuning), inputs.note
    if detach:
        with reporting_failure(folder, note):
            begun = tune(tuning, compute=block, key=key, detach=True)
        if leaves:
            summarise("The search is detached, and needs nothing more from here.", ways_back(compute, key))
            return begun
    return fetch_and_report(tune_or_report(tuning, block, key, folder, note), block, folder, note)


def overflowing(
    compute: Compute,
    overflow: Compute,
    training: Training,
    data: Data,
    check_coco: bool | None,
    key: str | None,
) -> Compute:
    there = Inputs(training, data, overflow, check_coco)

    def prepare() -> Training:
        there.prepare(key)
        return there.prepared(training)

    return with_overflow(compute, there.planner, there.planned(training), key, prepare)


def ways_back(compute: Compute | str | None, key: str | None) -> dict[str, str]:
    if isinstance(compute, Compute):
        compute = f"{compute.get_block_type_slug()}/{compute._block_document_name or 'NAME'}"
    which = shlex.join([current_run(key).scope, *(["--compute", compute] if compute else [])])
    verbs = {"Watch it": "watch", "Get the model": "attach", "Stop it": "cancel"}
    return {aim: f"prefect-training searches {verb} {which}" for aim, verb in verbs.items()}


def fetch_and_report(result: TuningResult, compute: Compute, folder: Path, note: str) -> TuningResult:
    model = None
    try:
        with suppress(NoModel):
            model = download_best_model(result, folder / "model", compute=compute)
    finally:
        report_tuning(result, model, folder, note=note)
    summarise("The search is done.", outcome(result, model, folder))
    return result


def choose_tuning(
    tuning: Tuning | None, config: str | None, max_trials: int | None, *kept_out: str | None
) -> Tuning:
    if tuning and config:
        raise InvalidInput("Both a search and a config file were given. Give one.")
    if tuning is None:
        path = config = config or str(EXAMPLE / "hpo.yaml")
        fields = read_config(path)
        tuning = validated(
            Tuning, {**fields, "training": located_in(path, fields.get("training"))}, str(path)
        )
    changes: dict[str, object] = {"training": tuning.training.leaving_out(config, *kept_out)}
    if max_trials is not None:
        changes["max_trials"] = max_trials
    tuning = validated(Tuning, dict(tuning) | changes, "The search")
    tuning.training.entry()
    return tuning


def bounded(tuning: Tuning, max_cost: float | None, time_limit: str | None = None) -> Tuning:
    """With these in place of its own, where they are given."""
    training, cap = tuning.training, tuning.max_cost if max_cost is None else max_cost
    if time_limit is not None:
        resources = validated(Resources, dict(training.resources) | {"time_limit": time_limit}, "The search")
        training = training.model_copy(update={"resources": resources})
    return validated(Tuning, dict(tuning) | {"training": training, "max_cost": cap}, "The search")


def example_on(compute: Compute, example: Tuning, key: str | None) -> Tuning:
    """It is Bayesian where there is no asha, and where format 1 began it so."""
    if compute.runs_own_searches or began_otherwise(compute.backend().files, current_run(key).scope, example):
        return example.model_copy(update={"strategy": "bayesian"})
    return example


def tune_or_report(
    tuning: Tuning, compute: Compute, key: str | None, folder: Path, note: str
) -> TuningResult:
    with reporting_failure(folder, note):
        return tune(tuning, compute=compute, key=key)


@contextmanager
def reporting_failure(folder: Path, note: str) -> Iterator[None]:
    """A search that fails still has its trials reported."""
    try:
        yield
    except TuningFailed as failure:
        report_tuning(failure.result, None, folder, note=note)
        raise


def outcome(result: TuningResult, model: Model | None, folder: Path) -> dict[str, object]:
    return {
        "Best": describe_best(result),
        **({"Pareto front": describe_front(result)} if result.other_objectives else {}),
        "Trials": count_trials(result),
        **{name: f"{amount:,.2f}" for name, amount in result.usage.items()},
        # Second, as a tuning job's usage has a bare "Cost" too.
        **cost_facts(result),
        **model_facts(model, folder),
        "Report": folder / "report.html",
        "Tables": f"{folder / 'result.json'}\n{folder / 'trials.csv'}",
    }


def plan(tuning: Tuning, data: Data | Inputs, compute: Compute, key: str | None) -> str:
    inputs = Inputs.of(tuning.training, data, compute)
    tuning, compute = inputs.planned(tuning), inputs.planner
    choices = describe_choices(tuning) | {
        "Data": inputs.describe(),
        "Compute": f"{compute.get_block_type_name()}, in {compute.backend().files.root}",
        **compute.forecast_costs(tuning, current_run(key)),
    }
    request = compute.plan_tuning(tuning, current_run(key))
    return f"Dry run: nothing was started.\n{aligned(choices)}\n\n{request}"


DATA_FLAGS = data_flags(lambda given: choose_tuning(None, given["config"], given["max_trials"]).training)
command = flow_command(hpo, DATA_FLAGS, preload=SLOW_IMPORTS)


def main(argv: list[str] | None = None) -> None:
    run_command("hpo", command, argv)


if __name__ == "__main__":
    main()
