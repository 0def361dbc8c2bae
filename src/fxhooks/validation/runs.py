"""Running the sides of a validation or a comparison, and writing down all that can be seen."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxhooks.assumptions.check import MODEL
from fxhooks.assumptions.facts import UNHOOKED
from fxhooks.compat import nn_internals
from fxhooks.eager.hook import Hook
from fxhooks.errors import EagerFallbackWarning
from fxhooks.hooks.node_hooks import graphs_of, register_node_hook, register_node_pre_hook
from fxhooks.hooks.observing import observe
from fxhooks.ir import nodes
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.objects.nesting import Args, Keys, Kwargs, tensors_by_place, tensors_in
from fxhooks.objects.patterns import find_module
from fxhooks.runtime.fallbacks import FALLBACKS, Fallbacks
from fxhooks.validation.isolation import MODULE_FIELDS, Inputs, SavedState, copy_inputs
from fxhooks.validation.snapshots import EXACT, Snapshot, differences

START, END = "start", "end"
_BOOKKEEPING = MODULE_FIELDS - {"training"}


@dataclass(slots=True)
class Event:
    """The start or the end of a module's call, or a call of one of the user's hooks.

    Attributes:
        path: The module's path in the model. For a node hook it is the name of the value.
        what: ``START``, ``END``, or the label of the hook.
        occurrence: How often this path has had such an event, this one included.
        depth: How many calls of watched modules are open round it.
        values: By kind (``"input"``, ``"output"`` or ``"gradient"``) and name, what it was given.
    """

    path: str
    what: str
    occurrence: int
    depth: int
    values: dict[tuple[str, str], Snapshot]


Feed = Callable[[Event, Args, Kwargs], Inputs]  # the arguments to give a call that is starting


class Pair:
    """A model and another module with the same paths, to be run on one set of inputs.

    The state of both modules, the inputs and the random generators is saved once, and each ``Run``
    rolls it back. So every run starts from the same state, and the user's is left as it was.

    Attributes:
        paths: For each side, its modules, each with the path of the model's module that it
            stands for. A module with two paths goes by the first.
        lent: Node hooks of the other module, which the model also has during its own runs.
        backward: Whether a run backpropagates.
        input_gradients: Whether floating-point inputs are then made to require gradients.
    """

    def __init__(self, model: nn.Module, other: nn.Module, inputs: Inputs) -> None:
        self.model, self.inputs, self.saved = model, inputs, SavedState(model, other, inputs)
        self.lent: Sequence[Hook] = ()
        self.backward = self.input_gradients = False
        # What a GraphModule keeps for itself, such as its graph, has no counterpart in the model.
        self._machinery = {other: {name for name in vars(other) if not hasattr(model, name)}}
        own: dict[nn.Module, str] = {}
        named = model.named_modules(remove_duplicate=False)
        first_paths = {path: own.setdefault(module, path) for path, module in named}
        self.paths = {model: own, other: {}}
        for path, module in other.named_modules(remove_duplicate=False):
            if (first := own.get(module, first_paths.get(path))) is not None:
                self.paths[other].setdefault(module, first)

    def state_of(self, modules: Collection[nn.Module]) -> dict[tuple[nn.Module, str], Snapshot]:
        """A snapshot of each attribute, parameter and buffer, by its module and its name."""
        state: dict[tuple[nn.Module, str], Snapshot] = defaultdict(dict)
        for module in modules:
            own = vars(vars(module).get(MODEL, module))  # a traced module's are its model's
            members = nn_internals.parameter_table(module), nn_internals.buffer_table(module)
            for name, value in (item for table in (own, *members) for item in table.items()):
                if name not in _BOOKKEEPING and name not in self._machinery.get(module, ()):
                    state[module, name] = self.saved.camera.snapshot(value)
        return state


class Run:
    """One call of one side of a pair, made by the constructor, with all that could be seen of it.

    Args:
        watched: The paths of the modules that get a hook. With ``None`` the call is the one that
            a user would make, and its only event is the end of the root's call.

    Attributes:
        counts: How often each path has had each kind of event.
        gradients: By path, name and the number of the call, in the order of the backward pass.
            The number is 0 for a parameter or an input.
        changed_state: By path and name, the attributes that the run has changed, as it left them.
        generators: The state in which it left each global random generator.
        error: What the call raised. ``open_calls`` then ends with the module that raised it.
        fallbacks: Where a traced module ran its model's own ``forward``, with the causes.
    """

    def __init__(
        self, pair: Pair, side: nn.Module, watched: Collection[str] | None, feed: Feed | None = None
    ) -> None:
        self.events: list[Event] = []
        self.counts: Counter[tuple[str, str]] = Counter()
        self.gradients: dict[tuple[str, str, int], Snapshot] = {}
        self.error: Exception | None = None
        self.open_calls: list[str] = []
        self.pair, self._feed, self._snapshot = pair, feed, pair.saved.camera.snapshot
        # Of two modules with one path, the side's comes last, and so is the one that counts.
        self._owners = pair.paths[pair.model] | pair.paths[side]
        saved, changes = pair.saved, None
        try:
            with ExitStack() as self._undo, warnings.catch_warnings():
                warnings.simplefilter("ignore", EagerFallbackWarning)  # the report says it
                self._prepare(side, watched)
                self._call(side, watched is None)
            self.generators = {name: each.read() for name, each in saved.generators.items()}
            changes = saved.find_changes()
            after = pair.state_of(self._owners if changes else ())
        finally:
            saved.restore(changes)
        before = pair.state_of(self._owners if changes else ())
        self.changed_state = {
            (self._owners[module], name): after[module, name]
            for module, name in before | after
            if any(differences(before[module, name], after[module, name], EXACT))
        }

    def _prepare(self, side: nn.Module, watched: Collection[str] | None) -> None:
        """Put in this run's hooks and modes. ``_undo`` takes each out again."""
        paths, lent, undo = self.pair.paths[side], self.pair.lent, self._undo
        # A fresh `Fallbacks`, so that the module still warns when the user calls it later.
        self.fallbacks: dict[str, Fallbacks] = {}
        for module in (each for each in paths if FALLBACKS in vars(each)):
            undo.callback(vars(module).update, {FALLBACKS: vars(module)[FALLBACKS]})
            self.fallbacks[paths[module]] = vars(module)[FALLBACKS] = Fallbacks()
        # A lent hook goes by its name, as a user's would, so that the name is put to the test too.
        for hook in lent if side is self.pair.model else ():
            register = register_node_pre_hook if hook.before else register_node_hook
            undo.push(register(side, hook.site.name, hook.function, with_kwargs=hook.with_kwargs))
        if watched is not None:
            if lent:
                undo.push(observe(side, None, self._on_value, values=[h.site.name for h in lent]))
            self._wrap_users_hooks(paths)
            modules = {path: module for module, path in paths.items() if path in watched}
            undo.push(observe(side, self._on_start, self._on_end, modules=modules))
        if self.pair.backward:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.enable_grad())

    def _call(self, side: nn.Module, is_plain: bool) -> None:
        args, kwargs = copy_inputs(self.pair.inputs, self.pair.input_gradients)
        # Found before the call, which may change a tensor in place, or take it out of a container.
        given = tensors_by_place(named_inputs(args, kwargs)) if self.pair.backward else {}
        given = {keys: each for keys, each in given.items() if each.requires_grad}
        leaves = {("", _name_at(keys)): next(_graph_leaves([each])) for keys, each in given.items()}
        try:
            output = side(*args, **kwargs)
            if is_plain:
                self._on_end("", side, args, kwargs, output)
            if self.pair.backward:
                self._backpropagate(tensors_in(output), leaves)
        except Exception as error:
            self.error = error

    def _backpropagate(self, outputs: list[Tensor], leaves: dict[tuple[str, str], Tensor]) -> None:
        for module, path in self._owners.items():
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            leaves |= {(path, name): parameter for name, parameter in own}
        roots = [each for each in outputs if each.requires_grad]
        # Hooks and closures bring in leaves that the model does not hold, as a steering vector.
        for leaf in (*leaves.values(), *_graph_leaves(roots)):
            self._undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        seeds = [_random_like(each, n) for n, each in enumerate(outputs) if each.requires_grad]
        if roots:  # part of the graph may be older than this run, and be needed again
            torch.autograd.backward(roots, seeds, retain_graph=True)
        for (path, name), leaf in leaves.items():
            self._on_gradient((path, name, 0), leaf.grad)

    def _record(self, path: str, what: str, **by_kind: dict[str, object]) -> Event:
        """Add an event. Each keyword is a kind of value, and holds the values by name."""
        self.counts[path, what] += 1
        values = {
            (kind, name): self._snapshot(value)
            for kind, named in by_kind.items()
            for name, value in named.items()
        }
        self.events.append(Event(path, what, self.counts[path, what], len(self.open_calls), values))
        return self.events[-1]

    def _on_start(self, path: str, _: object, args: Args, kwargs: Kwargs) -> Inputs | None:
        event = self._record(path, START, input=named_inputs(args, kwargs))
        self.open_calls.append(path)
        return self._feed(event, args, kwargs) if self._feed else None

    def _on_end(self, path: str, _: object, args: Args, kwargs: Kwargs, output: object) -> None:
        while path in self.open_calls and self.open_calls.pop() != path:
            pass  # a call inside this one raised, and the error was caught
        result = {"output": output}
        event = self._record(path, END, input=named_inputs(args, kwargs), output=result)
        # Tensor hooks, since a module's full backward hook forbids in-place operations.
        for keys, each in tensors_by_place(result).items() if self.pair.backward else ():
            if each.requires_grad:
                key = path, _name_at(keys), event.occurrence
                self._undo.push(each.register_hook(partial(self._on_gradient, key)))

    def _on_value(self, name: str, _: object, args: Args, kwargs: Kwargs, output: object) -> None:
        # Only the result: a graph may spell the arguments in another way, as `view(*shape)`.
        self._record(name, "node hook", output={"output": output})

    def _on_gradient(self, key: tuple[str, str, int], gradient: Tensor | None) -> None:
        self.gradients[key] = self._snapshot(gradient)

    def _wrap_users_hooks(self, paths: dict[nn.Module, str]) -> None:
        """Have each hook of these modules, and each global one, record an event when it fires."""
        # A hook that was registered on the model is given the model, and not its traced module.
        paths = {vars(each).get(MODEL, each): path for each, path in paths.items()} | paths
        tables = {id(t): (f"global {k}", t) for k, t in nn_internals.global_hook_tables().items()}
        for module in filter(nn_internals.has_hooks, paths):
            tables |= {id(t): (kind, t) for kind, t in nn_internals.hook_tables(module).items()}

        def wrapper(hook: Callable[..., object], kind: str, module: Any, *given: Any) -> object:
            if module in paths:
                label = hook_label(kind, hook)
                self._record(paths[module], label, **_hook_values(kind, label, given))
            return hook(module, *given)

        def unwrap(table: dict[int, Any], hooks: dict[int, Any]) -> None:
            table.update({key: hooks[key] for key in hooks if key in table})

        for kind, table in tables.values():
            self._undo.callback(unwrap, table, dict(table))
            table.update({key: partial(wrapper, hook, kind) for key, hook in table.items()})


