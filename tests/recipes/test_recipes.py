"""Each config of the recipes page, run as its reader would. The frameworks come from a package index, so
those recipes run only under `make test-recipes`, which names the block's Python in RECIPES_PYTHON."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from prefect_training.blocks import LocalMachine, SlurmCluster
from tests.support.manual import fenced
from tests.support.processes import REPOSITORY
from tests.support.searches import flow_command

pytestmark = [
    pytest.mark.usefixtures("prefect_server"),
    pytest.mark.xdist_group("prefect"),
    pytest.mark.timeout(1800),
]

PYTHON = os.environ.get("RECIPES_PYTHON")
# In the page's order, with a file that the best model must hold.
MODELS = {
    "timm": "model_best.pth.tar",
    "transformers": "model.safetensors",
    "lightning": "best.ckpt",
    "shell": "slope.txt",
}
CONFIGS = dict(zip(MODELS, fenced((REPOSITORY / "docs/recipes.md").read_text(), "yaml"), strict=True))
heavy = pytest.mark.skipif(not PYTHON, reason="installs frameworks: make test-recipes")


def write_data(folder):
    draw = random.Random(0)
    (folder / "points.csv").write_text("x,y\n" + "".join(f"{x},{2 * x}\n" for x in (1, 2, 3)))
    for split in ("train", "validation"):
        rows = [
            f"a {draw.choice(words)} film,{n}\n"
            for n, words in enumerate([["dull", "bad"], ["fine"]])
            for _ in range(16)
        ]
        (folder / f"{split}.csv").write_text("text,label\n" + "".join(rows))
        for name, low in (("dark", 0), ("light", 160)):
            (folder / "images" / split / name).mkdir(parents=True)
            for n in range(16):
                colour = tuple(low + draw.randrange(90) for _ in range(3))
                Image.new("RGB", (40, 40), colour).save(folder / "images" / split / name / f"{n}.png")


@pytest.fixture(scope="session")
def work_dir(tmp_path_factory):
    """Shared, so that each framework is installed once."""
    return tmp_path_factory.mktemp("work")


@pytest.fixture
def compute(request, work_dir):
    if request.param == "sagemaker":
        block = request.getfixturevalue("aws").block()
    elif request.param == "slurm":
        request.getfixturevalue("slurm")
        block = SlurmCluster(work_dir=str(work_dir), python=PYTHON, poll_interval="1s")
    else:
        block = LocalMachine(work_dir=str(work_dir), python=PYTHON)
    block.save("recipes", overwrite=True)
    return f"{block.get_block_type_slug()}/recipes"


@pytest.mark.parametrize("name", CONFIGS)
def test_a_recipe_is_short(name):
    assert len(CONFIGS[name].splitlines()) < 25


@pytest.mark.parametrize(
    ("name", "compute"),
    [
        *(("shell", compute) for compute in ("local", "slurm", "sagemaker")),
        *(pytest.param(name, at, marks=heavy) for name in list(MODELS)[:3] for at in ("local", "slurm")),
        *(pytest.param(name, "sagemaker", marks=heavy) for name in ("transformers", "lightning")),
    ],
    indirect=["compute"],
)
def test_a_recipe_tunes_its_script_and_fetches_the_best_model(name, compute, tmp_path, request):
    project = tmp_path / "my project"
    if name == "timm":
        shutil.copytree(request.getfixturevalue("shared_data") / "scripts/timm", project)
    else:
        shutil.copytree(Path(__file__).parent / name, project)
    write_data(project)
    (project / "search.yaml").write_text(CONFIGS[name])
    command = flow_command(
        "hpo", "--config", project / "search.yaml", "--compute", compute, "--output", "out"
    )
    subprocess.run(command, cwd=tmp_path, check=True)

    result = json.loads((tmp_path / "out/result.json").read_text())
    assert [trial["state"] for trial in result["trials"]] == ["completed"] * 3
    assert list((tmp_path / "out/model").rglob(MODELS[name]))
    note = json.loads((tmp_path / "out/model/prefect-training.json").read_text())
    assert note["params"] == result["best"]["params"]
    assert note["command"] == (tmp_path / "out/repeat.sh").read_text()
    if name == "shell":
        assert float((tmp_path / "out/model/slope.txt").read_text()) == pytest.approx(2, abs=0.05)
    if name == "lightning" and not compute.startswith("sagemaker"):
        assert "Starting with 2 processes" in Path(result["best"]["log"]).read_text()
