"""Watching one call of a model: its modules through hooks, its functions through a mode."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxhooks.analysis.snapshots import shape_of
from fxhooks.analysis.user_hooks import hook_labels, unwatchable, watched_calls, wrapped_hooks
from fxhooks.nesting import Args, Kwargs, tensors_in
from fxhooks.torch_private import cuda_devices_in_use


@dataclass
class Row:
    """One call of a module or a function.

    Attributes:
        name: A module's path. A function is named after the module that calls it, as in
            ``layer1.0.add``.
        type: The module's class, or ``"function"``.
        depth: How many calls of modules are open around it.
        inputs: The shapes of the tensors among its arguments.
        outputs: Those of the tensors that it returns.
        parameters: How many the module has, its children's included.
        seconds: The time that it took, its children's included.
        hooks: The module's own hooks, each as its kind and name.
    """

    name: str
    type: str
    depth: int
    inputs: list[list[int]]
    outputs: list[list[int]] = field(default_factory=list)
    parameters: int = 0
    seconds: float = 0.0
    hooks: list[str] = field(default_factory=list)


def profile(model: nn.Module, args: Args, kwargs: Kwargs) -> list[Row]:
    paths = {module: path for path, module in model.named_modules()}
    profiler = _Profiler({module: hook_labels(module) for module in paths})
    skipped = unwatchable(model)
    watched = {module: path for module, path in paths.items() if path not in skipped}
    with (
        wrapped_hooks(paths, profiler.call_users_hook),
        watched_calls(watched, profiler.on_start, profiler.on_end),
        profiler,
    ):
        model(*args, **kwargs)
    return profiler.rows


class _Profiler(TorchFunctionMode):
    def __init__(self, hooks: dict[nn.Module, list[str]]) -> None:
        super().__init__()
        self.hooks = hooks
        self.rows: list[Row] = []
        self.open_calls: list[tuple[nn.Module, Row, float]] = []
        self.names: Counter[str] = Counter()
        self.muted = False
        self.overhead = 0.0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self.muted or not self.open_calls or _is_layer(self.open_calls[-1][0]):
            return func(*args, **kwargs)
        with self._bookkeeping() as started:
            inputs = _shapes((args, kwargs))
        result = func(*args, **kwargs)
        with self._bookkeeping() as ended:
            name = _function_name(func)
            if outputs := _shapes(args[0] if name == "setitem" else result):
                row = Row(self._unique(name), "function", len(self.open_calls), inputs, outputs)
                row.seconds = ended - started
                self.rows.append(row)
        return result

    def on_start(self, path: str, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        with self._bookkeeping() as now:
            row = Row(path, type(module).__name__, len(self.open_calls), _shapes((args, kwargs)))
            row.parameters = sum(parameter.numel() for parameter in module.parameters())
            row.hooks = self.hooks[module]
            self.rows.append(row)
            self.open_calls.append((module, row, now))

    def on_end(
        self, path: str, module: nn.Module, args: Args, kwargs: Kwargs, output: object
    ) -> None:
        with self._bookkeeping() as now:
            while self.open_calls:  # more than once if a call inside raised, and was caught
                opened, row, started = self.open_calls.pop()
                row.seconds = now - started
                if opened is module:
                    row.outputs = _shapes(output)
                    break

    def call_users_hook(self, hook: Callable[..., object], kind: str, *given: object) -> object:
        """What a hook computes is not a part of the model."""
        was_muted, self.muted = self.muted, True
        try:
            return hook(*given)
        finally:
            self.muted = was_muted

    @contextmanager
    def _bookkeeping(self) -> Iterator[float]:
        """Gives the time on a clock that stands still while the profiler itself works."""
        for device in cuda_devices_in_use():
            torch.cuda.synchronize(device)
        entered = time.perf_counter()
        was_muted, self.muted = self.muted, True
        try:
            yield entered - self.overhead
        finally:
            self.muted = was_muted
            self.overhead += time.perf_counter() - entered

    def _unique(self, function: str) -> str:
        name = f"{self.open_calls[-1][1].name}.{function}".removeprefix(".")
        repeats = self.names[name]
        self.names[name] += 1
        return f"{name}_{repeats}" if repeats else name


def _is_layer(module: nn.Module) -> bool:
    """Whether the module's own row says it all, as for ``Linear``, which only calls ``linear``."""
    defined_in = getattr(module.forward, "__module__", None) or ""
    return defined_in.startswith("torch.nn.") and next(module.children(), None) is None


def _function_name(func: object) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":  # a property such as .T
        name = getattr(getattr(func, "__self__", None), "__name__", name)
    return name.strip("_")


def _shapes(value: object) -> list[list[int]]:
    return [shape_of(each) for each in tensors_in(value)]
