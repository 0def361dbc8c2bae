"""Copies of a model's modules and tensors, for real code to run on."""

from typing import TypeVar

import torch
from torch import nn

from fxhooks import torch_private
from fxhooks.runtime import structures
from fxhooks.runtime.copies import shallow_copy
from fxhooks.torch_private import CHILDREN, HOOK_STATE, MODULE_STATE, child_table
from fxhooks.tracing.examples.sandbox import Sandbox
from fxhooks.tracing.examples.watcher import Entry, Watcher
from fxhooks.tracing.tree import Tree

Copied = TypeVar("Copied")


class Shadows:
    """Shallow copies of a model's modules, made as they are needed, on which leaves run."""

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
            for *_, tensor in self.tree.tensors.values():
                self._sandbox.protect(tensor)
        return self._sandbox

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """What stands in for a tensor: a protected alias of a weight, a clone of anything else."""
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor, self._stand_in(tensor)
        return self._tensors[id(tensor)][1]

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        result = self._alias(tensor) if isinstance(tensor, nn.Parameter) else self._clone(tensor)
        for name, value in vars(tensor).items():
            vars(result).setdefault(name, value)
        return result

    def _alias(self, weight: nn.Parameter) -> nn.Parameter:
        self.sandbox().protect(weight)
        with torch.inference_mode(weight.is_inference()):
            result = nn.Parameter(weight.data, weight.requires_grad)
            if weight.is_leaf and weight.grad is not None:
                self.sandbox().protect(weight.grad)
                result.grad = weight.grad.data
        return result

    def _clone(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            result = tensor.detach().clone()
            if tensor.requires_grad:  # a leaf of autograd could not be changed in place
                result = result.requires_grad_().clone()
            return result

    def private_copy(self, value: Copied, memo: dict[int, object] | None = None) -> Copied:
        """A copy of a value and of all in it, which real code may change."""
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
        """The shadow of a module. Its children are the real ones, which the patches redirect."""
        path = self.tree.path_of(module)
        module = module if path is None else self.tree.modules[path]
        if isinstance(module, torch.jit.ScriptModule):  # its state is in C++, and cannot be copied
            return module
        if id(module) not in self._modules:
            shadow = self._modules[id(module)] = shallow_copy(module)
            state = vars(shadow)
            held = self._entries[id(module)] = []
            for table in (state[torch_private.PARAMETERS], state[torch_private.BUFFERS]):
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


def copy_in_mode(model: nn.Module, training: bool) -> nn.Module:
    """A shadow tree of ``model`` as its own ``train(training)`` would leave it."""
    tree = Tree(model)
    shadows = Shadows(tree, Watcher(tree))
    for module in tree.modules.values():
        shadow = shadows.of(module)
        if shadow is not module:
            children = child_table(module).items()
            vars(shadow)[CHILDREN] = {k: v if v is None else shadows.of(v) for k, v in children}
    modes = {module: module.training for module in tree.modules.values()}
    try:
        with shadows.sandbox():
            shadows.of(model).train(training)
    finally:
        for module, mode in modes.items():  # script modules have no shadow
            if module.training != mode:
                module.training = mode
    return shadows.of(model)