def _hook_values(kind: str, label: str, given: tuple[Any, ...]) -> dict[str, dict[str, object]]:
    """What a module hook was given after its module, by kind and name."""
    if "backward" in kind:
        named = zip(("grad_output", "grad_input"), reversed(given), strict=False)
        return {"gradient": {f"in the {label}, {name}": value for name, value in named}}
    if kind.endswith("pre-hook"):
        return {"input": named_inputs(*given)}
    return {"input": named_inputs(*given[:-1]), "output": {"output": given[-1]}}


def named_inputs(args: Args, kwargs: Kwargs | None = None) -> Kwargs:
    return {f"args[{index}]": value for index, value in enumerate(args)} | (kwargs or {})


def _name_at(keys: Keys) -> str:
    """The name of a value inside an input or an output, such as ``args[0]['mask']``."""
    return str(keys[0]) + "".join(f"[{key!r}]" for key in keys[1:])


def _random_like(tensor: Tensor, seed: int) -> Tensor:
    """A random gradient for an output, since the plain sum of a softmax or a norm has none."""
    if tensor.is_nested or tensor.layout != torch.strided or hasattr(tensor, "placements"):
        return tensor.detach().clone()
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)


def _graph_leaves(roots: list[Tensor]) -> Iterator[Tensor]:
    """The tensors whose ``.grad`` a backward pass from ``roots`` would add to."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            if not node.next_functions and hasattr(node, "variable"):
                yield node.variable


def hook_label(kind: str, hook: object) -> str:
    """A hook's kind and name, which stay the same when its module is copied."""
    while isinstance(hook, partial):
        hook = hook.func
    return f"{kind} {getattr(hook, '__name__', type(hook).__name__)!r}"


