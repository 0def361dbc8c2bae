"""Running one generated file twice, eagerly and traced, and finding the first difference."""

import contextvars
import copy
import dataclasses
import functools
import os
import sys
import traceback
import types
import warnings
from typing import NamedTuple

import torch
from fuzzing import grammar, props
from harness import Witness, first_difference, seed, with_backward

import fxhooks
from fxhooks.errors import UnknownNameError

SAME = "the same as eager"
FELL_BACK = "the same as eager, with an EagerFallbackWarning"
REFUSED_TRACE = "refused while tracing"
REFUSED_CALL = "refused in a call"
BOTH_RAISE = "refused where eager raises too"
INVALID = "not a valid example"
FAILED = "FAILED"

_NAME = "fuzzed_model"
_VARIABLE = "FXHOOKS_FUZZ"


class Outcome(NamedTuple):
    verdict: str
    symptom: str = ""  # the same for failures that look alike
    detail: str = ""


def compare(source, trace=fxhooks.symbolic_trace):
    """The outcome of tracing and calling the model in ``source``, beside its eager twin."""
    # Where a model's file lies must not matter.
    folder = "/site-packages" if "installed=True" in source else "/project"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        code = compile(source, f"{folder}/{_NAME}.py", "exec")
    try:
        eager = _isolated(code, None)
    except (AttributeError, NameError, UnknownNameError) as error:  # a step's subject is gone
        return Outcome(INVALID, detail=str(error))
    try:
        traced = _isolated(code, trace)
    except UnknownNameError as error:  # a graph shows at once that no call computes the value
        return Outcome(REFUSED_CALL, detail=str(error))
    except Exception as error:
        symptom = f"the model can no longer be changed or inspected ({type(error).__name__})"
        return Outcome(FAILED, symptom, traceback.format_exc())
    for index, (want, got) in enumerate(zip(eager, traced, strict=False)):
        is_refusal = isinstance(got.error, fxhooks.FxHooksError)
        if is_refusal and index:
            return Outcome(BOTH_RAISE if want.error else REFUSED_CALL, detail=str(got.error))
        failure = _difference(want, dataclasses.replace(got, error=None) if is_refusal else got)
        if failure:
            return failure
        if is_refusal:
            return Outcome(BOTH_RAISE if eager[1].error else REFUSED_TRACE, detail=str(got.error))
    return Outcome(FELL_BACK if any(each.fell_back for each in traced) else SAME)


def _difference(want, got):
    when = got.name.split()[0]
    if type(got.error) is not type(want.error):
        names = [type(each.error).__name__ if each.error else "nothing" for each in (got, want)]
        trace = traceback.format_exception(got.error or want.error, limit=-3, chain=False)
        symptom = "{} raises {} where eager raises {}".format(when, *names)
        return Outcome(FAILED, symptom, f"In {got.name}:\n{''.join(trace)}")
    for aspect, wanted in want.seen.items():
        if difference := first_difference(wanted, got.seen[aspect], exact=True):
            detail = f"After {got.name}, {aspect}{difference}"
            return Outcome(FAILED, f"{when} differs in {aspect}", detail)
    return None


def _isolated(code, trace):
    """The moments of one twin, which has globals, context variables and seeds of its own."""
    module = sys.modules[_NAME] = types.ModuleType(_NAME)
    module.__file__ = code.co_filename
    try:
        with torch.enable_grad():
            return contextvars.copy_context().run(_live, code, vars(module), trace)
    finally:
        del sys.modules[_NAME], props.TRACED[:], props.NODE_HOOKS[:]
        os.environ.pop(_VARIABLE, None)


def _live(code, namespace, trace):
    seed()
    exec(code, namespace)
    model = runner = namespace["Root"]()
    options = dict(namespace["OPTIONS"])
    options.pop("installed", None)
    has_examples = options.pop("examples", False)

    def variables(_):
        return {key: namespace[key] for key in grammar.GLOBALS if key in namespace}

    witness = Witness(model, variables, props.EVENTS)
    observe = functools.partial(witness.observe, catching=Exception)
    for index, step in enumerate(namespace["STEPS"]):
        around, x, kwargs = step(model)
        if index == 0:
            examples = copy.deepcopy((x, kwargs))
            if has_examples:
                options.update(example_args=examples[:1], example_kwargs=examples[1])
            runner = observe(
                "tracing", lambda: trace(model, **options) if trace else model, examples
            )
            props.TRACED[:] = [runner] if isinstance(runner, torch.nn.Module) else []
        if runner is None or isinstance(witness.moments[-1].error, fxhooks.FxHooksError):
            break
        call = _call(runner, around, x, kwargs)
        observe(f"call {index + 1}", call, (x, kwargs))
    return witness.moments


def _call(runner, around, x, kwargs):
    def call():
        with around:
            result = runner(x, **kwargs)
        with_backward(result[0] if isinstance(result, tuple) else result)
        return result

    return call
