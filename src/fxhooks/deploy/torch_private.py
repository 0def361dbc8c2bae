"""The private names of PyTorch that export needs."""

from collections.abc import Sequence
from typing import Any

import torch


def mutation_count(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor, or a view of it, is changed in place."""
    return tensor._version


def compile_ahead_of_time(
    module: torch.fx.GraphModule, args: Sequence[torch.Tensor], options: dict[str, Any]
) -> Any:
    """Compile with AOTInductor, and return the files that belong in a package."""
    from torch._inductor import aot_compile

    return aot_compile(module, tuple(args), options={"aot_inductor.package": True, **options})


def write_package(path: str, files_by_name: dict[str, Any]) -> None:
    from torch._inductor.package import package_aoti

    package_aoti(path, files_by_name)


def load_package(path: str, name: str) -> Any:
    from torch._inductor.package import load_package

    return load_package(path, name)
