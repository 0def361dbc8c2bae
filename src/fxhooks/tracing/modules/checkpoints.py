"""``checkpoint``: one node, whose function runs as it is written."""

from typing import cast

from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.modules.calls import Calls
from fxhooks.tracing.options import AnyFunction, Args, Kwargs

IN_CHECKPOINT = "fxhooks_in_checkpoint"  # in Node.meta, where a checkpoint was traced through
_OWN_OPTIONS = (
    "use_reentrant",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
    "preserve_rng_state",
)


class Checkpoints:
    """Handles ``Treatment.CHECKPOINT``. Only the tracer of ``eager/naming.py`` looks inside."""

    def __init__(self, calls: Calls) -> None:
        self.session = calls.session
        self.builder = calls.recorder.builder
        self.calls = calls

    def record(self, checkpoint: AnyFunction, /, *args: object, **kwargs: object) -> object:
        if getattr(self.calls.chooser, "opens_checkpoints", False):
            return self._trace_through(args, kwargs)
        return self.calls.recorder.record("call_function", checkpoint, args, kwargs, unseen=True)

    def _trace_through(self, args: Args, kwargs: Kwargs) -> object:
        """For a graph that is only read for its names."""
        function, start = cast(AnyFunction, args[0]), self.builder.serial
        given = {name: each for name, each in kwargs.items() if name not in _OWN_OPTIONS}
        result = self.session.run(Phase.TRACING, function, *args[1:], **given)
        for node, path, _ in self.builder.names_since(start):
            if path == self.session.call.path:
                node.meta[IN_CHECKPOINT] = True
        return result
