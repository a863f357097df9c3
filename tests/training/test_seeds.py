import math

import pytest

from prefect_training import JobState, Training
from prefect_training.training.result import TrainingResult
from prefect_training.training.seeds import Seeds, is_handed_its_seed, with_seeds


def seeds_with(*losses):
    """None is a seed that failed after it had printed a good value."""
    results = {
        seed: TrainingResult.model_construct(
            state=JobState.FAILED if loss is None else JobState.COMPLETED,
            history={"loss": [loss or 0.0]},
            **dict.fromkeys(("job_id", "log", "model"), ""),
        )
        for seed, loss in enumerate(losses, 1)
    }
    return Seeds.of(results, {"loss": 0.5})


def test_the_spread_leaves_out_seeds_that_failed_or_diverged():
    seeds = seeds_with(None, math.nan, 3.0, 1.0, 2.0)
    assert seeds.lines() == ["loss 2 ± 1, from 1 to 3 (3 of 5 seeds); the search had 0.5"]
    assert [seeds.best(aim).seed for aim in ({"loss": "minimize"}, {"loss": "maximize"})] == [4, 3]


def test_equal_values_are_pointed_out_and_one_value_has_no_spread():
    assert "Every seed gave the same values" in seeds_with(1.0, 1.0).lines()[-1]
    assert seeds_with(1.0).lines() == ["loss 1 (1 of 1 seeds); the search had 0.5"]


@pytest.mark.parametrize(
    ("fields", "seeds", "is_handed"),
    [
        ({"command": "fit --rng {seed}"}, [1, 2], True),
        ({"script": "fit.py", "hyperparameters": {"seed": 41}}, [42, 43], True),
        ({"script": "fit.py", "hyperparameters": {"name": "{seed}"}}, [1, 2], False),
    ],
)
def test_each_copy_has_its_own_seed(fields, seeds, is_handed):
    training = Training(**fields)
    copies = with_seeds(training, 2)
    assert (list(copies), is_handed_its_seed(training)) == (seeds, is_handed)
    for seed, copy in copies.items():
        assert copy.trial.seed == int(copy.env["PREFECT_TRAINING_SEED"]) == seed
        assert copy.hyperparameters.get("seed", seed) == seed
