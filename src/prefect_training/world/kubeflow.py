"""The world of Kubeflow's pods, each of which runs its command once."""

from __future__ import annotations

from prefect_training.world.model import LOOPBACK, World, WorldError, host_name
from prefect_training.world.variables import Variables

DEFAULT_PORT = "23456"


def pod_world(env: Variables) -> World | None:
    """One rank in each pod, from the variables that are meant for a torchrun there."""
    if not env.get("PET_NNODES") or (env.get("PET_NNODES"), env.get("PET_MASTER_ADDR")) == ("1", LOOPBACK):
        return None  # The second is what `launch --once` tells a lone process.
    if env.get("RANK") and (env.get("LOCAL_RANK") or env.get("RANK") != env.get("PET_NODE_RANK")):
        return None  # Something in the pod has started ranks.
    fewest, _, most = env.get("PET_NNODES").partition(":")
    if most not in ("", fewest) or (fewest != "1" and not env.get("PET_NODE_RANK")):
        raise WorldError(
            f"PET_NNODES is {env.get('PET_NNODES')!r}, but no PET_NODE_RANK gives this pod a fixed place. "
            "Start the script of an elastic job with torchrun, or unset PET_NNODES."
        )
    nodes = Variables({"PET_NNODES": fewest}).number("PET_NNODES", least=1)
    node = env.index("PET_NODE_RANK", nodes, "PET_NNODES") if env.get("PET_NODE_RANK") else 0
    world = World(node, nodes, node_rank=node, nodes=nodes, launcher="kubeflow")
    if env.get("PET_MASTER_PORT"):
        world = world._replace(master_port=env.port("PET_MASTER_PORT"))
    if nodes == 1:
        return world._replace(hosts=(host_name(),))
    return world._replace(
        master_addr=env.get(env.require("MASTER_ADDR", "PET_MASTER_ADDR", because="PET_NNODES"))
    )


def is_master_pod(env: Variables) -> bool:
    """Older operators tell it MASTER_ADDR=localhost, like ranks that someone started on one machine."""
    if (env.get("RANK"), env.get("MASTER_ADDR")) != ("0", "localhost"):
        return False
    by_operator = env.get("KUBERNETES_SERVICE_HOST") or env.get("PYTHONUNBUFFERED") == "0"
    is_named = (env.get("HOSTNAME") or host_name()).endswith("-master-0")
    return is_named or bool(by_operator and env.get("MASTER_PORT") == DEFAULT_PORT)
