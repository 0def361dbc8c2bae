"""Running operations on example values in such a way that nothing outside the trace can tell."""

import dataclasses
import functools
from typing import Any

import torch

from fxhooks.compat import dispatcher
from fxhooks.compat import tracing as compat
from fxhooks.objects import nesting, structures
from fxhooks.tracing.options import Args, Kwargs

_RATES = ("p", "dropout", "dropout_p", "train")
# The operators of PyTorch and torchvision that only compute. Any other may have any effect.
_NAMESPACES = frozenset(
    """aten prim prims _native quantized _quantized quantized_decomposed quantization onednn mkl
    mkldnn mkldnn_prepacked sparse profiler torchvision image""".split()  # noqa: SIM905
)
_TAGS = {
    *(torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape),
    *(torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded),
}


class CannotTry(BaseException):
    """Running this code on example values would have an effect that cannot be undone."""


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
        self._objects: dict[int, torch.Tensor] = {}
        self._generators: dict[torch.device, torch.Generator] = {}
        self.findings = Findings()
        self.overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.has_made_up_data = False

    def protect(self, tensor: torch.Tensor) -> None:
        """Stop operators from changing this tensor's memory, shape or strides."""
        if id(tensor) in self._objects:
            return
        self._objects[id(tensor)] = tensor
        self._addresses.add(address_of(compat.outside_transforms(tensor)) or -1)
        if compat.has_own_dispatch(type(tensor)):  # a wrapper, whose memory is in other tensors
            for inner in filter(torch.is_tensor, structures.attributes_of(tensor).values()):
                self.protect(inner)

    def is_protected(self, tensor: torch.Tensor) -> bool:
        return address_of(tensor) in self._addresses

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if any(map(compat.has_own_dispatch, types)):
            return NotImplemented  # the subclass goes first, and its own operators come back here
        if _only_computes(func):
            return func(*args, **kwargs)
        if func.namespace == "higher_order":
            return self._run_higher_order(func, args, kwargs)
        if func.namespace not in _NAMESPACES:
            return self._make_up(func, args, kwargs)
        self.findings.read_data |= torch.Tag.data_dependent_output in func.tags
        if torch.Tag.dynamic_output_shape in func.tags:
            self.findings.shaped_by_data |= func is not torch.ops.aten.index.Tensor or any(
                index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
            )
        named = list(dispatcher.named_arguments(func, args, kwargs))
        written = nesting.tensors_in([value for declared, value in named if _is_written(declared)])
        if torch.Tag.inplace_view in func.tags:  # as `t_`: it changes the object and not its memory
            protected, written = [each for each in written if id(each) in self._objects], []
        else:
            protected = list(filter(self.is_protected, written))
        if protected:
            self.has_made_up_data = True
            copies = {id(each): each.clone() for each in protected}
            args, kwargs = nesting.map_tensors(lambda x: copies.get(id(x), x), (args, kwargs))
        else:
            # A counter or an index can make the code fail when it is tried again. Other numbers
            # cannot, and copies of activations would take too much memory.
            self.overwritten += [(each, each.clone()) for each in written if _holds_integers(each)]
        rates = (value for declared, value in named if declared.name in _RATES)
        is_off = any(isinstance(each, int | float) and not each for each in rates)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and (not is_off or "bernoulli" in func.__name__):
            return self._draw(func, args, kwargs)
        result = func(*args, **kwargs)
        if "empty" in func.__name__ and _holds_integers(result):
            result.zero_()  # if the collective that fills it is not run, it may be read as a size
        return result

    def _run_higher_order(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        """PyTorch closes this mode round ``cond`` and its like, so each branch opens it again."""
        if not any(map(_is_a_branch, args)):  # it launches a Triton kernel or a custom operator
            raise CannotTry

        def inside(branch: Any, /, *operands: object) -> object:
            with self:
                return branch(*operands)

        given = (functools.partial(inside, each) if _is_a_branch(each) else each for each in args)
        return func(*given, **kwargs)

    def _make_up(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        """A result of the right shape for an operator that must not run."""
        self.has_made_up_data = self.findings.drew_random = True
        if func.namespace == "c10d":
            return compat.result_of_collective(func, args)
        given = nesting.tensors_in((args, kwargs))
        if not (given and compat.has_meta_kernel(func)):  # the real kernel would be chosen
            raise CannotTry
        try:
            on_meta = functools.partial(torch.empty_like, device="meta")
            args, kwargs = nesting.map_tensors(on_meta, (args, kwargs))
            shapes = func(*args, **kwargs)
        except Exception:  # as where the shape of the result depends on data
            raise CannotTry from None
        zeros = functools.partial(torch.zeros_like, device=given[0].device)
        return nesting.map_tensors(lambda each: zeros(each) if each.is_meta else each, shapes)

    def _draw(self, func: Any, args: Args, kwargs: Any) -> object:
        self.findings.drew_random = True
        tensor = next((each for each in args if isinstance(each, torch.Tensor)), None)
        device = torch.device(kwargs.get("device") or ("cpu" if tensor is None else tensor.device))
        if device.type == "meta":
            return func(*args, **kwargs)
        schemas = dispatcher.schemas_of(func.overloadpacket)
        if any(each.name == "generator" for schema in schemas for each in schema.arguments):
            own = self._generators.setdefault(device, torch.Generator(device))
            if any(isinstance(each, torch.Generator) for each in args):
                return func(*(own if isinstance(a, torch.Generator) else a for a in args), **kwargs)
            return func.overloadpacket(*args, **{**kwargs, "generator": own})
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            return func(*args, **kwargs)


@functools.cache
def _only_computes(func: Any) -> bool:
    """Whether an operator needs none of the sandbox's treatments, as holds for most."""
    if func.namespace not in _NAMESPACES or "empty" in func.__name__:
        return False
    (schema,) = dispatcher.schemas_of(func)
    return _TAGS.isdisjoint(func.tags) and not any(map(_is_written, schema.arguments))


def _is_a_branch(value: object) -> bool:
    return callable(value) and not dispatcher.is_operator(value)


def _is_written(declared: torch.Argument) -> bool:
    """The schemas of batch normalization do not say that it updates its running statistics."""
    alias = declared.alias_info
    return (alias is not None and alias.is_write) or declared.name.startswith("running_")


def _holds_integers(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)
