"""A set of node hooks, in force for one thread while the model's own code runs."""

import contextlib
import copy
import functools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType

from torch import nn

from fxhooks import shims
from fxhooks.compat import compilers
from fxhooks.compat.checkpoints import is_composable_checkpoint, is_custom_function
from fxhooks.compat.function_modes import HOOKED_CALL, is_compiled, is_running_a_module_hook
from fxhooks.eager import operations, recomputation, switches
from fxhooks.eager.hook import Hook, hooked, lone_node
from fxhooks.eager.naming import Naming
from fxhooks.eager.own_code import OwnCode, Pass, no_operation, unresolved
from fxhooks.eager.switches import Call, Wrappers
from fxhooks.eager.targets import Target
from fxhooks.errors import HookError, UnreachableHookWarning, callers_level
from fxhooks.ir import nodes
from fxhooks.ir.nodes import Address, Lines
from fxhooks.ir.torchvision_names import without_number
from fxhooks.ir.unseen import can_be_called, module_at
from fxhooks.objects import structures
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.patterns import find_module


class Resolved:
    """What the calls so far have shown about some hooks' names.

    Attributes:
        pins: the address of each full name that has been reached; ``None`` if it goes by count.
        reported: the names of which the user has been told that they were not reached.
    """

    def __init__(self) -> None:
        self.pins: dict[str, Address | None] = {}
        self.reported: set[str] = set()

    def keeping(self, hooks: Iterable[Hook]) -> "Resolved":
        names, result = {hook.site.name for hook in hooks}, Resolved()
        result.pins = {name: each for name, each in list(self.pins.items()) if name in names}
        result.reported = self.reported & names
        return result


