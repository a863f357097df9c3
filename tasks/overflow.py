"""Giving a search a second compute, to which its data goes only when the first trial does."""

from collections.abc import Callable
from functools import cache

from prefect_training.blocks.compute import Compute
from prefect_training.tasks.coco import with_archives_unpacked
from prefect_training.tasks.runs import current_run
from prefect_training.training.description import Training


def with_overflow(
    compute: Compute,
    overflow: Compute,
    planned: Training,
    key: str | None,
    prepare: Callable[[], Training] | None = None,
) -> Compute:
    """`planned` has the data as the overflow is to see it. `prepare` puts it there, and is called once."""

    @cache
    def prepared() -> Training:
        return with_archives_unpacked(prepare() if prepare else planned, overflow.awaiting({}), key)

    # So that a cancel also finds the jobs that are only there, such as the one that installs requirements.
    current_run(key, overflow)
    return compute.overflowing_to(
        overflow,
        lambda work: (
            work.model_copy(update={"data": planned.data}) if work.program.input_locations() else work
        ),
        lambda trial: trial.model_copy(update={"data": prepared().data}),
    )
