"""Work that names its data by a relative path is one job from every checkout."""

import pytest
from prefect import flow

from prefect_training import StaleResult, Training, Tuning, tasks
from prefect_training.blocks import LocalMachine
from prefect_training.files.location import resolved
from prefect_training.flows import hpo
from prefect_training.jobs.checkouts import as_first_begun
from prefect_training.jobs.identity import identify
from prefect_training.jobs.run import Run
from prefect_training.local.backend import LocalBackend
from tests.archive.making import pack
from tests.coco.making import write_split
from tests.support.searches import started_trials, write_search

pytestmark = [
    pytest.mark.xdist_group("prefect"),
    pytest.mark.filterwarnings("ignore:.*without a flow run id"),
]

# What the release computes for `search_in("0123abcd")`.
RELEASED = "6de64a962928f096a8f7b1da8450e108b98ed820ee5b8690db170700cd3d23d8"


class Moved(LocalBackend):
    place = "/sample"


def search_in(checkout, written="pets.zip"):
    tuning = Tuning(
        training=Training(script="train.py"), space={"lr": [1, 2]}, objective="loss", direction="min"
    )
    return tuning.on(resolved(f"/work/data/pets-{checkout}", written))


@pytest.fixture
def identity(tmp_path):
    def of(work, scope="k", **options):
        return identify(as_first_begun(work, Run(scope), Moved(str(tmp_path)), **options), scope, "/sample")

    return of


def test_the_released_identity_is_kept_and_shared(identity):
    assert identity(search_in("a dry run"), claim=False) != RELEASED
    assert identity(search_in("0123abcd")) == RELEASED
    assert identity(search_in("other", "./pets.zip")) == RELEASED
    assert identity(search_in("other"), claim=False) == RELEASED
    assert identity(search_in("other", "cats.zip")) != RELEASED
    assert identity(search_in("other"), scope="new") != RELEASED


def test_a_search_that_the_release_began_outranks_another_checkouts(identity, tmp_path):
    (tmp_path / f"studies/tune-{RELEASED[:12]}").mkdir(parents=True)
    assert identity(search_in("other")) != RELEASED
    assert identity(search_in("0123abcd")) == RELEASED


def test_one_execution_keeps_its_folders_apart(tmp_path):
    run, backend = Run("k"), Moved(str(tmp_path))
    assert len({identify(as_first_begun(search_in(at), run, backend), "k", "") for at in "ab"}) == 2


def test_a_description_dumps_plain_text():
    assert type(search_in("a").model_dump()["training"]["data"]["training"]) is str


@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize("way", ["--data pets.zip", "--data pets", "script", "command"])
def test_a_search_from_two_checkouts_runs_once(way, tmp_path, monkeypatch):
    def search(checkout, cat=b"miaow"):
        config = write_search(tmp_path, checkout)
        monkeypatch.chdir(config.parent)
        data = way.partition(" ")[2] or None
        if data == "pets":
            (config.parent / "pets").mkdir()
            (config.parent / "pets/cat.png").write_bytes(cat)
        else:
            pack(config.parent / "pets.zip", {"cat.png": cat})
        if not data:
            runs = "script: train.py" if way == "script" else "command: python train.py"
            config.write_text(
                config.read_text().replace("script: train.py", f"{runs}\n  data: {{a: pets.zip}}")
            )
        machine = LocalMachine(work_dir=tmp_path / "work")
        return hpo.hpo(data=data, compute=machine, config="search.yaml", max_trials=1, key="k")

    assert search("first").id == search("second").id
    with pytest.raises(StaleResult, match=r"cat\.png changed"):
        search("third", cat=b"purr")
    assert len(started_trials(tmp_path)) == 1


@pytest.mark.usefixtures("prefect_server")
def test_a_users_flow_trains_once_on_prepared_coco(tmp_path, monkeypatch):
    machine = LocalMachine(work_dir=tmp_path / "work")

    @flow
    def theirs(data):
        training = Training(script="train.py", env={"LAB": tmp_path}, hyperparameters={"lr": 1})
        return tasks.train(training.on(tasks.prepare_coco(data, compute=machine)), compute=machine, key="k")

    for checkout in ("first", "second"):
        monkeypatch.chdir(write_search(tmp_path, checkout).parent)
        write_split(tmp_path / checkout / "coco")
        theirs("coco")
    theirs(str(tmp_path / "first/coco"))
    assert len(started_trials(tmp_path)) == 1
