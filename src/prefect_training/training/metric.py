"""The description of where a script reports a metric."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from prefect_training.jobs.description import Description, Text
from prefect_training.training.metrics import check_pattern
from prefect_training.training.placeholders import FOLDERS

_TAKES = {"minimum": "min", "maximum": "max", "latest": "last"}


def _take(given: object) -> object:
    return _TAKES.get(word := given.strip().lower(), word) if isinstance(given, str) else given


def _inside_the_trial(file: str) -> str:
    """Elsewhere, parallel trials would read each other's numbers."""
    starts_outside = re.match(rf"[/~$]|\w+://|\{{(?!({'|'.join(FOLDERS)})\}}/)", file)
    if starts_outside or ".." in PurePosixPath(file).parts:
        raise ValueError(
            f"{file} is not inside the trial's folders. Start it with {{model_dir}}/, {{output_dir}}/ or "
            "{checkpoint_dir}/, or give a path from the folder in which the script runs"
        )
    return file


class Metric(Description):
    """A number that a script reports: in its log, or with `file` in a CSV, JSON or JSON Lines file."""

    pattern: Annotated[str, AfterValidator(check_pattern)] | None = Field(
        None, description="A regular expression whose group captures the number. NAME=0.5 and kin if unset."
    )
    file: Annotated[Text, Field(min_length=1), AfterValidator(_inside_the_trial)] | None = Field(
        None, description="Such as {model_dir}/**/summary.csv."
    )
    column: Text | None = Field(None, description="The column or key. The metric's own name if unset.")
    take: Annotated[Literal["last", "min", "max"], BeforeValidator(_take)] = Field(
        "last", description="Which of its values counts."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.pattern and (self.file or self.column):
            raise ValueError("pattern reads the log, while file and column read a file; give one kind")
        return self
