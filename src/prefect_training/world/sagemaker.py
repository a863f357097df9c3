"""The world of a SageMaker training job, as AWS's training toolkit describes it."""

from __future__ import annotations

import json
from typing import Any

from prefect_training.world.model import World
from prefect_training.world.variables import Variables

MASTER_PORT = 7777


def host_world(env: Variables) -> World:
    """One rank on each host. A host outside the instance groups that train together is on its own."""
    training = _decoded(env, "SM_TRAINING_ENV", dict)
    flags = training.get("additional_framework_parameters") or _decoded(env, "SM_FRAMEWORK_PARAMS", dict)
    if not isinstance(flags, dict):
        raise env.error("SM_TRAINING_ENV", "its additional_framework_parameters must be a JSON object")

    source = (
        "SM_TRAINING_ENV" if training.get("hosts") else env.require("SM_HOSTS", because="SM_TRAINING_ENV")
    )
    everyone = training.get("hosts") or _decoded(env, source, list)
    hosts = training.get("distribution_hosts") or everyone
    for names in (everyone, hosts):
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise env.error(source, "the hosts must be a JSON list of names")
    current = training.get("current_host") or env.get(env.require("SM_CURRENT_HOST", because=source))
    if current not in everyone:
        raise env.error(source, f"its hosts leave out this one (SM_CURRENT_HOST), {current!r}")

    smddp = str(flags.get("sagemaker_distributed_dataparallel_enabled")).lower() == "true"
    if current not in hosts:
        hosts, smddp = [current], False
    return World(
        rank=hosts.index(current),
        size=len(hosts),
        node_rank=hosts.index(current),
        nodes=len(hosts),
        hosts=tuple(hosts),
        master_addr=hosts[0],
        master_port=MASTER_PORT,
        launcher="sagemaker",
        sagemaker=True,
        smddp=smddp,
    )


def _decoded(env: Variables, name: str, kind: type) -> Any:
    try:
        value = json.loads(env.get(name)) if env.get(name) else kind()
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise env.error(name, f"it must be a JSON {'object' if kind is dict else 'list'}")
    return value
