"""The world of a Slurm step."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from prefect_training.world.hostlist import expand_counts, expand_hosts
from prefect_training.world.model import World, host_name, port_for
from prefect_training.world.variables import Variables

T = TypeVar("T")

JOB_HOSTS = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")
STEP_ID = ("SLURM_STEP_ID", "SLURM_STEPID")
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The batch script, salloc's shell and the like.


def in_step(env: Variables) -> bool:
    """Whether srun started this process. A batch script runs once, though it has a task's variables too."""
    if not env.get("SLURM_PROCID"):
        return False
    if step := env.first(*STEP_ID):
        return not env.get(step).startswith("-") and env.number(step) < FIRST_SPECIAL_STEP
    return env.get("SLURM_PROCID") != "0" or not env.get("SLURM_TASK_PID")


def step_world(env: Variables) -> World:
    groups = _group_suffixes(env)
    if groups and not env.get("SLURM_STEP_NODELIST"):
        layouts = [_layout(env, suffix) for suffix in groups]
    else:
        layouts = [_layout(env, "")]
    tasks: dict[str, int] = {}
    for layout, _, _ in layouts:
        for host, count in layout:
            tasks[host] = tasks.get(host, 0) + count
    _, hosts_source, tasks_source = layouts[-1]
    # A heterogeneous step lists its nodes by name but numbers its ranks by group.
    grouped = [host for suffix in groups for host in _hosts(env, suffix)[0] if host in tasks]
    hosts = tuple(dict.fromkeys([*grouped, *tasks]))

    if env.get("SLURMD_NODENAME") in hosts:
        node_rank = hosts.index(env.get("SLURMD_NODENAME"))
    else:
        node_rank = _index(env, "SLURM_NODEID", len(hosts), hosts_source)
    size, local_size = sum(tasks.values()), tasks[hosts[node_rank]]
    return World(
        rank=env.index("SLURM_PROCID", size, tasks_source),
        size=size,
        local_rank=_index(env, "SLURM_LOCALID", local_size, tasks_source),
        local_size=local_size,
        node_rank=node_rank,
        nodes=len(hosts),
        hosts=hosts,
        master_addr=hosts[0],
        master_port=_port(env),
        launcher="slurm",
    )


def allocation(env: Variables) -> World | None:
    """The job's nodes, for a launcher such as mpirun that starts its ranks without one srun of its own."""
    if not env.first(*JOB_HOSTS):
        return None
    hosts = tuple(_parsed(env, env.require(*JOB_HOSTS, because="SLURM_JOB_ID"), expand_hosts))
    return World(nodes=len(hosts), hosts=hosts, master_addr=hosts[0], master_port=_port(env, with_step=False))


def node_address(node: str) -> str:
    """An address for a Slurm node, whose name need not be a host name."""
    import re
    import socket
    import subprocess
    from contextlib import suppress

    if os.environ.get("SLURMD_NODENAME", "").partition(".")[0] == host_name().partition(".")[0]:
        with suppress(OSError):
            socket.getaddrinfo(node, None)
            return node
    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=60)
        if found := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return found[1]
    return node


def _group_suffixes(env: Variables) -> list[str]:
    for word in ("HET", "PACK"):
        if env.get(name := f"SLURM_{word}_SIZE"):
            count = env.number(name, least=1)
            env.require(*(f"{hosts}_{word}_GROUP_{count - 1}" for hosts in JOB_HOSTS), because=name)
            return [f"_{word}_GROUP_{group}" for group in range(count)]
    return []


def _hosts(env: Variables, suffix: str) -> tuple[list[str], str]:
    names = [name + suffix for name in JOB_HOSTS] if suffix else ["SLURM_STEP_NODELIST", *JOB_HOSTS]
    source = env.require(*names, because="SLURM_PROCID")
    return _parsed(env, source, expand_hosts), source


def _layout(env: Variables, suffix: str) -> tuple[list[tuple[str, int]], str, str]:
    """Each node with its number of tasks, then the variables that gave the nodes and the numbers."""
    hosts, hosts_source = _hosts(env, suffix)
    per_node = (f"SLURM_STEP_TASKS_PER_NODE{suffix}", f"SLURM_TASKS_PER_NODE{suffix}")
    total = env.first(*(name + suffix for name in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")))
    if source := env.first(*per_node):
        counts = _parsed(env, source, expand_counts)
        if len(counts) != len(hosts):
            raise env.error(source, f"{hosts_source} names {len(hosts)} nodes")
        if total and env.number(total, least=1) != sum(counts):
            raise env.error(total, f"{source} adds up to {sum(counts)}")
    elif total and len(hosts) == 1:
        source, counts = total, [env.number(total, least=1)]
    elif (total and env.number(total, least=1) == len(hosts)) or (suffix and not total):
        source, counts = total or hosts_source, [1] * len(hosts)
    else:
        env.require(*per_node, because="SLURM_PROCID")
    return list(zip(hosts, counts)), hosts_source, source or hosts_source


def _index(env: Variables, name: str, count: int, source: str) -> int:
    if count == 1 and not env.get(name):
        return 0
    return env.index(env.require(name, because="SLURM_PROCID"), count, source)


def _port(env: Variables, with_step: bool = True) -> int:
    """Each array element has a job id of its own, and a heterogeneous job goes by its leader's."""
    names = ("SLURM_JOB_ID_HET_GROUP_0", "SLURM_JOB_ID_PACK_GROUP_0", "SLURM_JOB_ID", "SLURM_JOBID")
    job = env.first(*names) or env.require("SLURM_JOB_ID", because=env.first("SLURM_PROCID") or JOB_HOSTS[0])
    step = env.first(*STEP_ID) if with_step else None
    return port_for(env.number(job) + 1009 * (env.number(step) if step else 0))


def _parsed(env: Variables, name: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(env.get(name))
    except ValueError as error:
        raise env.error(name, str(error)) from None
