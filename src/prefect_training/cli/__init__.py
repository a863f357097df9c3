"""The `prefect-training` command. It imports only the subcommand asked for, so light ones start at once."""

import os
import sys
from importlib import import_module
from itertools import pairwise, takewhile

from prefect_training.errors import InvalidInput, explained_exit

# Each module has `main(argv: list[str]) -> None`.
COMMANDS = {
    "hpo": ("flows.hpo", "Tune a training script and fetch the best model."),
    "train": ("flows.train", "Train one model, on one node or many."),
    "job": ("flows.job", "Run a command or a batch script once."),
    "coco": ("flows.coco", "Unpack and check a COCO data set on the compute."),
    "benchmark": ("flows.benchmark", "Measure the cluster, plot it and name the slow links."),
    "pipeline": ("flows.pipeline", "Check the cluster, prepare COCO, tune, train and report."),
    "unarchive": ("archive.command", "Unpack archives, all or nothing."),
    "check-coco": ("coco.command", "Say what is wrong with a COCO data set."),
    "plot": ("benchmarks.command", "Plot existing benchmark results."),
    "searches": ("cli.searches_command", "List searches; watch, attach to, cancel, clean or export one."),
    "jobs": ("cli.jobs_command", "List jobs, read their logs or cancel them."),
    "doctor": ("cli.doctor_command", "Check the place where a block runs jobs, and say what to set."),
    "block": ("deployments.block", "Save a Slurm, SageMaker or local block."),
    "deploy": ("deployments.deploy", "Deploy every flow to a work pool, with the automations."),
    "serve": ("deployments.serve", "Serve every flow from one process, with a server and UI if needed."),
}


def usage() -> str:
    rows = "\n".join(f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items())
    return f"Usage: prefect-training COMMAND [--help]\n\n{rows}"


def check_config(arguments: list[str]) -> None:
    """Importing a flow takes seconds, and nobody should wait for that to hear of a broken file."""
    for word, following in pairwise([*takewhile(lambda word: word != "--", arguments), ""]):
        flag, _, path = word.partition("=")
        if flag == "--config" and os.path.isfile(path := path or following):
            import_module("prefect_training.jobs.config").read_yaml(path)


def main(argv: list[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with explained_exit():
        if name in ("-h", "--help"):
            print(usage())
        elif name == "--version":
            print(import_module("importlib.metadata").version("prefect-training"))
        elif name in COMMANDS:
            if COMMANDS[name][0].startswith("flows."):
                check_config(arguments)
            import_module(f"prefect_training.{COMMANDS[name][0]}").main(arguments)
        else:
            raise InvalidInput(f"There is no command {name!r}.\n{usage()}")
