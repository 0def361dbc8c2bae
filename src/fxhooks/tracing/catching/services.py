"""Objects whose every use becomes a node.

Such a *service* is a logger, a stream, an event, or something that the root uses and the tracer
does not understand (``Plan.opaque``). The model's code finds a view in its place. Other threads
find that view too, and for them it acts as the object itself.
"""

import logging
from functools import partial
from typing import Any

import torch

from fxhooks.assumptions.facts import ORIGINAL
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.tracing.catching.regions import Regions
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples import evaluation
from fxhooks.tracing.values.proxies import Value

SERVICES = (logging.Logger, torch.Stream, torch.Event)
_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__setitem__")
_FUNCTIONS = {"__setattr__": setattr, "__next__": next, "__len__": len, "__bool__": bool}


def service_view(service: Any, regions: Regions) -> object:
    """The object that the model's code finds in place of ``service``, and that records each use.

    It keeps its state in closures: through an attribute, the watcher would walk into the tracer.
    """
    session, recorder = regions.session, regions.recorder
    is_logger = isinstance(service, logging.Logger)
    since, _ = session.plan.opaque.get(id(service), (0, None))  # before that, it made no nodes

    def use(op: str, target: Any, /, *args: object, **kwargs: object) -> object:
        phase, args = session.current_phase(), (service, *args)
        logs = is_logger and op == "call_method" and not target.startswith(("is", "get", "has"))
        if phase is Phase.TRACING and session.serial >= since:
            result = session.run(Phase.PAUSED, record, op, target, args, kwargs, logs)
            return bool(result) if target is bool else result
        if phase is Phase.EVALUATING and logs:
            return None
        function, args = evaluation.callee_of(op, target, args)
        if phase is Phase.EVALUATING:
            session.report_call(function)
        return function(*args, **kwargs)

    def record(op: str, target: Any, args: Args, kwargs: Kwargs, logs: bool) -> object:
        if id(service) not in session.watcher.sources:
            session.watcher.note_source(service, None)
        if target == "__enter__":
            return regions.open_unknown(service, service)
        if target == "__exit__":
            return regions.close_unknown(type(service).__exit__, *args)
        runs = not logs
        result = recorder.record(op, target, args, kwargs, unseen=runs, run=runs, is_named=False)
        if isinstance(result, Value):
            result.fx_known.from_data = result.fx_known.stateful = not is_logger
        return result

    def attribute(name: str) -> object:
        if session.current_phase() is Phase.PAUSED or name.startswith("__") or name == ORIGINAL:
            return service if name == ORIGINAL else getattr(service, name)
        if not hasattr(type(service), name) and not use("call_function", hasattr, name):
            raise AttributeError(name)
        if callable(session.quietly(getattr, service, name, None)):
            return lambda *args, **kwargs: use("call_method", name, *args, **kwargs)
        return use("call_function", getattr, name)

    members: dict[str, Any] = {name: partial(use, "call_method", name) for name in _METHODS}
    members |= {name: partial(use, "call_function", each) for name, each in _FUNCTIONS.items()}
    members["__getattribute__"] = attribute
    return type("View", (), {name: staticmethod(each) for name, each in members.items()})()