class Scope:
    """Fires hooks in the modules that ordinary Python calls. Each thread's call has its own.

    It sees the calls of the modules that hold the hooked values, and of those above them. The
    outermost such call is a *pass*, within which calls and operations are numbered.

    Args:
        owner: whose hooks these are. A scope hides the thread's earlier scope of that owner.
        modules: the module at each path of ``targets``.
        calls_in_a_pass: by path, after how many calls a module's numbering starts again. A method
            such as ``generate`` may run the same modules over and over.
        is_lasting: whether the hooks are the model's own.
    """

    def __init__(
        self,
        owner: object,
        targets: Mapping[str, Target],
        modules: Mapping[str, nn.Module],
        resolved: Resolved,
        calls_in_a_pass: Callable[[str], int] | None = None,
        is_lasting: bool = False,
    ) -> None:
        self.owner, self.targets, self.resolved = owner, targets, resolved
        self.modules, self.calls_in_a_pass, self.is_lasting = modules, calls_in_a_pass, is_lasting
        self.paths: dict[nn.Module, list[str]] = defaultdict(list)
        for path, module in sorted(modules.items()):
            if can_be_called(module):
                self.paths[module].append(path)
        self.is_compiled = any(map(is_compiled, self.paths))
        self.state: Pass | None = None

    @classmethod
    def under(
        cls,
        root: nn.Module,
        owner: object,
        targets: Mapping[str, Target],
        resolved: Resolved,
        calls_in_a_pass: Callable[[str], int] | None = None,
    ) -> "Scope":
        scope = cls(owner, targets, modules_below(root, targets), resolved, calls_in_a_pass)
        wrappers = (find_module(root, path) for path in targets)
        scope.is_compiled |= any(each is not None and is_compiled(each) for each in wrappers)
        return scope

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        # Code that Dynamo has compiled goes straight into the modules, past their switches.
        uncompiled = compilers.without_compiling if self.is_compiled else contextlib.nullcontext
        with switches.switched(self.paths), switches.handled_by(self.owner, self), uncompiled():
            yield

    @contextlib.contextmanager
    def a_pass(self, root: nn.Module, method: str, args: Args, kwargs: Kwargs) -> Iterator[Pass]:
        """Number what follows from the start, as a trace of this call would."""
        if any(
            unresolved(each.on_operations, self.resolved.pins) for each in self.targets.values()
        ):
            # By the time that a trace is needed, the model may have changed a cache among these.
            args, kwargs = structures.copy_with(lambda part: part, (args, kwargs), {})
        outer, naming = self.state, Naming(root, method, args, kwargs)
        self.state = Pass(root, naming, self.resolved.pins, self._remember)
        try:
            yield self.state
            self._report_unreached(self.state)
        finally:
            self.state = outer

    def run_root(self, method: str, function: Call, args: Args, kwargs: Kwargs) -> object:
        """Make a pass of one of the root's methods, which ``function`` runs."""
        with self.in_force(), self.a_pass(self.modules[""], method, args, kwargs) as state:
            state.calls[""], state.open, state.callers = 1, ("",), (self.modules[""],)
            if not self.targets[""].watches_own_code:
                return function(*args, **kwargs)
            own_code = OwnCode(self.modules[""], "", 0, self.targets[""], state, method=method)
            return own_code.run(function, *args, **kwargs)

    def run_whole_function(
        self, path: str, call: int, lines: Lines, function: Call, /, *args: object, **kwargs: object
    ) -> object:
        """Call a function that a graph keeps whole, as a part of the own code of its module."""
        assert self.state is not None
        own_code = OwnCode(self.modules[path], path, call, self.targets[path], self.state, lines)
        return own_code.run(function, *args, **kwargs)

    # Calls of modules

    def handle(
        self, module: nn.Module, call: Call, wrappers: Wrappers, /, *args: object, **kwargs: object
    ) -> object:
        if self.state is None:
            if module not in self.paths:
                return call(*args, **kwargs)
            self._remember()
            with self.a_pass(module, "forward", args, kwargs):
                return self._enter(module, call, wrappers, *args, **kwargs)
        if _is_called_by_a_hook():
            # Such a call, as a logit lens makes of the head, is no part of the pass. A model's own
            # hooks fire in it, as module hooks do. A traced module's do not.
            aside = self._resumed(None) if self.is_lasting else None
            with switches.handled_by(self.owner, aside):
                call = functools.partial(aside.handle, module, call, wrappers) if aside else call
                return call(*args, **kwargs)
        call = functools.partial(self._enter, module, call, wrappers)
        caller = self.state.own_code
        if caller is not None and module in caller.children:
            return caller.child_call(module, call, args, kwargs)
        return call(*args, **kwargs)

    def is_entered(self, module: nn.Module) -> bool:
        """Whether the innermost call that the scope has seen is one of this module."""
        return self.state is not None and self.state.callers[-1:] == (module,)

    def _enter(
        self, module: nn.Module, call: Call, wrappers: Wrappers, /, *args: object, **kwargs: object
    ) -> object:
        state = self.state
        assert state is not None
        path, outer = self._path_of(module, state), (state.open, state.callers, state.own_code)
        try:
            if path is not None:
                call = self._with_hooks(path, state, call, wrappers)
                state.open += (path,)
            state.callers, state.own_code = (*state.callers, module), None
            return call(*args, **kwargs)
        finally:
            state.open, state.callers, state.own_code = outer

    def _with_hooks(self, path: str, state: Pass, call: Call, wrappers: Wrappers) -> Call:
        """Count a module's call, and arrange for the hooks on it and in it."""
        module, target = self.modules[path], self.targets[path]
        self._remember()
        if is_composable_checkpoint(module):  # it will call the module again, as of now
            wrappers.append(functools.partial(self._remember_as, self._snapshot(None)))
        if self.calls_in_a_pass is not None and state.calls[path] >= self.calls_in_a_pass(path):
            state.start_again(path)
        number = state.calls[path]
        state.calls[path] += 1
        if target.watches_own_code or self._would_skip_a_child(path):
            wrappers.append(OwnCode(module, path, number, target, state).run)
        hooks = [hook for hook in target.on_calls if _is_for_call(hook, number)]
        if not hooks:
            return call
        return hooked(call, lone_node(hooks[0].site.name, "call_module", path), hooks)

    def _would_skip_a_child(self, path: str) -> bool:
        """On its fast path this layer calls none of its children. It leaves that under any mode."""
        is_layer = isinstance(self.modules[path], nn.TransformerEncoderLayer)
        return is_layer and sum(nodes.is_within(each, path) for each in self.modules) > 1

    def _path_of(self, module: nn.Module, state: Pass) -> str | None:
        """The path under which this call is made. A shared module has one in each parent."""
        paths, opened = self.paths.get(module, []), state.open
        for path in paths:
            if not opened or self._caller_of(path) == opened[-1]:
                return path
        if not paths:
            return None
        target, others = self.targets[paths[0]], state.paths.get(module, [])
        # As in a graph, operations under a module's first path are numbered over all its calls.
        is_first = others[:1] == [paths[0][len(opened[0]) :].lstrip(".")] and not target.on_calls
        if is_first or len(others) < 2 or not target.is_by_parent:
            return paths[0]
        state.passed_over.update(paths)
        return None

    def _caller_of(self, path: str) -> str:
        above = path.rpartition(".")[0]
        is_callable = above in self.modules and self.modules[above] in self.paths
        return above if is_callable or not above else self._caller_of(above)

    # Checkpoints

    def _remember(self) -> None:
        recomputation.remember(self.owner, self._snapshot)

    def _remember_as(
        self, restore: recomputation.Restore, forward: Call, /, *args: object, **kwargs: object
    ) -> object:
        recomputation.remember(self.owner, lambda _: restore)
        return forward(*args, **kwargs)

    def _snapshot(self, frame: FrameType | None) -> recomputation.Restore:
        saved = self.state and self.state.snapshot(frame)
        if saved is not None and is_custom_function(frame):  # its `backward` is no own code
            saved.own_code = None
        return functools.partial(self._recompute, saved)

    def _recompute(self, saved: Pass | None, function: Callable[[], object]) -> object:
        # Another copy, as there may be several backward passes
        scope = self._resumed(saved and saved.snapshot(None))
        own_code = scope.state and scope.state.own_code
        with scope.in_force():
            return own_code.run(function) if own_code else function()

    def _resumed(self, state: Pass | None) -> "Scope":
        scope = copy.copy(self)
        scope.state = state
        if state is not None:
            state.before_change = scope._remember
        return scope

    # Names that were not reached

    def _report_unreached(self, state: Pass) -> None:
        """Speak up, once, for a name in full to which a whole pass has not come."""
        for path, target in self.targets.items():
            # A method may never come to a module. A shared one may run under other parents alone.
            is_due = state.calls[path] or (path in self.modules and self.calls_in_a_pass is None)
            hooks = unresolved(target.on_operations + target.on_parts, state.pins) if is_due else []
            if path in state.passed_over and not state.calls[path]:
                hooks += target.on_calls
            for hook in hooks:
                if not hook.site.is_from_glob and hook.site.name not in self.resolved.reported:
                    self._report(hook, state.naming if state.calls[path] else None)

    def _report(self, hook: Hook, naming: Naming | None) -> None:
        site, stem = hook.site, without_number(hook.site.ending)
        may_be_unseen = stem == "getattr" or operations.also_applies_to_numbers(stem)
        names = naming.of(self.modules[site.owner]) if may_be_unseen and naming else None
        if names is not None and site.ending in names.only_in_graphs:
            raise no_operation(site.name)
        self.resolved.reported.add(site.name)
        if not hook.optional:
            warnings.warn(
                f"The node hook on {site.name!r} did not fire, as this call did not compute that "
                "value. fxhooks.summary lists the names of a call.",
                UnreachableHookWarning,
                stacklevel=callers_level(),
            )


