"""Running the sides of a validation or a comparison, and writing down all that can be seen."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fxhooks.assumptions.check import MODEL
from fxhooks.compat.nn_internals import buffer_table, parameter_table
from fxhooks.eager.hook import Hook
from fxhooks.errors import EagerFallbackWarning
from fxhooks.hooks.node_hooks import observe
from fxhooks.objects.nesting import Args, Kwargs, tensors_by_place
from fxhooks.runtime.fallbacks import FALLBACKS, Fallbacks
from fxhooks.validation.differences import ABSENT, EXACT, differences
from fxhooks.validation.gradients import backpropagate
from fxhooks.validation.inputs import copy_inputs, named_arguments, subscript
from fxhooks.validation.isolation import MODULE_FIELDS, SavedState
from fxhooks.validation.snapshots import Camera, Snapshot
from fxhooks.validation.user_hooks import hook_label, lend, watched_calls, wrapped_hooks

START, END = "start", "end"
_BOOKKEEPING = MODULE_FIELDS - {"training"}
# Given a module's path, the number of its call and its arguments, the arguments to use instead.
Feed = Callable[[str, int, Args, Kwargs], tuple[Args, Kwargs]]


@dataclass(slots=True)
class Event:
    """The start or the end of a module's call, or a call of one of the user's hooks.

    Attributes:
        what: ``START``, ``END``, or the label of the hook. A node hook's path is its name.
        occurrence: How often this path has had such an event, this one included.
    """

    path: str
    what: str
    occurrence: int
    arguments: dict[str, Snapshot]
    results: dict[str, Snapshot] = field(default_factory=dict)


@dataclass
class Run:
    """One run. Values are snapshots, and paths are the model's."""

    events: list[Event] = field(default_factory=list)
    # By (index of the END event, name of the output), in the order of the backward pass.
    output_gradients: dict[tuple[int, str], Snapshot] = field(default_factory=dict)
    # The next two by (path, name).
    leaf_gradients: dict[tuple[str, str], Snapshot] = field(default_factory=dict)
    changed_state: dict[tuple[str, str], Snapshot] = field(default_factory=dict)
    generators: dict[str, Snapshot] = field(default_factory=dict)
    error: Exception | None = None
    error_path: str = ""
    # Where a traced module ran its model's own forward, and the assumption that had failed.
    fallbacks: list[tuple[str, str]] = field(default_factory=list)


class Runner:
    """Runs a model, or another module with the same paths, on one set of inputs.

    The state of both modules, the inputs and the random generators is saved once, and rolled back
    after each run. So every run starts from the same state, and the user's is left as it was.

    Attributes:
        lent: Node hooks of the other module, which the model also has during its own runs. A run
            with hooks has an event for each of their values.
    """

    def __init__(
        self,
        model: nn.Module,
        other: nn.Module,
        inputs: tuple[Args, Kwargs],
        lent: Sequence[Hook] = (),
    ) -> None:
        self.model, self.inputs, self.lent = model, inputs, lent
        self.camera = Camera()
        self.paths = {side: _paths_in_model(model, side) for side in (model, other)}
        copy = self.camera.copy  # so that one copy of the weights serves rollback and snapshots
        self._saved = SavedState(model, other, inputs, copy_of=lambda each: copy(each).values)
        # What a GraphModule keeps for itself, such as its graph, has no counterpart in the model.
        self._machinery = {other: {name for name in vars(other) if not hasattr(model, name)}}

    def run(
        self,
        side: nn.Module,
        unwatched: Collection[str] | None,
        backward: bool = False,
        input_gradients: bool = False,
        feed: Feed | None = None,
    ) -> Run:
        """Run ``side`` with hooks on all modules but ``unwatched``; if that is ``None``, on none.

        A run without hooks has one event, the end of the root's call.
        """
        # Of two modules with one path, the side's comes last, and so is the one that counts.
        owners = self.paths[self.model] | self.paths[side]
        observer = _Observer(self.paths[side], self.camera, backward, feed)
        seen, changes = observer.seen, None
        try:
            with observer.handles:
                for hook in self.lent if side is self.model else ():
                    observer.handles.push(lend(side, hook))
                if unwatched is not None:
                    observer.watch(side, unwatched, [hook.site.name for hook in self.lent])
                observer.run(side, self.inputs, owners, unwatched is None, input_gradients)
            generators = {name: each.read() for name, each in self._saved.generators.items()}
            seen.generators = self.camera.snapshots(generators)
            changes = self._saved.find_changes()
            at_end = {module: self._attributes(module) for module in owners if changes}
        finally:
            self._saved.restore(changes)
        for module, after in at_end.items():
            before = self._attributes(module)
            for name in before | after:
                new = after.get(name, ABSENT)
                if any(differences(name, before.get(name, ABSENT), new, EXACT)):
                    seen.changed_state[owners[module], name] = new
        return seen

    def _attributes(self, module: nn.Module) -> dict[str, Snapshot]:
        """A snapshot of each attribute, parameter and buffer of a module."""
        own = vars(vars(module).get(MODEL, module))  # a traced module's are its model's
        ignored = self._machinery.get(module, ())
        return {
            name: self.camera.snapshot(value)
            for table in (own, parameter_table(module), buffer_table(module))
            for name, value in table.items()
            if name not in _BOOKKEEPING and name not in ignored
        }


