"""Firing a traced module's node hooks in the code that no graph runs for it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping

from torch import fx, nn

from fxhooks.assumptions.facts import MODEL, own_method
from fxhooks.codegen.entry import Values
from fxhooks.compat.checkpoints import is_composable_checkpoint
from fxhooks.eager import lasting, switches
from fxhooks.eager.hook import Hook
from fxhooks.eager.scope import Resolved, Scope
from fxhooks.eager.targets import Target, for_method, targets_of
from fxhooks.errors import HookError
from fxhooks.ir.sites import Site
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.ir.unseen import module_at
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.runtime.compiled import CompiledGraph, Program
from fxhooks.runtime.edits import Baseline

Call = Callable[..., object]

_MAX_SORTED = 64


class Firing:
    """Opens a ``Scope`` round the model's own code, with the hooks that this code has to fire.

    | What runs | The hooks of the scope |
    |---|---|
    | A graph | Those inside its leaves, whole functions and checkpoints. It fires the rest itself |
    | The model's ``forward``, as no graph fits | All |
    | One of the model's methods | All, until the method calls the traced module |

    Each scope hides the one outside it, so no hook fires twice.
    """

    def __init__(self) -> None:
        self._resolved = Resolved()
        self._targets: dict[Hashable, dict[str, Target]] = {}

    def forget(self, remaining: Iterable[Hook]) -> None:
        """The hooks have changed."""
        self._targets, self._resolved = {}, self._resolved.keeping(remaining)

    def run_graph(
        self, gm: nn.Module, method: str, compiled: CompiledGraph, program: Program,
        inputs: Values, carried: Mapping,
    ) -> object:  # fmt: skip
        if not compiled.elsewhere:
            with switches.handled_by(self, None):
                return switches.without_modes(program, gm, inputs, compiled.active, carried)
        model = vars(gm)[MODEL]
        scope, outer = self._scope(model, tuple(compiled.elsewhere)), switches.handler_of(self)
        args, kwargs = compiled.unbind(inputs)
        with scope.in_force(), contextlib.ExitStack() as stack:
            if compiled.resumption is not None and isinstance(outer, Scope):
                scope.state = outer.state  # a continuation goes on with the pass
            else:
                stack.enter_context(scope.a_pass(model, method, tuple(args), kwargs))
            hooked = compiled.hooked_within(scope)
            return switches.without_modes(program, gm, inputs, hooked, carried)

    def run_model(
        self, model: nn.Module, method: str, hooks: tuple[Hook, ...], args: Args, kwargs: Kwargs
    ) -> object:
        """Call the model's method. Node hooks of its own share the scope, and so fire first."""
        sets = lasting.sets_on(model)
        own = sets[0] if len(sets) == 1 else None
        scope = self._scope(model, hooks if own is None else own.hooks + hooks)
        with switches.handled_by(own, None if own is None else scope):
            return scope.run_root(method, own_method(model, method), args, kwargs)

    def run_method(
        self, gm: nn.Module, unbound: Call, hooks: tuple[Hook, ...], edits: Baseline,
        graphs: list[fx.Graph], args: Args, kwargs: Kwargs,
    ) -> object:  # fmt: skip
        """Call a method other than the one that was traced."""
        model, method, function = vars(gm)[MODEL], unbound.__name__, functools.partial(unbound, gm)
        body = inspect.unwrap(unbound)
        frame_name = body.__code__.co_name if inspect.isfunction(body) else method
        if frame_name in edits.changed_methods:
            _refuse_edit(f"`{method}`")
        if (hooks, method) not in self._targets:
            refusals = map(_refusal_for, edits.changed_modules)
            inside = for_method(hooks, frame_name, body is inspect.unwrap(type(model).forward))
            self._targets[hooks, method] = targets_of([*refusals, *inside])
        targets, outer = self._targets[hooks, method], switches.handler_of(self)
        if not targets:
            return function(*args, **kwargs)
        # If another method has called this one, its scope may do already.
        is_outer_enough = isinstance(outer, Scope) and (
            outer.targets[""].watches_own_code or not targets[""].watches_own_code
        )
        if is_outer_enough:
            return function(*args, **kwargs)

        def calls_in_a_pass(path: str) -> int:
            return max([1, *(len(TracedGraph.of(graph).calls.get(path, ())) for graph in graphs)])

        scope = Scope.under(model, self, targets, self._resolved, calls_in_a_pass)
        return scope.run_root(method, function, args, kwargs)

    def is_checkpointed_by_hooks(self, model: nn.Module, hooks: tuple[Hook, ...]) -> bool:
        """Whether a module's own code will be recomputed, though a graph shows no checkpoint."""
        modules = (module_at(model, path) for path in self._sorted(hooks))
        return any(each is not None and is_composable_checkpoint(each) for each in modules)

    def _scope(self, model: nn.Module, hooks: tuple[Hook, ...]) -> Scope:
        return Scope.under(model, self, self._sorted(hooks), self._resolved)

    def _sorted(self, hooks: tuple[Hook, ...]) -> dict[str, Target]:
        targets = self._targets.get(hooks)
        if targets is None:
            if len(self._targets) > _MAX_SORTED:  # the model's own hooks come and go unannounced
                self._targets = {}
            targets = self._targets[hooks] = targets_of(hooks)
        return targets


def _refusal_for(path: str) -> Hook:
    refuse = functools.partial(_refuse_edit, f"module {path!r}")
    return Hook(Site(path, path, -1), refuse, before=True, optional=True)


def _refuse_edit(code: str, *_: object) -> None:
    raise HookError(
        f"The edits to the nodes of {code} would have no effect here, since a method of the model "
        "runs that code directly, and not the graph. Call the traced module itself, or trace that "
        "method and edit its graph."
    )
