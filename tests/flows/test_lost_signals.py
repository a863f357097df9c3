import signal
import sys
import time
import weakref

import pytest
from prefect.exceptions import TerminationSignal

from prefect_training.tasks.lost_signals import repeat_lost_signals


@pytest.mark.parametrize(
    ("number", "error"),
    [(signal.SIGTERM, TerminationSignal(signal.SIGTERM)), (signal.SIGINT, KeyboardInterrupt())],
)
def test_a_signal_that_strikes_in_a_finalizer_still_ends_the_wait(monkeypatch, request, number, error):
    def strike(*_):
        raise error

    def collect_and_wait():
        weakref.finalize(set(), signal.raise_signal, number)
        time.sleep(60)

    before = signal.signal(number, strike)
    request.addfinalizer(lambda: signal.signal(number, before))
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    repeat_lost_signals.__wrapped__()
    with pytest.raises(type(error)):
        collect_and_wait()
