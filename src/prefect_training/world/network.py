"""Turns what the launcher said into an address and interface that can be used."""

import os
import sys

from prefect_training.world.model import LOOPBACK, World


def reachable(world: World) -> World:
    """The same world, with a Slurm node's name replaced by its address where it is no host name."""
    if os.environ.get("MASTER_ADDR") or world.master_addr == LOOPBACK:
        return world
    if world.nodes == 1:
        return world._replace(master_addr=LOOPBACK)
    if world.sagemaker or not os.environ.get("SLURMD_NODENAME"):
        return world
    from prefect_training.world.slurm import node_address

    return world._replace(master_addr=node_address(world.master_addr))


def interface_variables(world: World) -> dict[str, str]:
    """Left alone, gloo and nccl may pick an interface on which SageMaker's hosts cannot see each other."""
    interface = os.environ.get("SM_NETWORK_INTERFACE_NAME")
    if not (interface and world.sagemaker and world.nodes > 1):
        return {}
    return {name: os.environ.get(name) or interface for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}


def reserve_port() -> int:
    """A port that the kernel gives to nobody else while this process lives, though torch may listen on it.

    Merely finding a free one is not enough: torch takes seconds to load, and a busy machine reuses it.
    """
    import _socket  # The module around it would add a sixth to a lone rank's start-up.

    holder = _socket.socket()
    holder.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
    # BSD lets two sockets share a port only if their addresses differ.
    holder.bind(("" if sys.platform == "linux" else LOOPBACK, 0))
    port = int(holder.getsockname()[1])
    os.set_inheritable(holder.detach(), True)  # This process may yet become another program.
    return port


def rendezvous_advice(world: World) -> str:
    return (
        "Check that every rank started and none failed early (see the other nodes' logs), that "
        f"{world.master_addr} is the first node's address as all nodes see it, and that port "
        f"{world.master_port} is neither firewalled nor in use. MASTER_ADDR and MASTER_PORT choose others."
    )
