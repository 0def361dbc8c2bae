"""Compiling programs into one file, with the manifest that detail/manifest.h reads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fxhooks.compat.compilers import compile_ahead_of_time, load_package, write_package
from fxhooks.deploy.programs import Program
from fxhooks.deploy.trials import Trial, no_run
from fxhooks.errors import TraceError
from fxhooks.objects.files import replacing
from fxhooks.validation.isolation import SavedState

FORMAT = 1
"""Raise it with any change that older headers would misread, and keep reading the old formats."""

_BATCH = -1  # stands for the batch dimension among an input's sizes in the manifest


def write(programs: list[Program], points: dict[str, str], path: Path) -> None:
    """Compile the programs into one file, which replaces ``path`` only if each passes its trials.

    ``points`` maps each hook point to the first path of its module.
    """
    by_name = dict(zip(("model", "batch_of_one"), programs, strict=False))
    files = {
        name: _compile(program, _manifest(program, points, programs[0].batch_of_one))
        for name, program in by_name.items()
    }
    with replacing(path, "model.pt2") as draft:
        write_package(str(draft), files)
        for name, program in by_name.items():
            for trial in program.trials:  # each loads it anew, since a run may change its buffers
                _try_out(load_package(str(draft), name), program, trial)


def _try_out(compiled: Any, program: Program, trial: Trial) -> None:
    """Raise unless the compiled program is within 1% of the model. Fusion changes the rounding."""
    with SavedState(trial.inputs):
        difference = trial.difference_of(compiled, program.sites, tolerance=1e-2)
    if difference:
        shapes = [list(tensor.shape) for tensor in trial.inputs]
        raise TraceError(
            f"The compiled model differs from the eager one by over 1%, first in {difference}, "
            f"on inputs of shapes {shapes}. No file was written. Either AOTInductor compiled "
            "it wrongly, or the model magnifies rounding errors: then export it in a higher "
            "precision, or return the values from before a step such as argmax."
        )


def _compile(program: Program, manifest: dict[str, str]) -> object:
    options = {
        "aot_inductor.metadata": manifest,
        "fallback_random": True,  # draw as eager does, from the same generator
        "emulate_precision_casts": True,  # in half precision, round after each step as eager does
    }
    module = program.exported.module(check_guards=False)
    # AOTInductor updates a buffer that the model changes, but makes a parameter an output.
    buffers = {parameter: parameter.detach() for parameter in module.parameters()}
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            delattr(owner, name)
            owner.register_buffer(name, buffers[parameter])
    inputs = [no_run(), *(tensor.clone() for tensor in program.trials[0].inputs)]
    with SavedState(inputs, module), torch.no_grad():
        return compile_ahead_of_time(module, inputs, options)


def _manifest(program: Program, points: dict[str, str], batch_of_one: str) -> dict[str, str]:
    index = {path: position for position, path in enumerate(points)}
    eager = program.trials[0]
    inputs = zip(eager.inputs, program.batch_dims, eager.changed_inputs, strict=True)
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
        "state": [{"name": f"model.{name}"} for name in eager.changed_state],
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
