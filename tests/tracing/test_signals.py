"""A signal's handler that runs during a trace is not taken for the model's code."""

import signal

import pytest
from support import leaves_of, nested

import fxhooks


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer of POSIX")
def test_what_a_handler_writes_is_kept():
    def forward(self, x):
        for _ in range(20_000_000):  # for some tenths of a second
            pass
        return x + 1

    seen = []
    previous = signal.signal(signal.SIGVTALRM, lambda number, frame: seen.append(number))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    try:
        traced = fxhooks.symbolic_trace(nested(forward))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert seen == [signal.SIGVTALRM]
    assert not leaves_of(traced)
