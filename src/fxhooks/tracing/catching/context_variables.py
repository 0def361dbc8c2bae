"""Context variables that the model sets round a call, for a hook or a leaf to find.

The graph sets them too, and afterwards reads again the containers that they held.
"""

import contextvars
from typing import Any, NamedTuple

from torch import fx

from fxhooks.runtime import modes, structures
from fxhooks.runtime.nodes import Constant
from fxhooks.state import same_parts
from fxhooks.tracing.examples.evaluation import Variables
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.knowledge import UNKNOWN, Knowledge
from fxhooks.tracing.values.proxies import Value

Variable = contextvars.ContextVar[Any]


class _Setting(NamedTuple):
    variable: Variable
    value: object
    opened: fx.Node
    proxy: Value | None  # for a container: its example is what hooks and leaves change


class ContextVariables:
    def __init__(self, containers: Containers, has_examples: bool) -> None:
        self.builder = containers.builder
        self.containers = containers
        self.has_examples = has_examples
        self._outside = dict(contextvars.copy_context())
        self._open: list[_Setting] = []

    def are_set(self) -> bool:
        return bool(self._open)

    def is_from_outside(self, variable: Variable) -> bool:
        return variable.get(UNKNOWN) is self._outside.get(variable, UNKNOWN)

    def examples(self) -> Variables:
        return {s.variable: s.proxy.fx_known.value if s.proxy else s.value for s in self._open}

    def catch_up(self) -> None:
        """Record what the model has set since, before code that the tracer does not see runs."""
        in_graph = self._outside | {each.variable: each.value for each in self._open}
        for variable, value in contextvars.copy_context().items():
            if value is not in_graph.get(variable) and not (
                _is_empty(value) and _is_empty(in_graph.get(variable))
            ):
                self._set(variable, value)

    def _set(self, variable: Variable, value: object) -> None:
        builder, proxy = self.builder, None
        given = self.containers.operands.lower(value, True, [])
        if isinstance(given, fx.Node):
            proxy = builder.proxy(given, Knowledge(self.containers.examples_for(value, {})))
        subject = builder.helper(Constant(variable))
        opened = builder.helper(modes.open_mode, "context_variable", subject, given)
        builder.hold(opened)
        before = list(self._open)
        builder.journal.on_rollback(lambda: self._open.__setitem__(slice(None), before))
        self._open.append(_Setting(variable, value, opened, proxy))

    def before_reset(self, variable: Variable) -> None:
        value = variable.get(UNKNOWN)
        if not any(each.variable is variable and each.value is value for each in self._open):
            return
        setting, containers = self._open[-1], self.containers
        bindings = containers.operands.bindings
        is_changed = any(
            id(each) not in bindings
            or not same_parts(bindings[id(each)].parts, structures.parts(each))
            for each in containers.mutable_in([value], nested=True)
        )
        if is_changed or setting.value is not value:
            reason = f"it changes the context variable {variable.name!r} around a hook or a leaf"
            self.builder.session.fail(Cause.SETTING, reason)
        self._open.pop()
        self.builder.journal.on_rollback(lambda: self._open.append(setting))
        self.builder.helper(modes.close_mode, setting.opened)
        if setting.proxy is not None:
            known = setting.proxy.fx_known
            example = containers.decisions.log.ask(lambda: known.value, sketch)
            containers.absorb([value], containers.paired(value, example))


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)
