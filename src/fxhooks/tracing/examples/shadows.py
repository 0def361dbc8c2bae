"""Copies of a model's modules and tensors, for real code to run on."""

import copy
from contextlib import nullcontext
from typing import TypeVar, cast

import torch
from torch import nn

from fxhooks.assumptions.facts import declaring_class
from fxhooks.compat import nn_internals
from fxhooks.compat.nn_internals import CHILDREN, HOOK_STATE, MODULE_STATE, child_table
from fxhooks.compat.tracing import (
    outside_transforms,
    without_dispatch_modes,
    without_function_modes,
)
from fxhooks.objects import structures
from fxhooks.objects.copies import shallow_copy
from fxhooks.tracing.cpython import purity
from fxhooks.tracing.examples.sandbox import Sandbox
from fxhooks.tracing.examples.watcher import CannotTry, Entry, Watcher
from fxhooks.tracing.tree import Tree

Copied = TypeVar("Copied")

_MAX_OFFSET = 2**20  # elements. A batch may be a slice of a whole data set, which is not copied.


class Shadows:
    """Shallow copies of a model's modules, made as they are needed, on which leaves run.

    A shadow holds aliases of the module's parameters, which the sandbox protects from writes,
    clones of its other tensors, and copies of its containers. So a trace needs no second copy of
    the weights, and leaves the model as it was. Each tensor has one stand-in, so ties are kept.
    """

    def __init__(self, tree: Tree, watcher: Watcher) -> None:
        self.tree = tree
        self.watcher = watcher
        self._sandbox: Sandbox | None = None
        watcher.on_tensor = lambda tensor: self.sandbox().protect(tensor)
        self._modules: dict[int, nn.Module] = {}
        self._entries: dict[int, list[Entry]] = {}  # for what the attributes of each shadow hold
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            self._sandbox = Sandbox()
            with without_function_modes():
                for *_, tensor in self.tree.tensors.values():
                    self._sandbox.protect(tensor)
        return self._sandbox

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """What stands in for a tensor: a protected alias of a weight, a clone of anything else."""
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor, self._stand_in(tensor)
        return self._tensors[id(tensor)][1]

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        with without_function_modes():  # a subclass could turn its copy into something else
            if _is_freed(tensor):
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            result = self._alias(tensor) if isinstance(tensor, nn.Parameter) else _clone(tensor)
        for name, value in vars(tensor).items():
            vars(result).setdefault(name, value)
        return result

    def _alias(self, weight: nn.Parameter) -> nn.Parameter:
        self.sandbox().protect(weight)
        # The sandbox is open while a layer's shadow is made, and would only slow this down.
        quickly = without_dispatch_modes if type(weight) is nn.Parameter else nullcontext
        with torch.inference_mode(weight.is_inference()), quickly():
            result = nn.Parameter(weight.data, weight.requires_grad)
            if type(result) is not type(weight):
                result = cast(nn.Parameter, weight.data.as_subclass(type(weight)))
                result.requires_grad_(weight.requires_grad)
            if weight.is_leaf and weight.grad is not None:
                self.sandbox().protect(weight.grad)
                result.grad = weight.grad.data
        return result

    def private_copy(self, value: Copied, memo: dict[int, object] | None = None) -> Copied:
        """A copy of a value and of all in it, which real code may change."""
        if structures.contents(value) is None and purity.is_foreign(value):
            return cast(Copied, self.watcher.private(value))
        return structures.copy_with(self._copy_of, value, {} if memo is None else memo)

    def _copy_of(self, value: object) -> object:
        return (
            self._stand_in(value)
            if isinstance(value, torch.Tensor)
            else self.watcher.private(value)
        )

    def existing(self, module: nn.Module) -> nn.Module | None:
        return self._modules.get(id(module))

    def is_real(self, module: nn.Module) -> bool:
        return id(module) in self.tree.paths or id(module) in self.watcher.modules

    def of(self, module: nn.Module) -> nn.Module:
        """The shadow to run in place of a module.

        Raises:
            CannotTry: to run the module would gather or load weights.
        """
        path = self.tree.path_of(module)
        module = module if path is None else self.tree.modules[path]
        if id(module) not in self._modules and (is_parallel(module) or _is_offloaded(module)):
            raise CannotTry
        return self.copy_of(module)

    def copy_of(self, module: nn.Module) -> nn.Module:
        """A copy whose children are the real ones, which the patches redirect to their shadows."""
        if id(module) not in self._modules and isinstance(module, torch.jit.ScriptModule):
            # Its attributes and children are in C++, where no patch reaches.
            self._modules[id(module)], self._entries[id(module)] = copy.deepcopy(module), []
        elif id(module) not in self._modules:
            shadow = self._modules[id(module)] = shallow_copy(module)
            state = vars(shadow)
            held = self._entries[id(module)] = []
            for table in (state[nn_internals.PARAMETERS], state[nn_internals.BUFFERS]):
                table.update({k: self.tensor(v) for k, v in table.items() if v is not None})
            for name, value in state.items():
                if name in HOOK_STATE and isinstance(value, dict):
                    state[name] = value.copy()
                elif name not in MODULE_STATE:
                    state[name] = self.attribute(value)
                    if not isinstance(value, torch.Tensor):
                        held += self.watcher.watch(state[name], f"`self.{name}`")
        self.watcher.note_reached(self._entries[id(module)])
        return self._modules[id(module)]

    def attribute(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        return self.watcher.private(value)


def is_parallel(module: nn.Module) -> bool:
    """Whether this is one of PyTorch's wrappers that work with other processes or devices."""
    if isinstance(module, nn.DataParallel):
        return len(module.device_ids) > 1
    home = declaring_class(type(module), "forward").__module__
    return home.startswith(("torch.nn.parallel", "torch.distributed.fsdp"))


def _is_offloaded(module: nn.Module) -> bool:
    """Libraries that offload weights leave them on ``meta``, and wrap ``forward`` to load them."""
    return "forward" in vars(module) and any(each.is_meta for each in module.parameters())


def _is_freed(tensor: torch.Tensor) -> bool:
    """FSDP frees the memory under a tensor. To read that would crash the process."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return tensor.numel() > 0 and not outside_transforms(tensor).untyped_storage().nbytes()


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same class, and the same strides, which decide whether ``view`` works."""
    with torch.inference_mode(False), torch.enable_grad():
        source = outside_transforms(tensor).detach()  # a plain tensor, unless it is a wrapper
        layout = None
        if type(source) is torch.Tensor and _has_unusual_strides(source):
            # `clone` would close the gaps of a slice, and fill out an expanded tensor.
            offset = min(source.storage_offset(), _MAX_OFFSET)
            layout = source.shape, source.stride(), offset
            last = sum((size - 1) * step for size, step in zip(*layout[:2], strict=True))
            source = source.as_strided((offset + last + 1,), (1,), source.storage_offset() - offset)
        result = source.clone()
        if tensor.requires_grad:  # a leaf of autograd could not be changed in place
            result = result.requires_grad_().clone()
        if layout is not None:
            result = result.as_strided(*layout)
        return result if type(result) is type(tensor) else result.as_subclass(type(tensor))


def _has_unusual_strides(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return bool(tensor.numel() > 0 and (tensor.storage_offset() > 0 or not tensor.is_contiguous()))


def copy_in_mode(model: nn.Module, training: bool) -> nn.Module:
    """A shadow tree of ``model`` as its own ``train(training)`` would leave it."""
    tree = Tree(model)
    shadows = Shadows(tree, Watcher(tree))

    def in_copy(module: nn.Module | None) -> nn.Module | None:
        is_shared = module is None or isinstance(module, torch.jit.ScriptModule)
        return module if is_shared else shadows.copy_of(cast(nn.Module, module))

    for module in tree.modules.values():
        if (shadow := in_copy(module)) is not module:
            vars(shadow)[CHILDREN] = {k: in_copy(v) for k, v in child_table(module).items()}
    modes = {module: module.training for module in tree.modules.values()}
    try:
        with shadows.sandbox():
            shadows.copy_of(model).train(training)
    finally:
        for module, mode in modes.items():  # script modules have no shadow
            if module.training != mode:
                module.training = mode
    return shadows.copy_of(model)
