"""Metrics in the files that frameworks keep."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_training.training.metric_files import SNAPSHOT_TIME, MetricFile, columns_in
from prefect_training.training.metrics import Metrics
from prefect_training.training.relay import Relay


def state(*losses):
    history = [entry for loss in losses for entry in ({"loss": 9}, {"eval_loss": loss, "epoch": 1})]
    return json.dumps({"best_metric": None, "log_history": history}, indent=2)


@pytest.mark.parametrize(
    ("text", "column"),
    [
        pytest.param("epoch,train_loss,eval_top1\r\n0,2,0.5\r\n1,1,0.25\r\n", "eval_top1", id="timm"),
        pytest.param("epoch,top1\n0,0.5\nepoch,top1\n1,0.25\n", "top1", id="timm, resumed"),
        pytest.param(state(0.5, 0.25), "eval_loss", id="transformers"),
        pytest.param("step,loss,val\n1,3,\n1,,0.5\n2,2,\n2,,0.25\n", "val", id="Lightning"),
        pytest.param(
            "   epoch,  metrics/mAP50(B)\n 1,   0.5\n 2,  0.25\n", "metrics/mAP50(B)", id="Ultralytics"
        ),
        pytest.param('\ufeff"Step";"Val Loss"\n\n1;"0.5"\n2;0.25', "val loss", id="spreadsheet"),
        pytest.param("step\tloss\n1\ttensor(0.5)\n2\t0.25\n3", "loss", id="tabs, half a row"),
        pytest.param(
            '{"val": {"loss": 0.5}}\n{"lr": 1}\n{"val": {"loss": "0.25"}}\n{"val": {"lo',
            "val.loss",
            id="lines",
        ),
        pytest.param('{"loss": [0.5, 0.25], "val_loss": [1, 2]}', "loss", id="Keras"),
        pytest.param('{"loss": {"0": 0.5, "1": 0.25}}', "loss", id="pandas"),
        pytest.param('{"10": {"loss": 0.25}, "9": {"loss": 0.5}}', "loss", id="epochs sorted as text"),
        pytest.param(",loss\n0,0.5\n1,0.25\n", "LOSS", id="pandas' index"),
        pytest.param('{"loss": [[1, 0.5], [2, 0.25]]}', "loss.1", id="pairs"),
        pytest.param("0.5\r\n 0.25\n\n", "loss", id="bare numbers"),
        pytest.param("# loss step\n5.0e-01 1.0e+00\n2.5e-01 2.0e+00\n", "loss", id="numpy"),
        pytest.param("# lr 0.1\n# loss,step\n0.5,1\n0.25,2\n", "loss", id="numpy, commas"),
        pytest.param("# the losses\n0.5\n0.25\n", "loss", id="numpy, one column"),
        pytest.param("# seed 1\nstep,loss\n1,0.5\n2,0.25\n", "loss", id="a comment above the header"),
        pytest.param('# seed 1\n{"a": 1, "loss": 0.5}\n{"loss": 0.25}\n', "loss", id="lines, a comment"),
        pytest.param("val loss\n0.5\n0.25\n", "val loss", id="one column"),
    ],
)
def test_what_frameworks_write(text, column, tmp_path):
    (tmp_path / "run 1").mkdir()
    (tmp_path / "run 1/metrics").write_bytes(text.encode())
    assert MetricFile(f"{tmp_path}/**/metrics", column).new_values(finished=True) == [0.5, 0.25]


@given(
    st.lists(st.floats(allow_nan=False), min_size=1, max_size=4), st.sampled_from(["csv", "lines", "json"])
)
def test_a_file_that_is_being_written_gives_only_whole_numbers(numbers, form):
    text = {
        "csv": "step,loss\r\n" + "".join(f"1,{number!r}\r\n" for number in numbers),
        "lines": "".join(json.dumps({"loss": number}) + "\n" for number in numbers),
        "json": json.dumps({"loss": numbers}, indent=1),
    }[form]
    for length in range(len(text) + 1):
        read = list(map(float, columns_in(text[:length], finished=False).get("loss", [])))
        assert read == numbers[: len(read)]
    assert read == numbers


def test_each_value_is_told_once_as_checkpoints_come_and_go(tmp_path):
    file, losses = MetricFile(f"{tmp_path}/**/trainer_state.json", "eval_loss"), []
    for folder, loss in (("checkpoint-9", 0.5), ("checkpoint-18", 0.5), ("checkpoint-27", 0.25)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "trainer_state.json").write_text(state(*losses, loss))
        losses += file.new_values(finished=False)
    (tmp_path / "checkpoint-9/trainer_state.json").unlink()
    (tmp_path / "trainer_state.json").write_text(state(*losses))
    assert losses + file.new_values(finished=True) == [0.5, 0.5, 0.25]


def test_a_file_that_came_with_the_source_is_not_the_trials(tmp_path):
    (tmp_path / "old.csv").write_text("loss\n0.001\n")
    os.utime(tmp_path / "old.csv", (SNAPSHOT_TIME, SNAPSHOT_TIME))
    assert MetricFile(f"{tmp_path}/*.csv", "loss").new_values(finished=True) == []


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("other.csv", "", "Beside it: other.csv"),
        ("log", "epoch,top1\n1,2\n", "no number under loss, but has under epoch, top1"),
        ("log", '{"train": {"loss": 1}, "val": {"loss": 2}}', "could be train.loss or val.loss"),
        ("log", "[" * 100_000, "cannot be read"),
        ("log", ",top1\n0,2\n", "no number under loss, but has under top1"),
        ("log", '{"loss": [[1, 0.5]]}', "but has under loss.0, loss.1"),
        ("log", '{"0": {"loss": 1}, "macro avg": {"loss": 2}}', "could be 0.loss or macro avg.loss"),
    ],
    ids=["no file", "no column", "two columns", "nested", "index", "pairs", "classes"],
)
def test_a_metric_that_is_not_found_says_what_is_there(name, text, words, tmp_path):
    (tmp_path / name).write_text(text)
    relay = Relay({"loss": {"file": f"{tmp_path}/log"}})
    assert words in relay.news(0)


def test_a_job_that_continues_does_not_repeat_its_steps(tmp_path):
    metrics, described = Metrics({"loss": None}), {"loss": {"file": f"{tmp_path}/log"}}
    for rows, status in (("loss\n3\n2\n", 75), ("loss\n3\n2\n1\n", 0)):
        relay = Relay(described)
        (tmp_path / "log").write_text(rows)
        metrics.feed(relay.news(status))
    assert metrics.history == {"loss": [3, 2, 1]}
