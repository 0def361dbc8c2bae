"""What the tracer knows about one value."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

UNKNOWN = object()
IMMUTABLE = (int, float, bool, complex, torch.Size, torch.dtype, torch.device, range)
_UNCHANGING = (*IMMUTABLE, tuple, str, type(None))


@dataclasses.dataclass
class Knowledge:
    """The abstract value of one proxy: its example, its class, and flags on where it comes from.

    The flags ``visible``, ``from_data``, ``volatile`` and ``stateful`` propagate like taint: each
    holds for a result if it does for any input. ``inference.py`` has the exceptions, such as that
    the size of a tensor is not ``from_data``. The other fields belong to one value.

    *Unseen code* is code that runs inside one node and that the tracer does not follow: a leaf
    other than a standard layer, or a function that is kept whole.
    """

    value: Any = UNKNOWN  # its value on the example inputs
    kind: type | None = None  # its class, or a guess that a guard checks before it matters
    visible: bool = False  # stock FX would have a proxy here, and not a constant
    from_data: bool = False  # it depends on what tensors hold
    volatile: bool = False  # it, or its size, varies between calls on inputs of one shape
    stateful: bool = False  # it is, or is a size or a number from, an attribute that forward writes
    from_unseen: bool = False  # it is from unseen code's result, so may be None in another call
    foreign: bool = False  # it came from a hook, a leaf or the caller, who may change its type
    uncertain: bool = False  # it could be anything, None included
    has_read_data: bool = False  # the leaf that made it turned a tensor's contents into a number
    assume: Callable[[], None] | None = None  # has the entry check pin it, with no guard
    on_read: Callable[[], object] | None = None  # reports a label's use: see modules/inputs.py
    origin: tuple[str, str] | None = None  # the module attribute that holds this very tensor
    identity: int | None = None  # the id of that tensor
    unnamed: tuple[fx.Node, ...] = ()  # attribute reads, which stock FX names at their first use
    owner: object = None  # the proxy that this is an attribute of, if it may be a method

    @property
    def is_known(self) -> bool:
        return self.value is not UNKNOWN

    @property
    def is_tensor(self) -> bool:
        return self.kind is not None and issubclass(self.kind, torch.Tensor)

    @property
    def is_parameter(self) -> bool:
        return self.identity is not None and self.visible

    @property
    def is_assumed_flag(self) -> bool:
        """Whether this is a flag such as ``self.training``, which the entry check can vouch for."""
        return self.assume is not None and self.kind is bool

    @property
    def may_be_a_constant(self) -> bool:
        """Whether this could turn out to be ``None``, a flag or a string. No proxy passes for
        those, since Python answers ``mask is None`` without asking the proxy.
        """
        return not self.is_known and (self.uncertain or (self.kind is None and self.foreign))

    @property
    def is_mutable(self) -> bool:
        """Whether this is a container or an object, whose answer to a question may change."""
        return self.is_known and not self.is_tensor and not isinstance(self.value, _UNCHANGING)

    def handed_on(self) -> "Knowledge":
        """The same value, after hooks have had the chance to replace it."""
        result = object.__new__(Knowledge)
        result.__dict__.update(self.__dict__, foreign=True, assume=None, origin=None, owner=None)
        # A shim notices a value that has become None, but not a part of one.
        result.from_unseen &= not (self.is_tensor or self.kind in IMMUTABLE)
        return result