def _paths_in_model(model: nn.Module, side: nn.Module) -> dict[nn.Module, str]:
    """Each of ``side``'s modules, with the first path of the model's module that it stands for."""
    first: dict[nn.Module, str] = {}
    modules = model.named_modules(remove_duplicate=False)
    named = {path: first.setdefault(module, path) for path, module in modules}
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
    """Makes one call of one side, and writes what its hooks see into ``seen``.

    Attributes:
        paths: The side's modules, each with the model's path for it.
        open_calls: The paths of the modules that are running, to tell which one has raised.
        handles: Takes out, when the run ends, every hook that was put in for it.
    """

    def __init__(
        self, paths: dict[nn.Module, str], camera: Camera, backward: bool, feed: Feed | None
    ) -> None:
        self.paths, self.camera, self.backward, self.feed = paths, camera, backward, feed
        self.views = {vars(each)[MODEL]: each for each in paths if MODEL in vars(each)}
        self.seen = Run()
        self.counts: Counter[tuple[str, str]] = Counter()
        self.open_calls: list[str] = []
        self.handles = ExitStack()

    def watch(self, side: nn.Module, unwatched: Collection[str], values: list[str]) -> None:
        watched = {module: path for module, path in self.paths.items() if path not in unwatched}
        if values:
            self.handles.push(observe(side, values, lambda *_: None, self._on_value))
        self.handles.enter_context(wrapped_hooks(self.paths, self._call_users_hook))
        self.handles.enter_context(watched_calls(watched, self._on_start, self._on_end))

    def run(
        self,
        side: nn.Module,
        inputs: tuple[Args, Kwargs],
        owners: dict[nn.Module, str],
        is_plain: bool,
        input_gradients: bool,
    ) -> None:
        if self.backward:
            self.handles.enter_context(torch.inference_mode(False))
            self.handles.enter_context(torch.enable_grad())
        self.handles.enter_context(self._noting_fallback())
        args, kwargs, sources = copy_inputs(*inputs, input_gradients)
        try:
            output = side(*args, **kwargs)
            if is_plain:
                self._on_end("", side, args, kwargs, output)
            if self.backward:
                self._run_backward(output, sources, owners)
        except Exception as error:
            self.seen.error = error
            self.seen.error_path = self.open_calls[-1] if self.open_calls else ""

    def _run_backward(
        self, output: object, inputs: dict[str, torch.Tensor], owners: dict[nn.Module, str]
    ) -> None:
        sources = {("", name): tensor for name, tensor in inputs.items()}
        for module, path in owners.items():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                sources[path, name] = parameter
        for source in sources.values():
            source.grad = None
        with backpropagate(output):
            for key, source in sources.items():
                self.seen.leaf_gradients[key] = self.camera.snapshot(source.grad)

    @contextmanager
    def _noting_fallback(self) -> Iterator[None]:
        # Fresh counters, so that the module's own still gives its warning when the user calls it.
        counters = {}
        for module, path in self.paths.items():
            if FALLBACKS in vars(module):
                self.handles.callback(vars(module).update, {FALLBACKS: vars(module)[FALLBACKS]})
                counters[path] = vars(module)[FALLBACKS] = Fallbacks()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EagerFallbackWarning)  # the report says it
            yield
        for path, counter in counters.items():
            self.seen.fallbacks += [(path, cause) for cause in sorted(counter.causes)]

    def _record(self, path: str, what: str, arguments: dict[str, object]) -> Event:
        self.counts[path, what] += 1
        event = Event(path, what, self.counts[path, what], self.camera.snapshots(arguments))
        self.seen.events.append(event)
        return event

    def _on_start(self, path: str, _: nn.Module, args: Args, kwargs: Kwargs) -> object:
        self.open_calls.append(path)
        event = self._record(path, START, named_arguments(args, kwargs))
        return self.feed and self.feed(path, event.occurrence, args, kwargs)

    def _on_end(self, path: str, _: nn.Module, args: Args, kwargs: Kwargs, output: object) -> None:
        while path in self.open_calls and self.open_calls.pop() != path:
            pass  # a call inside this one raised, and the error was caught
        event = self._record(path, END, named_arguments(args, kwargs))
        event.results["output"] = self.camera.snapshot(output)
        if not self.backward:
            return
        # Tensor hooks, since a module's full backward hook forbids in-place operations.
        for keys, tensor in tensors_by_place(output).items():
            if tensor.requires_grad:
                key = (len(self.seen.events) - 1, subscript("output", keys))
                self.handles.push(tensor.register_hook(partial(self._on_gradient, key)))

    def _on_value(self, name: str, args: Args, kwargs: Kwargs, output: object) -> None:
        # Only the result: a graph may spell the arguments in another way, as `view(*shape)`.
        self._record(name, "node hook", {}).results["output"] = self.camera.snapshot(output)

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
