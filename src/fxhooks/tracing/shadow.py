"""Running real code on example values without touching the model or the random generators."""

from typing import Any

import torch
from torch import nn

from fxhooks import torch_private
from fxhooks.runtime.copies import shallow_copy
from fxhooks.torch_private import CHILDREN, HOOK_STATE, MODULE_STATE, child_table
from fxhooks.tracing.state import Source, Watcher
from fxhooks.tracing.tree import Tree

_RATES = ("p", "dropout", "dropout_p", "train")


def _address(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (AttributeError, RuntimeError):  # not a tensor, or one with no plain storage
        return 0


class Sandbox(torch_private.DispatchMode):
    """Drops writes to the model's tensors, and draws random numbers from generators of its own.

    It also notes what tells the tracer which results depend on data.
    """

    def __init__(self) -> None:
        super().__init__()
        self._protected: set[int] = set()
        self._generators: dict[torch.device, torch.Generator] = {}
        self.reset()

    def reset(self) -> None:
        self.drew_random = self.read_data = self.shaped_by_data = False

    def protect(self, tensor: torch.Tensor) -> None:
        self._protected.add(_address(tensor) or -1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tags = getattr(func, "tags", None)
        if tags is None:
            return func(*args, **kwargs)
        self.read_data |= torch.Tag.data_dependent_output in tags
        if torch.Tag.dynamic_output_shape in tags:
            self.shaped_by_data |= func is not torch.ops.aten.index.Tensor or any(
                index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
            )
        named = list(torch_private.named_arguments(func, args, kwargs))
        written = [
            each
            for declared, value in named
            if declared.alias_info is not None and declared.alias_info.is_write
            for each in (value if isinstance(value, list) else [value])
            if _address(each) in self._protected
        ]
        if written and torch.Tag.inplace_view not in tags:
            return self._on_copies(func, args, kwargs, written)
        is_off = any(
            declared.name in _RATES and value in (0, False)
            for declared, value in named
            if isinstance(value, int | float)
        )
        if torch.Tag.nondeterministic_seeded in tags and not is_off:
            return self._draw(func, args, kwargs)
        return func(*args, **kwargs)

    def _on_copies(self, func: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        def swap(value: Any, pairs: dict[int, torch.Tensor]) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(swap(each, pairs) for each in value)
            return pairs.get(id(value), value)

        copies = {id(each): each.clone() for each in written}
        keywords = {name: swap(value, copies) for name, value in kwargs.items()}
        result = self.__torch_dispatch__(func, (), swap(args, copies), keywords)
        return swap(result, {id(copies[id(each)]): each for each in written})

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.drew_random = True
        tensor = next((each for each in args if isinstance(each, torch.Tensor)), None)
        device = torch.device(kwargs.get("device") or ("cpu" if tensor is None else tensor.device))
        if device.type == "meta":
            return func(*args, **kwargs)
        schemas = torch_private.schemas_of(func.overloadpacket)
        if any(each.name == "generator" for schema in schemas for each in schema.arguments):
            if device not in self._generators:
                self._generators[device] = torch.Generator(device)
            return func.overloadpacket(*args, **{**kwargs, "generator": self._generators[device]})
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            return func(*args, **kwargs)


class Shadows:
    """Shallow copies of a model's modules, made as they are needed, on which leaves run."""

    def __init__(self, tree: Tree, watcher: Watcher) -> None:
        self.tree = tree
        self.watcher = watcher
        self._sandbox: Sandbox | None = None
        self._protected_count = 0
        self._modules: dict[int, nn.Module] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            self._sandbox = Sandbox()
            for *_, tensor in self.tree.tensors.values():
                self._sandbox.protect(tensor)
        for tensor in self.watcher.tensors[self._protected_count :]:
            self._sandbox.protect(tensor)
        self._protected_count = len(self.watcher.tensors)
        return self._sandbox

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """What stands in for a tensor: a protected alias of a weight, a clone of anything else."""
        if id(tensor) not in self._tensors:
            with torch.inference_mode(False), torch.enable_grad():
                if isinstance(tensor, nn.Parameter):
                    self.sandbox().protect(tensor)
                    result: torch.Tensor = nn.Parameter(tensor.data, tensor.requires_grad)
                else:
                    result = tensor.detach().clone()
                    if tensor.requires_grad:  # a leaf of autograd could not be changed in place
                        result = result.requires_grad_().clone()
            self._tensors[id(tensor)] = tensor, result
        return self._tensors[id(tensor)][1]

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
            for table in (state[torch_private.PARAMETERS], state[torch_private.BUFFERS]):
                table.update({k: self.tensor(v) for k, v in table.items() if v is not None})
            for name, value in state.items():
                if name in HOOK_STATE and isinstance(value, dict):
                    state[name] = value.copy()
                elif name not in MODULE_STATE:
                    state[name] = self._attribute(value, name)
        return self._modules[id(module)]

    def _attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        value = self.watcher.private(value)
        self.watcher.watch(Source(value, "constant"), f"`self.{name}`")
        return value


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
