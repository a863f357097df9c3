"""From a training's description to the words that its program gets."""

import argparse
import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from prefect_training import InvalidInput, Training, Tuning
from prefect_training.local.backend import LocalBackend
from prefect_training.training.command import words_of
from prefect_training.training.launch import Places
from prefect_training.training.launching import launch_of
from prefect_training.tuning.wording import describe_choices

PLACES = Places("/my models", "/out", "/saved", "/params.json", {"training": "/my data"})
USUAL = {"lr": 0.1, "amp": True, "ema": False, "size": [3, 32]}


def process(command="fit", **fields):
    return launch_of(Training(command=command, data={"training": "x"}, **fields)).at(PLACES)


def passed(style, **given):
    return process(arg_style=style, hyperparameters=given).argv[1:]


def search(space, **fields):
    return Tuning(training=fields, space=space, objective="loss", direction="min", seed=7)


@pytest.mark.parametrize(
    ("style", "words"),
    [
        (None, "--lr 0.1 --amp --size 3 32"),
        ("sagemaker", "--amp True --ema False --lr 0.1 --size '[3, 32]'"),
        (" Flags", "--lr 0.1 --amp --size 3 32"),
        ("equals", "--lr=0.1 --amp=True --ema=False --size=[3,32]"),
        ("hydra", "lr=0.1 amp=true ema=false size=[3,32]"),
        ("none", ""),
    ],
)
def test_the_styles(style, words):
    assert passed(style, **USUAL) == shlex.split(words)


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["sagemaker", "flags", "equals"]))
def test_argparse_reads_back_any_float(number, style):
    parser = argparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--shift", type=float)
    assert parser.parse_args(passed(style, shift=number)).shift == number


def test_argparse_reads_switches_lists_and_text_that_looks_like_an_option():
    parser = argparse.ArgumentParser()
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--input_size", nargs=3, type=int)
    parser.add_argument("--suffix")
    given = {"amp": False, "input_size": [3, 32, 32], "suffix": "-x"}
    known, strangers = parser.parse_known_args(passed("flags", **given))
    assert (vars(known), strangers) == (given, [])


@pytest.mark.parametrize(
    ("name", "value", "word"),
    [
        ("+model.dropout", 0.1, "+model.dropout=0.1"),
        ("model/backbone", "resnet18", "model/backbone=resnet18"),
        ("++optim.lr", -5e-05, "++optim.lr=-5e-05"),
        ("~callbacks", None, "~callbacks"),
        ("db@backup", None, "db@backup=null"),
        ("tags", "a,b", "tags='a,b'"),
        ("version", "1.10", "version='1.10'"),
        ("answer", "True", "answer='True'"),
        ("note", "it's C:\\", "note='it\\'s C:\\\\'"),
        ("layers", {"a b": ["x y", 2]}, "layers={a\\ b:['x y',2]}"),
    ],
)
def test_hydra_overrides(name, value, word):
    assert passed("hydra", **{name: value}) == [word]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("fit {data.training} --output {model_dir}", ["/my data", "--output", "/my models", "--lr", "0.1"]),
        ("fit {args} {output_dir}/a --to={checkpoint_dir}", ["--lr", "0.1", "/out/a", "--to=/saved"]),
        ("fit --rate {params.lr} {trial} {seed}", ["--rate", "0.1", "0", "0"]),
        (
            "fit \\\r\n  '{{trial}}' '{\"a\": 1}' ${x} '&&' {params.lr}",
            ["{trial}", '{"a": 1}', "${x}", "&&", "0.1"],
        ),
        ("# It's ours\nfit a#b  # why\n  <unk> '>1' '#'\n", ["a#b", "<unk>", ">1", "#", "--lr", "0.1"]),
        (["fit", 3, {"model_dir": None}, "a b", "{params.lr}"], ["3", "/my models", "a b", "0.1"]),
    ],
)
def test_placeholders_are_filled_in_whole_words(command, words):
    assert process(command, hyperparameters={"lr": 0.1}).argv == ["fit", *words]


def test_a_folder_is_quoted_for_hydra():
    assert (
        process("fit hydra.run.dir={model_dir}/a", arg_style="hydra").argv[1]
        == "hydra.run.dir='/my models/a'"
    )


def test_values_and_variables_hold_placeholders_too():
    made = process(
        "fit {params_file}",
        arg_style="none",
        hyperparameters={"out": {"model_dir": None}, "prompt": "Q: {question}", "n": [{"seed": None}]},
        env={"LOGS": "{params.out}/logs"},
    )
    assert json.loads(made.files["/params.json"]) == {
        "out": "/my models",
        "prompt": "Q: {question}",
        "n": [0],
    }
    assert made.env["LOGS"] == "/my models/logs"


def test_a_trial_knows_its_number_and_seed_and_its_sampled_text_is_never_filled():
    tuning = search({"note": ["{model_dir}"]}, command="fit {trial} {seed}")
    trial = tuning.trial(3).with_hyperparameters({"note": "{model_dir}"})
    assert launch_of(trial).at(PLACES).argv == ["fit", "3", "7", "--note", "{model_dir}"]


