"""How two snapshots differ, in words."""

import enum
import math
import numbers
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fxhooks.objects.equality import dense, identical, shape_of
from fxhooks.validation.snapshots import ContainerSnapshot, Snapshot, TensorCopy

_NOTHING = object()
ABSENT: Snapshot = {"": _NOTHING}  # the snapshot of an argument or an attribute that is not there

# (rtol, atol), as documented for torch.testing.assert_close. Other dtypes must be equal.
_DEFAULTS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}
_SINGLETONS = (enum.Enum, type, torch.dtype, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Tolerance:
    """The user's ``rtol`` and ``atol``. One that is ``None`` depends on the dtype."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be None or a number, not a {type(value).__name__}.")
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be None or at least 0, not {value!r}.")

    def of(self, dtype: torch.dtype) -> tuple[float, float]:
        if dtype not in _DEFAULTS:
            return 0.0, 0.0
        rtol, atol = _DEFAULTS[dtype]
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


EXACT = Tolerance(0.0, 0.0)


def differences(
    name: str, eager: Snapshot, traced: Snapshot, tolerance: Tolerance
) -> Iterator[str]:
    """One line for each place in which two snapshots of the value called ``name`` differ."""
    pending = [""]
    while pending:
        place = pending.pop()
        expected, found = eager.get(place, _NOTHING), traced.get(place, _NOTHING)
        if isinstance(expected, TensorCopy) and isinstance(found, TensorCopy):
            if expected is not found and (
                problem := _tensor_difference(expected, found, tolerance)
            ):
                yield f"{name}{place} {problem}"
        elif isinstance(expected, ContainerSnapshot) and isinstance(found, ContainerSnapshot):
            same_keys = set(expected.keys) == set(found.keys)
            if expected.kind is not found.kind:
                yield f"{name}{place} is {_contrast(_describe(expected), _describe(found))}"
            elif same_keys and issubclass(found.kind, dict) and expected.keys != found.keys:
                orders = (
                    f"[{', '.join(key[1:-1] for key in each.keys)}]" for each in (expected, found)
                )
                yield f"{name}{place} has the keys {_contrast(*orders)}"
            if same_keys or expected.kind is found.kind:
                pending += [
                    place + key for key in reversed(dict.fromkeys(expected.keys + found.keys))
                ]
        elif not (expected is found or _same_value(expected, found, tolerance)):
            yield f"{name}{place} is {_contrast(_describe(expected), _describe(found))}"


def is_unset(snapshot: Snapshot) -> bool:
    """Whether an argument is left out, ``None`` or a flag."""
    return snapshot is ABSENT or isinstance(snapshot[""], bool | None)


def _describe(part: object) -> str:
    if isinstance(part, TensorCopy):
        return f"a tensor {shape_of(part.values)}"
    if isinstance(part, ContainerSnapshot):
        return f"a {part.kind.__name__}"
    return "absent" if part is _NOTHING else reprlib.repr(part)


def _contrast(eager: object, traced: object) -> str:
    return f"{eager} in eager, {traced} when traced"


def _tensor_difference(eager: TensorCopy, traced: TensorCopy, tolerance: Tolerance) -> str:
    left, right = eager.values, traced.values
    if eager.kind is not traced.kind or not identical(left, right):
        for what, expected, found in (
            ("class", eager.kind.__name__, traced.kind.__name__),
            ("shape", shape_of(left), shape_of(right)),
            ("dtype", left.dtype, right.dtype),
            ("device", left.device, right.device),
            ("layout", left.layout, right.layout),
            ("placements", getattr(left, "placements", None), getattr(right, "placements", None)),
        ):
            if expected != found:
                return f"has {what} {_contrast(expected, found)}"
        left, right = dense(left), dense(right)
        if left.dtype in _DEFAULTS:
            wrong = ~torch.isclose(right, left, *tolerance.of(left.dtype), equal_nan=True)
        else:
            wrong = left != right
        if wrong.any():
            wide = torch.complex128 if left.is_complex() else torch.float64
            gap = (left[wrong].cpu().to(wide) - right[wrong].cpu().to(wide)).abs().max().item()
            size = "with NaN on one side" if math.isnan(gap) else f"by up to {gap:.3g}"
            return f"differs in {int(wrong.sum()):,} of {wrong.numel():,} values, {size}"
    if eager.requires_grad != traced.requires_grad:
        return f"has requires_grad {_contrast(eager.requires_grad, traced.requires_grad)}"
    return ""


def _same_value(eager: object, traced: object, tolerance: Tolerance) -> bool:
    if type(eager) is not type(traced) or isinstance(eager, _SINGLETONS):
        return False
    if isinstance(eager, float) and isinstance(traced, float):
        rtol, atol = tolerance.of(torch.float32)  # it is often the item() of such a tensor
        both_nan = math.isnan(eager) and math.isnan(traced)
        return both_nan or math.isclose(eager, traced, rel_tol=rtol, abs_tol=atol)
    if callable(eager) or type(eager).__eq__ is object.__eq__:
        return True  # each run makes its own closures and handles, which have no value to compare
    return (eager == traced) is True or repr(eager) == repr(traced)
