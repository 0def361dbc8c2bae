"""What hooks see of a model and of its exported program, to hold one against the other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.overrides import BaseTorchFunctionMode

from fxhooks.deploy.aliasing import tensors_by_place, tensors_in
from fxhooks.deploy.borrowing import borrowed
from fxhooks.deploy.taps import Site, listening, with_tensors
from fxhooks.errors import describe_path
from fxhooks.nesting import leaves
from fxhooks.torch_private import mutation_count


@dataclass
class Observation:
    """The values of two calls in a row; the second shows state that a program would freeze."""

    events: list[tuple[str, dict[Any, torch.Tensor]]] = field(default_factory=list)
    layouts: list[tuple[Any, ...]] = field(default_factory=list)
    """For each site that was passed, the places of its tensors."""
    changed_inputs: list[bool] = field(default_factory=list)
    changed_state: list[str] = field(default_factory=list)
    dropped_types: set[str] = field(default_factory=set)

    def note_site(self, path: str, is_output: bool, values: Mapping[Any, torch.Tensor]) -> None:
        self.layouts.append(tuple(values))
        self._note(f"the {'output' if is_output else 'input'} of {describe_path(path)}", values)

    def call_twice(self, fn: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> None:
        for ordinal in ("first", "second"):
            inputs = [tensor.clone() for tensor in tensors]
            counts = [mutation_count(tensor) for tensor in inputs]
            result = fn(inputs)
            outputs = tensors_in(result)
            self._note(
                f"the {len(outputs)} result(s) of the {ordinal} call", dict(enumerate(outputs))
            )
            self._note(f"the arguments after the {ordinal} call", dict(enumerate(inputs)))
        self.changed_inputs = [mutation_count(t) != n for t, n in zip(inputs, counts, strict=True)]
        self.dropped_types = {
            type(leaf).__name__
            for _, leaf in leaves(result)
            if leaf is not None and not isinstance(leaf, torch.Tensor)
        }

    def first_difference(self, other: "Observation", tolerance: float = 1e-4) -> str | None:
        """The first event that is out of step, or in which a tensor that both have differs."""
        for (name, values), (other_name, others) in zip(self.events, other.events, strict=False):
            common = values.keys() & others.keys()
            if name != other_name or not all(
                _close(others[k], values[k], tolerance) for k in common
            ):
                return name
        return None

    def _note(self, name: str, tensors: Mapping[Any, torch.Tensor]) -> None:
        self.events.append((name, {key: tensor.clone() for key, tensor in tensors.items()}))


def called_points(
    model: nn.Module,
    args: tuple[Any, ...],
    points: dict[str, nn.Module],
    tensors: Sequence[torch.Tensor],
) -> set[str]:
    called: set[str] = set()
    with _as_in_export(model):
        for path, module in points.items():
            module.register_forward_pre_hook(lambda *_, path=path: called.add(path))
        model(*with_tensors(args, [tensor.clone() for tensor in tensors]))
    return called


def observe_model(
    model: nn.Module,
    args: tuple[Any, ...],
    points: dict[str, nn.Module],
    tensors: Sequence[torch.Tensor],
) -> Observation:
    seen = Observation()

    def before(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        seen.note_site(path, False, tensors_by_place((args, kwargs)))

    def after(path: str, module: nn.Module, args: Any, output: Any) -> None:
        seen.note_site(path, True, tensors_by_place(output))

    originals = _state(model)
    with _as_in_export(model):
        for path, module in points.items():
            module.register_forward_pre_hook(partial(before, path), with_kwargs=True)
            module.register_forward_hook(partial(after, path))
        seen.call_twice(lambda inputs: model(*with_tensors(args, inputs)), tensors)
        seen.changed_state = [
            name
            for name, tensor in _state(model).items()
            if name in originals and not torch.equal(tensor, originals[name])
        ]
    return seen


def observe_graph(
    program: ExportedProgram, sites: Sequence[Site], tensors: Sequence[torch.Tensor]
) -> Observation:
    module = program.module(check_guards=False)
    with borrowed(module):
        return observe_program(_FixedRanks(module).run, sites, tensors)


def observe_program(
    program: Callable[..., Any], sites: Sequence[Site], tensors: Sequence[torch.Tensor]
) -> Observation:
    seen = Observation()

    def listener(index: int, values: list[torch.Tensor]) -> list[torch.Tensor]:
        site = sites[index]
        seen.note_site(site.path, site.is_output, dict(zip(site.places, values, strict=True)))
        return values

    with listening(listener):
        seen.call_twice(lambda inputs: program(no_run(), *inputs)[:-1], tensors)
    return seen


def no_run() -> torch.Tensor:
    """The first input of a program, when C++ is not running it."""
    return torch.zeros(1, dtype=torch.int64, device="cpu")


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


@contextmanager
def _as_in_export(model: nn.Module) -> Iterator[None]:
    # The idle mode turns off the fused paths of torch.nn's transformers, as export does.
    with borrowed(model), BaseTorchFunctionMode():
        yield


class _FixedRanks(fx.Interpreter):
    """Fails where compiled code would go wrong: ``squeeze`` on a batch of one drops a dimension."""

    def run_node(self, node: fx.Node) -> Any:
        value, traced = super().run_node(node), node.meta.get("val")
        if isinstance(traced, torch.Tensor) and value.ndim != traced.ndim:
            raise RuntimeError(f"{node.name} has another number of dimensions than when traced.")
        return value


def _close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (actual.is_floating_point() or actual.is_complex()) or not actual.numel():
        return torch.equal(actual, expected)
    tolerance = max(tolerance, 8 * torch.finfo(actual.dtype).eps)
    scale = expected.abs().nan_to_num(posinf=0).max().item()
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
