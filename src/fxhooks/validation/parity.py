"""Proof that a traced module does what its model does."""

import numbers
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import nn

from fxhooks.eager.hook import Hook
from fxhooks.errors import ParityError
from fxhooks.hooks.hook_list import node_hooks_of
from fxhooks.ir import unseen
from fxhooks.objects.state import collector_paused
from fxhooks.runtime.module import TracedModule
from fxhooks.validation.isolation import checked_inputs
from fxhooks.validation.report import Mismatch, Report, report_on
from fxhooks.validation.runs import Pair, Run, unwatchable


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
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not isinstance(value, numbers.Real | None):
            raise TypeError(f"{name} must be None or a number, not a {type(value).__name__}.")
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be None or at least 0, not {value!r}.")
    tolerance = rtol, atol
    pair = Pair(model, traced, checked_inputs(args, kwargs, model=model, traced=traced))
    pair.lent = list(_hooks_to_lend(model, traced))
    pair.backward = pair.input_gradients = backward
    eager = Run(pair, model, None)
    if backward and eager.error is not None:
        # Some models take no input that needs a gradient, as when they set that flag themselves.
        pair.input_gradients = False
        retried = Run(pair, model, None)
        eager, pair.input_gradients = (eager, True) if retried.error else (retried, False)
    # Hooks can send a call down another path, in the model's code or in the choice of a graph.
    # The plain run comes first, so that a graph that is traced for it is the one that users get.
    plain = report_on(eager, Run(pair, traced, None), tolerance)
    unwatched = unwatchable(model) | unwatchable(traced)
    watched = set(pair.paths[model].values()) - unwatched.keys()
    # A block that `strip` has dissolved gets no hook either, but its hooks count as lost.
    lost = () if isinstance(traced, TracedModule) else getattr(traced, "out_of_reach", ())
    report = report_on(Run(pair, model, {*watched, *lost}), Run(pair, traced, watched), tolerance)
    known = {each.detail for each in report.mismatches}
    report.mismatches.extend(
        Mismatch(each.path, each.kind, f"without validate's hooks, {each.detail}")
        for each in plain.mismatches
        if each.detail not in known
    )
    if backward and not pair.input_gradients:
        why = "the model raises if its inputs need gradients, so theirs are left out"
        report.notes.append(Mismatch("", "not compared", why))
    notes = (Mismatch(path, "not compared", why) for path, why in unwatched.items())
    report.notes.extend(note for note in notes if note.path not in lost)
    return report


def _hooks_to_lend(model: nn.Module, traced: nn.Module) -> Iterator[Hook]:
    """The node hooks of a traced module that its model lacks, and whose values its code has.

    A hook that was on the model when it was traced, or that the user has put on both, is left out.
    So is one on an input, on an item of a tuple, or on a node under the name that FX gave it.
    """
    own = Counter((hook.site.name, hook.before) for hook, _ in node_hooks_of(model))
    for hook, _ in node_hooks_of(traced) if isinstance(traced, TracedModule) else ():
        site = hook.site
        own[site.name, hook.before] -= 1
        is_operation = site.address and site.address.module == site.name.rpartition(".")[0]
        is_in_code = is_operation or site.module or site.inner or site.is_bare
        is_missing = own[site.name, hook.before] < 0 and not hook.optional
        if is_missing and is_in_code and unseen.possible_sites(model, site.name):
            yield hook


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
