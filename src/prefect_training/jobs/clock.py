"""Time, as something that is passed in, so that rules about days can be tried in a moment."""

import time
from datetime import UTC, datetime

_LONGEST_NAP_SECONDS = 0.5


class Clock:
    """The machine's own."""

    def now(self) -> datetime:
        """For records."""
        return datetime.now(UTC)

    def seconds(self) -> float:
        """For deadlines: from no particular start, and never set back."""
        return time.monotonic()

    def nap(self, seconds: float) -> None:
        """Sleep at most this long. Waking early lets the sleeper notice a cancel."""
        time.sleep(min(seconds, _LONGEST_NAP_SECONDS))
