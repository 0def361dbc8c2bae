"""Copies of a model's modules and tensors, for real code to run on."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from fxhooks.assumptions.facts import declaring_class
from fxhooks.compat import tracing as compat
from fxhooks.compat.nn_internals import BUFFERS, HOOK_STATE, MODULE_STATE, PARAMETERS, child_table
from fxhooks.objects import structures
from fxhooks.objects.copies import shallow_copy
from fxhooks.tracing.examples.sandbox import CannotTry, address_of
from fxhooks.tracing.examples.watcher import Entry, Watcher, is_an_iterator
from fxhooks.tracing.tree import Tree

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
        self._modules: dict[int, nn.Module] = {}
        self._entries: dict[int, list[Entry]] = {}  # for what the attributes of each shadow hold
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """What stands in for a tensor: a protected alias of a weight, a clone of anything else."""
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor, self._new_stand_in(tensor)
        return self._tensors[id(tensor)][1]

    def attribute(self, value: object) -> object:
        """What a shadow holds in place of an attribute's value."""
        return self.tensor(value) if torch.is_tensor(value) else self.watcher.private(value)

    def private_copy(self, value: Any, memo: dict[int, object] | None = None) -> Any:
        """A copy of a value and of all in it, which real code may change."""
        return structures.copy_with(self._new_stand_in, value, {} if memo is None else memo)

    def _new_stand_in(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self.watcher.private(value)
        with compat.without_function_modes():  # a subclass could turn its copy into something else
            if _is_freed(value):
                return torch.empty(value.shape, dtype=value.dtype, device="meta")
            result = self._alias(value) if isinstance(value, nn.Parameter) else _clone(value)
        vars(result).update(vars(value) | vars(result))
        return result

    def _alias(self, weight: nn.Parameter) -> torch.Tensor:
        # The sandbox is open while a layer's shadow is made, and would only slow this down.
        quickly = compat.without_dispatch_modes if type(weight) is nn.Parameter else nullcontext
        with compat.inference_mode(weight.is_inference()), quickly():
            self.watcher.sandbox.protect(weight)
            result: torch.Tensor = nn.Parameter(weight.data, weight.requires_grad)
            if type(result) is not type(weight):
                result = weight.data.as_subclass(type(weight)).requires_grad_(weight.requires_grad)
            if weight.is_leaf and weight.grad is not None:
                self.watcher.sandbox.protect(weight.grad)
                result.grad = weight.grad.data
        return result

    def existing(self, module: nn.Module) -> nn.Module | None:
        return self._modules.get(id(module))

    def is_real(self, module: nn.Module) -> bool:
        """Whether a module was there before the trace: it is no shadow, nor made by ``forward``."""
        return id(module) in self.tree.paths or id(module) in self.watcher.modules

    def of(self, module: nn.Module) -> nn.Module:
        """The shadow to run in place of a module.

        Raises:
            CannotTry: to run the module would gather or load weights.
        """
        path = self.tree.path_of(module)  # `module` may be of the model that the root is a copy of
        module = module if path is None else self.tree.modules[path]
        if id(module) not in self._modules and (is_parallel(module) or _is_offloaded(module)):
            raise CannotTry
        shadow = self.copy_of(module)
        self.watcher.refuse_unshared()
        return shadow

    def copy_of(self, module: nn.Module) -> nn.Module:
        """A copy whose children are the real ones, which the patches redirect to their shadows."""
        if id(module) not in self._modules and isinstance(module, torch.jit.ScriptModule):
            # Its attributes and children are in C++, where no patch reaches.
            self._modules[id(module)] = copy.deepcopy(module)
        elif id(module) not in self._modules:
            shadow = self._modules[id(module)] = shallow_copy(module)
            state, held = vars(shadow), self._entries.setdefault(id(module), [])
            for table in (state[PARAMETERS], state[BUFFERS]):
                table.update({k: self.tensor(v) for k, v in table.items() if v is not None})
            for name, value in state.items():
                if name in HOOK_STATE and isinstance(value, dict):
                    state[name] = value.copy()
                elif name not in MODULE_STATE and type(value) not in structures.LITERALS:
                    state[name] = self.attribute(value)
                    if not (isinstance(value, torch.Tensor) or is_an_iterator(value)):
                        self.watcher.note_unshared({name: value})
                        held += self.watcher.watch(state[name], f"`self.{name}`")
        self.watcher.note_reached(self._entries.get(id(module), ()))
        return self._modules[id(module)]


def is_parallel(module: nn.Module) -> bool:
    """Whether this is one of PyTorch's wrappers that work with other processes or devices."""
    if isinstance(module, nn.DataParallel):
        return len(module.device_ids) > 1
    home = declaring_class(type(module), "forward").__module__
    return home.startswith(("torch.nn.parallel", "torch.distributed.fsdp"))


def _is_offloaded(module: nn.Module) -> bool:
    """Whether a library has left the weights on ``meta``, and wrapped ``forward`` to load them."""
    return "forward" in vars(module) and any(each.is_meta for each in module.parameters())


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether this is a plain tensor or weight, which its shape, strides and dtype describe."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized)


def _is_freed(tensor: torch.Tensor) -> bool:
    """Whether a tensor's storage is freed, as by FSDP. To read it would crash the process."""
    should_have_data = not address_of(tensor) and is_dense(tensor) and tensor.numel() > 0
    return should_have_data and not compat.outside_transforms(tensor).untyped_storage().nbytes()


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same class, and the same strides, which decide whether ``view`` works."""
    with torch.inference_mode(False), torch.enable_grad():
        # `detach` gives a plain tensor, unless this one is a wrapper.
        source, layout = compat.outside_transforms(tensor).detach(), None
        if _has_unusual_strides(source):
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
    has_data = is_dense(tensor) and tensor.numel() > 0
    return has_data and bool(tensor.storage_offset() or not tensor.is_contiguous())


def copy_in_mode(model: nn.Module, training: bool) -> nn.Module:
    """A shadow tree of ``model`` as its own ``train(training)`` would leave it."""
    tree = Tree(model)
    shadows = Shadows(tree, Watcher(tree))
    in_python = (m for m in tree.modules.values() if not isinstance(m, torch.jit.ScriptModule))
    copies = {module: shadows.copy_of(module) for module in in_python}
    for shadow in copies.values():
        children = child_table(shadow)
        children.update({name: copies[each] for name, each in children.items() if each in copies})
    modes = {module: module.training for module in tree.modules.values()}
    try:
        with shadows.watcher.sandbox:
            shadows.copy_of(model).train(training)
    finally:
        for module, mode in modes.items():  # script modules have no shadow
            if module.training != mode:
                module.training = mode
    return shadows.copy_of(model)
