"""Decides which launcher started this process. Where launchers are nested, the innermost wins.

Slurm's and SageMaker's modules are imported only if needed, so that a lone process starts at once.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress

from prefect_training.world import kubeflow, mpi
from prefect_training.world.model import (
    DEEPSPEED_LAYOUT,
    LAUNCHER_VARIABLE,
    LOOPBACK,
    OWN_LAUNCHER,
    TORCH_LAYOUT,
    World,
    WorldError,
    host_name,
)
from prefect_training.world.variables import Variables

# Set on the jobs of LocalMachine, which may itself be running in a Slurm or SageMaker job.
LOCAL_VARIABLE = "PREFECT_TRAINING_LOCAL"
# Set where SageMaker's variables are only imitated.
SCRIPT_MODE_VARIABLE = "PREFECT_TRAINING_SCRIPT_MODE"


def detect(env: Mapping[str, str] | None = None) -> World:
    """Read this process's place in its job from `env`, by default the process's environment.

    Raises WorldError, naming the variable, if one is missing, malformed or at odds with another.

    >>> detect({"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}).rank
    3
    """
    variables = Variables(os.environ if env is None else env)
    sagemaker = _sagemaker(variables)
    if variables.get("RANK"):
        world = _pod(variables) or _from_torch_variables(variables, sagemaker)
    else:
        started = _mpi(variables, sagemaker) or _slurm(variables) or sagemaker or _pod(variables)
        world = started or World(hosts=(host_name(),))
    # SageMaker and Kubeflow count the ranks that they expect, not those that they have started.
    counts_ranks = variables.get("WORLD_SIZE") and not sagemaker and world.launcher != "kubeflow"
    if counts_ranks and variables.number("WORLD_SIZE", 1) != world.size:
        if world.launcher == "single":
            variables.require("RANK", because="WORLD_SIZE")
        raise variables.error("WORLD_SIZE", f"{world.launcher} started {world.size} ranks")

    if variables.get("MASTER_PORT"):
        world = world._replace(master_port=variables.port("MASTER_PORT"))
    return world._replace(
        master_addr=variables.get("MASTER_ADDR") or world.master_addr,
        sagemaker=bool(sagemaker),
        smddp=bool(sagemaker and sagemaker.smddp),
    )


def under_torchrun(env: Variables) -> bool:
    return env.get("TORCHELASTIC_RUN_ID") not in ("", OWN_LAUNCHER)


def _sagemaker(env: Variables) -> World | None:
    if not env.first("SM_TRAINING_ENV", "SM_HOSTS") or env.first(SCRIPT_MODE_VARIABLE, LOCAL_VARIABLE):
        return None
    from prefect_training.world.sagemaker import host_world

    return host_world(env)


def _slurm(env: Variables) -> World | None:
    if not env.get("SLURM_PROCID") or env.get(LOCAL_VARIABLE):
        return None
    from prefect_training.world.slurm import in_step, step_world

    return step_world(env) if in_step(env) else None


def _pod(env: Variables) -> World | None:
    return None if env.get(LOCAL_VARIABLE) else kubeflow.pod_world(env)


def _mpi(env: Variables, sagemaker: World | None) -> World | None:
    if not (names := mpi.spoken(env)):
        return None
    from prefect_training.world.slurm import allocation, in_step

    # srun speaks PMI, PMIx and PALS itself, and its own variables say more.
    may_be_srun = names.launcher in ("pals", "pmix") or not env.first(*names.local_rank)
    if may_be_srun and env.get(names.rank) == env.get("SLURM_PROCID") and in_step(env):
        return None
    return mpi.mpi_world(env, sagemaker or (None if env.get(LOCAL_VARIABLE) else allocation(env)), names)


def _from_torch_variables(env: Variables, sagemaker: World | None) -> World:
    """torchrun sets every variable. Where fewer are set, the outer job gives the rest."""
    size = env.number(env.require("WORLD_SIZE", because="RANK"), least=1)
    rank = env.index("RANK", size, "WORLD_SIZE")
    has_layout = env.first("SLURM_STEP_NODELIST", "SLURM_TASKS_PER_NODE")
    outer = (_slurm(env) if has_layout else None) or sagemaker

    is_one_machine = _is_this_host(env.get("MASTER_ADDR")) and not kubeflow.is_master_pod(env)
    is_deepspeed = all(map(env.get, DEEPSPEED_LAYOUT)) and not under_torchrun(env)
    ranks_here, node_number, node_count = DEEPSPEED_LAYOUT if is_deepspeed else TORCH_LAYOUT
    if not env.get(ranks_here):
        with suppress(WorldError):  # A wrapper may have copied RANK from mpirun.
            if (copied := _mpi(env, sagemaker)) and (copied.rank, copied.size) == (rank, size):
                return copied

    if env.get(ranks_here):
        local_size = env.part(ranks_here, size, "WORLD_SIZE")
        local_rank = env.index(env.require("LOCAL_RANK", because=ranks_here), local_size, ranks_here)
    elif outer and (outer.rank, outer.size) == (rank, size):
        return outer
    elif outer and outer.local_size > 1:
        raise env.error("RANK", f"srun started this process as rank {outer.rank} of {outer.size}")
    elif env.get("LOCAL_RANK"):
        local_rank = env.index("LOCAL_RANK", size, "WORLD_SIZE")
        if outer and size % outer.nodes == 0:
            local_size = size // outer.nodes
        elif local_rank == rank and is_one_machine:
            local_size = size
        elif local_rank == 0 and not outer:
            local_size = 1
        else:
            local_size = env.number(env.require("LOCAL_WORLD_SIZE", because="LOCAL_RANK"))
    elif (outer and outer.nodes == 1) or is_one_machine:
        local_rank, local_size = rank, size
    else:
        local_rank, local_size = 0, 1

    nodes = -(-size // local_size)
    if env.get(node_count):
        nodes = env.part(node_count, size, "WORLD_SIZE")
        if nodes - 1 > size - local_size or (nodes == 1 and local_size < size):
            raise env.error(node_count, f"WORLD_SIZE is {size} with {local_size} ranks on this node")
    node_rank = min(rank // local_size, nodes - 1)
    if env.get(node_number):
        node_rank = env.index(node_number, nodes, env.first(node_count) or "WORLD_SIZE")

    hosts: tuple[str, ...] = ()
    if nodes == 1:
        hosts = (outer.host if outer else host_name(),)
    elif outer and (outer.nodes, outer.node_rank) == (nodes, node_rank):
        hosts = outer.hosts
    if nodes > 1 and not outer:
        env.require("MASTER_ADDR", because="RANK")
    named = "deepspeed" if is_deepspeed else not under_torchrun(env) and env.get(LAUNCHER_VARIABLE)
    return World(
        *(rank, size, local_rank, local_size, node_rank, nodes, hosts),
        master_addr=outer.master_addr if outer and nodes > 1 else LOOPBACK,
        master_port=(outer or World()).master_port,
        launcher=named or "torchrun",
    )


def _is_this_host(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")
