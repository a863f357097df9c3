"""The released home of `cli.command_line`."""

from prefect_training.cli.command_line import *  # noqa: F403
