import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sagemaker_training import mapping

from prefect_training.training import script_mode
from prefect_training.training.metrics import Metrics, default_pattern

# Negative numbers differ on purpose: argparse would take the toolkit's -5e-05 for an option.
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(min_value=0) | st.text()
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.text(), SCALARS, max_size=3)


@given(st.dictionaries(st.text("abc-_", min_size=1, max_size=4), VALUES, max_size=4))
def test_hyperparameters_arrive_as_from_aws_toolkit(given):
    assert script_mode.arguments(given) == mapping.to_cmd_args(given)
    expected = mapping.to_env_vars({"hps": given, **{f"hp_{name}": value for name, value in given.items()}})
    assert expected.items() <= script_mode.environment(given, {}, "/model", "/output").items()


def values_in(*lines, pattern):
    metrics = Metrics({"loss": pattern})
    metrics.read(lines)
    return metrics.history["loss"]


@given(st.floats(), st.sampled_from(["loss={!r}", "epoch 3, loss: {!r}, lr=1", '{{"loss": {!r}}}']))
def test_the_default_pattern_reads_any_printed_float(number, form):
    (read,) = values_in(form.format(number), "val_loss=7", pattern=default_pattern("loss"))
    assert read == number or (math.isnan(read) and math.isnan(number))


@pytest.mark.parametrize(("line", "values"), [("loss=0.5, loss=.25;", [0.5, 0.25]), ("loss=pending", [])])
def test_a_loose_pattern_takes_numbers_only(line, values):
    assert values_in(line, pattern=r"loss=(\S+)") == values
