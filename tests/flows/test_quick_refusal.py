"""A config that cannot be read is refused before Prefect's seconds of imports."""

import subprocess
import sys

import pytest

from prefect_training.cli import check_config

WITHOUT_PREFECT = "import sys; sys.modules['prefect'] = None; from prefect_training.cli import main; main()"


@pytest.mark.parametrize("words", [["hpo", "--config", "a.yaml"], ["train", "--config=a.yaml"]])
def test_a_config_over_a_limit(words, tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a [*a]")
    done = subprocess.run([sys.executable, "-c", WITHOUT_PREFECT, *words], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"50 levels deep" in done.stderr) == (2, True)


def test_a_config_of_the_users_command_is_not_ours(tmp_path):
    (config := tmp_path / "theirs.py").write_text("[not yaml")
    check_config(["--", "python", "train.py", "--config", str(config)])
    with pytest.raises(ValueError, match="not valid YAML"):
        check_config(["--config", str(config), "--", "python"])
