"""Running one generated file twice, eagerly and traced, and finding the first difference."""

import contextlib
import contextvars
import copy
import io
import os
import random
import sys
import traceback
import types
import warnings
from typing import NamedTuple

import numpy as np
import torch
from fuzzing import grammar, props
from fuzzing.snapshots import generators, leftovers, snapshot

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


class Moment(NamedTuple):
    """What could be seen after tracing, or after one call."""

    name: str
    error: Exception | None
    seen: dict
    fell_back: bool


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
        failure = _difference(want, got._replace(error=None) if is_refusal else got)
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
        if got.seen[aspect] != wanted:
            detail = f"After {got.name}, {aspect}{_first_difference(wanted, got.seen[aspect])}"
            return Outcome(FAILED, f"{when} differs in {aspect}", detail)
    return None


def _first_difference(want, got):
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        key = next(key for key in want if want[key] != got[key])
        return f"[{key}]{_first_difference(want[key], got[key])}"
    is_sequence = isinstance(want, list | tuple) and type(got) is type(want)
    if is_sequence and len(want) == len(got):
        pairs = [pair for pair in zip(want, got, strict=True) if pair[0] != pair[1]]
        if isinstance(pairs[0][0], list | tuple | dict):
            return _first_difference(*pairs[0])
    return f":\n  eager:  {str(want)[:400]}\n  traced: {str(got)[:400]}"


def _isolated(code, trace):
    """The moments of one twin, which has globals, context variables and seeds of its own."""
    module = sys.modules[_NAME] = types.ModuleType(_NAME)
    module.__file__ = code.co_filename
    try:
        with torch.enable_grad(), contextlib.redirect_stdout(io.StringIO()):
            return contextvars.copy_context().run(_live, code, vars(module), trace)
    finally:
        del sys.modules[_NAME], props.TRACED[:], props.NODE_HOOKS[:]
        os.environ.pop(_VARIABLE, None)


def _live(code, namespace, trace):
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    exec(code, namespace)
    model = runner = namespace["Root"]()
    options = dict(namespace["OPTIONS"])
    options.pop("installed", None)
    has_examples = options.pop("examples", False)
    moments, earlier = [], None

    def observe(name, action, arguments):
        props.EVENTS.clear()
        result = error = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = action()
            except Exception as raised:
                error = raised
            shared = {}
            variables = {key: namespace[key] for key in grammar.GLOBALS if key in namespace}
            seen = {
                "result": snapshot(None if name == "tracing" else result, shared),
                "hook calls and other events": list(props.EVENTS),
                "arguments": snapshot(arguments, shared),
                "module state": snapshot(model, shared),
                "globals": snapshot(variables, shared),
                "the result of the call before": snapshot(earlier, shared),
                "random generators": generators(),
                "printed text": sys.stdout.getvalue(),
                "warnings": [str(each.message) for each in caught if each.category is props.Remark],
                "settings of the process": leftovers(),
            }
        fell_back = any(each.category is fxhooks.EagerFallbackWarning for each in caught)
        moments.append(Moment(name, error, seen, fell_back))
        return result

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
        if runner is None or isinstance(moments[-1].error, fxhooks.FxHooksError):
            break
        call = _call(runner, around, x, kwargs)
        earlier = observe(f"call {index + 1}", call, (x, kwargs))
    return moments


def _call(runner, around, x, kwargs):
    def call():
        with around:
            result = runner(x, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if isinstance(first, torch.Tensor) and first.requires_grad:
            first.sum().backward()
        return result

    return call
