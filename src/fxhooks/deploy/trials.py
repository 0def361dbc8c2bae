"""What hooks see of a model and of its exported program, to hold one against the other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.overrides import BaseTorchFunctionMode

from fxhooks.compat.dispatcher import mutation_count
from fxhooks.compat.recording import size_at
from fxhooks.deploy.taps import TapSite, listening
from fxhooks.errors import describe_path
from fxhooks.objects.nesting import Args, Keys, leaves, tensors_by_place, tensors_in, with_tensors
from fxhooks.validation.isolation import on_copied_tensors


@dataclass
class Trial:
    """The values of two calls in a row; the second shows state that a program would freeze."""

    inputs: Sequence[torch.Tensor]
    events: list[tuple[str, dict[Keys, torch.Tensor]]] = field(default_factory=list)
    layouts: list[tuple[Keys, ...]] = field(default_factory=list)
    """For each site that was passed, the places of its tensors."""
    called: set[str] = field(default_factory=set)
    changed_inputs: list[bool] = field(default_factory=list)
    changed_state: list[str] = field(default_factory=list)
    dropped_types: set[str] = field(default_factory=set)

    def note_site(self, path: str, is_output: bool, values: Mapping[Keys, torch.Tensor]) -> None:
        self.layouts.append(tuple(values))
        self._note(f"the {'output' if is_output else 'input'} of {describe_path(path)}", values)

    def call_twice(self, fn: Callable[..., object]) -> None:
        for ordinal in ("first", "second"):
            inputs = [tensor.clone() for tensor in self.inputs]
            counts = [mutation_count(tensor) for tensor in inputs]
            result = fn(inputs)
            outputs = tensors_by_place(tensors_in(result))
            self._note(f"the {len(outputs)} result(s) of the {ordinal} call", outputs)
            self._note(f"the arguments after the {ordinal} call", tensors_by_place(inputs))
        self.changed_inputs = [mutation_count(t) != n for t, n in zip(inputs, counts, strict=True)]
        self.dropped_types = {
            type(leaf).__name__
            for _, leaf in leaves(result)
            if leaf is not None and not isinstance(leaf, torch.Tensor)
        }

    def first_difference(self, other: "Trial", tolerance: float = 1e-4) -> str | None:
        """The first event that is out of step, or in which a tensor that both have differs."""
        for (name, values), (other_name, others) in zip(self.events, other.events, strict=False):
            close = (_close(others[key], values[key], tolerance) for key in values.keys() & others)
            if name != other_name or not all(close):
                return name
        return None

    def _note(self, name: str, tensors: Mapping[Keys, torch.Tensor]) -> None:
        self.events.append((name, {key: tensor.clone() for key, tensor in tensors.items()}))


def try_model(
    model: nn.Module, args: Args, points: dict[str, nn.Module], tensors: Sequence[torch.Tensor]
) -> Trial:
    seen = Trial(tensors)

    def before(path: str, module: nn.Module, *inputs: object) -> None:
        seen.called.add(path)
        seen.note_site(path, False, tensors_by_place(inputs))

    def after(path: str, module: nn.Module, args: Args, output: object) -> None:
        seen.note_site(path, True, tensors_by_place(output))

    originals = _state(model)
    # The idle mode turns off the fused paths of torch.nn's transformers, as export does.
    with on_copied_tensors(model), BaseTorchFunctionMode():
        for path, module in points.items():
            module.register_forward_pre_hook(partial(before, path), with_kwargs=True)
            module.register_forward_hook(partial(after, path))
        seen.call_twice(lambda inputs: model(*with_tensors(args, inputs)))
        seen.changed_state = [
            name
            for name, tensor in _state(model).items()
            if name in originals and not torch.equal(tensor, originals[name])
        ]
    return seen


def try_graph(
    program: ExportedProgram, sites: Sequence[TapSite], tensors: Sequence[torch.Tensor], batch: int
) -> Trial:
    module = program.module(check_guards=False)
    with on_copied_tensors(module):
        return try_program(_TracedShapes(module, batch).run, sites, tensors)


def try_program(
    program: Callable[..., Sequence[object]],
    sites: Sequence[TapSite],
    tensors: Sequence[torch.Tensor],
) -> Trial:
    seen = Trial(tensors)

    def listener(index: int, values: list[torch.Tensor]) -> list[torch.Tensor]:
        site = sites[index]
        seen.note_site(site.path, site.is_output, dict(zip(site.places, values, strict=True)))
        return values

    with listening(listener):
        seen.call_twice(lambda inputs: program(no_run(), *inputs)[:-1])
    return seen


def no_run() -> torch.Tensor:
    """The first input of a program, when C++ is not running it."""
    return torch.zeros(1, dtype=torch.int64, device="cpu")


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


class _TracedShapes(fx.Interpreter):
    """Runs a graph, and fails where a value has another shape than the compiler will assume.

    torch.export takes the batch to have at least two samples, so it notes that ``y[:2]`` has two
    rows and that ``y.squeeze()`` has a batch dimension. The graph's operators are still right on a
    batch of one, but code that is compiled from it reads memory that is not there.
    """

    def __init__(self, module: fx.GraphModule, batch_size: int) -> None:
        super().__init__(module)
        self._batch_size = batch_size

    def run_node(self, node: fx.Node) -> object:
        value = super().run_node(node)
        for real, traced in zip(tensors_in(value), tensors_in(node.meta.get("val")), strict=False):
            sizes = [size_at(size, self._batch_size) for size in traced.shape]
            pairs = zip(sizes, real.shape, strict=False)
            if len(sizes) != real.ndim or any(size not in (None, found) for size, found in pairs):
                raise RuntimeError(f"{node.name} has another shape than when it was traced.")
        return value


def _close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (actual.is_floating_point() or actual.is_complex()) or not actual.numel():
        return torch.equal(actual, expected)
    tolerance = max(tolerance, 8 * torch.finfo(actual.dtype).eps)
    scale = expected.abs().nan_to_num(posinf=0).max().item()
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
