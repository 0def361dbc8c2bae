"""Timing one call of a model, and making a row of each call within it."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import fx, nn

from fxhooks.compat.dispatcher import cuda_devices_in_use
from fxhooks.hooks.hook_list import list_hooks
from fxhooks.hooks.node_hooks import graphs_of, observe
from fxhooks.ir import nodes
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.lock import seconds_spent_tracing
from fxhooks.objects.equality import shape_of
from fxhooks.objects.nesting import Args, Kwargs, tensors_in
from fxhooks.objects.patterns import find_module
from fxhooks.tables import describe_line
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.validation.inputs import copy_inputs
from fxhooks.validation.isolation import preserved
from fxhooks.validation.user_hooks import hook_label, unwatchable, watched_calls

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
        modules: The module of each row that is a module's, by the row's id.
        graphs: For each GraphModule in the model, the graph that was last seen to run.
    """

    def __init__(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.rows: list[Row] = []
        self.modules: dict[int, nn.Module] = {}
        self.graphs: dict[nn.Module | None, fx.Graph] = {}
        self._open_calls: list[tuple[Row, float]] = []  # of modules, each with its start
        self._last_ended: Row | None = None
        self._started: dict[str, tuple[float, list[list[int]]]] = {}  # each function's inputs too
        self._parts: list[Row] = []
        self._overhead = 0.0
        self._hooks: dict[str, list[str]] = defaultdict(list)
        for hook in list_hooks(model):
            self._hooks[hook.name].append(hook_label(hook.kind, hook.function))
        with preserved(model, args, kwargs):
            self._run(model, *copy_inputs(args, kwargs)[:2])
        for module in model.modules():
            if isinstance(module, fx.GraphModule):
                self._add_sources(module)

    def _run(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None:
        skipped = unwatchable(model)
        watched = {module: path for path, module in model.named_modules() if path not in skipped}
        on_values = self._timed(self._on_function_start), self._timed(self._on_value)
        on_modules = self._timed(self._on_module_start), self._timed(self._on_module_end)
        with observe(model, None, *on_values, with_node=True), watched_calls(watched, *on_modules):
            model(*args, **kwargs)

    def _timed(self, callback: Callable[..., None]) -> Callable[..., None]:
        def call(*given: object) -> None:
            for device in cuda_devices_in_use():
                torch.cuda.synchronize(device)
            entered = time.perf_counter()
            callback(entered - self._overhead - seconds_spent_tracing(), *given)
            self._overhead += time.perf_counter() - entered

        return call

    def _on_module_start(
        self, now: float, path: str, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> None:
        row = Row(
            path, type(module).__name__, len(self._open_calls), shapes_in(*args, *kwargs.values())
        )
        row.parameters = sum(parameter.numel() for parameter in module.parameters())
        row.hooks, row.source = list(self._hooks[path]), _calling_line()
        self.rows.append(row)
        self.modules[id(row)] = module
        self._open_calls.append((row, now))

    def _on_module_end(self, now: float, _: str, module: nn.Module, *call: object) -> None:
        while self._open_calls:  # more than once if a call inside raised, and was caught
            row, started = self._open_calls.pop()
            row.seconds = now - started
            if self.modules[id(row)] is module:
                row.outputs, self._last_ended = shapes_in(call[-1]), row
                break

    def _on_function_start(
        self, now: float, _: fx.Node, name: str, args: Args, kwargs: Kwargs
    ) -> None:
        self._started[name] = now, shapes_in(*args, *kwargs.values())

    def _on_value(self, now: float, node: fx.Node, name: str, *call: object) -> None:
        self.graphs[node.graph.owning_module] = node.graph
        # A part of an attention has no start: it is computed while the attention's own call runs.
        started, inputs = self._started.pop(name, (now, None))
        if node.op == "call_module" and inputs is not None:
            if self._last_ended:  # a layer's later call, whose row its module hooks have made
                self._last_ended.name = name
                self._last_ended.hooks += self._hooks[name]
        elif node.op.startswith("call_") and (outputs := shapes_in(call[-1])):
            row = Row(name, FUNCTION, len(self._open_calls), inputs or [], outputs)
            row.seconds, row.hooks = now - started, self._hooks[name]
            row.source = _source_of(node) or _calling_line()
            if inputs is None:
                self._parts.append(row)
            while inputs is not None and self._parts:  # a graph has no line for them
                part = self._parts.pop()
                part.source = part.source or row.source
            self.rows.append(row)

    def _add_sources(self, gm: fx.GraphModule) -> None:
        """No line of the model runs when a graph calls a module, but the node remembers one."""
        graph = self.graphs.get(gm) or next(iter(graphs_of(gm)), fx.Graph())
        calls = {
            find_module(gm, path): iter(ends) for path, ends in TracedGraph.of(graph).calls.items()
        }
        for row in self.rows:
            if id(row) in self.modules and self.modules[id(row)] in calls:
                end = next(calls[self.modules[id(row)]], None)
                row.source = _source_of(end) if end else row.source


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
        if frame.f_code is CallProfiler._run.__code__ or filename.startswith("<eval_with_key>"):
            break
        is_layer = filename.startswith(_LAYERS_FOLDER) and filename not in _ONLY_PASS_CALLS_ON
        if is_layer or origin_of(filename) > Origin.TORCH:
            return describe_line(filename, frame.f_lineno)
    return ""
