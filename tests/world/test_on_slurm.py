import json
import random
import re
import shlex
import sys

import pytest

from prefect_training.world.hostlist import expand_hosts
from tests.support.processes import BIN, eventually
from tests.support.ranks import LAUNCH, PROBE, finish, output_of, places, probed, run, start

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("slurm")]


def batch(folder, options, command):
    script = folder / "job.sh"
    script.write_text(f"#!/bin/sh\n{shlex.join(map(str, command))}\n")
    job = output_of("sbatch", "--parsable", "--output=job.log", *options.split(), script, cwd=folder).strip()
    eventually(lambda: not output_of("squeue", "--noheader", f"--jobs={job}"), timeout=300)
    return (folder / "job.log").read_text()


def random_host_list(chance):
    def span():
        low, width = chance.choice([0, 7, 98, 998]) + chance.randrange(3), chance.randint(1, 4)
        return chance.choice([f"{low:0{width}}", f"{low:0{width}}-{low + chance.randrange(3):0{width}}"])

    def pattern():
        words = [chance.choice(["n", "gpu-a-", "r2x", "elm."]) for _ in range(chance.randrange(4))]
        spans = (",".join(span() for _ in range(chance.randint(1, 2))) for _ in words)
        return "".join(f"{word}[{inner}]" for word, inner in zip(words, spans, strict=True)) or "oak07"

    return ",".join(pattern() for _ in range(chance.randint(1, 3)))


def test_host_lists_agree_with_scontrol(slurm):
    chance = random.Random(5)
    for text in (random_host_list(chance) for _ in range(200)):
        assert expand_hosts(text) == slurm.run("scontrol", "show", "hostnames", text).split(), text


def test_two_nodes_of_two_and_beside_it_an_uneven_job():
    even = start("srun", "--nodelist=n1,n2", "--nodes=2", "--ntasks-per-node=2", *PROBE)
    uneven = start("srun", "--nodelist=n1,n2", "--nodes=2", "--ntasks=3", *PROBE)
    assert places(finish(even)[1]) == [("n1", 0), ("n1", 1), ("n2", 0), ("n2", 1)]
    assert places(finish(uneven)[1]) == [("n1", 0), ("n1", 1), ("n2", 0)]


def test_a_heterogeneous_job_whose_first_group_has_the_later_node(tmp_path):
    log = batch(tmp_path, "-w n3 -n 1 : -w n1 -n 2", ["srun", "--het-group=0,1", *PROBE])
    assert places(log) == [("n3", 0), ("n1", 0), ("n1", 1)]


def test_torchrun_inside_a_one_task_job():
    torchrun = [
        BIN / "torchrun",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    log = output_of("srun", "--ntasks=1", *torchrun, "--nproc-per-node=2", *PROBE[1:])
    assert [report["launcher"] for report in probed(log)] == ["torchrun"] * 2


SHOW = "import json; from prefect_training import world; print(json.dumps(world.detect()._asdict()))"


def test_a_batch_script_is_alone_and_a_step_counts_only_itself(tmp_path):
    show = shlex.join([sys.executable, "-c", SHOW])
    log = batch(tmp_path, "-N 3 --ntasks-per-node=2", ["sh", "-c", f"{show}; srun -N 1 -n 2 -w n2 {show}"])
    worlds = [json.loads(line) for line in log.splitlines() if not line.startswith("srun: ")]
    assert [(w["size"], w["launcher"]) for w in worlds] == [(1, "single"), (2, "slurm"), (2, "slurm")]
    assert worlds[1]["hosts"] == ["n2"]


def test_array_elements_on_one_node_get_ports_of_their_own(tmp_path):
    log = batch(tmp_path, "--array=1-3 -w n1 -n 2 --open-mode=append", ["srun", sys.executable, "-c", SHOW])
    ports = sorted(json.loads(line)["master_port"] for line in log.splitlines())
    assert ports[::2] == ports[1::2] == sorted(set(ports))
    assert len(ports) == 6


DIES = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
print("on", os.environ["SM_CURRENT_HOST"], "of", os.environ["SM_HOSTS"], os.environ["SM_NUM_GPUS"])
dist.barrier()
if dist.get_rank() == 1:
    raise OSError("the disk is on fire")
dist.all_reduce(torch.ones(1))
"""


def test_a_dead_rank_on_the_second_node_of_a_plain_torch_script(tmp_path):
    (tmp_path / "dies.py").write_text(DIES)
    srun = ["srun", "--partition=gpu-multi", "--gres=gpu:1", "--nodes=2", "--ntasks-per-node=1"]
    status, log = run(*srun, *LAUNCH, "--script-mode", "dies.py", cwd=tmp_path)
    assert status == 1
    assert sorted(re.findall("^on .*", log, re.MULTILINE)) == [
        'on n1 of ["n1","n2"] 1',
        'on n2 of ["n1","n2"] 1',
    ]
    last = re.sub("^srun: .*\n", "", log.partition("Rank 1 on n2 failed")[2], flags=re.MULTILINE)
    assert last.endswith("OSError: the disk is on fire\n")
    assert "Connection" not in log
