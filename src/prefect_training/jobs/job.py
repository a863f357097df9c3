"""The description of a job."""

from typing import Self

from pydantic import Field, model_validator

from prefect_training.errors import InvalidInput
from prefect_training.jobs.description import Text
from prefect_training.jobs.work import Program


class Job(Program):
    """A command or a batch script, run once.

    Without `source` it runs in the worker's current folder where the compute can see that, and else in
    the job's own folder. Files written to `$PREFECT_TRAINING_OUTPUT_DIR` are the job's output.
    """

    command: tuple[Text, ...] = Field(
        (), title="Command", description="The program and its arguments. No shell reads them."
    )
    script: Text | None = Field(
        None, title="Batch script", description="A file on the worker, in place of a command."
    )
    inputs: dict[str, Text] = Field(
        {},
        title="Inputs",
        description="Files or folders that the job reads; each is given as $PREFECT_TRAINING_INPUT_<NAME>.",
    )

    @model_validator(mode="after")
    def _one_thing_to_run(self) -> Self:
        if bool(self.command) == bool(self.script):
            raise ValueError("give either a command or a script")
        return self

    def input_locations(self) -> dict[str, str]:
        return {name: self.locate(location) for name, location in self.inputs.items()}

    def script_text(self) -> str:
        """The batch script, without a byte-order mark or Windows line ends; empty for a command."""
        if self.script is None:
            return ""
        path = self.on_worker(self.script)
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidInput(f"script: cannot read {path} ({error}). Name a UTF-8 text file.") from None
