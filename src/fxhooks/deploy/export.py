"""Writing a model to a file that a C++ program can load and hook."""

import copy
import os
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from fxhooks.compat import nn_internals
from fxhooks.deploy import package
from fxhooks.deploy.programs import Exporter, Program
from fxhooks.errors import HookError, describe_path
from fxhooks.hooks.hook_list import list_hooks
from fxhooks.hooks.hook_points import HookPoints
from fxhooks.objects.files import destination
from fxhooks.objects.selection import Selector, flatten, select
from fxhooks.recording.manager import is_idle
from fxhooks.tables import first_and_more
from fxhooks.validation.isolation import SavedState, checked_inputs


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
    (args, _), path = checked_inputs(args, None, model=model), destination(path)
    _refuse_python_hooks(model)
    selected = select(model, where)
    for name, module in selected.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise HookError(
                f"Cannot hook {describe_path(name)}: it is TorchScript. Export the original module."
            )
    # A module with two names is tapped once, under the first.
    first_path = {module: name for name, module in reversed(selected.items())}
    points = {name: first_path[module] for name, module in selected.items()}
    with torch.inference_mode(False), SavedState(model):
        _replace_inference_tensors(model)
        exporter = Exporter(model, args, {name: selected[name] for name in points.values()})
        _refuse_idle_points(points, {name for name, _ in exporter.example.layouts}, where)
        programs = exporter.export()
        for difference in _differences_in_cpp(programs[0]):
            warnings.warn(f"{type(model).__name__} {difference}", stacklevel=2)
        tapped = {site.path for program in programs for site in program.sites}
        package.write(programs, {name: to for name, to in points.items() if to in tapped}, path)


def _replace_inference_tensors(model: nn.Module) -> None:
    """Replace weights made in inference mode, which torch.export refuses, with ordinary copies."""
    copies: dict[int, object] = {}
    for module in model.modules():
        members = (getattr(module, name) for name in nn_internals.MEMBER_TABLES)
        for table in (vars(module), *members):
            for name, value in table.items():
                if isinstance(value, torch.Tensor) and value.is_inference():
                    table[name] = copy.deepcopy(value, copies)


def _refuse_python_hooks(model: nn.Module) -> None:
    tables = nn_internals.global_hook_tables()
    found = [f"a global {kind}" for kind in tables if tables[kind]]
    for hook in list_hooks(model):
        is_harmless = is_idle(hook.function) or isinstance(hook.function, HookPoints)
        if not (is_harmless or nn_internals.is_weight_hook(hook.function)):
            place = repr(hook.name) if "node" in hook.kind else describe_path(hook.name)
            found.append(f"a {hook.kind} on {place}")
    if found:
        raise HookError(
            f"Python hooks cannot run in C++, and there is {', '.join(found)}. Remove them "
            "before the export, name their modules in where=, and register them in C++."
        )


def _refuse_idle_points(points: dict[str, str], called: set[str], where: Selector) -> None:
    """Raise if ``where`` names by path a module that never runs, or selects only such modules."""
    idle = [path for path, first in points.items() if first not in called]
    if idle := [path for path in idle if not called or path in flatten(where)]:
        raise HookError(
            f"No hook could fire on {', '.join(map(describe_path, idle))}: the model never calls "
            "it for this example. Select a module that is called, such as a container's items."
        )


def _differences_in_cpp(program: Program) -> Iterator[str]:
    """How the program will differ in C++ from Python, each as a sentence with no subject."""
    eager = program.trials[0]
    if eager.dropped_types:
        yield (
            f"returns values of type {', '.join(sorted(eager.dropped_types))}, and C++ receives "
            "only tensors. Return as a tensor whatever it needs."
        )
    if eager.frozen:
        yield (
            f"changes {first_and_more(eager.frozen)} in each call, and C++ will keep repeating the "
            "first. If a later call depends on that, keep it in a buffer, or draw with torch."
        )
    pairs = zip(program.sites, eager.layouts, strict=False)
    if paths := dict.fromkeys(site.path for site, (_, places) in pairs if site.places != places):
        yield (
            "passes other values when it is exported, such as a mask in place of None. So "
            f"C++ hooks get more or fewer tensors than Python's on {', '.join(map(repr, paths))}. "
            "Check the number and shapes of the tensors in those hooks."
        )
