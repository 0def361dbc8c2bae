"""Attributes of modules that change: writes as nodes, and reads that are live."""

import dataclasses
from typing import Any

import torch
from torch import nn

from fxhooks.assumptions import facts
from fxhooks.compat import nn_internals
from fxhooks.ir.provenance import Attribute
from fxhooks.objects import patterns, state, structures
from fxhooks.objects.patterns import MISSING
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.plan import Plan
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder

UNCHANGED = object()  # the attribute is as it was before the call, and may be assumed


class Writes:
    """Records ``self.name = value`` as a node, and makes later reads of that attribute nodes too.

    An attribute is either assumed or live, never both: one that is read as a constant and written
    later goes into ``read_too_early``, and the next pass reads it live from the start. The write
    only reaches the module's shadow, so the model itself is unchanged.
    """

    def __init__(self, recorder: Recorder, shadows: Shadows, ledger: Ledger, plan: Plan) -> None:
        self.session = recorder.session
        self.builder = recorder.builder
        self.log = recorder.decisions.log
        self.recorder = recorder
        self.shadows = shadows
        self.ledger = ledger
        self.plan = plan
        # What the traced code has stored, with what the module's shadow got for it
        self._stored: dict[Attribute, tuple[object, object]] = {}
        self._ever_written: set[Attribute] = set()  # also by code that has since become a leaf
        self._live_objects: dict[Attribute, Value] = {}
        self.read_too_early: dict[Attribute, bool] = {}

    def write(self, path: str, module: nn.Module, name: str, value: object) -> None:
        attribute = path, name
        is_in_place = isinstance(value, Value) and value.fx_known.origin == attribute
        if is_in_place and attribute not in self._ever_written:
            return  # `self.steps += 1` has changed the tensor, and stores it where it was
        if isinstance(value, nn.Module) and value is facts.lookup(module, name):
            return  # as in `self.head = self.head.to(dtype)`
        if value is self._live_objects.get(attribute, UNCHANGED):
            return
        if self._changes_nothing(path, module, name, value):
            self.ledger.assume(path, name, patterns.Equal(value))
            return
        self._ever_written.add(attribute)
        self._refuse_unless_plain(module, name, value)
        if not self.log.is_replaying:
            shadow = self.shadows.of(module)
            for table in (vars(shadow), nn_internals.buffer_table(shadow)):
                self.builder.journal.on_rollback(state.piece_of_table(table).restore)
        if value is MISSING:
            # Without examples, the write that this undoes has not reached the shadow.
            is_tried = attribute not in self._stored or self.log.ask(
                lambda: self._in_shadow(module, name) is not MISSING
            )
            self.recorder.record("call_function", delattr, (module, name), {}, run=is_tried)
        else:
            self.recorder.record("call_function", setattr, (module, name, value), {}, live=True)
        self.recorder.operands.note_stored(value)
        self.builder.journal.set(self._stored, attribute, (value, self._in_shadow(module, name)))
        self._live_objects.pop(attribute, None)
        self._note_change(attribute)

    def note_possible_writes(self, path: str, names: set[object]) -> None:
        """A function that is kept whole may assign to these in calls other than the example's."""
        for name in sorted(map(str, names & vars(self.shadows.tree.modules[path]).keys())):
            self._ever_written.add((path, name))
            self._note_change((path, name))

    def _changes_nothing(self, path: str, module: nn.Module, name: str, value: object) -> bool:
        """Whether the root assigns a constant that the attribute has already.

        So does ``self.backbone.eval()``, while the backbone is in eval mode.
        """
        if not self.session.in_root or not isinstance(value, structures.LITERALS):
            return False
        if (path, name) in self._ever_written or self._is_planned((path, name)):
            return False
        now = facts.lookup(self.shadows.existing(module) or module, name)
        return self.log.ask(lambda: structures.is_same_constant(now, value))

    def _refuse_unless_plain(self, module: nn.Module, name: str, value: object) -> None:
        kind = value.fx_known.kind if isinstance(value, Value) else type(value)
        is_weight = isinstance(value, Value) and value.fx_known.identity and value.fx_known.visible
        is_member = name in nn_internals.parameter_table(module) | nn_internals.child_table(module)
        is_structural = name != "training" and name in (*nn_internals.MODULE_STATE, "forward")
        is_module_part = issubclass(kind or object, nn.Module | nn.Parameter)
        if is_weight or is_member or is_structural or is_module_part:
            reason = f"it writes to `{name}` of a {type(module).__name__}, which is Python state"
            self.session.fail(Cause.STATE, reason)

    def _note_change(self, attribute: Attribute) -> None:
        self.ledger.note_write(attribute)
        if self.ledger.has_assumed(attribute) and attribute[1] != "training":
            self.builder.journal.set(self.read_too_early, attribute, True)

    def _in_shadow(self, module: nn.Module, name: str) -> object:
        shadow = self.shadows.existing(module)
        return UNCHANGED if shadow is None else facts.lookup(shadow, name)

    def _is_planned(self, attribute: Attribute) -> bool:
        return self.plan.written.get(attribute, self.builder.serial + 1) <= self.builder.serial

    def read(self, path: str, module: nn.Module, name: str, value: object) -> object:
        """What a read gives if the attribute changes; otherwise ``UNCHANGED``."""
        attribute = path, name
        stored, expected = self._stored.get(attribute, (UNCHANGED, UNCHANGED))
        if self.log.ask(lambda: self._leaf_has_written(module, name, value, expected)):
            self._note_change(attribute)
            return self._live(path, module, name)
        if stored is not UNCHANGED:
            return self._read_back(path, name, stored)
        if attribute in self._ever_written or self._is_planned(attribute):
            self._note_change(attribute)
            return self._live(path, module, name)
        if attribute in self.plan.scheduled and type(value) in (int, float):
            self.ledger.assume(path, name, patterns.OfType(type(value)))
            known = Knowledge(value, type(value))
            return self.builder.proxy(self.recorder.operands.attribute(path, name), known)
        return UNCHANGED

    def _leaf_has_written(
        self, module: nn.Module, name: str, value: object, expected: object
    ) -> bool:
        now = self._in_shadow(module, name)
        if now is UNCHANGED or now is expected or callable(now) or isinstance(value, torch.Tensor):
            return False
        return expected is not UNCHANGED or now is not self.shadows.attribute(value)

    def _read_back(self, path: str, name: str, stored: object) -> object:
        """A hook may have replaced what was stored, so it is read from the module again."""
        is_constant = isinstance(stored, structures.LITERALS)
        if is_constant or (isinstance(stored, Value) and not stored.fx_known.is_mutable):
            known = Knowledge(stored, type(stored), from_unseen=True)
            if isinstance(stored, Value):
                origin = (path, name) if stored.fx_known.is_tensor else None
                known = dataclasses.replace(stored.fx_known, origin=origin, unnamed=(), assume=None)
            proxy = self.builder.proxy(self.recorder.operands.attribute(path, name), known)
            return self.recorder.decisions.fix(proxy) if is_constant else proxy
        self.recorder.containers.confirm(stored)
        return stored

    def _live(self, path: str, module: nn.Module, name: str) -> object:
        if (path, name) in self._live_objects:
            return self._live_objects[path, name]

        def example() -> Any:
            return self.shadows.private_copy(
                facts.lookup(self.shadows.existing(module) or module, name)
            )

        value = self.log.ask(example, sketch)
        is_unknown = value is MISSING and (
            self.session.can_keep_whole or (path, name) in self._ever_written
        )
        if is_unknown or isinstance(value, nn.Module):
            reason = f"it reads `{name}` of a {type(module).__name__}, which forward writes to"
            self.session.fail(Cause.STATE, reason)
        if value is MISSING:
            self.ledger.assume(path, name, patterns.ABSENT)
            return MISSING
        known = Knowledge(value, type(value), stateful=True, foreign=True, from_unseen=True)
        known.from_data = known.is_tensor
        known.origin = (path, name) if known.is_tensor else None
        result = self.recorder.present(
            self.builder.proxy(self.recorder.operands.attribute(path, name), known)
        )
        if isinstance(result, Value) and known.is_mutable:  # all reads must share one example
            self.builder.journal.set(self._live_objects, (path, name), result)
        return result
