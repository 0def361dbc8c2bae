"""Firing a traced module's node hooks in the code that no graph runs for it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Iterable

from torch import fx, nn

from fxhooks.assumptions.facts import MODEL, own_method
from fxhooks.codegen.entry import Values
from fxhooks.eager import lasting, switches
from fxhooks.eager.hook import Hook
from fxhooks.eager.scope import Resolved, Scope
from fxhooks.eager.targets import Target, for_method, targets_of
from fxhooks.errors import HookError
from fxhooks.ir.sites import Site
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.runtime.compiled import CompiledGraph
from fxhooks.runtime.edits import Baseline

Call = Callable[..., object]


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
        self.targets = functools.lru_cache(64)(_targets)

    def forget(self, remaining: Iterable[Hook]) -> None:
        """Clear the caches of all but the ``remaining`` hooks, so that removed ones are freed."""
        self.targets.cache_clear()
        self._resolved = self._resolved.keeping(remaining)

    def run_graph(
        self, model: nn.Module, method: str, graph: CompiledGraph, values: Values, run: Call
    ) -> object:
        """Call ``run``, which runs the graph, with the table of hooks for its program."""
        if not graph.hooks.elsewhere:
            with switches.handled_by(self, None):
                return switches.without_modes(run, graph.hooks.active)
        scope, outer = self._scope(model, tuple(graph.hooks.elsewhere)), switches.handler_of(self)
        with scope.in_force(), contextlib.ExitStack() as stack:
            if graph.resumption is not None and isinstance(outer, Scope):
                scope.state = outer.state  # a continuation goes on with the pass
            else:
                stack.enter_context(scope.a_pass(model, method, *graph.unbind(values)))
            return switches.without_modes(run, graph.hooks.within(scope))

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
        self,
        gm: nn.Module,
        method: Call,
        hooks: tuple[Hook, ...],
        edits: Baseline,
        graphs: Callable[[], list[fx.Graph]],
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        """Call a method other than the one that was traced."""
        model, outer = vars(gm)[MODEL], switches.handler_of(self)
        edited = edits.changed_modules, edits.changed_methods
        targets = self.targets(hooks, method, type(model).forward, *edited)
        # If another method has called this one, that method's scope may fire these hooks already.
        is_outer_enough = isinstance(outer, Scope) and (
            outer.targets[""].watches_own_code or not (targets and targets[""].watches_own_code)
        )
        if not targets or is_outer_enough:
            return method(gm, *args, **kwargs)

        def calls_in_a_pass(path: str) -> int:
            return max([1, *(len(TracedGraph.of(each).calls.get(path, ())) for each in graphs())])

        scope = Scope.under(model, self, targets, self._resolved, calls_in_a_pass)
        return scope.run_root(method.__name__, functools.partial(method, gm), args, kwargs)

    def _scope(self, model: nn.Module, hooks: tuple[Hook, ...]) -> Scope:
        return Scope.under(model, self, self.targets(hooks), self._resolved)


def _targets(
    hooks: tuple[Hook, ...],
    method: Call | None = None,
    forward: Call | None = None,
    edited_modules: Iterable[str] = (),
    edited_methods: Container[str] = (),
) -> dict[str, Target]:
    """The hooks by module. In a method that is called by itself, edited code raises."""
    if method is None or forward is None:
        return targets_of(hooks)
    body = inspect.unwrap(method)
    frame_name = body.__code__.co_name if inspect.isfunction(body) else method.__name__
    if frame_name in edited_methods:
        _refuse_edit(f"`{method.__name__}`")
    inside = for_method(hooks, frame_name, body is inspect.unwrap(forward))
    return targets_of([*map(_refusal_for, edited_modules), *inside])


def _refusal_for(path: str) -> Hook:
    refuse = functools.partial(_refuse_edit, f"module {path!r}")
    return Hook(Site(path, path, -1), refuse, before=True, optional=True)


def _refuse_edit(code: str, *_: object) -> None:
    raise HookError(
        f"The edits to the nodes of {code} would have no effect here, since a method of the model "
        "runs that code directly, and not the graph. Call the traced module itself, or trace that "
        "method and edit its graph."
    )
