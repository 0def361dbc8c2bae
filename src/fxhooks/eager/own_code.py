"""Firing node hooks on the operations of one call of one module, as its own code runs.

A torch function mode is open meanwhile, and is shown each operation on tensors. A hook that comes
from a graph has the ``Address`` of its operation, which the running frames give away. A hook that
only has a name, such as ``add_1``, needs the operation's name:

1. By counting, if nothing that the mode cannot see can have taken a number: see ``certainty.py``.
2. Otherwise from a trace: see ``naming.py``. In a module that no trace opens, the count decides.

A name that was given in full is then pinned to that address, so that it stays the same value in a
call that takes another path, as it does on a traced module.
"""

import copy
import dataclasses
import functools
import inspect
import itertools
import operator
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from contextlib import nullcontext
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx, nn

from fxhooks import shims
from fxhooks.assumptions.facts import own_method
from fxhooks.autowrap import EINOPS
from fxhooks.compat import nn_internals
from fxhooks.eager import operations, switches
from fxhooks.eager.certainty import Certainty
from fxhooks.eager.hook import Hook, hooked, lone_node
from fxhooks.eager.naming import Naming
from fxhooks.eager.switches import Call, OwnCodeMode
from fxhooks.eager.targets import Target
from fxhooks.errors import HookError
from fxhooks.ir import attention, nodes
from fxhooks.ir.nodes import Address, Lines, NodeHook
from fxhooks.ir.sites import Site
from fxhooks.ir.torchvision_names import without_number
from fxhooks.ir.unseen import can_be_called, is_hook_point
from fxhooks.objects.copies import class_forward
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.selection import glob, join
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.lines import is_in_address
from fxhooks.tracing.modules.calls import codes_of


@dataclasses.dataclass
class Pass:
    """What has happened since the outermost of the modules with hooks in them was called.

    Attributes:
        root: that module.
        naming: missing in a recomputation, which only repeats what has its name already.
        pins: the address that each full name stands for. It outlasts the pass.
        before_change: is called before anything is counted.
        calls: how often each module has been called, by path.
        counts: how many operations each module has made, by path and stem.
        unsure: the keys of ``counts`` for which a trace may count otherwise.
        endings: the name of each operation so far, without its module's path.
        passed_over: the paths of shared modules that were called under another parent.
        open: the paths of the modules whose calls are under way.
        callers: those modules.
        own_code: that of the innermost module, if it is being watched.
    """

    root: nn.Module
    naming: Naming | None
    pins: dict[str, Address | None]
    before_change: Callable[[], None]
    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    counts: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)
    unsure: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    endings: dict[Address, str | None] = dataclasses.field(default_factory=dict)
    passed_over: set[str] = dataclasses.field(default_factory=set)
    open: tuple[str, ...] = ()
    callers: tuple[nn.Module, ...] = ()
    own_code: "OwnCode | None" = None

    @functools.cached_property
    def paths(self) -> dict[nn.Module, list[str]]:
        """The paths of each module under the root."""
        found = defaultdict(list)
        for path, module in self.root.named_modules(remove_duplicate=False):
            found[module].append(path)
        return dict(found)

    def start_again(self, path: str) -> None:
        """Number a module's calls and operations from zero."""
        self.calls[path] = 0
        self.counts = Counter({key: count for key, count in self.counts.items() if key[0] != path})

    def snapshot(self, frame: FrameType | None) -> "Pass":
        """A copy from which a checkpoint that was opened at ``frame`` can start again."""
        result = dataclasses.replace(self, naming=None, own_code=None)
        result.calls, result.counts = self.calls.copy(), self.counts.copy()
        if self.own_code is not None:
            result.own_code = self.own_code.resumed(result, frame)
        return result


