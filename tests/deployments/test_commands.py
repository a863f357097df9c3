import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.settings import temporary_settings

from prefect_training import cli, flows
from prefect_training.blocks import SageMaker, SlurmCluster
from prefect_training.deployments import catalogue
from prefect_training.flows.common import make_output_folder
from tests.deployments.lab import RETRIES, SLURM
from tests.deployments.scene import PATIENCE
from tests.support.processes import BIN, eventually, free_port, running

pytestmark = pytest.mark.xdist_group("deployments")

ROLE = "arn:aws:iam::123456789012:role/training"


@pytest.fixture(scope="module", autouse=True)
def serve_alone(tmp_path_factory):
    """`serve` with no server to go to. It starts while the other tests run."""
    folder, port = tmp_path_factory.mktemp("alone"), free_port()
    env = {**os.environ, "PREFECT_HOME": str(folder)}
    command = [BIN / "prefect-training", "serve", "--port", str(port)]
    with running(command, folder / "log", env=env, cwd=folder) as process:
        yield process, f"http://127.0.0.1:{port}", folder / "log"


def on_the_server(lab):
    volatile = {"status", "last_polled", "updated", "global_concurrency_limit"}
    things = [*lab.client.read_deployments(), *lab.client.read_automations(), *lab.client.read_work_pools()]
    return {thing.id: thing.model_dump(exclude=volatile) for thing in things}


def test_every_flow_is_deployed_and_no_schedule_is_on(lab):
    modules = Path(flows.__file__).parent.glob("*.py")
    names = [module.stem for module in modules if "\n@flow(" in module.read_text()]
    assert len(names) >= 6
    for name in names:
        assert lab.deployment(f"{name}/manual").work_pool_name == "training"
        assert lab.deployment(f"{name}/manual-served").work_pool_name is None
    for name in ("hpo/weekly", "benchmark/nightly", "hpo/weekly-served"):
        assert [schedule.active for schedule in lab.deployment(name).schedules] == [False]
    assert {"local-machine", "sagemaker"} <= {kind.slug for kind in lab.client.read_block_types()}


def test_deploying_again_changes_nothing_and_keeps_edits_until_the_file_changes(
    lab, capsys, tmp_path, monkeypatch
):
    nightly, yearly = lab.deployment("benchmark/nightly"), CronSchedule(cron="0 0 29 2 *")
    lab.client.update_deployment_schedule(nightly.id, nightly.schedules[0].id, active=True, schedule=yearly)
    lab.client.update_deployment(nightly.id, DeploymentUpdate(parameters={"threshold": 0.2}))
    try:
        before = on_the_server(lab)
        lab.command("deploy", "--retries", RETRIES)
        assert on_the_server(lab) == before
        assert {line.split()[0] for line in capsys.readouterr().out.splitlines()[:-2]} == {"unchanged"}

        (tmp_path / "edited.yaml").write_text(catalogue.FILE.read_text().replace("0 1 * * *", "5 0 29 2 *"))
        monkeypatch.setattr(catalogue, "FILE", tmp_path / "edited.yaml")
        lab.command("deploy")
        edited = lab.deployment("benchmark/nightly")
        assert [(one.schedule.cron, one.active) for one in edited.schedules] == [("5 0 29 2 *", True)]
        assert edited.parameters == {"threshold": 0.2}
    finally:
        (schedule,) = lab.deployment("benchmark/nightly").schedules
        lab.client.update_deployment_schedule(nightly.id, schedule.id, active=False)


def test_compute_folder_and_pool_are_set_and_then_kept(lab, tmp_path, monkeypatch):
    only_coco = catalogue.FILE.read_text().partition("\ndeployments:")[0] + (
        "\ndeployments:\n  - {<<: *shared, name: other, entrypoint: prefect_training.flows.coco.coco}\n"
    )
    (tmp_path / "coco.yaml").write_text(only_coco)
    monkeypatch.setattr(catalogue, "FILE", tmp_path / "coco.yaml")
    lab.command("deploy")
    lab.command("deploy", "--pool", "login node", "--compute", SLURM, "--folder", "~/runs")
    lab.command("deploy")
    deployment = lab.deployment("coco/other")
    assert (deployment.work_pool_name, deployment.parameters) == ("login node", {"compute": SLURM})
    assert [*deployment.pull_steps[0].values()] == [{"folder": "~/runs"}]


