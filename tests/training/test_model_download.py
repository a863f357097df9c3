import json

import pytest

from prefect_training import InvalidInput, Model, NoModel
from prefect_training.training.model import download


def get(path, job_id="first", **files):
    fetched = []

    def fetch(location, folder):
        fetched.append(location)
        for name, content in files.items():
            if isinstance(content, BaseException):
                raise content
            (folder / name).write_text(content)

    download(
        Model(path=path, job_id=job_id, location="there", params={"lr": 1}, metrics={}, value=0.5), fetch
    )
    return bool(fetched)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_download_leaves_a_note_and_is_repeated_only_if_damaged(tmp_path):
    assert get(tmp_path / "model", weights="123")
    note = json.loads((tmp_path / "model/prefect-training.json").read_text())
    assert (note["format"], note["job_id"], note["params"], note["value"]) == (1, "first", {"lr": 1}, 0.5)
    assert not get(tmp_path / "model", weights="123")
    (tmp_path / "model/weights").write_text("1")
    assert get(tmp_path / "model", weights="123")
    assert (tmp_path / "model/weights").read_text() == "123"


def test_a_better_model_replaces_the_earlier_and_spares_the_users_files(tmp_path):
    get(tmp_path, old="1")
    (tmp_path / "mine").write_text("precious")
    get(tmp_path, "second", new="2")
    assert listing(tmp_path) == ["mine", "new", "prefect-training.json"]
    with pytest.raises(InvalidInput, match="mine is in the way"):
        get(tmp_path, "third", mine="3")
    assert (tmp_path / "mine").read_text() == "precious"


def test_a_failed_or_empty_download_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        get(tmp_path / "model", half="1", rest=KeyboardInterrupt())
    with pytest.raises(NoModel, match="SM_MODEL_DIR"):
        get(tmp_path / "model")
    assert listing(tmp_path) == []
