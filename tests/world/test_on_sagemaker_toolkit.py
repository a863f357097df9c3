"""AWS's own training toolkit sets the variables here. Two loopback addresses play two hosts."""

import json
import os
import sys

import pytest

from prefect_training.world.network import reserve_port
from tests.support.processes import BIN
from tests.support.ranks import finish, probed, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux answers on 127.0.0.2")

TOOLKIT = "from sagemaker_training.cli.train import main; main()"
# The toolkit's plain runner is the one that its PyTorch image swaps for torchrun when the flag is set.
WITH_TORCHRUN = """
from sagemaker_training import entry_point, environment, runner
env = environment.Environment()
entry_point.run(env.module_dir, env.user_entry_point, env.to_cmd_args(), env.to_env_vars(),
                runner_type=runner.TorchDistributedRunnerType)
"""
SCRIPT = """
from prefect_training import world
from prefect_training.world import probe
assert world.detect().sagemaker
probe.main()
"""


def host(base, name, groups, program, env, **flags):
    for folder in ("code", "model", "input/config", "output/data"):
        (base / folder).mkdir(parents=True)
    (base / "code/entry.py").write_text(SCRIPT)
    settings = {"sagemaker_program": "entry.py", "sagemaker_submit_directory": str(base / "code"), **flags}
    resources = {
        "current_host": name,
        "current_group_name": next(group for group, hosts in groups.items() if name in hosts),
        "hosts": sorted(member for hosts in groups.values() for member in hosts),
        "instance_groups": [
            {"instance_group_name": group, "hosts": hosts} for group, hosts in groups.items()
        ],
        "network_interface_name": "lo",
    }
    hyperparameters = {key: json.dumps(value) for key, value in settings.items()}
    files = {"hyperparameters": hyperparameters, "inputdataconfig": {}, "resourceconfig": resources}
    for stem, content in files.items():
        (base / f"input/config/{stem}.json").write_text(json.dumps(content))
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return start(sys.executable, "-c", program, env={"SAGEMAKER_BASE_DIR": str(base), "PATH": path, **env})


def test_all_reduce_across_the_hosts_of_an_instance_group(tmp_path):
    groups = {"loaders": ["127.0.0.3"], "trainers": ["127.0.0.1", "127.0.0.2"]}
    env = {"MASTER_PORT": str(reserve_port())}
    hosts = [
        host(tmp_path / name, name, groups, TOOLKIT, env, sagemaker_distribution_instance_groups=["trainers"])
        for name in groups["trainers"]
    ]
    (first, log), (second, _) = map(finish, hosts)
    assert (first, second) == (0, 0), log
    assert [(r["host"], r["launcher"]) for r in probed(log)] == [
        (name, "sagemaker") for name in groups["trainers"]
    ]


def test_all_reduce_under_the_toolkits_torchrun(tmp_path):
    flags = {"sagemaker_torch_distributed_enabled": True, "sagemaker_mpi_num_of_processes_per_host": 2}
    env = {"PET_MASTER_PORT": str(reserve_port())}
    status, log = finish(host(tmp_path, "localhost", {"all": ["localhost"]}, WITH_TORCHRUN, env, **flags))
    assert status == 0, log
    assert [report["launcher"] for report in probed(log)] == ["torchrun"] * 2
