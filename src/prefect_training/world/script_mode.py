"""The variables of SageMaker's script mode that depend on the node, for jobs that run elsewhere."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from prefect_training.world.detection import LOCAL_VARIABLE, SCRIPT_MODE_VARIABLE
from prefect_training.world.model import World


def count_cpus(env: Mapping[str, str]) -> int:
    for name in ("SM_NUM_CPUS", *(() if env.get(LOCAL_VARIABLE) else ("SLURM_CPUS_ON_NODE",))):
        if env.get(name, "").isdecimal():
            return int(env[name])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_gpus(env: Mapping[str, str]) -> int:
    """Counted without CUDA, which takes seconds to start."""
    if env.get("SM_NUM_GPUS", "").isdecimal():
        return int(env["SM_NUM_GPUS"])
    if "CUDA_VISIBLE_DEVICES" in env:
        names = (name.strip() for name in env["CUDA_VISIBLE_DEVICES"].split(","))
        return len(list(takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names)))
    devices = os.listdir("/dev") if sees_all_devices(env) else []
    return sum(name.startswith("nvidia") and name[6:].isdecimal() for name in devices)


def sees_all_devices(env: Mapping[str, str]) -> bool:
    """Slurm names the GPUs that it grants; the node's others are not ours."""
    return bool(env.get(LOCAL_VARIABLE) or not env.get("SLURM_JOB_ID"))


def node_variables(node: World, entry: str, env: Mapping[str, str]) -> dict[str, str]:
    hosts = list(node.hosts) or [f"algo-{number + 1}" for number in range(node.nodes)]
    current = hosts[node.node_rank]
    channels = {
        name: env.get(f"SM_CHANNEL_{name.upper()}") for name in json.loads(env.get("SM_CHANNELS") or "[]")
    }
    interface = env.get("NCCL_SOCKET_IFNAME") or env.get("GLOO_SOCKET_IFNAME") or ""
    facts: dict[str, Any] = {
        "hosts": hosts,
        "current_host": current,
        "current_instance_type": "local",
        "num_cpus": count_cpus(env),
        "num_gpus": count_gpus(env),
        "num_neurons": 0,
        "log_level": 20,
        "network_interface_name": interface,
        "resource_config": {"current_host": current, "hosts": hosts, "network_interface_name": interface},
        "input_data_config": {name: {"TrainingInputMode": "File"} for name in channels},
        "user_entry_point": entry,
        "module_name": entry.partition(":")[0].removesuffix(".py"),
        "module_dir": os.getcwd(),
    }
    training = {
        **facts,
        "additional_framework_parameters": {},
        "channel_input_dirs": channels,
        "distribution_hosts": hosts,
        "hyperparameters": json.loads(env.get("SM_HPS") or "{}"),
        "is_master": node.node_rank == 0,
        "job_name": env.get("TRAINING_JOB_NAME") or env.get("SLURM_JOB_NAME"),
        "master_hostname": hosts[0],
        **{name: env.get(f"SM_{name.upper()}") for name in ("model_dir", "output_dir", "output_data_dir")},
    }
    values = {**facts, "framework_params": {}, "training_env": training}
    variables = {f"SM_{name.upper()}": _encoded(value) for name, value in values.items()}
    return {**variables, SCRIPT_MODE_VARIABLE: "1"}


def _encoded(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))
