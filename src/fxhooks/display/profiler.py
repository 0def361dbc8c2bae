"""Timing one call of a model, and making a row of each call within it."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FrameType

import torch
from torch import fx, nn

from fxhooks.compat.dispatcher import cuda_devices_in_use
from fxhooks.hooks.hook_list import list_hooks
from fxhooks.hooks.node_hooks import graphs_of
from fxhooks.hooks.observing import EVERY_VALUE, observe
from fxhooks.ir import nodes
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.lock import seconds_spent_tracing
from fxhooks.objects.equality import shape_of
from fxhooks.objects.nesting import Args, Kwargs, tensors_in
from fxhooks.objects.patterns import find_module
from fxhooks.tables import describe_line
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.validation.isolation import Inputs, SavedState, copy_inputs
from fxhooks.validation.runs import hook_label, unwatchable

FUNCTION = "function"
_LAYERS_FOLDER = os.path.dirname(nn.modules.__file__) + os.sep
_ONLY_PASS_CALLS_ON = (nn.modules.module.__file__, nn.modules.container.__file__)


@dataclass
class Row:
    """One call of a module or a function.

    Attributes:
        name: What node hooks and ``capture`` take: a module's path, or for a function a name such
            as ``layer1.0.add``.
        type: The module's class, or ``"function"``.
        depth: How many calls of modules are open around it.
        inputs: The shapes of the tensors among its arguments.
        outputs: Those of the tensors that it returns.
        parameters: How many the module has, its children's included.
        seconds: The time that it took, its children's included.
        hooks: Its own hooks, each as its kind and name.
        source: The line that makes the call, as ``file:line: text``; empty if that is not known.
    """

    name: str
    type: str
    depth: int
    inputs: list[list[int]]
    outputs: list[list[int]] = field(default_factory=list)
    parameters: int = 0
    seconds: float = 0.0
    hooks: list[str] = field(default_factory=list)
    source: str = ""


class CallProfiler:
    """Makes one call of a model, which it leaves as it was, and a row of each call within that.

    Module hooks give the rows of modules, and node hooks those of the values between them. So a
    row's name is one that a hook takes, whether a graph runs or the model's own code. Each
    callback is given the time on a clock that stands still while the profiler or the tracer works.

    Attributes:
        calls: The rows of each module.
        graphs: For each GraphModule in the model, the graph that was last seen to run.
    """

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.rows: list[Row] = []
        self.calls: dict[nn.Module | None, list[Row]] = defaultdict(list)
        self.graphs: dict[nn.Module | None, fx.Graph] = {}
        self._open_calls: list[tuple[nn.Module, Row]] = []
        self._last_ended: Row | None = None
        self._started: dict[str, Row] = {}  # the functions that are running, by name
        self._parts: list[Row] = []  # of the attention that is running
        self._overhead = 0.0
        self._hooks: dict[str, list[str]] = defaultdict(list)
        for hook in list_hooks(model):
            self._hooks[hook.name].append(hook_label(hook.kind, hook.function))
        skipped = unwatchable(model)
        watched = {path: module for path, module in model.named_modules() if path not in skipped}
        start, end = partial(self._timed, self._on_start), partial(self._timed, self._on_end)
        args, kwargs = copy_inputs(inputs)
        with (
            SavedState(model, inputs),
            observe(model, start, end, modules=watched, values=EVERY_VALUE),
        ):
            model(*args, **kwargs)
        # No line of the model runs when a graph calls a module, but the node remembers one.
        for gm in (each for each in model.modules() if isinstance(each, fx.GraphModule)):
            graph = self.graphs.get(gm) or next(iter(graphs_of(gm)), fx.Graph())
            for path, ends in TracedGraph.of(graph).calls.items():
                for row, node in zip(self.calls[find_module(gm, path)], ends, strict=False):
                    row.source = _source_of(node)

    def _timed(self, callback: Callable[..., None], *given: object) -> None:
        for device in cuda_devices_in_use():
            torch.cuda.synchronize(device)
        entered = time.perf_counter()
        callback(entered - self._overhead - seconds_spent_tracing(), *given)
        self._overhead += time.perf_counter() - entered

    def _on_start(self, now: float, name: str, subject: object, args: Args, kwargs: Kwargs) -> None:
        """Open a row. Until its call ends, its ``seconds`` holds the time at which it started."""
        shapes = shapes_in(*args, *kwargs.values())
        row = Row(name, FUNCTION, len(self._open_calls), shapes, seconds=now)
        row.hooks += self._hooks[name]
        if isinstance(subject, nn.Module):
            row.type, row.source = type(subject).__name__, _calling_line()
            row.parameters = sum(parameter.numel() for parameter in subject.parameters())
            self.rows.append(row)
            self.calls[subject].append(row)
            self._open_calls.append((subject, row))
        else:
            self._started[name] = row

    def _on_end(self, now: float, name: str, subject: nn.Module | fx.Node, *call: object) -> None:
        if isinstance(subject, fx.Node):
            return self._on_value(now, name, subject, shapes_in(call[-1]))
        while self._open_calls:  # more than once if a call inside raised, and was caught
            module, row = self._open_calls.pop()
            row.seconds = now - row.seconds
            if module is subject:
                row.outputs, self._last_ended = shapes_in(call[-1]), row
                break

    def _on_value(self, now: float, name: str, node: fx.Node, outputs: list[list[int]]) -> None:
        self.graphs[node.graph.owning_module] = node.graph
        # A part of an attention has no start: it is computed while the attention's own call runs.
        if is_part := name not in self._started:
            self._on_start(now, name, node, (), {})
        row = self._started.pop(name)
        if node.op == "call_module" and not is_part:
            if self._last_ended:  # a layer's later call, whose row its module hooks have made
                self._last_ended.name = name
                self._last_ended.hooks += row.hooks
        elif node.op.startswith("call_") and outputs:
            row.outputs, row.seconds = outputs, now - row.seconds
            row.source = _source_of(node) or _calling_line()
            self.rows.append(row)
            self._parts.append(row)
            while self._parts and not is_part:  # a graph has no line for the parts
                part = self._parts.pop()
                part.source = part.source or row.source


def shapes_in(*values: object) -> list[list[int]]:
    return [shape_of(each) for value in values for each in tensors_in(value)]


def _source_of(node: fx.Node) -> str:
    source = node.meta.get(nodes.SOURCE)
    return describe_line(*source) if source else ""


def _calling_line() -> str:
    """The line of the model's own code that is running; empty if a graph's code is.

    A layer with code of its own, such as ``nn.Transformer``, counts as the model's.
    """
    # Not traceback.walk_stack: it finds each frame's line, which is slow in a graph's long code.
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        filename = frame.f_code.co_filename
        if frame.f_code is CallProfiler.__init__.__code__ or filename.startswith("<eval_with_key>"):
            break
        is_layer = filename.startswith(_LAYERS_FOLDER) and filename not in _ONLY_PASS_CALLS_ON
        if is_layer or origin_of(filename) > Origin.TORCH:
            return describe_line(filename, frame.f_lineno)
    return ""
