"""Recording what hooks see of a model and of its exported program, to compare the two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn
from torch.overrides import BaseTorchFunctionMode

from fxhooks.compat.dispatcher import mutation_count
from fxhooks.compat.recording import size_at
from fxhooks.deploy.taps import TapSite, listening
from fxhooks.errors import describe_path
from fxhooks.hooks.observing import observe
from fxhooks.objects.equality import identical
from fxhooks.objects.nesting import Args, Keys, leaves, tensors_by_place, tensors_in, with_tensors
from fxhooks.objects.selection import join
from fxhooks.validation.isolation import MODULE_FIELDS, SavedState
from fxhooks.validation.snapshots import ContainerSnapshot, places_in


@dataclass
class Trial:
    """The record of two calls in a row on the same inputs, to check a program against.

    The second call shows Python state that changes between calls, which a program would freeze.

    Attributes:
        batch: The number of samples in the inputs, or 0 if they have no batch.
        events: The tensors at each site and after each call, each group under a description.
        layouts: For each site that was passed, its path and the places of its tensors.
        changed_inputs: For each input, whether a call changes it in place.
        changed_state: The parameters and buffers that a call changes.
        frozen: The Python attributes and generators that each call changes, but a program cannot.
        dropped_types: The names of the types of the results that are not tensors.
    """

    inputs: Sequence[Tensor]
    batch: int = 0
    events: list[tuple[str, dict[Keys, Tensor]]] = field(default_factory=list)
    layouts: list[tuple[str, tuple[Keys, ...]]] = field(default_factory=list)
    changed_inputs: list[bool] = field(default_factory=list)
    changed_state: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    dropped_types: set[str] = field(default_factory=set)

    def run_model(self, model: nn.Module, args: Args, points: dict[str, nn.Module]) -> "Trial":
        """Fill this trial from the model, with the trial's inputs for the tensors in ``args``."""

        def before(path: str, _: nn.Module, *inputs: object) -> None:
            self._note_site(path, False, tensors_by_place(inputs))

        def after(path: str, _: nn.Module, *call: object) -> None:
            self._note_site(path, True, tensors_by_place(call[-1]))

        states = []
        # The idle mode turns off the fused paths of torch.nn's transformers, as export does.
        with SavedState(model) as saved, torch.no_grad(), BaseTorchFunctionMode():
            originals = {name: saved.camera.copy(each) for name, each in _weights(model).items()}
            for ordinal in ("first", "second"):
                with observe(model, before, after, modules=points):
                    self._call(ordinal, lambda inputs: model(*with_tensors(args, inputs)))
                states.append(_python_state(model))
            now = _weights(model)
            self.changed_state = [
                name
                for name, original in originals.items()
                if name not in now or not identical(original.values, now[name])
            ]
            self.frozen = [name for name in states[1] if states[1][name] != states[0].get(name)]
            for name in ("Python's", "NumPy's"):
                if name in saved.generators and saved.generators[name].has_changed():
                    self.frozen.append(f"{name} random generator")
        return self

    def difference_of(
        self, program: Callable[..., Sequence[object]], sites: list[TapSite], tolerance: float
    ) -> str | None:
        """Run a program on the same inputs, and name the first event that differs, if any.

        Only tensors that both sides have count: under export a module may be given a further mask.
        """
        other = Trial(self.inputs)

        def listener(index: int, values: list[Tensor]) -> list[Tensor]:
            site = sites[index]
            other._note_site(site.path, site.is_output, dict(zip(site.places, values, strict=True)))
            return values

        with listening(listener), torch.no_grad():
            for ordinal in ("first", "second"):
                other._call(ordinal, lambda inputs: program(no_run(), *inputs)[:-1])
        for (name, values), (other_name, others) in zip(self.events, other.events, strict=False):
            close = (_close(others[key], values[key], tolerance) for key in values.keys() & others)
            if name != other_name or not all(close):
                return name
        return None

    def _call(self, ordinal: str, function: Callable[..., object]) -> None:
        inputs = [tensor.clone() for tensor in self.inputs]
        counts = [mutation_count(tensor) for tensor in inputs]
        result = function(inputs)
        outputs = tensors_by_place(tensors_in(result))
        self._note(f"the {len(outputs)} result(s) of the {ordinal} call", outputs)
        self._note(f"the arguments after the {ordinal} call", tensors_by_place(inputs))
        self.changed_inputs = [mutation_count(t) != n for t, n in zip(inputs, counts, strict=True)]
        others = (leaf for _, leaf in leaves(result) if not isinstance(leaf, Tensor | None))
        self.dropped_types = {type(each).__name__ for each in others}

    def _note_site(self, path: str, is_output: bool, values: dict[Keys, Tensor]) -> None:
        self.layouts.append((path, tuple(values)))
        self._note(f"the {'output' if is_output else 'input'} of {describe_path(path)}", values)

    def _note(self, name: str, tensors: dict[Keys, Tensor]) -> None:
        self.events.append((name, {key: tensor.clone() for key, tensor in tensors.items()}))


def no_run() -> Tensor:
    """The value of a program's first input, ``run`` (see ``taps.py``), when Python calls it."""
    return torch.zeros(1, dtype=torch.int64, device="cpu")


def _weights(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def _python_state(model: nn.Module) -> dict[str, str]:
    """The numbers, the strings and the containers' keys in the modules' attributes, by place."""
    return {
        join(path, name + place): repr(each)
        for path, module in model.named_modules()
        for name in vars(module).keys() - MODULE_FIELDS
        for place, each in places_in(vars(module)[name]).items()
        if isinstance(each, int | float | str | ContainerSnapshot)
    }


class TracedShapes(fx.Interpreter):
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


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (actual.is_floating_point() or actual.is_complex()) or not actual.numel():
        return torch.equal(actual, expected)
    tolerance = max(tolerance, 8 * torch.finfo(actual.dtype).eps)
    scale = expected.abs().nan_to_num(posinf=0).max().item()
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
