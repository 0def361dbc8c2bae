"""Context variables that the model sets round a call, for a hook or a leaf to find.

The graph sets them too, and afterwards reads again the containers that they held. If only traced
code has run in between, it needs none of that, and the nodes are taken out again.
"""

import contextvars
import dataclasses
from typing import Any

from fxhooks.ir import modes
from fxhooks.objects import structures
from fxhooks.objects.state import same_parts
from fxhooks.tracing.examples.evaluation import Variables
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.values.builder import erase
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.knowledge import UNKNOWN, Knowledge
from fxhooks.tracing.values.proxies import Value

Variable = contextvars.ContextVar[Any]


@dataclasses.dataclass
class _Setting:
    variable: Variable
    value: object
    opened: Value | None = None  # None if the graph cannot make the value
    container: Value | None = None  # its example is what hooks and leaves change
    branches: int = 0  # how many the trace had passed when it was set
    is_needed: bool = False


class ContextVariables:
    """Follows the ``ContextVar``s that the model's code has set and not yet reset.

    Each has an ``open_mode`` node from the first module call after its ``set``. At its ``reset``
    that node gets a ``close_mode`` if a hook or a leaf could have read the variable in between,
    and is erased otherwise.
    """

    def __init__(self, containers: Containers) -> None:
        self.builder = containers.builder
        self.session = containers.builder.session
        self.decisions = containers.decisions
        self.containers = containers
        self._outside = dict(contextvars.copy_context())
        self._open: list[_Setting] = []

    def are_set(self) -> bool:
        return bool(self._open)

    def is_from_outside(self, variable: Variable) -> bool:
        return variable.get(UNKNOWN) is self._outside.get(variable, UNKNOWN)

    def examples(self) -> Variables:
        return {
            each.variable: each.container.fx_known.value
            if each.container is not None
            else each.value
            for each in self._open
        }

    def catch_up(self) -> None:
        """Add a node for each variable that the model has set since the last call of a module."""
        in_graph = self._outside | {each.variable: each.value for each in self._open}
        for variable, value in sorted(contextvars.copy_context().items(), key=lambda i: i[0].name):
            before = in_graph.get(variable)
            if value is not before and not (
                _is_empty(value) and self.decisions.log.ask(lambda: _is_empty(before))  # noqa: B023
            ):
                self._set(variable, value)

    def require(self) -> None:
        """Keep the nodes of each open setting, as a hook or unseen code is about to run."""
        self.catch_up()
        for each in self._open:
            if each.opened is None or self._was_left_out(each):
                reason = (
                    f"it sets the context variable {each.variable.name!r} round a hook or a leaf"
                )
                self.session.fail(Cause.SETTING, reason)
            each.is_needed = True

    def _was_left_out(self, setting: _Setting) -> bool:
        """Whether the graph that has run up to a branch here did without this setting."""
        has_branched = self.decisions.branching.count > setting.branches
        return has_branched and not (
            setting.opened is not None and setting.opened.fx_known.is_known
        )

    def _set(self, variable: Variable, value: object) -> None:
        builder, lower = self.builder, self.containers.operands.lower
        setting = _Setting(variable, value, branches=self.decisions.branching.count)
        builder.journal.append(self._open, setting)
        failure = self.session.call.failure
        try:
            subject, given = lower((variable, value), True, [])
        except Untraceable:
            self.session.call.failure = failure
            return
        opened = builder.helper(modes.open_mode, "context_variable", subject, given)
        setting.opened = builder.proxy(opened, Knowledge())
        if id(value) in self.containers.operands.bindings:
            setting.container = builder.proxy(
                given, Knowledge(self.containers.examples_for(value, {}))
            )

    def before_reset(self, variable: Variable) -> None:
        value = variable.get(UNKNOWN)
        found = [each for each in self._open if each.variable is variable and each.value is value]
        if not found:
            return
        setting, before = found[-1], list(self._open)
        self._open[:] = [each for each in before if each is not setting]
        self.builder.journal.on_rollback(lambda: self._open.__setitem__(slice(None), before))
        if setting.opened is None:
            return
        has_branched = self.decisions.branching.count > setting.branches
        if self._was_left_out(setting) or not (setting.is_needed or has_branched):
            erase(setting.opened.node)
            return
        if self._has_changed(value):
            reason = f"it changes the context variable {variable.name!r} round a hook or a leaf"
            self.session.fail(Cause.SETTING, reason)
        self.builder.helper(modes.close_mode, setting.opened.node)
        if setting.container is not None:
            known = setting.container.fx_known
            example = self.decisions.log.ask(lambda: known.value, sketch)
            self.containers.absorb([value], self.containers.paired(value, example))

    def _has_changed(self, value: object) -> bool:
        bindings = self.containers.operands.bindings
        return not all(
            id(each) in bindings and same_parts(bindings[id(each)].parts, structures.parts(each))
            for each in self.containers.mutable_in([value], nested=True)
        )


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)
