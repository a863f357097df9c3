import re

import pytest

from prefect_training import InvalidInput
from prefect_training.flows import pipeline, train
from prefect_training.flows.hpo import choose_tuning, main
from prefect_training.jobs.identity import identify
from prefect_training.training.bundle import source_bundle
from tests.support.searches import write_search


@pytest.fixture
def config(tmp_path):
    return write_search(tmp_path, "my project")


def load(config):
    return choose_tuning(None, str(config), None)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("max_trials", "max_trails", "unknown field 'max_trails'; did you mean 'max_trials'?"),
        ("  script", "  scirpt", "training: unknown field 'scirpt'"),
        ("log: true", "lgo: true", "space.lr.float: unknown field 'lgo'"),
        ("high: 1e-1", "high: 1e-4", "space.lr.float: the range is empty"),
        ("low: 1e-3", "low: 0", "space.lr.float: a log range must start above 0"),
        ("{type: float, low: 1e-3, high: 1e-1, log: true}", "[]", "space.lr.categorical: the range is empty"),
        ("{type: float, low: 1e-3, high: 1e-1, log: true}", "{low: 0, high: 1}", "add type: integer or"),
        ("train.py", "trian.py", "script: there is no 'trian.py' in"),
        ("direction: minimize\n", "", "direction: this field is missing"),
        ("seed: 0", "strategy: grid", "space.lr is a float range"),
        ("seed: 0", "max_time: 60", "max_time: 60 is not a duration with a unit"),
        ("seed: 0", "max_trials: 3", 'line 10 is not valid YAML: found duplicate key "max_trials"'),
        ("  script: ", "  script:\xa0", "It has no-break spaces"),
        ("seed: 0", "seed: {[{a: 1}]: 1}", "Put values with braces"),
        ("seed: 0", "seed: !!bool x", "a tag or a version that cannot be read"),
        ("  script", "\tscript", "line 2 is not valid YAML"),
        ("  env", "  metrics: {loss: 'loss=.*'}\n  env", "training.metrics.loss: 'loss=.*' captures nothing"),
        ("  env", "  metrics: {acc: 'acc=(.*)'}\n  env", "objective 'loss' is not among training.metrics"),
        ("  env", "  hyperparameters: {lr: 1}\n  env", "lr is in both space and training.hyperparameters"),
    ],
)
def test_mistakes_are_refused_by_name(old, new, words, config):
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(InvalidInput, match=re.escape(words)):
        load(config)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("max_trials", "Max-Trials").replace("minimize", "Minimise").encode(),
        lambda text: text.replace("training:", "Training:").replace("1e-3", "0.001").encode(),
    ],
)
def test_ordinary_variations_give_the_same_search(save, config):
    clean = load(config)
    config.write_bytes(save(config.read_text()))
    assert load(config) == clean
    assert clean.space["lr"].low == 0.001


def aliases(levels, body):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {body.replace('*', f'*a{n}')}\n" for n in range(levels)
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (aliases(9, "[*, *, *, *, *, *, *, *, *]"), "aliases .* over the limit of 1 MB"),
        (aliases(12, "{<<: [*, *, *, *, *, *, *, *, *]}"), "aliases .* over the limit of 1 MB"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 101}]", "aliases .* over the limit of 1 MB"),
        (aliases(60, "[*]"), "aliases .* more than 50 levels"),
        ("a: &a [*a]", "aliases .* more than 50 levels"),
        ("a: " + "[" * 5000 + "]" * 5000, "more than 50 levels"),
        ("- " * 5000 + "a", "more than 50 levels"),
        ("#" * 1_000_001, "over the limit of 1 MB"),
    ],
    ids=["lists", "merges", "text", "chain", "circle", "brackets", "dashes", "file"],
)
def test_a_config_past_a_limit_is_refused(text, words, config):
    config.write_text(text)
    with pytest.raises(InvalidInput, match=words):
        load(config)


def test_aliases_and_merges_work_within_the_limits(config):
    given = "  hyperparameters: {a: &a {x: 1}, b: *a, c: {<<: *a, y: 2}}\n  env"
    config.write_text(config.read_text().replace("  env", given))
    assert load(config).training.hyperparameters == {"a": {"x": 1}, "b": {"x": 1}, "c": {"x": 1, "y": 2}}


def test_values_keep_their_meaning(config):
    given = "  hyperparameters: {decay: 1e-3, day: 2024-01-02, country: no, at: 11:00:00, v: '1.10'}\n  env"
    config.write_text(config.read_text().replace("  env", given))
    meant = {"decay": 0.001, "day": "2024-01-02", "country": "no", "at": "11:00:00", "v": "1.10"}
    assert load(config).training.hyperparameters == meant


def test_a_project_cloned_elsewhere_is_the_same_search(config, tmp_path):
    assert identify(load(config), "key", "here") == identify(load(write_search(tmp_path)), "key", "here")


def test_a_dry_run_shows_the_choices_and_leaves_nothing(config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["--config", str(config), "--max-trials", "7", "--dry-run"])
    shown = capsys.readouterr().out
    assert "7 trials, 2 at a time" in shown
    assert "train.py --lr 0.0" in shown
    assert list(tmp_path.iterdir()) == [config.parent]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--config", "absent.yaml"], "Cannot read absent.yaml"),
        (["--max-trials", "0"], "max_trials: Input should be greater than or equal to 1"),
        (["--data", "absent.tar", "--dry-run"], "finds nothing at"),
        (["--compute", "slurm", "--dry-run"], "does not name a block"),
    ],
)
def test_a_mistake_on_the_command_line_is_one_line(flags, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags)
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_only_the_config_itself_stays_out_of_the_snapshot(config):
    (config.parent / "conf").mkdir()
    (config.parent / "conf" / config.name).touch()
    assert sorted(source_bundle(load(config).training).files) == ["conf/search.yaml", "train.py"]


@pytest.mark.parametrize("command", [train, pipeline])
def test_a_version_keeps_its_zero_and_a_number_stays_one(command, config, capsys):
    given = "  hyperparameters: {tag: latest, scale: 2.0}\n  env"
    config.write_text(config.read_text().replace("  env", given))
    typed = ["cuda=12.10", "tag=0.10", "scale=1.50", "drop=0.10", "decay=1e-3", "epochs=10", "width=2.0"]
    command.main(["--config", str(config), *(f"--set={setting}" for setting in typed), "--dry-run"])
    words = "--cuda 12.10 --decay 0.001 --drop 0.1 --epochs 10 --scale 1.5 --tag 0.10 --width 2.0"
    assert words in capsys.readouterr().out


def test_text_from_the_run_form_keeps_its_zero(config):
    form = {"training": {"script": "train.py", "base_dir": str(config.parent), "env": {"CUDA": "12.10"}}}
    given = train.train.validate_parameters(form | {"hyperparameters": {"cuda": "12.10"}})
    training = train.choose_training(given["training"], None, None, given["hyperparameters"])
    assert (training.env, training.hyperparameters) == ({"CUDA": "12.10"}, {"cuda": "12.10"})
