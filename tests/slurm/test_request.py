"""From descriptions, scripts and cluster files to sbatch's options."""

import shlex
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_training import InvalidInput, Job, Resources, Training
from prefect_training.blocks import SlurmCluster
from prefect_training.slurm.directives import script_options
from prefect_training.slurm.request import request_for

CLUSTER_FILE = """
cpu-partition: cpu, short
single-gpu-partition: [gpu1, gpu2]
multi-gpu-partition: big
cpu-account: 1234
gpu-account: lab-gpu
time-limit: 11:00:00
training-time-limit: 1-12:00:00
jobname: for another tool
"""


def options(program, **fields):
    return request_for(program, program.resources, SlurmCluster(work_dir="/w", **fields), "/here").options


def job(**resources):
    return Job(name="n", command=["true"], resources=Resources(**resources))


def test_nothing_is_asked_for_that_nobody_set():
    assert options(job()) == {}
    assert options(job(gpus=0)) == {}


def test_every_resource_has_its_option():
    asked = job(
        nodes=2, tasks=4, cpus=8, gpus=2, gpu_type="a100", memory="1.5g", time_limit="25h", partition="a, b",
        account="lab", qos="high", constraint="ib&ssd", exclude_nodes=["n1", "n2"], after=[7, "8_1"],
        options={"--mail_type": "END", "exclusive": True, "requeue": False},
    )  # fmt: skip
    assert options(asked, options={"requeue": True, "mem-per-cpu": "1G"}) == {
        "nodes": "2", "ntasks": "4", "cpus-per-task": "4", "gpus-per-node": "a100:2", "mem": "1536M",
        "time": "25:00:00", "partition": "a,b", "account": "lab", "qos": "high", "constraint": "ib&ssd",
        "exclude": "n1,n2", "dependency": "afterok:7:8_1", "kill-on-invalid-dep": "yes", "mail-type": "END",
        "exclusive": True,
    }  # fmt: skip


@pytest.mark.parametrize("text", [CLUSTER_FILE, "\ufeff" + CLUSTER_FILE.replace("\n", "\r\n")])
def test_a_cluster_file(tmp_path, text):
    (tmp_path / "cluster.yaml").write_bytes(text.encode())
    block = SlurmCluster.from_yaml(tmp_path / "cluster.yaml", work_dir="/w")
    assert block.time_limit == timedelta(hours=11)

    def routed(program):
        chosen = request_for(program, program.resources, block, "").options
        return chosen["partition"], chosen["account"], chosen["time"]

    assert routed(job()) == ("cpu,short", "1234", "11:00:00")
    assert routed(job(gpus=1)) == ("gpu1,gpu2", "lab-gpu", "11:00:00")
    assert routed(job(options={"gres": "gpu:v100:2"})) == ("big", "lab-gpu", "11:00:00")
    assert routed(Training(script="x.py", resources=Resources(gpus=4))) == ("big", "lab-gpu", "36:00:00")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cpu-partiton: a", "did you mean 'cpu_partition'"),
        ("time-limit: 60", "time_limit: 60 is not a duration with a unit"),
        ("poll-interval: 0.1s", "not be asked more often than once a second"),
        ("host: -oProxyCommand=x", "only user@host"),
    ],
)
def test_mistakes_in_a_cluster_file(tmp_path, line, message):
    (tmp_path / "cluster.yaml").write_text(line)
    with pytest.raises(InvalidInput, match=message):
        SlurmCluster.from_yaml(tmp_path / "cluster.yaml", work_dir="/w")


def test_a_training_is_warned_but_not_in_the_first_three_quarters_of_its_time():
    training = Training(script="x.py")
    assert options(training, time_limit="10h")["signal"] == "B:USR1@300"
    assert options(training, time_limit="4m")["signal"] == "B:USR1@60"


def test_the_forms_of_a_directive():
    script = "#!/bin/sh\n\n#SBATCH -N2 -Hs --part gpu # why\n##SBATCH -t 1\n#SBATCH -Jx --comment='a #b'\n"
    assert script_options(script, "") == [
        {"nodes": "2", "hold": True, "oversubscribe": True, "partition": "gpu", "comment": "a #b"}
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--array=1-3", "run_jobs"),
        ("--comment='open", "No closing quotation"),
        ("time=5", "not an sbatch option"),
    ],
)
def test_a_directive_that_cannot_work_is_named_by_its_line(line, message):
    with pytest.raises(InvalidInput, match=f"job.sh, line 2: .*{message}"):
        script_options(f"#!/bin/sh\n#SBATCH {line}\n", "job.sh")


@given(st.text(st.characters(exclude_characters="\n\0", codec="utf-8")))
def test_a_quoted_value_is_read_back(value):
    assert script_options(f"#SBATCH --comment={shlex.quote(value)}", "") == [{"comment": value}]


def test_an_empty_script_is_refused(tmp_path):
    (tmp_path / "job.sh").write_text("\n")
    with pytest.raises(InvalidInput, match=r"job\.sh is empty"):
        options(Job(name="n", script=tmp_path / "job.sh"))


def test_every_field_of_the_block_is_explained():
    assert all(field.title and field.description for field in SlurmCluster.model_fields.values())
    assert SlurmCluster.model_json_schema()["required"] == ["work_dir"]
