"""A signal's exception that strikes inside a finalizer is only printed, and the run would go on."""

import signal
import sys
import threading
from functools import cache

from prefect.exceptions import TerminationSignal

_SECONDS_TO_LEAVE_THE_FINALIZER = 0.1


@cache
def repeat_lost_signals() -> None:
    earlier = sys.unraisablehook

    def repeat(lost: "sys.UnraisableHookArgs") -> None:
        if not isinstance(error := lost.exc_value, TerminationSignal | KeyboardInterrupt):
            earlier(lost)
            return
        number = error.signal if isinstance(error, TerminationSignal) else signal.SIGINT
        main = threading.main_thread().ident
        timer = threading.Timer(_SECONDS_TO_LEAVE_THE_FINALIZER, signal.pthread_kill, [main, number])
        timer.daemon = True
        timer.start()

    sys.unraisablehook = repeat