class OwnCode:
    """One call of the module at ``path``, with the counts of the operations in it so far.

    Args:
        call: which call of the module this is, in the pass ``state``.
        outer_lines: set if only a function of the module's code will run, as one node of a graph
            or as a recomputation. They lead from ``forward`` to that function.

    Attributes:
        body: the code of ``forward``, under the ``decorators``.
        children: the modules that it may call, each with its path from this one.
        turns: how often each operation has come from the same lines.
    """

    def __init__(
        self,
        module: nn.Module,
        path: str,
        call: int,
        target: Target,
        state: Pass,
        outer_lines: Lines | None = None,
        method: str = "forward",
    ) -> None:
        self.module, self.path, self.call, self.target = module, path, call, target
        self.state, self.outer_lines = state, outer_lines
        self.body = _innermost_code(own_method(module, method))
        self.decorators = codes_of(class_forward(module))[:-1]
        self.children = dict(_callable_children(module))
        self.turns: Counter[tuple[Lines, str]] = Counter()
        self.certainty: Certainty | None = None  # only needed until each name is pinned

    def resumed(self, state: Pass, frame: FrameType | None) -> "OwnCode":
        result = copy.copy(self)
        result.state, result.turns, result.certainty = state, self.turns.copy(), None
        result.outer_lines = self.outer_lines if frame is None else self._lines(frame) or ()
        return result

    def run(self, function: Call, /, *args: object, **kwargs: object) -> object:
        """Call the module's ``forward``, or a part of that, and fire the hooks meanwhile."""
        target, state, outer = self.target, self.state, (self.state.own_code, _running.calls)
        if target.impossible and self.outer_lines is None:
            raise no_operation(target.impossible[0].site.name)
        if target.on_parts and attention.is_layer(self.module):
            function = functools.partial(attention.unnested, self.module, function)
        if state.naming is not None and unresolved(target.on_operations, state.pins):
            given = [*args, *kwargs.values()]
            self.certainty = Certainty(self.module, self.call, self.body, state.callers, given)
        # A trace holds the lock that einops' patch takes, so do without that if possible.
        einops = operations.as_operations(EINOPS.values()) if target.needs_einops else nullcontext()
        try:
            state.own_code, _running.calls = self, (*_running.calls, self)
            with switches.switched(self.children), einops, _OperationWatch(self):
                return function(*args, **kwargs)
        except _HookFailed as carrier:
            raise carrier.args[0] from None
        finally:
            state.own_code, _running.calls = outer

    # What the mode and the switches see

    def operation(self, function: Any, args: Args, kwargs: Kwargs, caller: FrameType) -> object:
        name, raw_name = operations.name_of(function, caller), getattr(function, "__name__", "")
        if raw_name in operations.REFLECTED:
            function, args = getattr(operator, name), args[::-1]
        call, certainty = function, self.certainty
        is_live = certainty is None or certainty.is_live(args, kwargs)
        if self.target.on_parts and attention.parts_of(function, args, kwargs):
            call = self._with_parts(function, function, args, kwargs, caller)
        if (name in operations.PROPERTIES or raw_name != "__get__") and not name.startswith("__"):
            doubted = certainty.doubts(name, args, is_live) if certainty else ()
            self.state.unsure.update((self.path, operations.stem_of(each)) for each in doubted)
            call = self._with_hooks(call, function, name, name, caller)
        result = call(*args, **kwargs)
        if self.target.on_parts:
            attention.note_call(function, args, result)
        if certainty is not None:
            certainty.note(result, is_live, name in operations.GIVES_NUMBERS)
        return result

    def child_call(self, child: nn.Module, call: Call, args: Args, kwargs: Kwargs) -> object:
        """In a trace, a layer's call is an operation too: its second one is ``relu_1``."""
        ending, caller = self.children[child], sys._getframe(1)
        if self.target.on_parts and attention.parts_of(child, args, kwargs) == _SOFTMAX:
            call = self._with_parts(call, child, args, kwargs, caller)
        call = self._with_hooks(call, child, ending.rpartition(".")[2], ending, caller)
        result = call(*args, **kwargs)
        if self.certainty is not None:
            self.certainty.note_child(child, args, kwargs, result)
        return result

    def _lines(self, frame: FrameType | None) -> Lines | None:
        """The model's frames from ``forward`` down to ``frame``, if that is in its own code."""
        lines: list[tuple[str, int]] = []
        in_decorators = 0  # how many of them lie in the decorators of `forward`, or below
        while frame is not None and id(code := frame.f_code) not in _NOT_OWN_CODE:
            # A trace goes through a module that is no part of the model, as through a function.
            if code is _MODULE_CALL and frame.f_locals["self"] in self.state.paths:
                return None
            if code is _RUN:
                if self.outer_lines is not None or self.body is None:
                    return (*(self.outer_lines or ()), *reversed(lines))
                return tuple(reversed(lines[:in_decorators])) or None
            if is_in_address(frame):
                if str(frame.f_globals.get("__name__")).startswith("einops."):
                    return None
                lines.append((code.co_name, (frame.f_lineno or 0) - code.co_firstlineno))
            if code is self.body:
                return tuple(reversed(lines))
            if any(code is each for each in self.decorators):
                in_decorators = len(lines)
            frame = frame.f_back
        return None

    # Matching

    def _with_hooks(
        self, call: Call, subject: Any, operation: str, stem: str, caller: FrameType
    ) -> Call:
        """Count an operation, and return ``call`` with the hooks that are on it."""
        stems, state = self.target.stems, self.state
        if stems is not None and operations.stem_of(operation) not in stems:
            return call
        if (lines := self._lines(caller)) is None:
            return call
        self.state.before_change()
        address = Address(self.path, self.call, lines, operation, self.turns[lines, operation])
        self.turns[lines, operation] += 1
        stem = operations.stem_of(stem)
        key = self.path, stem
        count = state.counts[key]
        state.counts[key] += 1
        # A trace may keep a helper function whole, and counts a layer with a function of its name.
        if len(lines) > 1 or stem in map(without_number, self.children.values()):
            state.unsure.add(key)
        counted = f"{stem}_{count}" if count else stem
        is_call = isinstance(subject, nn.Module)

        def ending() -> str | None:
            naming = state.naming
            if address not in state.endings and naming is not None and key in state.unsure:
                state.endings[address] = naming.ending(
                    self.module, address, count, counted, is_call
                )
            return state.endings.setdefault(address, counted)

        def name_for(site: Site) -> str | None:
            if not site.is_bare:
                return site.name if site.address == address else None
            if "*" in site.ending:  # a layer's first call goes by its path, as a module
                own = None if is_call and not count else ending()
                return join(self.path, own) if own and glob(site.ending).fullmatch(own) else None
            has_stem = stem in operations.stems_named(without_number(site.ending))
            is_it = has_stem and self._is_named(site.name, address, counted, ending)
            return site.name if is_it else None

        named = {hook: name for hook in self.target.on_operations if (name := name_for(hook.site))}
        if not named:
            return call
        return hooked(call, _node_for([*named.values()][-1], subject, caller), list(named))

    def _is_named(
        self, name: str, address: Address, counted: str, ending: Callable[[], str | None]
    ) -> bool:
        """Whether a name that was given in full stands for the operation at ``address``."""
        pins, naming = self.state.pins, self.state.naming
        if name not in pins:
            own = ending()
            alias = own and naming and naming.alias(self.module, own)
            if name not in (own and join(self.path, own), alias and join(self.path, alias)):
                return False
            pins[name] = address
            return True
        is_pinned, is_counted = pins[name] == address, join(self.path, counted) == name
        if is_pinned != is_counted and pins[name] is not None:
            if naming is None or naming.of(self.module) is not None:
                return is_pinned
            pins[name] = None  # in a leaf, the count decides in each call
        return is_counted

    # Attention

    def _with_parts(
        self, call: Call, subject: Any, args: Args, kwargs: Kwargs, caller: FrameType
    ) -> Call:
        parts = attention.parts_of(subject, args, kwargs)
        if self._lines(caller) is None or (parts == _SOFTMAX and self._has_fused_attention()):
            return call
        self.state.before_change()
        # Hooks of another root may watch this call too. Their mode will not see the attention.
        inward = itertools.takewhile(lambda each: each.module is self.module, _running.calls[::-1])
        peers = list(inward)[::-1]
        # Those that only record come last, and so see what the others have done.
        peers.sort(key=lambda each: each.target.only_records_parts)
        visits = [visit for each in peers for visit in each._visits(parts, subject)]
        if not visits and len(peers) < 2:
            return call
        if not isinstance(subject, nn.Module):
            return lambda *args, **kwargs: attention.run(subject, args, kwargs, visits)

        def softmax(input: object, dim: int) -> object:  # calling the layer would lead back here
            return call(input)

        return lambda input: attention.run(softmax, (input, -1), {}, visits)

    def _has_fused_attention(self) -> bool:
        """A softmax beside a fused attention is something else, such as a gate."""
        naming = self.state.naming
        may_have = self.body is not None and attention.FUSED[0].__name__ in self.body.co_names
        names = naming.of(self.module) if may_have and naming else None
        return names is not None and names.has_fused_attention

    def _visits(self, parts: Iterable[str], subject: object) -> attention.Hooks:
        """Count an attention, and return the hooks on its parts."""
        count = self.state.counts[self.path, attention.WEIGHTS]
        self.state.counts[self.path, attention.WEIGHTS] += 1
        visits = []
        for part in parts:
            name = join(self.path, f"{part}_{count}" if count else part)
            for hook in self.target.on_parts:
                if glob(hook.site.name).fullmatch(name):
                    self.state.pins[name] = None
                    node = _node_for(name, subject, None)
                    visits.append((part, NodeHook(hook.function, node, hook.with_kwargs).on_part))
        return visits


