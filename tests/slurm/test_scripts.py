"""Users' own batch scripts, routing and containers, on the real cluster."""

import json
import os
import sys

import pytest

from prefect_training import Job, JobFailed, Ranks, Resources, Training
from tests.slurm.helpers import backend_in, log_of, shown
from tests.support.contract import execution, run
from tests.support.processes import eventually

pytestmark = pytest.mark.xdist_group("slurm")

SCRIPT = """#!/bin/bash
#SBATCH -J mine --time 7   # minutes
#SBATCH -p gpu-multi -c2
#SBATCH --mem-per-cpu=10M --comment="two words"
#SBATCH --gres=gpu:1
echo "in $SLURM_SUBMIT_DIR"
#SBATCH --nodes=3
"""


def script_job(folder, text, **fields):
    (folder / "job.sh").write_bytes(text.encode())
    return Job(name="scripted", script="job.sh", base_dir=folder, **fields)


@pytest.mark.parametrize("text", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n")], ids=["clean", "windows"])
def test_a_scripts_own_lines_outrank_the_block(slurm, tmp_path, text):
    backend = backend_in(tmp_path, partition="cpu", time_limit="1h", gpu_account="gpu-acct")
    (result,) = run(backend, script_job(tmp_path, text))
    wanted = {"TimeLimit=00:07:00", "Partition=gpu-multi", "CPUs/Task=2", "NumNodes=1", "Account=gpu-acct"}
    assert wanted <= set(shown(slurm, result.job_id).split())
    assert "Comment=two words" in shown(slurm, result.job_id)
    assert log_of(result) == f"in {tmp_path}\n"


def test_the_job_outranks_its_script(slurm, backend, tmp_path):
    resources = Resources(time_limit="90s", memory="50M", gpus=2, cpus=3)
    (result,) = run(backend, script_job(tmp_path, SCRIPT, resources=resources))
    wanted = {"TimeLimit=00:02:00", "MinMemoryNode=50M", "TresPerNode=gres:gpu:2", "CPUs/Task=3"}
    assert wanted <= set(shown(slurm, result.job_id).split())


def test_a_scripts_own_log_files_and_warning_signal_work(slurm, backend, tmp_path):
    text = (
        "#!/bin/bash\n#SBATCH -o out-%j.txt -e err.txt --signal=B:USR2@60\n"
        "trap 'echo warned >&2; exit 0' USR2\necho said; touch ready; sleep 600 >/dev/null 2>&1 & wait\n"
    )
    handle = execution(backend).start(job := script_job(tmp_path, text))
    eventually((tmp_path / "ready").exists)
    slurm.run("scancel", "--batch", "--signal=USR2", handle.job_id)
    assert log_of(run(backend, job)[0]) == "said\nwarned\n"
    assert (tmp_path / f"out-{handle.job_id}.txt").read_text() == "said\n"
    assert (tmp_path / "err.txt").read_text() == "warned\n"


def test_a_log_folder_that_is_missing_is_named_as_a_cause(backend, tmp_path):
    with pytest.raises(JobFailed, match="never started; check that the nodes see work_dir and any --output"):
        run(backend, script_job(tmp_path, "#SBATCH -o absent/out.txt\ntrue\n"))


def test_a_heterogeneous_script(backend, tmp_path):
    text = "#SBATCH -n 1 -w n1\n#SBATCH hetjob\n#SBATCH -n 2 -w n3\necho $SLURM_NTASKS_HET_GROUP_1\n"
    assert log_of(run(backend, script_job(tmp_path, text))[0]) == "2\n"


def test_routing_by_gpus(slurm, tmp_path):
    partitions = {
        "cpu_partition": "cpu",
        "single_gpu_partition": "gpu-single",
        "multi_gpu_partition": "gpu-multi",
    }
    backend = backend_in(tmp_path, cpu_account="cpu-acct", gpu_account="gpu-acct", **partitions)
    command = ["sh", "-c", "echo $SLURM_JOB_PARTITION $SLURM_JOB_ACCOUNT $SLURM_GPUS_ON_NODE"]
    shapes = [Resources(), Resources(gpus=1), Resources(gpus=2), Resources(gpus=1, nodes=2)]
    results = run(backend, *(Job(name="routed", command=command, resources=shape) for shape in shapes))
    assert [log_of(result).strip() for result in results] == [
        "cpu cpu-acct",
        "gpu-single gpu-acct 1",
        "gpu-multi gpu-acct 2",
        "gpu-multi gpu-acct 1",
    ]


def test_set_up_lines_run_first_and_one_that_fails_ends_the_job(slurm, counter, tmp_path):
    job = Job(name="greeted", command=["printenv", "GREETING"])
    assert log_of(run(backend_in(tmp_path, setup=["export GREETING=hello"]), job)[0]) == "hello\n"
    with pytest.raises(JobFailed, match=r"(?s)status 127.*absent-module"):
        run(backend_in(tmp_path, setup=["absent-module load"]), counter.job())
    assert counter.runs() == 0


def test_a_work_folder_with_a_backslash(slurm, tmp_path):
    (result,) = run(backend_in(tmp_path / "a\\b %j"), Job(name="echo", command=["echo", "here"]))
    assert log_of(result) == "here\n"


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("as_ranks", [False, True])
def test_what_a_stand_in_for_singularity_is_asked(slurm, tmp_path, monkeypatch, gpus, as_ranks):
    stand_in = tmp_path / "singularity"
    stand_in.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    stand_in.chmod(0o755)
    (tmp_path / "apptainer").symlink_to(stand_in)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    backend = backend_in(tmp_path, image="my image.sif", binds=["/data:/d:ro"], gpu_binds=["/usr/local/cuda"])
    command = ["python", "-V"]
    what = {"ranks": [Ranks(command=command)]} if as_ranks else {"command": command}
    (result,) = run(backend, Job(name="boxed", base_dir=tmp_path, resources=Resources(gpus=gpus), **what))
    assert json.loads(log_of(result)) == [
        *("exec", "--bind", str(tmp_path), "--pwd", str(tmp_path), *["--nv"] * gpus),
        *("--bind", str(tmp_path / "work"), "--bind", "/data:/d:ro", *["--bind", "/usr/local/cuda"] * gpus),
        *("my image.sif", "python3", "-V"),
    ]


def test_a_training_in_an_image_is_told_the_first_nodes_address(slurm, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit.py").touch()
    (tmp_path / "apptainer").write_text('#!/bin/sh\necho "$MASTER_ADDR"\n')
    (tmp_path / "apptainer").chmod(0o755)
    backend = backend_in(tmp_path, setup=[f"PATH={tmp_path}:$PATH"], image="x.sif")
    (result,) = run(backend, Training(script=tmp_path / "code/fit.py", resources=Resources(nodes=2)))
    assert log_of(result).split() == ["127.0.0.1"] * 2
