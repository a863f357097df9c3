"""Uploaded bundles, run by AWS's own training toolkit."""

import json
import shutil
import sys
import tarfile
from io import BytesIO

import pytest

from prefect_training import JobFailed, Training
from prefect_training.local.backend import LocalBackend
from prefect_training.training.result import TrainingResult
from tests.support.aws.instances import packed
from tests.support.contract import AWKWARD, execution

VALUES = {
    "version": "1.10",
    "shell": "a b; c",
    "names": ["x", "y"],
    "flag": False,
    "note": AWKWARD,
    "batch-size": 8,
    "k": 1e-7,
    "nothing": None,
    "empty": "",
    "nested": {"b": 1, "a": [True]},
}
SAVE = "json.dump(seen, open(os.path.join(os.environ['SM_MODEL_DIR'], name), 'w'))"


def trained(backend, training, folder):
    supervisor = execution(backend)
    (job,) = supervisor.run_all([training])
    result = TrainingResult.of(job, supervisor.backend)
    backend().fetch_model(result.model, folder)
    return result, {path.stem: json.loads(path.read_text()) for path in folder.iterdir()}


def test_a_script_sees_what_it_sees_on_a_laptop(aws, script, tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "folder/deep").mkdir(parents=True)
    (tmp_path / "folder/deep/é +1.txt").write_text("rows")
    (tmp_path / "one.csv").write_text("cells")
    training = script(
        "from prefect_training import world",
        "env, name = os.environ, 'seen.json'",
        "data = [open(env['SM_CHANNEL_TREE'] + '/deep/é +1.txt').read(), open(env['SM_CHANNEL_ONE']).read()]",
        "seen = [sys.argv[1:], json.loads(env['SM_HPS']), data, env['SM_CHANNELS'], env['VALUE']]",
        "seen += [world.detect().size, os.listdir(env['PREFECT_TRAINING_CHECKPOINT_DIR'])]",
        SAVE,
        "open(env['PREFECT_TRAINING_OUTPUT_DIR'] + '/from.txt', 'w').write(world.__file__)",
        "print('loss=2'); print('loss=1e-3', end='')",
        hyperparameters=VALUES,
        data={"tree": tmp_path / "folder", "one": tmp_path / "one.csv"},
        env={"VALUE": AWKWARD},
        metrics={"loss": r"loss=(?P<value>\S+)"},
    )
    _, on_laptop = trained(lambda: LocalBackend(str(tmp_path / "work")), training, tmp_path / "laptop")
    caplog.clear()
    backend = aws.block(network_isolation=True).backend
    result, in_cloud = trained(backend, training, tmp_path / "cloud")
    assert in_cloud == on_laptop
    assert in_cloud["seen"][1:3] == [VALUES, ["rows", "cells"]]
    assert result.history == {"loss": [2, 0.001]}
    assert "loss=1e-3" in caplog.text
    backend().files.fetch(result.output, tmp_path / "output")
    assert (tmp_path / "output/from.txt").read_text().endswith("/code/prefect_training/world/__init__.py")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux answers on 127.0.0.2")
