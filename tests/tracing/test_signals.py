"""A signal's handler that runs during a trace is not taken for the model's code."""

import signal
import sys

import pytest
from support import data, leaves_of, nested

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


def swallowing(self, x):
    try:
        return x.sin().cos()
    except Exception:
        return x


@pytest.mark.parametrize("leaves", [[], ["1"]], ids=["traced", "leaf"])
@pytest.mark.parametrize("forward", [lambda self, x: x.sin(), swallowing])
def test_what_a_handler_raises_comes_out_of_the_trace(forward, leaves):
    def time_out(number, frame):
        raise TimeoutError("too slow")

    def on_call(frame, event, arg):
        if frame.f_code is forward.__code__:
            signal.raise_signal(signal.SIGTERM)

    model, debugger = nested(forward), sys.gettrace()
    previous = signal.signal(signal.SIGTERM, time_out)
    sys.settrace(on_call)
    try:
        with pytest.raises(TimeoutError, match="too slow"):
            fxhooks.symbolic_trace(model, example_args=data(), leaf_modules=leaves)
    finally:
        sys.settrace(debugger)
        assert signal.signal(signal.SIGTERM, previous) is time_out