def test_prefects_own_deploy_reads_the_file(lab, tmp_path):
    shutil.copy(catalogue.FILE, tmp_path)
    text = (tmp_path / "prefect.yaml").read_text()
    (tmp_path / "prefect.yaml").write_text(text.replace("name: weekly", "name: by-prefect"))
    command = [BIN / "prefect", "--no-prompt", "deploy", "--name", "by-prefect"]
    subprocess.run(command, cwd=tmp_path, env=lab.env, check=True)
    theirs, ours = lab.deployment("hpo/by-prefect"), lab.deployment("hpo/weekly")
    for field in ("entrypoint", "pull_steps", "tags", "job_variables", "work_pool_name"):
        assert getattr(theirs, field) == getattr(ours, field)
    assert theirs.global_concurrency_limit.limit == 1
    assert [(one.schedule, one.active) for one in theirs.schedules] == [(ours.schedules[0].schedule, False)]


def test_a_block_is_saved_in_one_step(lab, tmp_path):
    (tmp_path / "cluster.yaml").write_bytes(b"\xef\xbb\xbfwork-dir: /scratch\r\ntime-limit: 11:00:00\r\n")
    lab.command("block", "slurm-cluster/a", 'setup=["module load cuda"]', "--file", tmp_path / "cluster.yaml")
    lab.command("block", "sagemaker/a", f"role_arn={ROLE}", "output_uri=s3://old/x")
    lab.command("block", "SageMaker/A", f"Role-ARN={ROLE}", "output_uri=s3://new/x", "--overwrite")
    with lab.connected():
        cluster, aws = SlurmCluster.load("a"), SageMaker.load("a")
    assert (cluster.work_dir, cluster.setup) == ("/scratch", ["module load cuda"])
    assert aws.output_uri == "s3://new/x"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["block", "slurm/a"], "slurm-cluster/NAME"),
        (["block", "slurm-cluster/b", "workdir=/x"], "did you mean 'work_dir'"),
        (["block", "slurm-cluster/b", "work_dir"], "FIELD=VALUE"),
        (["block", "slurm-cluster/b", "setup=[a"], "not valid JSON"),
        (["block", SLURM, "work_dir=/x"], "--overwrite"),
        (["deploy", "--compute", "slurm-cluster/absent"], "no saved block"),
        (["deploy", "--crash-after", "10"], "with a unit"),
        (["deploy", "--crash-after", "10s"], "45s or more"),
        (["deploy", "--retries", "1000"], "0 to 100"),
        (["deploy", "--folder", "runs"], "is relative"),
        (["deploy", "--pool", "a/b"], "cannot name a work pool"),
        (["serve", "--limit", "0"], "1 or more"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(arguments, words, lab, capsys):
    before = on_the_server(lab)
    with pytest.raises(SystemExit, match="2"):
        lab.command(*arguments)
    assert words in capsys.readouterr().err
    assert on_the_server(lab) == before


@pytest.mark.parametrize(("url", "words"), [(None, "is not set"), ("closed", "Cannot reach Prefect")])
def test_deploy_without_a_server_says_so(url, words, capsys):
    url = url and f"http://127.0.0.1:{free_port()}/api"
    with temporary_settings({"api.url": url}), pytest.raises(SystemExit):
        cli.main(["deploy"])
    assert words in capsys.readouterr().err


def test_outputs_stay_out_of_a_folder_that_a_worker_deletes(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(suffix="prefect") as workers, temporary_settings({"home": tmp_path}):
        (Path(workers) / "clone").mkdir()
        monkeypatch.chdir(Path(workers) / "clone")
        assert make_output_folder("out") == tmp_path / "training/workspace/out"
        monkeypatch.chdir(tmp_path)
        assert make_output_folder("out") == tmp_path / "out"


def test_serve_starts_a_server_with_the_ui_and_ctrl_c_stops_both(serve_alone):
    process, address, log = serve_alone
    eventually(lambda: f"Open {address}" in log.read_text() or process.poll() is not None, PATIENCE)
    assert "<html" in httpx.get(address, headers={"Accept": "text/html"}, follow_redirects=True).text
    assert len(httpx.post(f"{address}/api/deployments/filter").json()) == log.read_text().count("-served")
    os.killpg(process.pid, signal.SIGINT)
    process.wait(120)
    assert "Traceback" not in log.read_text()
    with pytest.raises(httpx.ConnectError):
        httpx.get(address)