def modules_below(module: nn.Module, paths: Iterable[str], own: str = "") -> dict[str, nn.Module]:
    """What lies at each of these paths within a module, whose own path is ``own``."""
    inside = (path for path in sorted(paths) if nodes.is_within(path, own))
    found = ((path, module_at(module, path[len(own) :].lstrip("."))) for path in inside)
    return {path: each for path, each in found if each is not None}


def _is_for_call(hook: Hook, number: int) -> bool:
    """A block's path means its last call, which only a graph can tell in advance."""
    if hook.site.call == -1 and number and not hook.optional:
        raise HookError(
            f"Module {hook.site.name!r} is called several times in one pass. A node hook on its "
            "path means the last call, which is not known until the pass is over. Put a forward "
            "hook on the module, or trace the model."
        )
    return hook.site.call in (number, -1)


_ENTRIES = (Scope._enter, Scope.run_root, Scope._recompute, switches.without_modes)
_HOOK_CALLERS = (nodes.NodeHook.call_hook, shims.start, shims.finish, shims.Call.fail)
_CALLS_HOOKS = {id(each.__code__): each in _HOOK_CALLERS for each in (*_ENTRIES, *_HOOK_CALLERS)}


def _is_called_by_a_hook() -> bool:
    """Whether a hook is running between here and the scope's innermost call."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if (key := id(frame.f_code)) in _CALLS_HOOKS:
            return _CALLS_HOOKS[key]
        if frame.f_code is HOOKED_CALL and is_running_a_module_hook(frame):
            return True
        frame = frame.f_back
    return False
