from typing import Annotated

from prefect import flow

from prefect_training.blocks.choice import ComputeChoice
from prefect_training.cli.command_line import run_command
from prefect_training.cli.flow_command import flow_command
from prefect_training.flows.common import DryRun, Key
from prefect_training.jobs.forms import form_field

Depth = Annotated[int | None, form_field(title="Depth", description="In layers.")]


@flow
def sample(
    depth: Depth = None,
    wide: bool = True,
    compute: ComputeChoice = None,
    key: Key = None,
    dry_run: DryRun = False,
):
    """Says what it was given."""
    print(depth, wide, type(compute).__name__)


def test_a_flows_parameter_is_a_flag_with_its_form_field_as_help(capsys):
    run_command("sample", flow_command(sample), ["--depth", "3", "--no-wide", "--dry-run"])
    assert capsys.readouterr().out == "3 False LocalMachine\n"
    run_command("sample", flow_command(sample), ["--help"])
    assert "Depth. In layers." in capsys.readouterr().out
