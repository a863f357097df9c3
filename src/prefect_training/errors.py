"""The root of the errors that explain themselves."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class TrainingError(Exception):
    """Its message names the thing, the cause and the next step, so it is shown without a traceback."""


class InvalidInput(TrainingError, ValueError):
    """Something the user gave cannot work. Trying again unchanged will not help."""


class TransientError(TrainingError):
    """A service did not answer or was busy. The same call may work later."""


@contextmanager
def explained_exit() -> Iterator[None]:
    """End a command with a short message and a non-zero status in place of a traceback."""
    try:
        yield
    except TrainingError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InvalidInput) else 1) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
