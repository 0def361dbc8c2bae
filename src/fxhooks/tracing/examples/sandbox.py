"""Running operations on example values in such a way that nothing outside the trace can tell."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from fxhooks.compat import dispatcher
from fxhooks.compat import tracing as compat
from fxhooks.objects import structures
from fxhooks.objects.nesting import map_tensors
from fxhooks.tracing.examples.watcher import CannotTry
from fxhooks.tracing.options import Args, Kwargs

_RATES = ("p", "dropout", "dropout_p", "train")
# The operators of PyTorch and torchvision that only compute. Any other may have any effect.
_NAMESPACES = frozenset(
    """aten prim prims _native quantized _quantized quantized_decomposed quantization onednn mkl
    mkldnn mkldnn_prepacked sparse profiler torchvision image""".split()  # noqa: SIM905
)


def address_of(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (AttributeError, RuntimeError):  # not a tensor, or one with no plain storage
        return 0


@dataclasses.dataclass
class Findings:
    """What the sandbox saw a node do: draw random numbers, read data, alias or write an input."""

    drew_random: bool = False  # or got a made-up result, which tells as little of the next call
    read_data: bool = False
    shaped_by_data: bool = False
    shares_an_input: bool = False
    changed_inputs: tuple[int, ...] = ()


class Sandbox(dispatcher.DispatchMode):
    """The dispatch mode under which all code runs on example values.

    ==================================  ============================================================
    An operator that                    Is
    ==================================  ============================================================
    writes to a protected tensor        run on a copy, and the write is dropped
    draws random numbers                given a generator of the sandbox's own
    is a collective, as ``all_reduce``  not run, so its tensors keep what they hold
    is not PyTorch's own                not run: its meta kernel gives the shapes of zeros
    takes functions, as ``cond`` does   run, with those functions inside the sandbox
    ==================================  ============================================================

    Attributes:
        findings: what the operations have shown since the evaluator last replaced this.
        overwritten: each tensor of integers that was changed in place, with what it held.
        has_made_up_data: whether an operator or a write was left out, so that errors prove nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self._addresses: set[int] = set()
        self._objects: set[int] = set()
        self._generators: dict[torch.device, torch.Generator] = {}
        self.findings = Findings()
        self.overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.has_made_up_data = False

    def protect(self, tensor: torch.Tensor) -> None:
        """Keep writes from this tensor's memory, and from its shape and strides."""
        self._objects.add(id(tensor))
        self._addresses.add(address_of(compat.outside_transforms(tensor)) or -1)
        if compat.has_own_dispatch(type(tensor)):  # a wrapper, whose memory is in other tensors
            for inner in structures.attributes_of(tensor).values():
                if isinstance(inner, torch.Tensor) and id(inner) not in self._objects:
                    self.protect(inner)

    def is_protected(self, tensor: torch.Tensor) -> bool:
        return address_of(tensor) in self._addresses

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        tags = getattr(func, "tags", None)
        if tags is None:
            return self._run_higher_order(func, args, kwargs)
        if any(map(compat.has_own_dispatch, types)):
            return NotImplemented  # the subclass goes first, and its own operators come back here
        if func.namespace not in _NAMESPACES:
            return self._make_up(func, args, kwargs)
        self.findings.read_data |= torch.Tag.data_dependent_output in tags
        if torch.Tag.dynamic_output_shape in tags:
            self.findings.shaped_by_data |= func is not torch.ops.aten.index.Tensor or any(
                index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
            )
        named = list(dispatcher.named_arguments(func, args, kwargs))
        written = [
            each
            for declared, value in named
            if _is_written(declared)
            for each in (value if isinstance(value, list) else [value])
            if isinstance(each, torch.Tensor)
        ]
        if torch.Tag.inplace_view in tags:  # as `t_`, which changes the object and not its memory
            protected, written = [each for each in written if id(each) in self._objects], []
        else:
            protected = list(filter(self.is_protected, written))
        if protected:
            self.has_made_up_data = True
            copies = {id(each): each.clone() for each in protected}
            return _with_stand_ins(
                lambda *given, **named: self.__torch_dispatch__(func, (), given, named),
                (args, kwargs),
                lambda tensor: copies.get(id(tensor), tensor),
            )
        # A counter or an index can make the code fail when it is tried again. Other numbers
        # cannot, and copies of activations would take too much memory.
        self.overwritten += [(each, each.clone()) for each in written if _holds_integers(each)]
        is_off = "bernoulli" not in func.__name__ and any(
            declared.name in _RATES and value in (0, False)
            for declared, value in named
            if isinstance(value, int | float)
        )
        if torch.Tag.nondeterministic_seeded in tags and not is_off:
            return self._draw(func, args, kwargs)
        result = func(*args, **kwargs)
        if "empty" in func.__name__ and _holds_integers(result):
            result.zero_()  # if the collective that fills it is not run, it may be read as a size
        return result

    def _run_higher_order(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        """PyTorch closes this mode round ``cond`` and its like, so each branch opens it again."""
        if not any(map(_is_a_branch, args)):  # it launches a Triton kernel or a custom operator
            raise CannotTry

        def inside(branch: Callable[..., object], /, *operands: object) -> object:
            with self:
                return branch(*operands)

        given = (functools.partial(inside, each) if _is_a_branch(each) else each for each in args)
        return func(*given, **kwargs)

    def _make_up(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        """A result of the right shape for an operator that must not run."""
        self.has_made_up_data = self.findings.drew_random = True
        if func.namespace == "c10d":
            return compat.result_of_collective(func, args)
        devices: list[torch.device] = []

        def on_meta(tensor: torch.Tensor) -> torch.Tensor:
            devices.append(tensor.device)
            return torch.empty_like(tensor, device="meta")

        def ask_meta_kernel(*given: object, **named: object) -> object:
            if not (devices and compat.has_meta_kernel(func)):  # the real kernel would be chosen
                raise CannotTry
            return func(*given, **named)

        try:
            shapes = _with_stand_ins(ask_meta_kernel, (args, kwargs), on_meta)
        except Exception:  # as where the shape of the result depends on data
            raise CannotTry from None
        return map_tensors(
            lambda each: torch.zeros_like(each, device=devices[0]) if each.is_meta else each, shapes
        )

    def _draw(self, func: Any, args: Args, kwargs: Any) -> object:
        self.findings.drew_random = True
        tensor = next((each for each in args if isinstance(each, torch.Tensor)), None)
        device = torch.device(kwargs.get("device") or ("cpu" if tensor is None else tensor.device))
        if device.type == "meta":
            return func(*args, **kwargs)
        schemas = dispatcher.schemas_of(func.overloadpacket)
        if any(each.name == "generator" for schema in schemas for each in schema.arguments):
            if device not in self._generators:
                self._generators[device] = torch.Generator(device)
            if any(isinstance(each, torch.Generator) for each in args):
                own = self._generators[device]
                return func(*(own if isinstance(a, torch.Generator) else a for a in args), **kwargs)
            return func.overloadpacket(*args, **{**kwargs, "generator": self._generators[device]})
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            return func(*args, **kwargs)


def _is_a_branch(value: object) -> bool:
    return callable(value) and not dispatcher.is_operator(value)


def _is_written(declared: torch.Argument) -> bool:
    """The schemas of batch normalization do not say that it updates its running statistics."""
    alias = declared.alias_info
    return (alias is not None and alias.is_write) or declared.name.startswith("running_")


def _holds_integers(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)


def _with_stand_ins(
    function: Callable[..., object],
    call: tuple[Args, Kwargs],
    stand_in: Callable[[torch.Tensor], torch.Tensor],
) -> object:
    """Call a function on a stand-in for each tensor. One that it returns is swapped back."""
    originals: dict[int, torch.Tensor] = {}

    def swap(tensor: torch.Tensor) -> torch.Tensor:
        other = stand_in(tensor)
        originals[id(other)] = tensor
        return other

    args, kwargs = map_tensors(swap, call)
    return map_tensors(lambda each: originals.get(id(each), each), function(*args, **kwargs))
