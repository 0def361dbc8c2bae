"""Timing one call of a model, and making a row of each call within it."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import fx, nn

from fxhooks.equality import shape_of
from fxhooks.nesting import Args, Kwargs, tensors_in
from fxhooks.tables import describe_line
from fxhooks.torch_private import cuda_devices_in_use
from fxhooks.validation.user_hooks import hook_labels, unwatchable, watched_calls, wrapped_hooks

FUNCTION = "function"
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_MODULE_FILE = nn.modules.module.__file__
_LAYERS_FOLDER = os.path.dirname(_MODULE_FILE) + os.sep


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


class Profiler:
    """Sees modules through hooks. Others tell it of the functions between them.

    Attributes:
        modules: The module of each row that is a module's, by the row's id.
        open_calls: The modules that are running, each with its row and the time of its start.
        last_ended: The row of the module that returned last.
        graph: The graph of the model that ran last, if it is a GraphModule.
        muted: Whether what runs now is a hook or the profiler's own work, and not the model.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.rows: list[Row] = []
        self.modules: dict[int, nn.Module] = {}
        self.open_calls: list[tuple[nn.Module, Row, float]] = []
        self.last_ended: Row | None = None
        self.graph: fx.Graph | None = None
        self.muted = False
        self._hooks = {module: hook_labels(module) for module in model.modules()}
        self._overhead = 0.0

    def run(self, args: Args, kwargs: Kwargs) -> None:
        paths = {module: path for path, module in self.model.named_modules()}
        skipped = unwatchable(self.model)
        watched = {module: path for module, path in paths.items() if path not in skipped}
        with (
            wrapped_hooks(paths, self._call_users_hook),
            watched_calls(watched, self._on_start, self._on_end),
        ):
            self.model(*args, **kwargs)

    def add_function(self, name: str, inputs: list[list[int]], output: object) -> Row | None:
        """A row for a function that has returned ``output``, if there is a tensor in that."""
        outputs = shapes_in(output)
        if not outputs:
            return None
        self.rows.append(Row(name, FUNCTION, len(self.open_calls), inputs, outputs))
        return self.rows[-1]

    @contextmanager
    def paused(self) -> Iterator[float]:
        """Gives the time on a clock that stands still while the profiler itself works."""
        for device in cuda_devices_in_use():
            torch.cuda.synchronize(device)
        entered = time.perf_counter()
        was_muted, self.muted = self.muted, True
        try:
            yield entered - self._overhead
        finally:
            self.muted = was_muted
            self._overhead += time.perf_counter() - entered

    def _on_start(self, path: str, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        with self.paused() as now:
            row = Row(path, type(module).__name__, len(self.open_calls), shapes_in((args, kwargs)))
            row.parameters = sum(parameter.numel() for parameter in module.parameters())
            row.hooks, row.source = list(self._hooks[module]), calling_line()
            self.rows.append(row)
            self.modules[id(row)] = module
            self.open_calls.append((module, row, now))

    def _on_end(
        self, _: str, module: nn.Module, args: Args, kwargs: Kwargs, output: object
    ) -> None:
        with self.paused() as now:
            while self.open_calls:  # more than once if a call inside raised, and was caught
                opened, row, started = self.open_calls.pop()
                row.seconds = now - started
                if opened is module:
                    row.outputs, self.last_ended = shapes_in(output), row
                    break

    def _call_users_hook(self, hook: Callable[..., object], kind: str, *given: object) -> object:
        was_muted, self.muted = self.muted, True
        try:
            return hook(*given)
        finally:
            self.muted = was_muted


def shapes_in(value: object) -> list[list[int]]:
    return [shape_of(each) for each in tensors_in(value)]


def calling_line() -> str:
    """The line of the model's own code that is running; empty if a graph's code is.

    Where only PyTorch's layers are running, as in ``nn.Transformer``, it is the line in those.
    """
    in_layer = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        filename = frame.f_code.co_filename
        if frame.f_code is Profiler.run.__code__ or filename.startswith("<eval_with_key>"):
            break
        if not filename.startswith((_OWN_FOLDER, _TORCH_FOLDER)):
            return describe_line(filename, line)
        if not in_layer and filename.startswith(_LAYERS_FOLDER) and filename != _MODULE_FILE:
            in_layer = describe_line(filename, line)
    return in_layer
