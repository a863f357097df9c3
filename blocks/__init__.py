"""Where work runs. Every Prefect worker and flow run imports this package, so back ends load on first use."""

from prefect_training.blocks.aws import SageMaker
from prefect_training.blocks.compute import Compute
from prefect_training.blocks.local import LocalMachine
from prefect_training.blocks.slurm import SlurmCluster

__all__ = ["Compute", "LocalMachine", "SageMaker", "SlurmCluster"]
