import os

import pytest

from tests.deployments.lab import RETRIES, Lab
from tests.deployments.scene import PATIENCE, Scene
from tests.support.postgres import postgres
from tests.support.processes import eventually


@pytest.fixture(scope="package")
def database(tmp_path_factory):
    """As settings. On SQLite, a request that reads and then writes gets 503 beside any other write."""
    if os.environ.get("DEPLOY_ON_SQLITE") == "1":
        yield {}
        return
    with postgres(tmp_path_factory.mktemp("postgres") / "log") as url:
        yield {"PREFECT_API_DATABASE_CONNECTION_URL": url}


@pytest.fixture(scope="package")
def lab(tmp_path_factory, slurm, aws_server, database):
    """Also has the blocks slurm-cluster/lab and sagemaker/lab, and the sample flows as NAME/sample."""
    lab = Lab(tmp_path_factory.mktemp("lab"), {**os.environ, **aws_server.env, **database})
    try:
        lab.start("server")
        lab.command("deploy", "--retries", RETRIES, "--suspend-after", "never")
        lab.start("worker")
        lab.start("serve")
        lab.command("block", "slurm-cluster/lab", f"work_dir={lab.folder}/slurm", "poll_interval=1s")
        with lab.connected():
            aws_server.block(poll_interval="1s").save("lab")
        shipped = lab.deployment("job/manual")
        for name in ("mapped", "own_code", "in_turn", "slow_to_replay"):
            lab.client.create_deployment(
                lab.client.create_flow_from_name(name),
                "sample",
                entrypoint=f"tests.deployments.sample_flows.{name}",
                work_pool_name="training",
                pull_steps=shipped.pull_steps,
                job_variables=shipped.job_variables,
            )
        eventually(lambda: "Serving from" in (lab.folder / "serve.log").read_text(), PATIENCE)
        yield lab
    finally:
        for name in ("serve", "worker", "server"):
            lab.stop(name)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Makes scenes by name, and ends their jobs afterwards."""
    folder = tmp_path_factory.mktemp("scenes")

    class Scenes(dict):
        def __missing__(self, name):
            return self.setdefault(name, Scene(folder / name))

    made = Scenes()
    yield made
    for scene in made.values():
        scene.release()
        scene.release("first")
