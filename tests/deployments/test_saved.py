"""What people saved on a server, through later changes. These need no worker."""

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import BlockDocumentCreate, BlockSchemaCreate
from prefect.events.actions import ChangeFlowRunState, DoNothing

from prefect_training.blocks import LocalMachine
from prefect_training.deployments import automations
from prefect_training.deployments.server import prepare
from prefect_training.flows.job import job

pytestmark = pytest.mark.xdist_group("prefect")


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client


def save_with_form(client, name, fields, data):
    LocalMachine.register_type_and_schema()
    type_id, form = client.read_block_type_by_slug("local-machine").id, LocalMachine.model_json_schema()
    form["properties"] |= fields
    schema = client.create_block_schema(BlockSchemaCreate(fields=form, block_type_id=type_id))
    return client.create_block_document(
        BlockDocumentCreate(name=name, data=data, block_schema_id=schema.id, block_type_id=type_id)
    )


def test_blocks_saved_with_an_earlier_form_get_todays_and_keep_their_values(client):
    data = {"setup": ["module load cuda"], "max_jobs": 2, "gpus": None}
    earlier = save_with_form(client, "earlier", {"setup": {"type": "array", "default": []}}, data)
    later = save_with_form(client, "later", {"colour": {"type": "string"}}, {"colour": "red"})
    prepare(client, [], "local-machine/earlier")
    moved = client.read_block_document(earlier.id)
    assert moved.block_schema.fields["properties"] == LocalMachine.model_json_schema()["properties"]
    assert moved.data == data
    assert client.read_block_document(later.id).block_schema_id == later.block_schema_id


@pytest.mark.parametrize("which", range(3))
def test_peoples_actions_outlast_a_new_setting_in_their_order(client, which):
    first, second = (automations.choose(*given)[which][0] for given in (("10m", 1), ("20m", 2)))
    (ours,), (new,) = first.actions, second.actions
    before = [DoNothing(), ChangeFlowRunState(state=ours.state, name="Theirs")]
    after = [ChangeFlowRunState(state="FAILED"), ours.model_copy(update={"message": "Theirs"})]
    made = client.create_automation(first.model_copy(update={"actions": [*before, ours, *after]}))
    try:
        assert automations.install(client, second, replace=True) == "updated"
        assert client.read_automation(made).actions == [*before, new, *after]
    finally:
        client.delete_automation(made)


def ways_to_name(saved):
    return {
        "picked": {"local-machine": {"$ref": {"block_document_id": str(saved.id)}}},
        "fields": {"block_type_slug": "local-machine", "_block_document_id": str(saved.id)},
        "name": f"local-machine/{saved.name}",
    }


def failure_with(client, compute):
    state = job({"name": "nap", "command": ["true"]}, compute, return_state=True)
    assert state.is_failed()
    return client.read_flow_run(state.state_details.flow_run_id).state.message


@pytest.mark.parametrize(
    ("way", "words"), [("picked", "was deleted"), ("fields", "was deleted"), ("name", "no saved block")]
)
def test_a_run_says_that_its_block_was_deleted(client, way, words):
    saved = save_with_form(client, "gone", {}, {})
    client.delete_block_document(saved.id)
    assert words in failure_with(client, ways_to_name(saved)[way])


@pytest.mark.parametrize("way", ["picked", "fields", "name"])
def test_a_run_says_which_field_of_its_block_is_wrong(client, way):
    saved = save_with_form(client, f"wrong-{way}", {}, {"max_jobs": 0})
    message = failure_with(client, ways_to_name(saved)[way])
    assert saved.name in message
    assert "max_jobs: Input should be greater than or equal to 1. Edit it" in message
