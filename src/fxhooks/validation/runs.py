"""Running one side of a validation, and writing down all that can be seen of it."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fxhooks.errors import EagerFallbackWarning
from fxhooks.nesting import Args, Kwargs, tensors_by_place
from fxhooks.runtime.assumptions.check import MODEL
from fxhooks.runtime.view.fallbacks import FALLBACKS, Fallbacks
from fxhooks.torch_private import buffer_table, parameter_table
from fxhooks.validation.differences import ABSENT, EXACT, differences
from fxhooks.validation.gradients import backpropagate
from fxhooks.validation.inputs import copy_inputs, named_arguments, subscript
from fxhooks.validation.isolation import generator_states, preserved
from fxhooks.validation.snapshots import Camera
from fxhooks.validation.user_hooks import hook_label, watched_calls, wrapped_hooks

START, END = "start", "end"
_State = dict[tuple[nn.Module, str], object]  # a snapshot of each attribute of each module
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


@dataclass
class Event:
    """The start or the end of a module's call, or a call of one of the user's hooks."""

    path: str
    what: str
    occurrence: int
    arguments: dict[str, object]
    results: dict[str, object] = field(default_factory=dict)
    in_backward: bool = False


@dataclass
class Run:
    """One run. Values are snapshots, and paths are the model's."""

    events: list[Event] = field(default_factory=list)
    # By (index of the END event, name of the output), in the order of the backward pass.
    output_gradients: dict[tuple[int, str], object] = field(default_factory=dict)
    # The next two by (path, name).
    leaf_gradients: dict[tuple[str, str], object] = field(default_factory=dict)
    changed_state: dict[tuple[str, str], object] = field(default_factory=dict)
    generators: dict[str, object] = field(default_factory=dict)
    error: Exception | None = None
    error_path: str = ""
    # Where a traced module ran its model's own forward, and the assumption that had failed.
    fallbacks: list[tuple[str, str]] = field(default_factory=list)


def record_run(
    model: nn.Module,
    side: nn.Module,
    args: Args,
    kwargs: Kwargs,
    *,
    backward: bool,
    input_gradients: bool,
    unwatched: Collection[str],
    camera: Camera,
) -> Run:
    """Run ``side``, the model or a module traced from it, and leave both as they were."""
    with preserved(model, side, args, kwargs, camera=camera), ExitStack() as handles:
        observer = _Observer(model, side, camera, handles)
        observer.watch(unwatched)
        observer.run(args, kwargs, backward, input_gradients)
        return observer.seen


def _paths_in_model(model: nn.Module, side: nn.Module) -> dict[nn.Module, str]:
    """Each of ``side``'s modules, with the first path of the model's module that it stands for."""
    first = {module: path for path, module in model.named_modules()}
    named = {path: first[module] for path, module in model.named_modules(remove_duplicate=False)}
    paths: dict[nn.Module, str] = {}
    for path, module in side.named_modules(remove_duplicate=False):
        if module in first or path in named:
            paths.setdefault(module, first[module] if module in first else named[path])
    return paths


def _hook_values(kind: str, given: tuple[Any, ...]) -> tuple[Kwargs, Kwargs]:
    """What a hook of this kind was given after its module: the arguments, and the results."""
    if kind.endswith("backward pre-hook"):
        return {}, {"grad_output": given[0]}
    if kind.endswith("backward hook"):
        return {}, {"grad_output": given[1], "grad_input": given[0]}
    results = {}
    if kind.endswith("forward hook"):
        given, results = given[:-1], {"output": given[-1]}
    kwargs = given[1] if len(given) > 1 else {}
    return named_arguments(given[0], kwargs), results


