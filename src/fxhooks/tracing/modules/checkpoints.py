"""``checkpoint``: one node, with names for the operations of the modules that it runs.

At a call, a module that holds a hooked name runs on a graph of its own.
"""

import itertools

from fxhooks.graph.torchvision_names import assign_names
from fxhooks.runtime import nodes
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Untraceable
from fxhooks.tracing.modules.calls import Calls, codes_of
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
    def __init__(self, calls: Calls) -> None:
        self.session = calls.session
        self.builder = calls.recorder.builder
        self.calls = calls

    def record(self, checkpoint: AnyFunction, /, *args: object, **kwargs: object) -> object:
        if getattr(self.calls.chooser, "opens_checkpoints", False):
            return self._trace_through(args, kwargs)
        self.calls.recorder.decisions.settle()
        if args and callable(args[0]) and self.session.call.failure is None:
            given = {name: each for name, each in kwargs.items() if name not in _OWN_OPTIONS}
            for name, place in self._rehearse(args[0], args[1:], given).items():
                self.calls.ledger.note_hidden(name, place)
        return self.calls.recorder.record("call_function", checkpoint, args, kwargs, unseen=True)

    def _trace_through(self, args: Args, kwargs: Kwargs) -> object:
        """For a graph that is only read for its names."""
        function, start = args[0], self.builder.serial
        given = {name: each for name, each in kwargs.items() if name not in _OWN_OPTIONS}
        result = self.session.run(Phase.TRACING, function, *args[1:], **given)
        for node, path, _ in self.builder.names_since(start):
            if path == self.session.call.path:
                node.meta[IN_CHECKPOINT] = True
        return result

    def _rehearse(
        self, function: AnyFunction, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> dict[str, nodes.Place]:
        """Trace the function, only to take its nodes back."""
        calls, call, start = self.calls, self.session.call, self.builder.serial
        mark = calls.attempts.begin((function, *args), kwargs)
        was_rehearsing, calls.is_rehearsing = calls.is_rehearsing, True
        watched, body = dict(call.watched), call.body
        try:
            with self.builder.never_finishing():
                self.session.run(Phase.TRACING, function, *args, **kwargs)
            named = self.builder.names_since(start)
            assign_names(named)
            newest_first = reversed(self.builder.tracer.graph.nodes)
            made = itertools.takewhile(
                lambda n: n.meta.get(nodes.SERIAL, start) >= start, newest_first
            )
            entered = set(map(nodes.entered_path, made))
            if codes_of(function)[-1:] == body[-1:]:  # its own forward, undecorated
                entered.add(call.path)
            return {
                node.meta[nodes.NAME][1]: node.meta[nodes.PLACE]
                for node, *_ in named
                if nodes.PLACE in node.meta and node.meta[nodes.PLACE].module in entered
            }
        except (Exception, Untraceable):  # then it has no names, as a leaf has none
            return {}
        finally:
            calls.is_rehearsing, call.failure, call.body = was_rehearsing, None, body
            for entry, _ in call.watched.values():
                entry.settle()
            call.watched = watched
            calls.attempts.take_back(mark)
