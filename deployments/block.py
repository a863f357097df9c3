"""`prefect-training block`: saving a compute block in one step."""

import json
import re
from typing import Any

from prefect_training.blocks import Compute, SlurmCluster
from prefect_training.blocks.choice import compute_kinds
from prefect_training.cli.command_line import explained_server_errors, run_command
from prefect_training.cli.temporary_server import temporary_server
from prefect_training.errors import InvalidInput
from prefect_training.jobs.config import read_yaml, validated
from prefect_training.jobs.description import field_name


def command(name: str, /, *fields: str, file: str | None = None, overwrite: bool = False) -> None:
    """Save a block that says where work runs, for --compute and the run forms.

    Args:
        name: slurm-cluster/NAME, sagemaker/NAME or local-machine/NAME.
        fields: The block's fields as FIELD=VALUE. Write a list or a mapping as JSON.
        file: A YAML file of fields; those on the command line override it.
        overwrite: Replace a block that has this name.
    """
    slug, _, short_name = name.strip().lower().partition("/")
    if slug not in compute_kinds() or not re.fullmatch(r"[a-z0-9-]+", short_name):
        forms = ", ".join(f"{slug}/NAME" for slug in compute_kinds())
        raise InvalidInput(f"{name!r} cannot name a block. Write one of {forms}, in letters, digits and -.")
    kind, typed = compute_kinds()[slug], dict(map(_parse_field, fields))
    block: Compute
    if file and kind is SlurmCluster:
        block = SlurmCluster.from_yaml(file, **typed)
    else:
        block = validated(kind, (read_yaml(file) if file else {}) | typed, name)
    try:
        with (
            temporary_server(),
            explained_server_errors("unset PREFECT_API_URL to save the block on this machine"),
        ):
            block.save(short_name, overwrite=overwrite)
    except ValueError as error:
        if "already in use" not in str(error):
            raise
        raise InvalidInput(f"{slug}/{short_name} exists. Replace it with --overwrite.") from None
    print(f"Saved. Use it with --compute {slug}/{short_name}, or pick it in a run's form.")


def _parse_field(field: str) -> tuple[str, Any]:
    name, equals, text = field.partition("=")
    if not equals:
        raise InvalidInput(f"{field!r} has no value. Write FIELD=VALUE, such as work_dir=/scratch/jobs.")
    try:
        value = json.loads(text) if text.startswith(("[", "{")) else text
    except ValueError:
        raise InvalidInput(f"""{name} is not valid JSON. Write it like {name}='["a", "b"]'.""") from None
    return field_name(name), value


def main(argv: list[str] | None = None) -> None:
    run_command("block", command, argv)
