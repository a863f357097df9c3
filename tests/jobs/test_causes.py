import pytest

from prefect_training.jobs.causes import last_error, likeness


def traceback(last, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "fit.py", line 3, in <module>', "    fit()", last]
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            traceback("KeyError: 'a'") + "During handling:\n" + traceback("my.Stop: now") + "wandb: done",
            "my.Stop: now",
        ),
        (
            traceback("RuntimeError: no", "[rank1]: ") + "srun: error: n1: task 0: Exited with exit code 1",
            "RuntimeError: no",
        ),
        (
            traceback("ValueError: own")
            + traceback("torch.errors.ChildFailedError: ")
            + "fit.py FAILED\n" * 20,
            "ValueError: own",
        ),
        (
            traceback("TypeError: Error in call:\nno width")
            + "\nSet the environment variable HYDRA_FULL_ERROR=1",
            "TypeError: Error in call: no width",
        ),
        (
            "usage: fit.py [-h]\nfit.py: error: unrecognized arguments: --lr 1\n",
            "fit.py: error: unrecognized arguments: --lr 1",
        ),
        (
            "Could not override 'lr'.\nTo append to your config use +lr=1\n    full_key: lr\n",
            "Could not override 'lr'.",
        ),
        ("loading\nthe batch is too large\nprefect-training: metric a=1 last=1\n", "the batch is too large"),
        ("bad token s3cr3t-value\n", "bad token ***"),
        (
            "bad data\n10:00:00,000 sagemaker-training-toolkit ERROR Reporting training FAILURE\nError: ours",
            "bad data",
        ),
        (
            traceback("OSError: full") + "Exception ignored in: <f>\n" + traceback("TypeError: x"),
            "OSError: full",
        ),
        (traceback("ImportError: apex") + "going on\nfit.py: error: no --lr\n", "fit.py: error: no --lr"),
        ("start\n\r10%|#| 1/9 [00:01<00:02, 1it/s]the loss is NaN\n\r20%|#| 2/9 [00:01]", "the loss is NaN"),
        ("start\nE0101 10:00:00.1 7 fit.py:3] bad shard\n", "E0101 10:00:00.1 7 fit.py:3] bad shard"),
        (
            'Fatal Python error: Aborted\n\n  File "fit.py", line 3 in fit\n\nExtension modules: a, b',
            "Fatal Python error: Aborted",
        ),
        ("", ""),
    ],
)
def test_the_scripts_own_last_error(log, cause):
    assert last_error(log.encode(), {"HUB_TOKEN": "s3cr3t-value"}) == cause


def test_failures_that_differ_only_in_numbers_are_alike():
    assert (
        likeness("unrecognized: --lr 1e-05")
        == likeness("unrecognized: --lr 0.3")
        != likeness("unrecognized: --wd 1")
    )