class _Observer:
    def __init__(self, model: nn.Module, side: nn.Module, camera: Camera, handles: ExitStack):
        self.model, self.side, self.camera, self.handles = model, side, camera, handles
        self.paths = _paths_in_model(model, side)
        self.views = {vars(each)[MODEL]: each for each in self.paths if MODEL in vars(each)}
        # What a GraphModule keeps for itself, such as its graph, has no counterpart in the model.
        self.machinery = _BOOKKEEPING | {name for name in vars(side) if not hasattr(model, name)}
        self.seen = Run()
        self.counts: Counter[tuple[str, str]] = Counter()
        self.open_calls: list[str] = []
        self.wants_gradients = self.in_backward = False

    def watch(self, unwatched: Collection[str]) -> None:
        self.handles.enter_context(wrapped_hooks(self.paths, self._call_users_hook))
        watched = {module: path for module, path in self.paths.items() if path not in unwatched}
        self.handles.enter_context(watched_calls(watched, self._on_start, self._on_end))

    def run(self, args: Args, kwargs: Kwargs, backward: bool, input_gradients: bool) -> None:
        self.wants_gradients = backward
        before = self._state()
        try:
            with self._noting_fallback(), ExitStack() as modes:
                if backward:
                    modes.enter_context(torch.inference_mode(False))
                    modes.enter_context(torch.enable_grad())
                args, kwargs, sources = copy_inputs(args, kwargs, input_gradients)
                output = self.side(*args, **kwargs)
                if backward:
                    self._run_backward(output, sources)
        except Exception as error:
            self.seen.error = error
            self.seen.error_path = self.open_calls[-1] if self.open_calls else ""
        self._note_changes(before, self._state())
        self.seen.generators = self.camera.snapshots(generator_states(self.model))

    def _run_backward(self, output: object, inputs: dict[str, torch.Tensor]) -> None:
        sources = {("", name): tensor for name, tensor in inputs.items()}
        for module, path in self._owners().items():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                sources[path, name] = parameter
        for source in sources.values():
            source.grad = None
        self.in_backward = True
        with backpropagate(output):
            for key, source in sources.items():
                self.seen.leaf_gradients[key] = self.camera.snapshot(source.grad)

    def _owners(self) -> dict[nn.Module, str]:
        """The modules whose state the run may touch. Of two with one path, the side's is last."""
        return {module: path for path, module in self.model.named_modules()} | self.paths

    def _state(self) -> _State:
        state = {}
        for module in self._owners():
            own = vars(vars(module).get(MODEL, module))  # a traced module's are its model's
            held = own | dict(parameter_table(module).items())
            for name, value in (held | dict(buffer_table(module).items())).items():
                if name not in (self.machinery if module is self.side else _BOOKKEEPING):
                    state[module, name] = self.camera.snapshot(value)
        return state

    def _note_changes(self, before: _State, after: _State) -> None:
        owners = self._owners()
        for module, name in {**before, **after}:
            old, new = before.get((module, name), ABSENT), after.get((module, name), ABSENT)
            if module in owners and any(differences(name, old, new, EXACT)):
                self.seen.changed_state[owners[module], name] = new

    @contextmanager
    def _noting_fallback(self) -> Iterator[None]:
        # Fresh counters, so that the module's own still gives its warning when the user calls it.
        counters = {}
        for module, path in self.paths.items():
            if FALLBACKS in vars(module):
                self.handles.callback(vars(module).update, {FALLBACKS: vars(module)[FALLBACKS]})
                counters[path] = vars(module)[FALLBACKS] = Fallbacks()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", EagerFallbackWarning)  # the report says it
                yield
        finally:
            for path, counter in counters.items():
                self.seen.fallbacks += [(path, cause) for cause in sorted(counter.causes)]

    def _record(self, path: str, what: str, arguments: dict[str, object]) -> Event:
        self.counts[path, what] += 1
        copies = self.camera.snapshots(arguments)
        event = Event(path, what, self.counts[path, what], copies, in_backward=self.in_backward)
        self.seen.events.append(event)
        return event

    def _on_start(self, path: str, _: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.open_calls.append(path)
        self._record(path, START, named_arguments(args, kwargs))

    def _on_end(self, path: str, _: nn.Module, args: Args, kwargs: Kwargs, output: object) -> None:
        while path in self.open_calls and self.open_calls.pop() != path:
            pass  # a call inside this one raised, and the error was caught
        event = self._record(path, END, named_arguments(args, kwargs))
        event.results["output"] = self.camera.snapshot(output)
        if not self.wants_gradients:
            return
        # Tensor hooks, since a module's full backward hook forbids in-place operations.
        for keys, tensor in tensors_by_place(output).items():
            if tensor.requires_grad:
                key = (len(self.seen.events) - 1, subscript("output", keys))
                self.handles.push(tensor.register_hook(partial(self._on_gradient, key)))

    def _on_gradient(self, key: tuple[int, str], gradient: torch.Tensor) -> None:
        self.seen.output_gradients[key] = self.camera.snapshot(gradient)

    def _call_users_hook(
        self, hook: Callable[..., object], kind: str, module: nn.Module, *given: object
    ) -> object:
        # A hook that was registered on the model is given the model, and not its traced module.
        owner = self.views.get(module, module)
        if owner in self.paths:
            arguments, results = _hook_values(kind, given)
            event = self._record(self.paths[owner], hook_label(kind, hook), arguments)
            event.results.update(self.camera.snapshots(results))
        return hook(module, *given)
