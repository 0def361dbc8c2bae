"""Attributes of modules that change: writes as nodes, and reads that are live."""

import math
from dataclasses import replace

import torch
from torch import nn

from fxhooks.assumptions import facts
from fxhooks.compat import nn_internals
from fxhooks.ir.provenance import Attribute
from fxhooks.objects import patterns, state, structures
from fxhooks.objects.patterns import MISSING
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder, RecorderClient

UNCHANGED = object()  # the attribute is as it was before the call, and may be assumed


class Writes(RecorderClient):
    """Records ``self.name = value`` as a node, and makes later reads of that attribute nodes too.

    An attribute is either assumed or live, never both: one that is read as a constant and written
    later goes into ``read_too_early``, and the next pass reads it live from the start. The write
    only reaches the module's shadow, so the model itself is unchanged.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        # What the traced code has stored, with what the module's shadow got for it
        self._stored: dict[Attribute, tuple[object, object]] = {}
        self._ever_written: set[Attribute] = set()  # also by code that has since become a leaf
        self._live_objects: dict[Attribute, Value] = {}
        self.read_too_early: dict[Attribute, bool] = {}

    def write(self, path: str, name: str, value: object) -> None:
        """Record an assignment, or a deletion if ``value`` is ``MISSING``."""
        attribute, module = (path, name), self.tree.modules[path]
        known = value.fx_known if isinstance(value, Value) else Knowledge(kind=type(value))
        if known.origin == attribute and attribute not in self._ever_written:
            return  # `self.steps += 1` has changed the tensor, and stores it where it was
        if isinstance(value, nn.Module) and value is facts.lookup(module, name):
            return  # as in `self.head = self.head.to(dtype)`
        if value is self._live_objects.get(attribute, UNCHANGED):
            return
        if self._changes_nothing(attribute, value):
            self.ledger.assume(path, name, patterns.Equal(value))
            return
        self._ever_written.add(attribute)
        self._refuse_unless_plain(module, name, known)
        if not self.log.is_replaying:
            shadow = self.shadows.of(module)
            for table in (vars(shadow), nn_internals.buffer_table(shadow)):
                self.journal.on_rollback(state.piece_of_table(table).restore)
        if value is MISSING:
            # Without examples, the write that this undoes has not reached the shadow.
            is_there = self._in_shadow(attribute) is not MISSING
            is_tried = attribute not in self._stored or self.log.ask(lambda: is_there)
            self.recorder.record("call_function", delattr, (module, name), {}, run=is_tried)
        else:
            self.recorder.record("call_function", setattr, (module, name, value), {}, live=True)
        self.operands.note_stored(value)
        self.journal.set(self._stored, attribute, (value, self._in_shadow(attribute)))
        self._live_objects.pop(attribute, None)
        self.note_change(attribute)

    def _changes_nothing(self, attribute: Attribute, value: object) -> bool:
        """Whether the root assigns a constant that the attribute has already.

        An example is ``self.backbone.eval()``, while the backbone is in eval mode.
        """
        is_constant = self.session.in_root and isinstance(value, structures.LITERALS)
        if not is_constant or self._is_live(attribute):
            return False
        return self.log.ask(lambda: structures.is_same_constant(self._now(attribute), value))

    def _refuse_unless_plain(self, module: nn.Module, name: str, known: Knowledge) -> None:
        is_member = name in nn_internals.parameter_table(module) | nn_internals.child_table(module)
        is_structural = name != "training" and name in (*nn_internals.MODULE_STATE, "forward")
        is_module_part = issubclass(known.kind or object, nn.Module | nn.Parameter)
        if known.is_parameter or is_member or is_structural or is_module_part:
            reason = f"it writes to `{name}` of a {type(module).__name__}, which is Python state"
            self.session.fail(Cause.STATE, reason)

    def note_change(self, attribute: Attribute, is_by_the_model: bool = True) -> None:
        """Note that the graph may write to an attribute, which must then not be assumed.

        With ``is_by_the_model`` the note outlasts a rollback, as the code still writes as a leaf.
        """
        if is_by_the_model:
            self._ever_written.add(attribute)
        self.ledger.note_write(attribute)
        if self.ledger.has_assumed(attribute) and attribute[1] != "training":
            self.journal.set(self.read_too_early, attribute, True)

    def _in_shadow(self, attribute: Attribute) -> object:
        shadow = self.shadows.existing(self.tree.modules[attribute[0]])
        return UNCHANGED if shadow is None else facts.lookup(shadow, attribute[1])

    def _now(self, attribute: Attribute) -> object:
        now, module = self._in_shadow(attribute), self.tree.modules[attribute[0]]
        return facts.lookup(module, attribute[1]) if now is UNCHANGED else now

    def _is_live(self, attribute: Attribute) -> bool:
        is_planned = self.plan.written.get(attribute, math.inf) <= self.session.serial
        return is_planned or attribute in self._ever_written

    def read(self, attribute: Attribute, value: object) -> object:
        """What a read gives if the attribute changes; otherwise ``UNCHANGED``."""
        stored, expected = self._stored.get(attribute, (UNCHANGED, UNCHANGED))
        by_a_leaf = self.log.ask(lambda: self._leaf_has_written(attribute, value, expected))
        if by_a_leaf or (stored is UNCHANGED and self._is_live(attribute)):
            self.note_change(attribute, is_by_the_model=False)
            return self._live(attribute)
        if stored is not UNCHANGED:
            return self._read_back(attribute, stored)
        if attribute in self.plan.scheduled and type(value) in (int, float):
            self.ledger.assume(*attribute, patterns.OfType(type(value)))
            return self.proxy(attribute, Knowledge(value, type(value)))
        return UNCHANGED

    def proxy(self, attribute: Attribute, known: Knowledge) -> Value:
        """A new read of the attribute, which the graph makes at each call."""
        known.origin = attribute if known.is_tensor else None
        return self.builder.proxy(self.operands.attribute(*attribute), known)

    def _leaf_has_written(self, attribute: Attribute, value: object, expected: object) -> bool:
        now = self._in_shadow(attribute)
        if now is UNCHANGED or now is expected or callable(now) or isinstance(value, torch.Tensor):
            return False
        return expected is not UNCHANGED or now is not self.shadows.attribute(value)

    def _read_back(self, attribute: Attribute, stored: object) -> object:
        """Read from the module a value that the traced code stored, as a hook may replace it."""
        if isinstance(stored, structures.LITERALS):
            known = Knowledge(stored, type(stored), from_unseen=True)
            return self.decisions.fix(self.proxy(attribute, known))
        if isinstance(stored, Value) and not stored.fx_known.is_mutable:
            return self.proxy(attribute, replace(stored.fx_known, unnamed=(), assume=None))
        self.containers.confirm(stored)
        return stored

    def _live(self, attribute: Attribute) -> object:
        if attribute in self._live_objects:
            return self._live_objects[attribute]
        value = self.log.ask(lambda: self.shadows.private_copy(self._now(attribute)), sketch)
        may_appear = self.session.can_keep_whole or attribute in self._ever_written
        if (value is MISSING and may_appear) or isinstance(value, nn.Module):
            owner = type(self.tree.modules[attribute[0]]).__name__
            reason = f"it reads `{attribute[1]}` of a {owner}, which forward writes to"
            self.session.fail(Cause.STATE, reason)
        if value is MISSING:
            self.ledger.assume(*attribute, patterns.ABSENT)
            return MISSING
        known = Knowledge(value, type(value), stateful=True, foreign=True, from_unseen=True)
        known.from_data = known.is_tensor
        result = self.recorder.present(self.proxy(attribute, known))
        if isinstance(result, Value) and known.is_mutable:  # all reads must share one example
            self.journal.set(self._live_objects, attribute, result)
        return result
