"""The whole chain: check the cluster, prepare data, tune, train the best parameters, fetch and report."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from prefect import flow

from prefect_training import tasks
from prefect_training.benchmarks.measurement import Measurement
from prefect_training.benchmarks.verdict import Verdict
from prefect_training.blocks.choice import ComputeChoice, load_compute
from prefect_training.blocks.compute import Compute
from prefect_training.cli.command_line import run_command
from prefect_training.cli.flow_command import flow_command
from prefect_training.flows import hpo, train
from prefect_training.flows.common import DryRun, Key, MaxCost, Output, begin, show_plan, summarise
from prefect_training.flows.flags import training_flags
from prefect_training.flows.inputs import CheckCoco, Data, Inputs
from prefect_training.flows.naming import named_after
from prefect_training.jobs.config import validated
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.identity import digest, identify
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.spending import OverTheCap, format_money
from prefect_training.tasks.notifying import Notify, notifying
from prefect_training.tasks.pipeline_report import PipelineResult, report_pipeline
from prefect_training.tasks.runs import current_run
from prefect_training.tasks.world import plan_world
from prefect_training.training.description import Training
from prefect_training.training.model import NoModel
from prefect_training.training.result import TrainingResult
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.result import TuningResult
from prefect_training.tuning.wording import describe_best, describe_params

FinalResources = Annotated[
    Resources | None, form_field(title="Final training: resources", description="These override a trial's.")
]
FinalHyperparameters = Annotated[
    dict[str, Any] | None,
    form_field(
        title="Final training: hyperparameters", description="Laid over the best, such as more epochs."
    ),
]
CheckNodes = Annotated[
    int | None, form_field(title="Nodes to check", description="As many as the final training has, if unset.")
]
CheckCluster = Annotated[bool, form_field(title="Check the cluster", description="And leave out slow nodes.")]
PrepareData = Annotated[
    bool, form_field(title="Prepare the data", description="If off, it is used as it is.")
]
RunSearch = Annotated[
    bool, form_field(title="Run the search", description="If off, the script's own defaults are used.")
]
TrainBest = Annotated[
    bool, form_field(title="Train the best", description="If off, the best trial's model is fetched.")
]
FetchModel = Annotated[bool, form_field(title="Fetch the model")]
WriteReport = Annotated[bool, form_field(title="Write the report")]


@flow(
    name="pipeline", flow_run_name=named_after("tune and train", "tuning", "config", otherwise="the example")
)
@notifying
def pipeline(
    tuning: hpo.Search = None,
    data: Data = None,
    compute: ComputeChoice = None,
    output: Output = None,
    config: hpo.Config = None,
    max_trials: hpo.MaxTrials = None,
    resources: FinalResources = None,
    hyperparameters: FinalHyperparameters = None,
    check_nodes: CheckNodes = None,
    check_cluster: CheckCluster = True,
    prepare_data: PrepareData = True,
    search: RunSearch = True,
    train_best: TrainBest = True,
    fetch_model: FetchModel = True,
    report: WriteReport = True,
    key: Key = None,
    dry_run: DryRun = False,
    check_coco: CheckCoco = None,
    notify: Notify = None,
    max_cost: MaxCost = None,
) -> PipelineResult | None:
    """Check the cluster, prepare data, tune, train the best parameters, fetch the model and report."""
    is_example = not (tuning or config)
    tuning, block = hpo.choose_tuning(tuning, config, max_trials, output), load_compute(compute)
    tuning = hpo.bounded(tuning, max_cost)
    tuning = hpo.example_on(block, tuning, key) if is_example else tuning
    final = choose_final(tuning, resources, hyperparameters, search)
    measurement = choose_measurement(final, check_nodes, block) if check_cluster else None
    inputs = Inputs(final, data, block, check_coco, prepare_data)
    first = tuning if search else with_findings(final, tuning, PipelineResult(Path()))
    inputs.go_on_with_shapes(first, key, hyperparameters)
    if dry_run:
        show_plan(plan(tuning, final, measurement, inputs, block, key, search, train_best))
        return None
    check_stages(inputs, tuning if search else None, final if train_best else None)
    if search:
        inputs.planner.forecast_costs(inputs.planned(tuning), current_run(key))
    result = PipelineResult(begin("pipeline", key, output, block))

    if measurement:
        result.cluster = judge_cluster(measurement, block, key, result.output / "cluster")
    result.data = inputs.prepare(key, result.output / "data")
    tuning, final, note = inputs.prepared(tuning), inputs.prepared(final), inputs.note
    if search:
        run_search = search_once if train_best else hpo.tune_or_report
        result.search = run_search(tuning, block, key, result.output / "search", note)
        tasks.report_tuning(result.search, None, result.output / "search", note=note)
    if train_best:
        final = inputs.go_on_with_numbers(with_findings(final, tuning, result), hyperparameters, key)
        tasks.setup_world(final.resources, compute=block, key=key)
        result.training = train_within_the_cap(final, block, key, result)
    if result.training:
        tasks.report_training(result.training, None, result.output / "training", note=note)
    with suppress(NoModel):
        if fetch_model and result.training:
            result.model = tasks.download_model(result.training, result.output / "model", compute=block)
        elif fetch_model and result.search:
            result.model = tasks.download_best_model(result.search, result.output / "model", compute=block)
    page = report_pipeline(result, note) if report else None
    summarise("The pipeline is done.", outcome(result, page))
    return result


def choose_final(
    tuning: Tuning, resources: Resources | None, hyperparameters: dict[str, Any] | None, search: bool
) -> Training:
    """Its command may name the parameters that the search is going to find."""
    final = train.choose_training(tuning.training, None, resources, hyperparameters, max_cost=tuning.max_cost)
    to_find = tuple(name for name in tuning.space if search and name not in final.hyperparameters)
    return final.as_trial(tuning.program.trial._replace(sampled=to_find))


def check_stages(inputs: Inputs, *stages: Tuning | Training | None) -> None:
    for work in filter(None, stages):
        inputs.check(work)


def choose_measurement(final: Training, nodes: int | None, compute: Compute) -> Measurement | None:
    """The final training's layout, on as many nodes as are to be checked."""
    if not compute.backend().keeps_its_nodes:
        current_run().log.info("The cluster is not checked: this compute has new machines for every job.")
        return None
    layout = dict(final.resources) | {"nodes": nodes or final.resources.nodes, "time_limit": "20m"}
    resources = validated(Resources, layout, "The cluster check")
    if resources.node_count * resources.ranks_per_node < 2:
        current_run().log.info("The cluster is not checked: the final training is a single process.")
        return None
    return Measurement(resources=resources, env=final.env)


