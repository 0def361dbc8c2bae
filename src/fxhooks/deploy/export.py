"""Writing a model to a file that a C++ program can load and hook."""

import os
import warnings
from pathlib import Path

import torch
from torch import nn

from fxhooks.compat.nn_internals import global_hook_tables, hook_tables, is_weight_hook
from fxhooks.deploy import package
from fxhooks.deploy.programs import Exporter, Program, Programs
from fxhooks.errors import HookError, TraceError, describe_path
from fxhooks.objects.nesting import as_arguments
from fxhooks.objects.selection import Selector, first_lazy_path, flatten, select
from fxhooks.recording.manager import is_idle


def export(
    model: nn.Module, args: object, path: str | os.PathLike[str], *, where: Selector
) -> None:
    """Compile ``model`` to a file for ``fxhooks::Model``, with hook points at ``where``.

    ::

        fxhooks.export(resnet.eval(), (images,), "resnet.pt2", where=["layer1", "layer4"])

    The file runs with no Python, at any batch size. Other sizes, dtypes, devices, arguments that
    are not tensors and the train or eval mode are fixed as they are now. The compiled program is
    compared with the model before it takes the place of any file at ``path``. The model is left
    as it was.

    Args:
        model: The model. It must have no hooks, but those of pruning, weight and spectral norm.
        args: Example arguments, as a tuple or one tensor.
        path: The file to write, by convention ``*.pt2``.
        where: A selector of the modules that C++ may hook. ``""`` is the root.

    Raises:
        HookError: The model has Python hooks, or a module named in ``where`` is never called.
        TraceError: The model cannot be exported as a graph that behaves as it does.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not a {type(path).__name__}.")
    args, path = as_arguments(args), Path(path)
    _check_destination(path)
    _check_initialized(model)
    _check_no_hooks(model)
    selected = select(model, where)
    _check_hookable(selected)
    # A module with two names is tapped once, under the first.
    first_path = {id(module): name for name, module in reversed(selected.items())}
    points = {name: first_path[id(module)] for name, module in selected.items()}

    with torch.inference_mode(False):  # Inference tensors do not count their changes.
        exporter = Exporter(model, args, {name: selected[name] for name in points.values()})
        _check_called(points, exporter.called_points(), where)
        programs = exporter.export()
        _warn_of_differences(type(model).__name__, programs.main)
        tapped = _tapped_paths(programs)
        package.write(programs, {name: to for name, to in points.items() if to in tapped}, path)


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"Cannot export to {str(path)!r}, a directory. Name a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot export to {str(path)!r}. Create the directory {str(path.parent)!r} first."
        )


def _check_initialized(model: nn.Module) -> None:
    if (path := first_lazy_path(model)) is not None:
        raise TraceError(
            f"Cannot export {describe_path(path)}: it is lazy, and has no weights yet. "
            "Call the model once first."
        )


def _check_no_hooks(model: nn.Module) -> None:
    found = [f"a global {kind}" for kind, table in global_hook_tables().items() if table]
    found += [
        f"a {kind} on {describe_path(path)}"
        for path, module in model.named_modules()
        for kind, table in hook_tables(module).items()
        if not all(is_weight_hook(hook) or is_idle(hook) for hook in table.values())
    ]
    if found:
        raise HookError(
            f"Python hooks cannot run in C++, and there is {', '.join(found)}. Remove them "
            "before the export, name their modules in where=, and register them in C++."
        )


def _check_hookable(selected: dict[str, nn.Module]) -> None:
    for path, module in selected.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise HookError(
                f"Cannot hook {describe_path(path)}: it is TorchScript. Export the original module."
            )


def _check_called(points: dict[str, str], called: set[str], where: Selector) -> None:
    """A glob or a class may take in modules that never run, but not a path, and not only those."""
    idle = [path for path, first in points.items() if first not in called]
    if called:
        idle = [path for path in idle if path in flatten(where)]
    if idle:
        raise HookError(
            f"No hook could fire on {', '.join(map(describe_path, idle))}: the model never calls "
            "it for this example. Select a module that is called, such as a container's items."
        )


def _warn_of_differences(name: str, program: Program) -> None:
    if dropped := program.eager.dropped_types:
        warnings.warn(
            f"{name} returns values of type {', '.join(sorted(dropped))}, and C++ receives only "
            "tensors. Return as a tensor whatever it needs.",
            stacklevel=3,
        )
    pairs = zip(program.sites, program.eager.layouts, strict=False)
    if paths := list(dict.fromkeys(site.path for site, eager in pairs if site.places != eager)):
        warnings.warn(
            f"{name} passes other values when it is exported, such as a mask in place of None. So "
            f"C++ hooks get more or fewer tensors than Python's on {', '.join(map(repr, paths))}. "
            "Check the number and shapes of the tensors in those hooks.",
            stacklevel=3,
        )


def _tapped_paths(programs: Programs) -> set[str]:
    each = (programs.main, programs.batch_of_one)
    return {site.path for one in each if isinstance(one, Program) for site in one.sites}
