import pytest
from pydantic import ValidationError

from prefect_training import Resources
from prefect_training.jobs.identity import canonical


@pytest.mark.parametrize("typed", [2, 2.0, "2", "2.0"])
def test_a_whole_number_of_gpus_stays_one(typed):
    resources = Resources(gpus=typed)
    assert repr(resources.gpus) == "2"
    assert canonical(resources.as_written()) == b'{"gpus":2}'
    assert resources.model_dump_json(exclude_defaults=True) == '{"gpus":2}'
    assert (resources.ranks_per_node, resources.gpu_share) == (2, None)


def test_a_share_is_one_rank_on_one_gpu():
    resources = Resources.model_validate_json(Resources(gpus="0.25").model_dump_json())
    assert (resources.gpu_share, resources.gpus_per_node, resources.ranks_per_node) == (0.25, 1, 1)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (1.5, "neither a whole number of GPUs nor a share of one; write 2, or a fraction"),
        (1e-9, "from 0.001 to 1"),
        (-0.5, "greater than or equal to 0"),
        ("inf", "finite"),
        ("nan", "finite"),
        ("half", "valid number"),
    ],
)
def test_other_numbers_of_gpus_are_refused(typed, message):
    with pytest.raises(ValidationError, match=message) as refusal:
        Resources(gpus=typed)
    assert refusal.value.error_count() == 1


def test_the_form_has_one_box_for_gpus():
    field = Resources.model_json_schema()["properties"]["gpus"]
    assert (field["type"], field["minimum"], "anyOf" in field) == ("number", 0, False)
