"""Turning a model into graphs that are checked against it, before anything is compiled."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fxhooks.deploy.taps import TapSite, with_taps
from fxhooks.deploy.trials import TracedShapes, Trial, no_run
from fxhooks.errors import TraceError
from fxhooks.objects.nesting import Args, tensors_in
from fxhooks.validation.isolation import SavedState

BatchDims = tuple[int | None, ...]  # for each input tensor its batch dimension, or ``None``
_MOST_GUESSES = 16


@dataclass
class Program:
    """An exported graph, with what the C++ side must know of it.

    Attributes:
        trials: What the model does at each batch size on which the program must be checked. The
            first has the inputs that the graph was exported with.
        batch_of_one: ``"same"`` if this program serves it, ``"separate"`` if another does, and
            ``"refused"`` if the model raises.
    """

    exported: ExportedProgram
    sites: list[TapSite]
    batch_dims: BatchDims
    trials: list[Trial]
    batch_of_one: str = "same"


class Exporter:
    """Exports ``model`` with taps on ``points``, which names each module once.

    It guesses which dimension is the batch, and takes the first guess for which the exported graph
    does what the model does. If there is none, it exports for the example's shapes alone. Every
    ``Program`` that it returns has been compared with the model on all of its ``trials``.

    Attributes:
        example: The model's run on the example. Its errors reach the user as they are.
    """

    def __init__(self, model: nn.Module, args: Args, points: dict[str, nn.Module]) -> None:
        self._model, self._args, self._points = model, args, points
        self._name = type(model).__name__
        self.example = Trial(list(map(_dense_copy, tensors_in(args)))).run_model(
            model, args, points
        )

    def export(self) -> list[Program]:
        """One program for all batch sizes, and another if the model treats a batch of one apart."""
        failures = []
        for dims, size in _guess_batch_dims(self.example.inputs):
            # Export with two samples, as torch.export takes a size of 1 for a constant. It refuses
            # a model that branches on a size above 1, so these sizes stand for all.
            sizes = sorted({2, 3, max(size, 2)})
            try:
                main = self._export([self._try(dims, each) for each in sizes], dims)
            except Exception as error:  # a wrong guess can fail anywhere in the user's code
                failures.append(error)
            else:
                return [main, *self._export_batch_of_one(main)]
        main = self._export([self.example])
        if failures:
            warnings.warn(
                f"{self._name} is exported for the shapes of the example alone, and C++ will "
                "refuse others. To run any batch size, make forward treat all sizes alike. "
                f"With another size it gave: {_summarize(failures[0])}",
                stacklevel=3,
            )
        return [main]

    def _export_batch_of_one(self, main: Program) -> list[Program]:
        """A second program, if ``main`` is wrong on a batch of one. Sets ``main.batch_of_one``.

        torch.export assumes without a check that a dynamic size is not 1.
        """
        try:
            trial = self._try(main.batch_dims, 1)
        except Exception:
            main.batch_of_one = "refused"
            return []
        try:
            self._check(main, trial)
        except TraceError:
            main.batch_of_one = "separate"
            return [self._export([trial])]
        main.trials.append(trial)
        return []

    def _try(self, dims: BatchDims, size: int) -> Trial:
        """Run the model on ``size`` samples: the example's, repeated so that they stay valid."""
        inputs = list(self.example.inputs)
        for index, (tensor, dim) in enumerate(zip(inputs, dims, strict=True)):
            if dim is not None:
                samples = torch.arange(size, device=tensor.device) % tensor.size(dim)
                inputs[index] = tensor.index_select(dim, samples)
        return Trial(inputs, size).run_model(self._model, self._args, self._points)

    def _export(self, trials: list[Trial], dims: BatchDims = ()) -> Program:
        inputs, batch, sites = trials[0].inputs, Dim("batch", min=1), list[TapSite]()
        dims = dims or (None,) * len(inputs)
        shapes = tuple(None if dim is None else {dim: batch} for dim in dims)
        try:
            with SavedState(self._model), torch.no_grad(), warnings.catch_warnings():
                # Pruning and RNNs do this harmlessly, and the check below finds real state.
                warnings.filterwarnings("ignore", "The tensor attributes? .* during export")
                exported = torch.export.export(
                    with_taps(self._model, self._args, self._points, sites),
                    (no_run(), *map(_dense_copy, inputs)),
                    dynamic_shapes=(None, shapes) if inputs else None,
                    strict=False,
                )
        except Exception as error:
            raise TraceError(
                f"torch.export cannot record {self._name}: {_summarize(error)} Rewrite the code "
                "that the error above points to; a branch on tensor values needs torch.cond."
            ) from error
        program = Program(exported, sites, dims, trials)
        for trial in trials:
            self._check(program, trial)
        return program

    def _check(self, program: Program, trial: Trial) -> None:
        try:
            with SavedState(module := program.exported.module(check_guards=False)):
                run = TracedShapes(module, trial.batch).run
                difference = trial.difference_of(run, program.sites, tolerance=1e-4)
        except Exception as error:
            raise TraceError(f"The exported {self._name} fails: {_summarize(error)}") from error
        if difference:
            raise TraceError(
                f"The exported {self._name} differs from the model, first in {difference}. The "
                "usual cause is forward changing Python state or drawing Python's or NumPy's "
                "random numbers. Keep state in a buffer, and draw with torch."
            )


def _guess_batch_dims(tensors: Sequence[Tensor]) -> Iterator[tuple[BatchDims, int]]:
    """Ways in which the inputs may hold a batch, likeliest first, each with the batch's size.

    The batch is the first dimension of the first tensor, or failing that its second, as in a
    sequence-first RNN. Another tensor may have it in either place, or be shared by all samples.
    """
    first = next((index for index, tensor in enumerate(tensors) if tensor.ndim), None)
    if first is None:
        return
    for lead, size in enumerate(tensors[first].shape[:2]):
        options: list[list[int | None]] = [
            [*(dim for dim in (lead, 1 - lead) if each.shape[dim : dim + 1] == (size,)), None]
            for each in tensors
        ]
        options[first] = [lead] if size else []
        for dims in itertools.islice(itertools.product(*options), _MOST_GUESSES):
            yield dims, size


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _summarize(error: BaseException) -> str:
    if isinstance(error, TraceError) and error.__cause__:
        error = error.__cause__
    lines = str(error).splitlines()
    return " ".join(line.strip() for line in lines[:2]).strip().rstrip(".") + "."
