"""What is known of a job's ranks."""

import os
from typing import NamedTuple

from prefect_training.errors import InvalidInput, TrainingError

LOOPBACK = "127.0.0.1"
LAUNCHER_VARIABLE = "PREFECT_TRAINING_LAUNCHER"
OWN_LAUNCHER = "prefect-training"
# The number of ranks on this node, the node's own number and the number of nodes, in two launchers' words.
TORCH_LAYOUT = ("LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
DEEPSPEED_LAYOUT = ("LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")


class WorldError(InvalidInput):
    """A launcher's variable is missing, malformed or at odds with another."""


class RendezvousError(TrainingError):
    """The ranks did not find each other."""


class World(NamedTuple):
    """One process's place in a job. The defaults describe a process on its own."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0
    nodes: int = 1
    hosts: tuple[str, ...] = ()
    """The nodes' names; empty where the launcher does not tell them."""
    master_addr: str = LOOPBACK
    master_port: int = 29500
    launcher: str = "single"
    """Such as torchrun, slurm, sagemaker, openmpi, prefect-training or single."""
    sagemaker: bool = False
    smddp: bool = False
    """Whether SageMaker's data-parallel library is on."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def host(self) -> str:
        return self.hosts[self.node_rank] if self.hosts else host_name()

    def variables(self) -> dict[str, str]:
        """The environment that torch's `env://`, and libraries built on it, read."""
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "GROUP_RANK": self.node_rank,
            "NODE_RANK": self.node_rank,
            "GROUP_WORLD_SIZE": self.nodes,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            LAUNCHER_VARIABLE: self.launcher,
        }
        return {name: str(value) for name, value in values.items()}


def host_name() -> str:
    return os.uname().nodename


def port_for(number: int) -> int:
    """Neighbouring numbers get different ports, all below those that the kernel gives to outgoing sockets."""
    return 15000 + number % 14000