class _HookFailed(BaseException):
    """Carries a hook's ``TypeError``, which a tensor's operator would turn into NotImplemented."""


class _Running(threading.local):
    calls: tuple[OwnCode, ...] = ()  # outermost first


_running = _Running()


class _OperationWatch(OwnCodeMode):
    def __init__(self, own_code: OwnCode) -> None:
        super().__init__()
        self.own_code = own_code

    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if torch.compiler.is_dynamo_compiling():  # as inside `torch.cond` and `flex_attention`
            return func(*args, **(kwargs or {}))
        try:
            return self.own_code.operation(func, args, kwargs or {}, sys._getframe(1))
        except TypeError as error:
            frames = traceback.walk_tb(error.__traceback__)
            if any(frame.f_code is NodeHook.call_hook.__code__ for frame, _ in frames):
                raise _HookFailed(error) from None
            raise


_SOFTMAX = attention.SOFTMAX_PARTS
_RUN = OwnCode.run.__code__
_MODULE_CALL = nn_internals.MODULE_CALL_IMPL.__code__
# Below these frames runs another module, or a hook.
_NOT_OWN_CODE = {
    id(each.__code__) for each in (shims.call_with_hooks, NodeHook.call_hook, attention.run)
}


def unresolved(hooks: list[Hook], pins: Container[str]) -> list[Hook]:
    """Those that are only known by a name, to which no operation has been pinned."""
    return [hook for hook in hooks if hook.site.is_bare and hook.site.name not in pins]


