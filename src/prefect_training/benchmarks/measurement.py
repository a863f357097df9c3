"""The description of what to measure, and bringing its results to the worker."""

import shutil
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from prefect_training.benchmarks.units import parse_size
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.description import Description, Text
from prefect_training.jobs.job import Job
from prefect_training.jobs.logs import LogReader
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.secrets import redact
from prefect_training.jobs.work import Environment
from prefect_training.training.description import Training

LOG_FILE = "job.log"


def _bytes(given: object) -> int:
    size = parse_size(str(given))
    if not size or size % 4:
        raise ValueError(f"{given!r} is not a size in whole 4-byte numbers; write it like 4096, 1MB or 64MiB")
    return size


Size = Annotated[int, BeforeValidator(_bytes), WithJsonSchema({"type": ["integer", "string"]})]


class Measurement(Description):
    """Timed torch.distributed copies and all-reduces, or your own benchmark in their place."""

    resources: Resources = Field(Resources(), title="Resources")
    sizes: tuple[Size, ...] = Field(
        (32 << 20,), min_length=1, title="Copy sizes", description="Sent between each pair, such as 64MiB."
    )
    all_reduce_sizes: tuple[Size, ...] = Field(
        tuple(1024 * 4**step for step in range(8)), title="All-reduce sizes", description="Skipped if empty."
    )
    warmup: int = Field(3, ge=0, title="Warm-up", description="Untimed repeats before the timed ones.")
    repeats: int = Field(15, ge=3, title="Repeats", description="The median of these counts.")
    command: tuple[Text, ...] = Field(
        (),
        title="Your command",
        description="Its log and its files in $PREFECT_TRAINING_OUTPUT_DIR are read.",
    )
    script: Text | None = Field(None, title="Your batch script", description="In place of a command.")
    env: Environment = Field({}, title="Environment", description="Variables set in the job.")

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.command and self.script:
            raise ValueError("give a command or a script, not both")
        if (
            not (self.command or self.script)
            and self._resources.ranks_per_node * self.resources.node_count < 2
        ):
            raise ValueError("one rank has nobody to copy to; ask for more nodes, GPUs or processes_per_node")
        return self

    @property
    def _resources(self) -> Resources:
        """With nothing asked for, two processes on one machine."""
        asked = self.resources
        if asked.node_count > 1 or asked.gpus or asked.processes_per_node:
            return asked
        return asked.model_copy(update={"processes_per_node": 2})

    def work(self) -> Job | Training:
        """What runs. Our own program is a `Training`, which is how every compute starts ranks."""
        if self.command or self.script:
            return Job(
                name="benchmark",
                command=self.command,
                script=self.script,
                resources=self.resources,
                env=self.env,
            )
        sweep = ",".join(map(str, sorted(set(self.all_reduce_sizes))))
        return Training(
            name="benchmark",
            script="measure.py",
            base_dir=str(Path(__file__).parent),
            exclude=("*", "!/measure.py"),
            hyperparameters={
                "sizes": ",".join(map(str, sorted(set(self.sizes)))),
                **({"all-reduce-sizes": sweep} if sweep else {}),
                "warmup": self.warmup,
                "repeats": self.repeats,
                **({} if self.resources.gpus else {"device": "cpu"}),
            },
            resources=self._resources,
            env=self.env,
        )


def fetch_results(work: Job | Training, attempt: Attempt, backend: Backend, parent: Path) -> Path:
    """Copy what the job measured into a folder of its own in `parent`, and return that."""
    folder = parent / f"measured-{attempt.job_name}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if isinstance(work, Training):
        backend.fetch_model(backend.model_location(attempt), folder)
    else:
        backend.files.fetch(backend.output_location(attempt), folder)
        log = "\n".join(LogReader(backend, attempt).new_lines(ended=True))
        (folder / LOG_FILE).write_text(redact(log, work.env) + "\n", encoding="utf-8")
    return folder
