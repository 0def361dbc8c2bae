"""Context variables that the model sets round a call, for a hook or a leaf to find.

The graph sets them too, and afterwards reads again the containers that they held. If only traced
code has run in between, it needs none of that, and the nodes are taken out again.
"""

import contextvars
import dataclasses
from functools import partial
from typing import Any

from fxhooks.ir import modes
from fxhooks.objects import structures
from fxhooks.objects.state import same_parts
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.values.builder import erase
from fxhooks.tracing.values.knowledge import UNKNOWN, Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder, RecorderClient

Variable = contextvars.ContextVar[Any]


@dataclasses.dataclass(eq=False)
class _Setting:
    variable: Variable
    value: object
    branches: int  # how many the trace had passed when it was set
    opened: Value | None = None  # None if the graph cannot make the value
    container: Value | None = None  # its example is what hooks and leaves change
    is_needed: bool = False


class ContextVariables(RecorderClient):
    """Follows the ``ContextVar``s that the model's code has set and not yet reset.

    Each has an ``open_mode`` node from the first module call after its ``set``. At its ``reset``
    that node gets a ``close_mode`` if a hook or a leaf could have read the variable in between,
    and is erased otherwise.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.branching = self.decisions.branching
        self._outside = dict(contextvars.copy_context())
        self._open: list[_Setting] = []

    def are_set(self) -> bool:
        return bool(self._open)

    def is_from_outside(self, variable: Variable) -> bool:
        return variable.get(UNKNOWN) is self._outside.get(variable, UNKNOWN)

    def examples(self) -> dict[Variable, object]:
        """What a leaf that runs on examples must find in each variable."""
        return {
            each.variable: each.value if each.container is None else each.container.fx_known.value
            for each in self._open
        }

    def catch_up(self) -> None:
        """Add a node for each variable that the model has set since the last call of a module."""
        in_graph = self._outside | {each.variable: each.value for each in self._open}
        for variable, value in sorted(contextvars.copy_context().items(), key=lambda i: i[0].name):
            was_empty = partial(_is_empty, before := in_graph.get(variable))
            if value is not before and not (_is_empty(value) and self.log.ask(was_empty)):
                self._set(variable, value)

    def require(self) -> None:
        """Keep the nodes of each open setting, as a hook or unseen code is about to run."""
        self.catch_up()
        for each in self._open:
            if each.opened is None or self._was_left_out(each):
                self._refuse("sets", each.variable)
            each.is_needed = True

    def _refuse(self, verb: str, variable: Variable) -> None:
        reason = f"it {verb} the context variable {variable.name!r} round a hook or a leaf"
        self.session.fail(Cause.SETTING, reason)

    def _was_left_out(self, setting: _Setting) -> bool:
        """Whether a continuation's parent graph erased this setting, and so never made it."""
        was_handed_over = setting.opened is not None and setting.opened.fx_known.is_known
        return self.branching.count > setting.branches and not was_handed_over

    def _set(self, variable: Variable, value: object) -> None:
        setting = _Setting(variable, value, self.branching.count)
        failure = self.session.call.failure  # a value that cannot be lowered may never be needed
        self.journal.append(self._open, setting)
        try:
            subject, given = self.operands.lower((variable, value), True, [])
        except Untraceable:
            self.session.call.failure = failure
            return
        opened = self.builder.helper(modes.open_mode, "context_variable", subject, given)
        setting.opened = self.builder.proxy(opened, Knowledge())
        if id(value) in self.operands.bindings:
            example = self.containers.examples_for(value, {})
            setting.container = self.builder.proxy(given, Knowledge(example))

    def before_reset(self, variable: Variable) -> None:
        value = variable.get(UNKNOWN)
        found = [each for each in self._open if each.variable is variable and each.value is value]
        if not found:
            return
        index = self._open.index(found[-1])
        setting = self._open.pop(index)
        self.journal.on_rollback(partial(self._open.insert, index, setting))
        if setting.opened is None:
            return
        is_needed = setting.is_needed or self.branching.count > setting.branches
        if self._was_left_out(setting) or not is_needed:
            return erase(setting.opened.node)
        if not all(map(self._is_up_to_date, self.containers.mutable_in([value], nested=True))):
            self._refuse("changes", variable)
        self.builder.helper(modes.close_mode, setting.opened.node)
        if (container := setting.container) is not None:
            example = self.log.ask(lambda: container.fx_known.value, sketch)
            self.containers.absorb([value], self.containers.paired(value, example))

    def _is_up_to_date(self, container: object) -> bool:
        """Whether the graph's twin of a container holds what the container does."""
        binding = self.operands.bindings.get(id(container))
        return binding is not None and same_parts(binding.parts, structures.parts(container))


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)