def test_a_script_keeps_its_braces(tmp_path):
    (tmp_path / "fit.py").touch()
    training = Training(script=tmp_path / "fit.py", hyperparameters={"to": "{model_dir}"}, env={"A": "{x}"})
    made = launch_of(training).at(PLACES)
    assert (made.argv, made.env["A"]) == (["fit.py", "--to", "{model_dir}"], "{x}")


@given(st.lists(st.text().filter(lambda word: "\0" not in word and "\\\r\n" not in word), min_size=1))
def test_quoted_text_splits_into_its_words(words):
    assert words_of(shlex.join(words)) == words


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": "fit", "script": "fit.py"}, "command and script are both given"),
        ({}, "command or script is missing"),
        ({"command": " "}, "it is empty"),
        ({"command": "fit 'a"}, "no closing quotation"),
        ({"command": "prepare && fit"}, "no shell reads the command, so &&"),
        *(({"command": f"fit {end}"}, "no shell reads") for end in (">log", "2>/dev/null", "<in", "a; fit")),
        ({"command": "python a.py\npython b.py"}, "the line that starts with python"),
        ({"command": "cd code\nfit"}, "only a shell knows cd"),
        ({"command": "fit {trial:03d}"}, r"takes no format. Write \{trial\}"),
        ({"command": "SEED=1 fit"}, "set SEED in env"),
        ({"command": "fit {modle_dir}"}, r"no placeholder \{modle_dir\}. Did you mean \{model_dir\}"),
        ({"command": "fit {lr}"}, r"no placeholder \{lr\}.*\{params.NAME\}"),
        ({"command": "fit x{args}"}, "several words"),
        ({"command": "fit", "env": {"A": "{model_dirs}"}}, "env: there is no placeholder"),
        ({"command": "fit", "hyperparameters": {"+a": 1}}, "set arg_style: hydra"),
        ({"command": "fit", "metrics": {"a": {"file": "a.csv", "pattern": "(.)"}}}, "give one kind"),
        *(
            ({"command": "fit", "metrics": {"a": {"file": file}}}, "not inside the trial's folders")
            for file in ("/tmp/a.csv", "~/a", "../a", "{model_dir}/../../a", "{data.x}/a", "{model_dir}2/a")
        ),
    ],
)
def test_a_faulty_description_is_refused(fields, words):
    with pytest.raises(ValidationError, match=words):
        Training(**fields)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python fit.py {params.rate}", r"no placeholder \{params.rate\}.*\{params.lr\}"),
        ("python fit.py {data.images}", "--data images=LOCATION"),
        ("python fit.py {params.lr:.3f}", "takes no format"),
        ("bash -euo pipefail fti.sh", "there is no 'fti.sh'"),
        ("python -u fti.py", "there is no 'fti.py'"),
        ("python ../fit.py", "set source to its folder"),
        ("./fit.py", "not executable. Write python ./fit.py"),
        ("fit.py", "Write python fit.py"),
    ],
)
def test_a_command_that_cannot_start_is_refused_before_any_job(command, words, tmp_path):
    (tmp_path / "code").mkdir()
    for folder in (tmp_path, tmp_path / "code"):
        (folder / "fit.py").touch()
    with pytest.raises(InvalidInput, match=words):
        LocalBackend(str(tmp_path / "work")).check(
            search({"lr": [1]}, command=command, base_dir=tmp_path / "code")
        )


@pytest.mark.parametrize(
    ("command", "resources", "options"),
    [
        ("python fit.py", {}, "--once"),
        ("python3 -m fit", {"gpus": 4}, "--processes 4"),
        ("bash fit.sh", {"gpus": 4}, "--once"),
        ("bash fit.sh", {"processes_per_node": 2}, "--processes 2"),
        ("torchrun fit.py", {"processes_per_node": 2}, "--once"),
        ("python -m torch.distributed.run fit.py", {"gpus": 2, "nodes": 2}, "--once"),
    ],
)
def test_ranks_are_started_unless_the_command_may_start_its_own(command, resources, options):
    assert f"--program {options} --" in " ".join(process(command, resources=resources).launcher)


@pytest.mark.parametrize("command", ["accelerate launch fit.py", "torchrun --standalone fit.py"])
def test_a_launcher_that_cannot_learn_of_other_nodes_is_refused(command):
    with pytest.raises(InvalidInput, match="would train alone on each of the 2 nodes"):
        process(command, resources={"nodes": 2})


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"script": "fit.py"}, "set arg_style: flags"),
        ({"command": "fit"}, "Nothing names {model_dir}"),
        ({"command": "fit {model_dir} $DATA"}, "$DATA is passed as it is written"),
        ({"command": "fit {model_dir}/amp-{params.amp}"}, "keeps amp out of {args}"),
    ],
)
def test_what_is_seldom_meant_gets_a_note(fields, note):
    assert note in describe_choices(search({"amp": [True, False]}, **fields))["Note"]
    assert "Note" not in describe_choices(
        search({"amp": [True, False]}, command="fit {model_dir} a={params.amp}")
    )
