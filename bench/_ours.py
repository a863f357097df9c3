"""Our search over a table of curves, the same on the fake clock and with real processes."""

from _curves import HORIZON, WORKERS, Table

from prefect_training import Float, Training, Tuning


def search_over(table: Table, training: Training, strategy: str, seconds: int, seed: int) -> Tuning:
    return Tuning(
        training=training,
        space={name: Float(low=0, high=1) for name in table.names},
        objective="loss",
        direction="minimize",
        strategy=strategy,
        max_steps=table.curves.shape[1] if strategy == "hyperband" else None,
        max_trials=HORIZON * WORKERS,
        max_time=f"{seconds}s",
        max_parallel=WORKERS,
        seed=seed,
    )
