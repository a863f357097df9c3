"""The released home of `cli.jobs_command`."""

from prefect_training.cli.jobs_command import *  # noqa: F403
