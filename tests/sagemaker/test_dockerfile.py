from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_training import InvalidInput
from prefect_training.sagemaker.dockerfile import base_image, require_base

BASE = "763104351884.dkr.ecr.eu-west-1.amazonaws.com/pytorch-training:2.8-gpu-py312"
PIECES = ["FROM", "ARG", "AS", " ", "\n", "\\", "#", "$", "{", "}", ":-", "=", '"', "a", "<<", "--", "`"]


@pytest.mark.parametrize(
    "text",
    [
        "# FROM wrong\n  from right:1\n",
        "FROM --platform=linux/amd64 \\\n# wrong\n\n  right:1 AS last\n",
        "# escape=`\nFROM `\n right:1\nCOPY . C:\\\n",
        'ARG NAME="right" TAG=1\nARG IMAGE=$NAME:${TAG}\nFROM $IMAGE',
        "ARG TAG\nARG OTHER=1\nFROM right${TAG:+wrong}:${TAG:-${OTHER}}",
        "ARG GIVEN=wrong\nFROM right:$GIVEN",
        "ARG A=right:1\nFROM wrong\nARG A=wrong\nFROM $A",
        "FROM right:1 AS Base\nFROM wrong AS tools\nFROM base as middle\nFROM middle\nCOPY --from=tools / /",
        "FROM right:1\nRUN python <<'END'\nfrom wrong import x\nEND\nRUN echo \\\nFROM wrong",
    ],
)
def test_the_base_is_that_of_the_last_stage(text):
    assert base_image(text, {"GIVEN": "1"}) == "right:1"


@pytest.mark.parametrize(
    "expected", [BASE, "pytorch-training", "pytorch-training:2.*", "7631*/pytorch-training"]
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_expected_base_may_be_given_in_part(tmp_path, expected, encoding, newline):
    (file := tmp_path / "Dockerfile").write_text(f"FROM \\\n{BASE}\n", encoding, newline=newline)
    require_base(str(file), expected, {})
    file.write_text(f"# FROM {BASE}\nFROM not-pytorch-training:2.8\n")
    with pytest.raises(InvalidInput, match=r"is built on not-pytorch-training:2\.8"):
        require_base(str(file), expected, {})


@pytest.mark.parametrize(("text", "words"), [("# FROM a", "no FROM"), ("ARG T\nFROM a:$T", "set build_args")])
def test_a_base_that_cannot_be_told_is_not_guessed(text, words):
    with pytest.raises(ValueError, match=words):
        base_image(text, {})


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_gives_a_base_or_a_reason(text):
    with suppress(ValueError):
        assert base_image(f"FROM first\n{text}", {}).strip()
