"""Turning a model into graphs that are checked against it, before anything is compiled."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from fxhooks.deploy.batch_dims import BatchDims, batch_size, guess_batch_dims, resized
from fxhooks.deploy.taps import TappedModel, TapSite
from fxhooks.deploy.trials import Trial, no_run, try_graph, try_model
from fxhooks.errors import TraceError
from fxhooks.objects.nesting import Args, tensors_in
from fxhooks.validation.isolation import on_copied_tensors


@dataclass(frozen=True)
class Program:
    """An exported graph, with what the C++ side must know of it."""

    exported: ExportedProgram
    sites: list[TapSite]
    inputs: list[torch.Tensor]
    batch_dims: BatchDims
    trials: list[Trial]
    """What the model does at each batch size on which the program must be checked."""

    @property
    def eager(self) -> Trial:
        return self.trials[0]


@dataclass(frozen=True)
class Programs:
    """One program for every batch size, and one more if the model treats a batch of one apart."""

    main: Program
    batch_of_one: Program | Literal["same", "refused"]


class Exporter:
    """Exports ``model`` with taps on ``points``, which names each module once.

    It guesses which dimension is the batch, and takes the first guess for which the exported graph
    does what the model does. If there is none, it exports for the example's shapes alone. Every
    ``Program`` that it returns has been compared with the model on all of its ``trials``.
    """

    def __init__(self, model: nn.Module, args: Args, points: dict[str, nn.Module]) -> None:
        self._model, self._args, self._points = model, args, points
        self._name = type(model).__name__
        self._example = [_dense_copy(tensor) for tensor in tensors_in(args)]

    def called_points(self) -> set[str]:
        """Run the model on the example, so that its own errors reach the user as they are."""
        return self._try(self._example).called

    def export(self) -> Programs:
        failures = []
        for dims in guess_batch_dims(self._example):
            try:  # Two samples, as torch.export takes a size of 1 for a constant.
                trials = [self._try(resized(self._example, dims, n)) for n in self._sizes(dims)]
                main = self._export(resized(self._example, dims, 2), dims, trials)
            except Exception as error:  # A wrong guess can fail anywhere in the user's code.
                failures.append(error)
            else:
                return Programs(main, self._export_batch_of_one(main))
        main = self._export_fixed(self._example)
        if failures:
            warnings.warn(
                f"{self._name} is exported for the shapes of the example alone, and C++ will "
                "refuse others. To run any batch size, make forward treat all sizes alike. "
                f"With another size it gave: {_summarize(failures[0])}",
                stacklevel=3,
            )
        return Programs(main, "same")

    def _sizes(self, dims: BatchDims) -> list[int]:
        """A size that was not traced, the one that was, and the example's own.

        torch.export refuses a model that branches on a size above 1, so these stand for all.
        """
        own = batch_size(self._example, dims)
        return [3, 2, own] if own > 3 else [3, 2]

    def _export_batch_of_one(self, main: Program) -> Program | Literal["same", "refused"]:
        """torch.export assumes without a check that a dynamic size is not 1."""
        inputs = resized(self._example, main.batch_dims, 1)
        try:
            expected = self._try(inputs)
        except Exception:
            return "refused"
        try:
            self._check(main, expected)
        except TraceError:
            return self._export_fixed(inputs)
        main.trials.append(expected)
        return "same"

    def _export_fixed(self, inputs: list[torch.Tensor]) -> Program:
        return self._export(inputs, (None,) * len(inputs), [self._try(inputs)])

    def _export(self, inputs: list[torch.Tensor], dims: BatchDims, trials: list[Trial]) -> Program:
        sites: list[TapSite] = []

        def report(found: list[TapSite]) -> None:
            sites[:] = found

        batch = Dim("batch", min=1)
        shapes = tuple(None if dim is None else {dim: batch} for dim in dims)
        try:
            with on_copied_tensors(self._model), warnings.catch_warnings():
                # Pruning and RNNs do this harmlessly, and the check below finds real state.
                warnings.filterwarnings(
                    "ignore", "The tensor attributes? .* assigned during export"
                )
                exported = torch.export.export(
                    TappedModel(self._model, self._args, self._points, report),
                    (no_run(), *map(_dense_copy, inputs)),
                    dynamic_shapes=(None, shapes) if inputs else None,
                    strict=False,
                )
        except Exception as error:
            raise TraceError(
                f"torch.export cannot record {self._name}: {_summarize(error)} Rewrite the code "
                "that the error above points to; a branch on tensor values needs torch.cond."
            ) from error
        program = Program(exported, sites, inputs, dims, trials)
        for expected in trials:
            self._check(program, expected)
        return program

    def _try(self, inputs: Sequence[torch.Tensor]) -> Trial:
        return try_model(self._model, self._args, self._points, inputs)

    def _check(self, program: Program, expected: Trial) -> None:
        try:
            size = batch_size(expected.inputs, program.batch_dims)
            actual = try_graph(program.exported, program.sites, expected.inputs, size)
        except Exception as error:
            raise TraceError(f"The exported {self._name} fails: {_summarize(error)}") from error
        if difference := expected.first_difference(actual):
            raise TraceError(
                f"The exported {self._name} differs from the model, first in {difference}. The "
                "usual cause is forward changing Python state or drawing Python's or NumPy's "
                "random numbers. Keep state in a buffer, and draw with torch."
            )


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _summarize(error: BaseException) -> str:
    if isinstance(error, TraceError) and error.__cause__:
        error = error.__cause__
    lines = str(error).splitlines()
    return " ".join(line.strip() for line in lines[:2]).strip().rstrip(".") + "."