def test_each_instance_unpacks_the_archives_once_for_all_its_ranks(aws, script, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/b.txt").write_text("zipped")
    shutil.make_archive(tmp_path / "zips/more", "zip", tmp_path / "raw")
    (tmp_path / "zips/README").write_text("beside")
    aws.put("set.tar.gz.sha256")
    training = script(
        "from prefect_training import world",
        "me, env = world.detect(), os.environ",
        "files = [('TRAINING', 'a/a.txt'), ('MORE', 'b.txt'), ('MORE', 'README')]",
        "data = [open(f\"{env['SM_CHANNEL_' + channel]}/{file}\").read() for channel, file in files]",
        "name, seen = f'{me.rank}.json', [me.size, me.node_rank, data]",
        SAVE,
        data={"training": aws.put("set.tar.gz", packed({"a/a.txt": b"tarred"})), "more": tmp_path / "zips"},
        resources={"nodes": 2, "processes_per_node": 2},
        metrics={"unpacked": r"Unpacked: (\d+)"},
    )
    result, ranks = trained(aws.block().backend, training, tmp_path / "model")
    assert ranks == {str(rank): [4, rank // 2, ["tarred", "zipped", "beside"]] for rank in range(4)}
    assert len(result.history["unpacked"]) == 2 * 2


def test_a_failure_quotes_the_log_without_secrets_and_the_next_attempt_has_its_checkpoint(
    aws, script, caplog
):
    caplog.set_level("INFO")
    training = script(
        "saved = os.environ['PREFECT_TRAINING_CHECKPOINT_DIR'] + '/step'",
        "if not os.path.exists(saved):",
        "    open(saved, 'w').close(); print('got', os.environ['HUB_TOKEN']); sys.exit(3)",
        env={"HUB_TOKEN": 's3cr3t"x'},
    )
    backend = aws.block().backend
    with pytest.raises(JobFailed, match=r"(?s)status 3.*Last lines of CloudWatch.*got \*\*\*") as failure:
        execution(backend).run_all([training])
    assert "s3cr3t" not in str(failure.value) + caplog.text + execution(backend).plan(training)
    assert execution(backend).run_all([training])[0].result.attempt == 2


def test_tuned_values_keep_their_types_and_trials_their_own_checkpoints(aws, script, search, tune, tmp_path):
    training = script(
        "name, seen = 'seen.json', [json.loads(os.environ['SM_HPS']), sys.argv[1:]]",
        "folder = os.environ['PREFECT_TRAINING_CHECKPOINT_DIR']",
        "print('score:', len(os.listdir(folder))); open(folder + '/step', 'w').close()",
        SAVE,
    )
    space = {"choice": ["1.10", False], "layers": [[8, "a b"]]}
    result = tune(search(training=training, space=space, strategy="grid"), spot=True)
    assert [(trial.params["choice"], trial.value) for trial in result.trials] == [("1.10", 0), (False, 0)]
    for trial in result.trials:
        aws.block().backend().fetch_model(trial.model, folder := tmp_path / trial.job_id)
        flags = ["--choice", str(trial.params["choice"]), "--layers", "[8, 'a b']"]
        assert json.loads((folder / "seen.json").read_text()) == [trial.params, flags]


def test_source_and_data_are_uploaded_once_and_secrets_never(scripted, script, tmp_path):
    aws, training = scripted, script()
    for folder in ("code", "data"):
        (tmp_path / folder / ".git").mkdir(parents=True)
        for name in (".env", ".git/config", "kept.txt"):
            (tmp_path / folder / name).write_text(name)
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    for folder in ("data", "copy"):
        execution(aws.block().backend).run_all([training.on(tmp_path / folder)])
    (bundle,), (_, data) = aws.keys("work/sources/"), aws.keys("work/data/")
    assert [aws.calls.count(f"PUT /{aws.bucket}/{key}") for key in (bundle, data)] == [1, 1]
    assert data.endswith("/kept.txt")
    with tarfile.open(
        fileobj=BytesIO(aws.s3.get_object(Bucket=aws.bucket, Key=bundle)["Body"].read())
    ) as tar:
        assert [name for name in tar.getnames() if "prefect_training" not in name] == ["fit.py", "kept.txt"]

    aws.s3.delete_object(Bucket=aws.bucket, Key=data)
    aws.block().backend().files.stage(str(tmp_path / "data"))
    assert aws.keys(data) == [data]


def test_a_function_in_a_package_is_an_entry_point_too(aws, tmp_path):
    (tmp_path / "code/lab").mkdir(parents=True)
    (tmp_path / "code/lab/my fit.py").write_text("def main():\n    print('answer=42')\n")
    training = Training(script="lab/my fit.py:main", source=tmp_path / "code", metrics={"a": r"answer=(\d+)"})
    assert trained(aws.block().backend, training, tmp_path / "model")[0].metrics == {"a": 42}


def test_the_pytorch_images_start_up_keeps_lines_and_arguments_whole(aws, script, tmp_path):
    training = script(
        "import time",
        "print('loss=', end=''); time.sleep(0.5); print('0.5, epoch=1')",
        "name, seen = 'seen.json', sys.argv[1:]",
        SAVE,
        hyperparameters={"size": "(224, 224); true"},
        env={"SAGEMAKER_TRAINING_MODULE": "sagemaker_pytorch_container.training:main"},
        metrics={"loss": r"loss=(\S+)"},
    )
    result, saved = trained(aws.block().backend, training, tmp_path / "model")
    assert saved == {"seen": ["--size", "(224, 224); true"]}
    described = aws.client.describe_training_job(TrainingJobName=result.job_id)
    assert [metric["Value"] for metric in described["FinalMetricDataList"]] == [0.5]