def unwatchable(root: nn.Module) -> dict[str, str]:
    """The paths of the modules that must not be given a hook, each with the reason."""
    reasons: dict[object, str] = {}
    for module in root.modules():
        if isinstance(module, torch.jit.ScriptModule):
            reasons[module] = "a scripted module takes no hooks"
        elif isinstance(module, fx.GraphModule):
            reasons |= {find_module(module, path): why for path, why in _unreachable(module)}
    return {path: reasons[module] for path, module in root.named_modules() if module in reasons}


def _unreachable(gm: fx.GraphModule) -> Iterator[tuple[Any, str]]:
    for path in getattr(gm, "out_of_reach", ()):
        yield path, "a pass has removed its input or its output"
    for graph in graphs_of(gm):
        for fact in provenance_or_blank(graph).assumptions.facts:
            if fact.name == UNHOOKED:
                yield fact.path, "it has no shims, so a hook on it would set the graph aside"
        for node in graph.nodes:
            if nodes.ends_call(node) and not nodes.finishes_call(node):
                yield nodes.entered_path(nodes.start_of(node)), "the graph stops inside it"


def pair_events(eager: list[Event], traced: list[Event]) -> dict[int, int]:
    """For each eager event that the traced run has too, its index there.

    Events of a kind that both runs have equally often are paired in order, and serve as landmarks
    for the rest. If eager calls ``act, fc, act`` and the traced run ``fc, act``, then ``fc`` is a
    landmark, so the traced ``act`` is paired with eager's second. What is left is paired in order.
    """
    sides = [[(event.path, event.what) for event in events] for events in (eager, traced)]
    eager_counts, traced_counts = map(Counter, sides)

    def placed(keys: list[tuple[str, str]]) -> Iterator[Hashable]:
        landmarks = 0
        for key in keys:
            is_landmark = eager_counts[key] == traced_counts[key]
            landmarks += is_landmark
            yield key if is_landmark else (key, landmarks)

    pairs: dict[int, int] = {}
    for eager_keys, traced_keys in (map(placed, sides), sides):
        taken, waiting = set(pairs.values()), defaultdict(list)
        for index, key in reversed(list(enumerate(traced_keys))):
            if index not in taken:
                waiting[key].append(index)
        for index, key in enumerate(eager_keys):
            if index not in pairs and waiting[key]:
                pairs[index] = waiting[key].pop()
    return dict(sorted(pairs.items()))
