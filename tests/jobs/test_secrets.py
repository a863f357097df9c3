import pytest

from prefect_training import Job
from prefect_training.jobs.identity import identify
from prefect_training.jobs.secrets import redact

HARMLESS = """METRIC_KEY SORT_KEY sort-key sortKey SM_HP_METRIC_KEY BEST_METRIC_KEY LABEL_KEY PUBLIC_KEY
    TOKENIZER TOKENIZERS_PARALLELISM MAX_TOKENS EOS_TOKEN PAD_TOKEN_ID TOKEN_BUDGET KEY_COLUMN KEYWORDS
    SSH_KEY_PATH HF_TOKEN_FILE SSH_AUTH_SOCK AUTH_METHOD AUTHOR"""
SECRET = """HF_TOKEN API_KEY APIKEY apiKey KEY TOKEN OPENAI_KEY WANDB_API_KEY WANDB_KEY_2 PRIVATE_KEY SSH_KEY
    AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN DB_PASSWORD PGPASSWORD CLIENT_SECRET BASIC_AUTH
    COSMOS_PRIMARY_KEY BIOMETRIC_KEY METRIC_API_KEY METRIC_KEY_SECRET SORT_KEY_TOKEN PAD_TOKEN_KEY
    LABEL_STUDIO_KEY KEY_FILE_PASSWORD KEY_FILE_CONTENTS API_KEY_FILE_TOKEN"""


@pytest.mark.parametrize("name", HARMLESS.split())
def test_a_name_that_only_sounds_secret_is_shown(name):
    assert redact("best val/accuracy: 0.9", {name: "val/accuracy"}) == "best val/accuracy: 0.9"
    assert redact(f"export {name}=val/accuracy", {}) == f"export {name}=val/accuracy"


@pytest.mark.parametrize("name", SECRET.split())
def test_a_secret_is_masked(name):
    assert redact("signing in with open-sesame", {name: "open-sesame"}) == "signing in with ***"


def test_a_secret_is_masked_also_where_a_harmless_name_holds_it(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "open-sesame")
    assert redact("SORT_KEY=open-sesame", {"SORT_KEY": "open-sesame"}) == "SORT_KEY=***"


def test_what_counts_as_secret_has_no_part_in_an_identity():
    job = Job(name="fit", command=["true"], env={"METRIC_KEY": "val/accuracy", "HF_TOKEN": "open-sesame"})
    assert identify(job, "key", "/work") == "bbb65d81e97c8a82c244ce3d2edb81e2e2562bd82402bc298fa7bf1ce806a506"
