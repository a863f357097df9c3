"""A saved block, edited again in the page that is already open."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from playwright.sync_api import expect
from prefect.settings import temporary_settings

from prefect_training.blocks import LocalMachine, SageMaker, SlurmCluster
from tests.browser.ui import PATIENCE
from tests.support.processes import eventually

pytestmark = [pytest.mark.browser, pytest.mark.timeout(1200)]

# Each block, the title of a text field that it leaves unset, and what its form must show.
BLOCKS = {
    "local-machine": (
        LocalMachine(setup=["module load cuda"], gpus=["0", "1"], max_jobs=2),
        "Python",
        {"Set-up lines": "module load cuda"},
    ),
    "slurm-cluster": (
        SlurmCluster(
            work_dir="/scratch/lab",
            ssh_options=["-p", "2222"],
            setup=["module load cuda"],
            binds=["/data"],
            gpu_binds=["/usr/local/cuda"],
            options={"constraint": "a100", "exclusive": True},
            slots=7,
            trial_slots=2,
            warn_before="9m",
            poll_interval="8s",
            lost_after="4m",
        ),
        "Python",
        {"Set-up lines": "module load cuda", "Warning time": "9m", "Other sbatch options": "a100"},
    ),
    "sagemaker": (
        SageMaker(
            role_arn="arn:aws:iam::123456789012:role/training",
            output_uri="s3://bucket/training",
            allowed_regions=["eu-west-1"],
            build_args={"BASE": "slim"},
            spot=True,
            subnets=["subnet-1"],
            security_group_ids=["sg-1"],
            network_isolation=True,
            tags={"team": "vision"},
        ),
        "Profile",
        {"Subnets": "subnet-1", "Build arguments": "slim", "Tags": "vision"},
    ),
}


@pytest.fixture(autouse=True)
def connected(site):
    with temporary_settings({"api.url": f"{site}/api"}):
        yield


def save(block, name):
    # Playwright runs an event loop, in which Prefect would return a coroutine.
    return block.save(name, overwrite=True, _sync=True)


def saved(kind, name):
    return dict(kind.load(name, _sync=True))


@pytest.mark.parametrize("slug", BLOCKS)
def test_a_block_keeps_its_fields_however_often_it_is_edited(ui, slug):
    block, title, shown = BLOCKS[slug]
    ui.visit(f"blocks/block/{save(block, 'edited')}")
    for text in ("first", "second"):
        ui.edit_block()
        ui.type(title, text)
        eventually(lambda: all(shown[title] in ui.shown(title) for title in shown), PATIENCE)
        ui.save_block()
        assert saved(block, "edited") == dict(block) | {title.lower(): text}


def test_a_new_block_has_the_defaults_and_keeps_what_was_typed(ui):
    ui.visit("blocks/catalog/slurm-cluster/create")
    ui.page.get_by_role("textbox", name="Name", exact=True).fill("typed")
    expect(ui.field("Slots for a training")).to_contain_text("20 if unset.")
    ui.type("Work folder", "/scratch/lab")
    ui.field("Set-up lines").get_by_role("button", name="Add item").click()
    ui.type("Set-up lines", "module load cuda")
    ui.click("tab", "New JSON")
    ui.type("Other sbatch options", '{"exclusive": true}')
    ui.save_block()
    typed = SlurmCluster(work_dir="/scratch/lab", setup=["module load cuda"], options={"exclusive": True})
    assert saved(SlurmCluster, "typed") == dict(typed)

    ui.edit_block()
    expect(ui.field("Other sbatch options")).to_contain_text("exclusive")
    ui.type("Other sbatch options", '{"constraint": "a100"}')
    ui.save_block()
    assert saved(SlurmCluster, "typed") == dict(typed) | {"options": {"constraint": "a100"}}


def test_the_older_ui_shows_and_keeps_a_mapping(ui):
    block = BLOCKS["slurm-cluster"][0]
    ui.page.goto(f"{ui.site}/blocks/block/{save(block, 'older')}/edit")
    ui.click("button", "Skip")
    expect(ui.page.locator("form").first).to_contain_text("a100")
    ui.save_block()
    assert saved(block, "older") == dict(block)


@pytest.mark.parametrize("slug", BLOCKS)
def test_the_snippet_on_a_blocks_page_loads_that_block(ui, slug):
    block = BLOCKS[slug][0]
    ui.visit(f"blocks/block/{save(block, 'pasted')}")
    lines = ui.page.locator(".cm-content").first.locator(".cm-line")
    expect(lines.last).to_contain_text('.load("pasted")')
    names = {}
    with ThreadPoolExecutor() as outside_the_event_loop:
        code = "\n".join(lines.all_inner_texts())
        outside_the_event_loop.submit(copy_context().run, exec, code, names).result()
    assert dict(names["compute"]) == dict(block)
