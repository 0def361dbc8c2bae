"""Copies of values that later in-place operations cannot change, and how two of them differ.

A snapshot is flat. It maps each place in the value, spelled as in Python, to what is there::

    (logits, {"n": 3})   ->   {"": ContainerSnapshot(tuple, ["[0]", "[1]"]), "[0]": TensorCopy(...),
                               "[1]": ContainerSnapshot(dict, ["['n']"]), "[1]['n']": 3}

So two values are compared place by place, and a place is also how a message names it.
"""

import enum
import math
import reprlib
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fxhooks.objects.equality import dense, identical, shape_of
from fxhooks.objects.nesting import children, walk
from fxhooks.objects.structures import ATOMS, attributes_of, is_array

Snapshot = dict[str, object]  # an empty one stands for an argument or attribute that is not there
Tolerance = tuple[float | None, float | None]  # rtol and atol; ``None`` is the dtype's default
EXACT = (0.0, 0.0)

# As documented for torch.testing.assert_close. Values of other dtypes must be equal.
_DEFAULT_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_SINGLETONS = (enum.Enum, type, torch.dtype, torch.layout, torch.memory_format)
_ABSENT = object()
# Enough for a cache of caches of layers, without following a back-reference into a whole program.
_DEPTH = 3


@dataclass(eq=False, slots=True)
class TensorCopy:
    """A tensor's values, with what ``detach`` and ``clone`` do not keep."""

    values: torch.Tensor
    requires_grad: bool
    kind: type


class ContainerSnapshot(NamedTuple):
    """A container or an object. Its items or attributes have places of their own."""

    kind: type
    keys: list[str]


class Camera:
    """Takes snapshots. A tensor that has not changed since its last one is not copied again."""

    def __init__(self) -> None:
        # By the tensor's id. That may be reused, which is harmless: the values are compared.
        self._latest: dict[int, TensorCopy] = {}

    def snapshot(self, value: object) -> Snapshot:
        return {
            place: self.copy(each) if isinstance(each, torch.Tensor) else each
            for place, each in places_in(value).items()
        }

    def copy(self, tensor: torch.Tensor) -> TensorCopy:
        known, traits = self._latest.get(id(tensor)), (tensor.requires_grad, type(tensor))
        is_alike = known is not None and (known.requires_grad, known.kind) == traits
        if known is None or not (is_alike and identical(known.values, tensor)):
            known = self._latest[id(tensor)] = TensorCopy(tensor.detach().clone(), *traits)
        return known


def places_in(root: object) -> Snapshot:
    """Flatten a value as a snapshot does, but keep its tensors and do not copy them."""
    if isinstance(root, (torch.Tensor, *ATOMS)):  # the usual case, which needs no walk
        return {"": root}
    depths: dict[int, int] = {}  # how many objects lie above each value
    containers: dict[int, ContainerSnapshot] = {}

    def parts(value: Any) -> dict[str, object] | None:
        depth = depths.get(id(value), 0)
        if is_array(value):
            is_numeric = value.dtype.kind in "biufc"
            inside = {".data": torch.as_tensor(value.copy()) if is_numeric else value.tolist()}
        elif (items := children(list(value) if isinstance(value, deque) else value)) is not None:
            form = "[{!r}]" if hasattr(value, "__getitem__") else ".{}"
            inside = {form.format(key): item for key, item in items.items()}
        elif is_record(value):
            attributes, depth = attributes_of(value) if depth < _DEPTH else {}, depth + 1
            inside = {f".{name}": item for name, item in attributes.items()}
        else:
            return None
        depths.update(dict.fromkeys(map(id, inside.values()), depth))
        containers[id(value)] = ContainerSnapshot(type(value), list(inside))
        return inside

    found: Snapshot = {}
    for keys, value, _, is_leaf in walk(root, parts):
        leaf = set(value) if isinstance(value, set) else value
        found["".join(map(str, keys))] = leaf if is_leaf else containers[id(value)]
    return found


