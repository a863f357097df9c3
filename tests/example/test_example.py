import json
import re
import signal
import tarfile

import pytest
import torch

from prefect_training.errors import InvalidInput
from prefect_training.example import train
from prefect_training.example.shapes import write_archive
from tests.support.ranks import LAUNCH, finish, output_of, start

pytestmark = pytest.mark.xdist_group("example")

# 1,600 objects leave a last batch of one, so that one of two ranks has nothing to do in it.
QUICK = ["--epochs", "2", "--width", "4", "--optimizer", "sgd", "--lr", "0.003", "--batch-size", "123"]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    with tarfile.open(write_archive(folder / "shapes.tar")) as archive:
        archive.extractall(folder / "data", filter="data")
    return folder / "data"


@pytest.fixture
def example(capsys, tmp_path):
    """Run the example in this process, and return what it prints."""

    def call(data, *arguments):
        train.main(list(map(str, ["--data", data, "--model-dir", tmp_path / "model", *arguments])))
        return capsys.readouterr().out

    handler = signal.getsignal(signal.SIGUSR1)
    yield call
    signal.signal(signal.SIGUSR1, handler)


def scores(log):
    return re.findall(r"val_accuracy=(\S+)", log)


def weights(folder):
    return torch.load(folder / "model.pt", weights_only=True)["weights"]


def test_the_archive_is_the_same_every_time(shapes, tmp_path):
    assert write_archive(tmp_path / "again.tar").read_bytes() == (shapes.parent / "shapes.tar").read_bytes()
    assert [file.name for file in tmp_path.iterdir()] == ["again.tar"]


def test_it_beats_chance_and_the_saved_model_reproduces_the_score(example, shapes, tmp_path):
    log = example(shapes, "--epochs", 3)
    chance = float(re.search(r"Chance .* scores (0\.\d+)", log)[1])
    assert len(scores(log)) == 3
    assert 3 * chance < float(scores(log)[-1]) < 1
    assert scores(example(shapes.parent / "shapes.tar", "--evaluate", tmp_path / "model")) == scores(log)[-1:]


def test_two_ranks_that_are_stopped_and_resumed_match_one(example, shapes, tmp_path):
    alone = example(shapes, *QUICK)
    command = [*LAUNCH, "--script-mode", "--processes", 2, train.__file__, *QUICK]
    env = {
        "SM_CHANNEL_TRAINING": str(shapes),
        "SM_MODEL_DIR": str(tmp_path / "two"),
        "PREFECT_TRAINING_CHECKPOINT_DIR": str(tmp_path / "checkpoints"),
    }
    launcher = start(*command, env=env)
    assert any("Chance" in line for line in launcher.stdout)
    launcher.send_signal(signal.SIGUSR1)
    status, log = finish(launcher)
    assert status == 75, log
    assert not (tmp_path / "two").exists()

    log = output_of(*command, env=env)
    assert re.search(r"Resuming after \d epochs and [1-9]", log)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "model"), atol=1e-4, rtol=0)
    assert float(scores(log)[-1]) == pytest.approx(float(scores(alone)[-1]), abs=0.01)


def test_a_finished_checkpoint_repeats_its_score_and_another_runs_is_refused(example, shapes, tmp_path):
    options = [*QUICK, "--checkpoint-dir", tmp_path / "checkpoints"]
    assert scores(example(shapes, *options))[-1:] == scores(example(shapes, *options))
    with pytest.raises(InvalidInput, match="another width"):
        example(shapes, *options, "--width", 5)


def test_real_coco_gives_the_same_whether_or_not_the_crops_fit_in_memory(example, shared_data, monkeypatch):
    data = shared_data / "coco/tiny_coco"
    cached = example(data, *QUICK)
    monkeypatch.setattr(train, "MOST_CACHED_CROPS", 0)
    assert example(data, *QUICK) == cached
    assert len(scores(cached)) == 2


def test_a_lone_split_is_divided_by_image_and_unusable_boxes_are_left_out(shapes, tmp_path):
    document = json.loads((shapes / "annotations/instances_val2017.json").read_text())
    first, second, third, *_ = document["annotations"]
    first["iscrowd"], second["bbox"], third["bbox"] = 1, [5, 5, 0, 9], []
    document["images"][-1]["file_name"] = "absent.jpg"
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(document), encoding="utf-8-sig")
    (tmp_path / "val2017").symlink_to(shapes / "val2017")
    training, validation = train.read_data(tmp_path)
    assert len(training) + len(validation) == 400 - 3 - 4
    assert validation
    assert not {box.image for box in training} & {box.image for box in validation}


def test_a_folder_with_no_objects_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="at least two images"):
        train.read_data(tmp_path)
