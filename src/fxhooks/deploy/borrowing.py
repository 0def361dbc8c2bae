"""Running a model without leaving a mark on it."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from fxhooks.torch_private import buffer_table, parameter_table


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Give the model copies of its tensors, then restore them, its attributes and the generators.

    A deep copy would not do: it fails on computed weights, and closures would still refer to the
    original. Lists, dicts and sets are restored in place, hook tables among them.
    """
    modules = list(model.modules())
    containers: list[Any] = [vars(module) for module in modules]
    containers += [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, list | dict | set)
    ]
    saved = [(container, copy.copy(container)) for container in containers]
    try:
        _copy_tensors(modules)
        with borrowed_generators(), torch.no_grad():
            yield
    finally:
        for container, contents in saved:
            refill(container, contents)


def borrowed_generators() -> AbstractContextManager[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(devices=gpus)


def refill(container: Any, contents: Any) -> None:
    """Make a list, dict or set hold ``contents``."""
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, set):
        container.clear()
        container.update(contents)
    elif list(map(id, container.values())) != list(map(id, contents.values())) or (
        list(container) != list(contents)
    ):
        container.clear()
        for key, value in contents.items():
            container[key] = value


def _copy_tensors(modules: list[nn.Module]) -> None:
    copies: dict[int, torch.Tensor] = {}  # Tied weights stay tied.
    tables = {
        id(table): table
        for module in modules
        for table in (parameter_table(module), buffer_table(module), vars(module))
    }
    for table in tables.values():
        for name, value in table.items():
            if isinstance(value, torch.Tensor):
                if id(value) not in copies:
                    copies[id(value)] = _copy_tensor(value)
                table[name] = copies[id(value)]


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter):
        return copy.deepcopy(tensor)
    return tensor.detach().clone()
