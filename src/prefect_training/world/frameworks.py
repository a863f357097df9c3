"""The variables, beyond torch's own, by which training frameworks learn who starts their ranks."""

from __future__ import annotations

import os
from collections.abc import MutableMapping

from prefect_training.world.model import DEEPSPEED_LAYOUT, OWN_LAUNCHER, World
from prefect_training.world.script_mode import count_gpus, sees_all_devices

_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_DEVICE_LISTS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "HABANA_VISIBLE_MODULES")
_DEVICE_FILES = ("kfd", "neuron0", "accel", "accel0", "davinci0")


def join_our_ranks(env: MutableMapping[str, str]) -> None:
    """For a world of several ranks."""
    # With this, Lightning believes RANK and WORLD_SIZE rather than Slurm, which counts only the launchers.
    env["TORCHELASTIC_RUN_ID"] = OWN_LAUNCHER
    for name in DEEPSPEED_LAYOUT:  # They would describe the launchers.
        env.pop(name, None)
    # Accelerate asks MPI first whether it is alone, and on CPUs joins nobody unless told to.
    for name in _MPI_SIZES:
        if env.get(name) == "1":
            del env[name]
    if not _has_accelerator(env):
        env.setdefault("ACCELERATE_USE_CPU", "true")


def start_own_ranks(node: World, env: MutableMapping[str, str]) -> None:
    """For the one process of a node. Lightning starts no ranks if it finds a rank's or a task's variables."""
    for name in (*node.variables(), "TORCHELASTIC_RUN_ID", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"):
        env.pop(name, None)
    address = {"MASTER_ADDR": node.master_addr, "MASTER_PORT": node.master_port}
    torchrun_options = {"NNODES": node.nodes, "NODE_RANK": node.node_rank, **address}
    env.update({name: str(value) for name, value in address.items()})
    env.update({f"PET_{name}": str(value) for name, value in torchrun_options.items()})


def _has_accelerator(env: MutableMapping[str, str]) -> bool:
    return (
        count_gpus(env) > 0
        or env.get("SM_NUM_NEURONS", "") not in ("", "0")
        or any(env.get(name, "") not in ("", "-1") for name in _DEVICE_LISTS)
        or (sees_all_devices(env) and any(os.path.exists(f"/dev/{name}") for name in _DEVICE_FILES))
    )