def judge_cluster(measurement: Measurement, compute: Compute, key: str | None, folder: Path) -> Verdict:
    table = tasks.measure_cluster(measurement, folder, compute=compute, key=key)
    verdict = tasks.compare_benchmarks(table, key=key)
    tasks.plot_benchmarks(table, folder, verdict)
    return verdict


def search_once(tuning: Tuning, compute: Compute, key: str | None, folder: Path, note: str) -> TuningResult:
    """Mending the script for the final training must not cost a search that has finished on this data."""
    backend, training = compute.backend(), tuning.training
    stamps = [backend.files.stamp(location) for location in training.input_locations().values()]
    budget = tuning.model_dump(mode="json", include={"max_trials", "max_time"})
    search = identify(tuning, current_run(key).scope, backend.place)
    finished = folder / f".finished-1-{digest([search, budget, stamps])[:16]}"
    if finished.exists():
        tuning = tuning.reusing_changed()
    result = hpo.tune_or_report(tuning, compute, key, folder, note)
    folder.mkdir(exist_ok=True)
    finished.touch()
    return result


def train_within_the_cap(
    final: Training, compute: Compute, key: str | None, result: PipelineResult
) -> TrainingResult | None:
    """A search that has used up the cap ends the pipeline with its best trial."""
    try:
        return tasks.train(final, compute=compute, key=key)
    except OverTheCap:
        if not result.search:
            raise
    current_run().log.warning(
        "What the search has left of max_cost cannot pay for the final training, so the best trial's model "
        "is taken. Run again with the same key and a higher cap to go on."
    )
    return None


def with_findings(final: Training, tuning: Tuning, result: PipelineResult) -> Training:
    """The best parameters under the user's own, the slow nodes left out, and what is left of the cap."""
    used = result.search.cost + result.search.reserved if result.search else 0
    best = result.search.best.params if result.search and result.search.best else {}
    slow = result.cluster.exclude_nodes if result.cluster else []
    excluded = tuple(dict.fromkeys((*final.resources.exclude_nodes, *slow)))
    return final.model_copy(
        update={
            "hyperparameters": best | final.hyperparameters,
            "metrics": tuning.program.metrics,
            # Never 0, which would be no cap.
            "max_cost": tuning.max_cost and max(tuning.max_cost - used, 1e-9),
            "resources": final.resources.model_copy(update={"exclude_nodes": excluded}),
        }
    )


def outcome(result: PipelineResult, page: Path | None) -> dict[str, object]:
    cost = sum(stage.cost for stage in (result.search, result.training) if stage)
    usage = result.search.usage if result.search else {}
    facts = {
        "Slow nodes": result.cluster and (", ".join(result.cluster.exclude_nodes) or "none found"),
        "Data": result.data and result.data.location,
        "Search": result.search and describe_best(result.search),
        **{name: f"{amount:,.2f}" for name, amount in usage.items()},
        "Cost": cost and format_money(cost),
        "Training": result.training and describe_params(result.training.metrics),
        "Model": result.model.path if result.model else "none",
        "Report": page,
    }
    return {name: fact for name, fact in facts.items() if fact}


def plan(
    tuning: Tuning,
    final: Training,
    measurement: Measurement | None,
    data: Data | Inputs,
    compute: Compute,
    key: str | None,
    search: bool,
    train_best: bool,
) -> str:
    stages = {
        "Cluster check": plan_world(measurement.resources) if measurement else "off",
        "Search": hpo.plan(tuning, data, compute, key).partition("\n")[2] if search else "off",
        "Final training": train.plan(final, data, compute, key).partition("\n")[2] if train_best else "off",
    }
    return "\n\n".join(["Dry run: nothing was started.", *(f"{name}:\n{it}" for name, it in stages.items())])


command = flow_command(pipeline, training_flags, hpo.DATA_FLAGS, preload=hpo.SLOW_IMPORTS)


def main(argv: list[str] | None = None) -> None:
    run_command("pipeline", command, argv)


if __name__ == "__main__":
    main()