def no_operation(name: str) -> HookError:
    return HookError(
        f"The node hook on {name!r} cannot fire here. No graph is running, and that value is no "
        "operation on tensors, but an input, a size, an item of a tuple or the result of a wrapped "
        "function. Hook the operation or the module that gives it, or call a traced module."
    )


def _node_for(name: str, subject: Any, caller: FrameType | None) -> fx.Node:
    """What a hook is given as its node."""
    if isinstance(subject, nn.Module):
        node = lone_node(name, "call_module", without_number(name))
    elif getattr(subject, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
        node = lone_node(name, "call_method", subject.__name__)
    else:
        node = lone_node(name, "call_function", subject)
    while caller is not None and origin_of(caller.f_code.co_filename) <= Origin.TORCH:
        caller = caller.f_back
    if caller is not None:
        node.meta[nodes.SOURCE] = caller.f_code.co_filename, caller.f_lineno
    return node


def _innermost_code(function: Any) -> CodeType | None:
    """The code of a ``forward`` under its decorators, and under wrappers such as accelerate's."""
    function = inspect.unwrap(function)
    return getattr(getattr(function, "func", function), "__code__", None)


def _callable_children(module: nn.Module, path: str = "") -> Iterable[tuple[nn.Module, str]]:
    """The children with their paths, and for a container such as a ``ModuleList`` its children."""
    for name, child in reversed(nn_internals.child_table(module).items()):
        if child is None or is_hook_point(child):
            continue
        if can_be_called(child):
            yield child, join(path, name)
        else:
            yield from _callable_children(child, join(path, name))
