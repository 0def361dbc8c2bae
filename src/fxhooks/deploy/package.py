"""Compiling programs into one file, with the manifest that detail/manifest.h reads."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from fxhooks.compat.compilers import compile_ahead_of_time, load_package, write_package
from fxhooks.deploy.programs import Program, Programs
from fxhooks.deploy.trials import no_run, try_program
from fxhooks.errors import TraceError
from fxhooks.validation.isolation import preserved

FORMAT = 1
"""Raise it with any change that older headers would misread, and keep reading the old formats."""

_BATCH = -1


def write(programs: Programs, points: dict[str, str], path: Path) -> None:
    """``points`` maps each hook point to the first path of its module."""
    by_name = {"model": programs.main}
    if isinstance(programs.batch_of_one, Program):
        by_name["batch_of_one"], batch_of_one = programs.batch_of_one, "separate"
    else:
        batch_of_one = programs.batch_of_one
    files = {
        name: _compile(program, _manifest(program, points, batch_of_one))
        for name, program in by_name.items()
    }
    # A failure must not leave half a file, or destroy an earlier export.
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = os.path.join(directory, "model.pt2")
        write_package(draft, files)
        for name, program in by_name.items():
            _try_out(program, draft, name)
        os.replace(draft, path)


def _try_out(program: Program, path: str, name: str) -> None:
    """Raise unless the compiled program does what the model does. Fused kernels round otherwise."""
    for expected in program.trials:
        compiled = load_package(path, name)  # anew, since a run may change its buffers
        with preserved(program.inputs), torch.no_grad():
            seen = try_program(compiled, program.sites, expected.inputs)
        if difference := expected.first_difference(seen, tolerance=1e-2):
            shapes = [list(tensor.shape) for tensor in expected.inputs]
            raise TraceError(
                f"The compiled model differs from the eager one by over 1%, first in {difference}, "
                f"on inputs of shapes {shapes}. No file was written. Either AOTInductor compiled "
                "it wrongly, or the model magnifies rounding errors: then export it in a higher "
                "precision, or return the values from before a step such as argmax."
            )


def _compile(program: Program, manifest: dict[str, str]) -> object:
    options = {
        "aot_inductor.metadata": manifest,
        "fallback_random": True,  # Draw as eager does, from the same generator.
        "emulate_precision_casts": True,  # In half precision, round after each step as eager does.
    }
    inputs = [no_run(), *(tensor.clone() for tensor in program.inputs)]
    with preserved(program.inputs), torch.no_grad():
        module = program.exported.module(check_guards=False)
        _turn_parameters_into_buffers(module)
        return compile_ahead_of_time(module, inputs, options)


def _turn_parameters_into_buffers(module: torch.nn.Module) -> None:
    """AOTInductor updates a buffer that the model changes, but makes a parameter an output."""
    buffers = {parameter: parameter.detach() for parameter in module.parameters()}
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            delattr(owner, name)
            owner.register_buffer(name, buffers[parameter])


def _manifest(program: Program, points: dict[str, str], batch_of_one: str) -> dict[str, str]:
    index = {path: position for position, path in enumerate(points)}
    inputs = zip(program.inputs, program.batch_dims, program.eager.changed_inputs, strict=True)
    records: dict[str, list[dict[str, object]]] = {
        "input": [
            {
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "device": tensor.device,
                "changed_in_place": int(changed),
                "sizes": _numbers(_BATCH if i == dim else n for i, n in enumerate(tensor.shape)),
            }
            for tensor, dim, changed in inputs
        ],
        "point": [{"path": path, "module": index[first]} for path, first in points.items()],
        "state": [{"name": f"model.{name}"} for name in program.eager.changed_state],
        "site": [
            {
                "module": index[site.path],
                "is_output": int(site.is_output),
                "shared": _numbers(site.shared),
            }
            for site in program.sites
        ],
    }
    entries: dict[str, object] = {"format": FORMAT, "batch_of_one": batch_of_one}
    for kind, items in records.items():
        entries[f"{kind}s"] = len(items)
        for position, item in enumerate(items):
            entries |= {f"{kind}.{position}.{name}": value for name, value in item.items()}
    return {f"fxhooks.{key}": str(value) for key, value in entries.items()}


def _numbers(values: Iterable[int]) -> str:
    return " ".join(str(int(value)) for value in values)