def is_record(value: object) -> bool:
    """Whether ``value`` is an object of the user's or a library's, such as a key-value cache.

    Python's and PyTorch's own objects (loggers, locks, graphs, process groups) are machinery.
    """
    if isinstance(value, SimpleNamespace | torch.distributions.Distribution):
        return True
    package = str(type(value).__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "numpy", "fxhooks"):
        return False
    has_attributes = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
    return has_attributes and not isinstance(value, type | torch.nn.Module | int | float | str)


def differences(
    eager: Snapshot, traced: Snapshot, tolerance: Tolerance, place: str = ""
) -> Iterator[str]:
    """A line for each place at which two snapshots differ, to be put after the value's name."""
    expected, found = eager.get(place, _ABSENT), traced.get(place, _ABSENT)
    if expected is found:
        return
    if isinstance(expected, TensorCopy) and isinstance(found, TensorCopy):
        if problem := _tensor_difference(expected, found, tolerance):
            yield f"{place} {problem}"
    elif not _is_alike(expected, found, tolerance):
        yield f"{place} is {_contrast(_describe(expected), _describe(found))}"
    if isinstance(expected, ContainerSnapshot) and isinstance(found, ContainerSnapshot):
        same_keys = set(expected.keys) == set(found.keys)
        if same_keys and issubclass(found.kind, dict) and expected.keys != found.keys:
            orders = (", ".join(key[1:-1] for key in each.keys) for each in (expected, found))
            yield f"{place} has the keys {_contrast(*(f'[{order}]' for order in orders))}"
        if same_keys or expected.kind is found.kind:
            for key in dict.fromkeys(expected.keys + found.keys):
                yield from differences(eager, traced, tolerance, place + key)


def _describe(part: object) -> str:
    if isinstance(part, TensorCopy):
        return f"a tensor {shape_of(part.values)}"
    if isinstance(part, ContainerSnapshot):
        return f"a {part.kind.__name__}"
    return "absent" if part is _ABSENT else reprlib.repr(part)


def _contrast(eager: object, traced: object) -> str:
    return f"{eager} in eager, {traced} when traced"


def _tolerance_for(dtype: torch.dtype, given: Tolerance) -> list[float]:
    pairs = zip(given, _DEFAULT_TOLERANCES[dtype], strict=True)
    return [default if own is None else own for own, default in pairs]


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
        wrong = left != right
        if (dtype := left.real.dtype) in _DEFAULT_TOLERANCES:
            rtol, atol = _tolerance_for(dtype, tolerance)
            wrong = ~torch.isclose(right, left, rtol, atol, equal_nan=True)
        if wrong.any():
            wide = torch.complex128 if left.is_complex() else torch.float64
            gap = (left[wrong].cpu().to(wide) - right[wrong].cpu().to(wide)).abs().max().item()
            size = "with NaN on one side" if math.isnan(gap) else f"by up to {gap:.3g}"
            return f"differs in {int(wrong.sum()):,} of {wrong.numel():,} values, {size}"
    if eager.requires_grad != traced.requires_grad:
        return f"has requires_grad {_contrast(eager.requires_grad, traced.requires_grad)}"
    return ""


def _is_alike(eager: Any, traced: Any, tolerance: Tolerance) -> bool:
    """Whether two parts that are not both tensors agree. Of containers, only the class counts."""
    if type(eager) is not type(traced) or isinstance(eager, _SINGLETONS):
        return False
    if isinstance(eager, ContainerSnapshot):
        return eager.kind is traced.kind
    if isinstance(eager, float) and not math.isnan(eager):
        rtol, atol = _tolerance_for(torch.float32, tolerance)  # it is often such a tensor's item()
        return math.isclose(eager, traced, rel_tol=rtol, abs_tol=atol)
    if callable(eager) or type(eager).__eq__ is object.__eq__:
        return True  # each run makes its own closures and handles, which have no value to compare
    return (eager == traced) is True or repr(eager) == repr(traced)
