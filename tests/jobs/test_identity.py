"""If a pinned value here changes, an upgrade would start users' running jobs a second time."""

import hashlib
import pickle
from datetime import timedelta

import pytest

from prefect_training import Job, Resources, RetryPolicy, Training, Tuning
from prefect_training.jobs.identity import identify, identify_part, slug

JOB = {"name": "prep", "command": ["python", "prep.py"], "env": {"B": "é", "A": "1"}}
TRAINING = Training(script="train.py", hyperparameters={"epochs": 3}, data={"training": "s3://b/coco.tar"})
TUNING = {
    "training": TRAINING,
    "space": {"lr": {"low": 1e-4, "high": 0.1, "log": True}, "optimizer": ["adam", "sgd"]},
    "objective": "loss",
    "direction": "minimize",
}
WRITTEN_TRAINING = (
    '{"data":{"training":"s3://b/coco.tar"},"hyperparameters":{"epochs":3},"script":"train.py"}'
)


def identity(work):
    return identify(work, "key", "/work")


@pytest.mark.parametrize(
    ("work", "written"),
    [
        (
            Job(**JOB, resources=Resources(gpus=2, memory="32G", time_limit="1:30:00")),
            '{"command":["python","prep.py"],"env":{"A":"1","B":"\\u00e9"},"name":"prep",'
            '"resources":{"gpus":2,"memory":"32G","time_limit":"1h30m"}}',
        ),
        (TRAINING, WRITTEN_TRAINING),
        (
            Tuning(**TUNING),
            '{"direction":"minimize","objective":"loss","space":{"lr":{"high":0.1,"log":true,"low":0.0001},'
            f'"optimizer":{{"values":["adam","sgd"]}}}},"training":{WRITTEN_TRAINING}}}',
        ),
    ],
)
def test_identities_are_pinned(work, written):
    hashed = f'{{"kind":"{type(work).__name__}","place":"/work","scope":"key","version":1,"work":{written}}}'
    assert identity(work) == hashlib.sha256(hashed.encode()).hexdigest()


def test_a_trials_identity_is_pinned():
    hashed = b'{"study":"abc","trial":3,"version":1}'
    assert identify_part({"study": "abc", "trial": 3}) == hashlib.sha256(hashed).hexdigest()


def test_policy_budget_checkout_and_spelling_are_outside_the_identity():
    assert identity(Job(**JOB, retry=RetryPolicy(lost=2), base_dir="/tmp/clone")) == identity(Job(**JOB))
    assert identity(Job(**JOB, resources=Resources(time_limit="60m"))) == identity(
        Job(**JOB, resources=Resources(time_limit=timedelta(hours=1)))
    )
    retried = TRAINING.model_copy(update={"retry": RetryPolicy(lost=1)})
    larger = Tuning(**{**TUNING, "training": retried}, max_trials=99, max_parallel=4, max_time="1h")
    assert identity(larger) == identity(Tuning(**TUNING))


def test_a_description_keeps_its_identity_through_a_run_form():
    tuning = Tuning(**TUNING, max_time="2h")
    assert identity(Tuning.model_validate_json(tuning.model_dump_json())) == identity(tuning)


def test_scope_place_and_description_each_make_another_job():
    job = Job(**JOB)
    others = [
        identify(job, "other", "/work"),
        identify(job, "key", "/other"),
        identity(Job(**JOB, source=".")),
    ]
    assert len({identity(job), *others}) == 4


def test_slugs_are_safe_names():
    assert [slug("../Café 100% | x"), slug("模型"), slug("a" * 39 + " b")] == ["cafe-100-x", "job", "a" * 39]


def test_a_description_pickled_before_a_field_existed_opens_whole():
    job = Job(**JOB, retry=RetryPolicy())
    del job.retry.__dict__["ignore_changes"]
    object.__setattr__(job, "__pydantic_private__", None)
    opened = pickle.loads(pickle.dumps(job))
    assert (identity(opened), opened.retry.ignore_changes) == (identity(Job(**JOB)), ())
