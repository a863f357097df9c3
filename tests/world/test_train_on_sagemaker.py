"""The service is a stand-in; AWS's own toolkit runs the job."""

from prefect_training import Resources
from prefect_training.tasks import setup_world


def test_the_proof_runs_from_the_bundle(aws):
    plan = setup_world.fn(Resources(nodes=2), compute=aws.block(), prove=True)
    assert [(rank.rank, rank.host, rank.device) for rank in plan.ranks] == [
        (0, "127.0.0.1", "cpu"),
        (1, "127.0.0.2", "cpu"),
    ]
