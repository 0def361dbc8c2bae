"""Where each module and tensor of a model lives."""

import functools
from collections.abc import Iterable

import torch
from torch import nn

from fxhooks.compat.nn_internals import buffer_table, parameter_table
from fxhooks.errors import TraceError, describe_path
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import first_lazy_path


class Tree:
    """The modules of ``root``, each under its first path.

    ``original`` is the model that ``root`` is a copy of: a closure or a bound method can lead
    back to its modules, and they count as their copies.
    """

    def __init__(self, root: nn.Module, original: nn.Module | None = None) -> None:
        if (path := first_lazy_path(root)) is not None:
            raise TraceError(
                f"Cannot trace {describe_path(path)}: it is lazy and has not run, so it has no "
                "weights yet. Call the model once, then trace it."
            )
        self.root = root
        self.modules = dict(root.named_modules())
        named = (*self.modules.items(), *(() if original is None else original.named_modules()))
        self.paths = {id(module): path for path, module in named}

    def path_of(self, module: object) -> str | None:
        return self.paths.get(id(module))

    def first_paths(self, paths: Iterable[str]) -> set[str | None]:
        """The first path of the module at each of ``paths``, since a module may have several."""
        return {self.path_of(find_module(self.root, path)) for path in paths}

    @functools.cached_property
    def tensors(self) -> dict[int, tuple[str, str, torch.Tensor]]:
        """The owner's path, the name and the value of each tensor attribute, by id."""
        found: dict[int, tuple[str, str, torch.Tensor]] = {}
        for path, module in self.modules.items():
            for table in (parameter_table(module), buffer_table(module), vars(module)):
                for name, value in table.items():
                    if isinstance(value, torch.Tensor):
                        found.setdefault(id(value), (path, name, value))
        return found
