"""Proof that a traced module does what its model does."""

from collections.abc import Mapping
from functools import partial

from torch import nn

from fxhooks.errors import ParityError
from fxhooks.nesting import as_arguments
from fxhooks.validation.differences import Tolerance
from fxhooks.validation.isolation import require_runnable
from fxhooks.validation.mismatches import report_on
from fxhooks.validation.report import Mismatch, Report
from fxhooks.validation.runs import record_run
from fxhooks.validation.snapshots import Camera
from fxhooks.validation.user_hooks import unwatchable


def validate(
    model: nn.Module,
    traced: nn.Module,
    args: object,
    kwargs: Mapping[str, object] | None = None,
    *,
    backward: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run ``model`` and ``traced`` once each from the same state, and report how they differ.

    It compares which hooks fire and in what order, each module's inputs and outputs, and the
    state that a run leaves. Your own hooks run once on each side. Both modules, the inputs and
    the random generators are left as they were found.

    Args:
        model: The eager model.
        traced: A module made from it by any tracer or pass. It may share all, part or none of
            the model's state.
        args: A tuple of positional arguments, or one tensor.
        kwargs: Keyword arguments.
        backward: Also backpropagate, and compare backward hooks and the gradients of each
            module's output, each parameter and each floating-point input.
        rtol: Relative tolerance; by default that of ``torch.testing.assert_close``.
        atol: Absolute tolerance, likewise.

    Returns:
        A report with ``.ok``, ``.mismatches`` and ``.notes``, which is false unless it is ok.
        An exception on either side is a mismatch.
    """
    require_runnable(model, "model")
    require_runnable(traced, "traced")
    inputs = as_arguments(args), dict(kwargs or {})
    tolerance = Tolerance(rtol, atol)
    camera = Camera()
    unwatched = unwatchable(model) | unwatchable(traced)
    run = partial(record_run, model, backward=backward, unwatched=unwatched, camera=camera)
    input_gradients = backward
    eager_run = run(model, *inputs, input_gradients=input_gradients)
    if backward and eager_run.error is not None:
        # Some models take no input that needs a gradient, as when they set that flag themselves.
        without = run(model, *inputs, input_gradients=False)
        if without.error is None:
            eager_run, input_gradients = without, False
    report = report_on(eager_run, run(traced, *inputs, input_gradients=input_gradients), tolerance)
    if backward and not input_gradients:
        why = "the model raises if its inputs need gradients, so theirs are left out"
        report.notes.append(Mismatch("", "not compared", why))
    report.notes.extend(Mismatch(path, "not compared", why) for path, why in unwatched.items())
    return report


def assert_parity(
    model: nn.Module,
    traced: nn.Module,
    args: object,
    kwargs: Mapping[str, object] | None = None,
    *,
    backward: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """As ``validate``, but a report that is not ok is raised.

    Raises:
        ParityError: With the table as its message, and the report as its ``report`` attribute.
    """
    report = validate(model, traced, args, kwargs, backward=backward, rtol=rtol, atol=atol)
    if not report.ok:
        error = ParityError(str(report))
        error.report = report
        raise error
    return report
