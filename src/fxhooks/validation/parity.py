"""Proof that a traced module does what its model does."""

from collections.abc import Mapping

from torch import nn

from fxhooks.errors import ParityError
from fxhooks.objects.state import collector_paused
from fxhooks.validation.differences import Tolerance
from fxhooks.validation.inputs import as_inputs
from fxhooks.validation.isolation import require_runnable
from fxhooks.validation.mismatches import report_on
from fxhooks.validation.report import Mismatch, Report
from fxhooks.validation.runs import Runner
from fxhooks.validation.user_hooks import node_hooks_to_lend, unwatchable


@collector_paused()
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
    """Run ``model`` and ``traced`` from the same state, and report how they differ.

    Each side runs twice. The first run is the call that you would make, and its result and the
    state that it leaves are compared. The second has a hook on every module, and also shows which
    hooks fire, in what order and on what values. Your own hooks fire in both, and the node hooks
    of ``traced`` also on the model. Both modules, the inputs and the random generators are left as
    they were found.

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
    tolerance = Tolerance(rtol, atol)
    runner = Runner(model, traced, as_inputs(args, kwargs), node_hooks_to_lend(model, traced))
    input_gradients = backward
    eager_run = runner.run(model, None, backward, input_gradients)
    if backward and eager_run.error is not None:
        # Some models take no input that needs a gradient, as when they set that flag themselves.
        without = runner.run(model, None, backward, input_gradients=False)
        if without.error is None:
            eager_run, input_gradients = without, False
    # Hooks can send a call down another path, in the model's code or in the choice of a graph.
    # The plain run comes first, so that a graph that is traced for it is the one that users get.
    plain = report_on(eager_run, runner.run(traced, None, backward, input_gradients), tolerance)
    unwatched = unwatchable(model) | unwatchable(traced)
    eager_run = runner.run(model, unwatched, backward, input_gradients)
    traced_run = runner.run(traced, unwatched, backward, input_gradients)
    report = report_on(eager_run, traced_run, tolerance)
    known = {each.detail for each in report.mismatches}
    report.mismatches.extend(
        Mismatch(each.path, each.kind, f"without validate's hooks, {each.detail}")
        for each in plain.mismatches
        if each.detail not in known
    )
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
