"""Values as plain data that ``==`` can compare, without running any code of fxhooks."""

import collections
import contextvars
import io
import itertools
import operator
import queue
import random
import sys
import threading
import types
from collections.abc import Iterator

import numpy as np
import torch
from torch import fx, nn

_ATOMS = (type(None), bool, int, float, str, bytearray, torch.dtype, np.generic, itertools.count)
_MODULE_STATE = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_NODE_HOOK_STATE = ("forward", "_replicate_for_data_parallel")  # of an eager model


def settings():
    """What is switched on in this thread."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.backends.cuda.flash_sdp_enabled(),
    )


def generators():
    _, keys, position, *_ = np.random.get_state()
    return {
        "torch": hash(torch.get_rng_state().numpy().tobytes()),
        "python": hash(random.getstate()),
        "numpy": hash((keys.tobytes(), position)),
    }


def leftovers():
    """What a trace must not leave behind in the process."""
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return settings(), modes, sys.getprofile(), "__getattribute__" in vars(nn.Module)


def snapshot(value, seen=None):
    """The contents of a value. Memory and containers are numbered, to show what is shared.

    Args:
        seen: the numbers given so far, to show what is shared with an earlier value too.
    """
    seen = {} if seen is None else seen
    cls = type(value)
    if issubclass(cls, fx.Proxy):
        return "a proxy"
    if issubclass(cls, _ATOMS):
        return repr(value)
    if issubclass(cls, torch.Tensor):
        memory = seen.setdefault(("memory", value.untyped_storage().data_ptr()), len(seen))
        grad = snapshot(value.grad, seen) if value.is_leaf else None
        contents = repr(value.tolist())
        return cls.__name__, str(value.dtype), value.requires_grad, memory, contents, grad
    if issubclass(cls, tuple):
        return cls.__name__, [snapshot(each, seen) for each in value]
    if issubclass(cls, types.FunctionType):
        cells = [each.cell_contents for each in value.__closure__ or ()]
        return value.__name__, [repr(each) for each in cells if isinstance(each, int | float)]
    if issubclass(cls, types.BuiltinFunctionType):
        return value.__name__
    if id(value) in seen:
        return "the same as", seen[id(value)]
    seen[id(value)] = len(seen)
    contents = _contents(value)
    if isinstance(contents, dict):
        return cls.__name__, {repr(key): snapshot(each, seen) for key, each in contents.items()}
    if isinstance(contents, list):
        return cls.__name__, [snapshot(each, seen) for each in contents]
    return cls.__name__, contents


def _contents(value):
    if isinstance(value, nn.Module):
        hidden = _MODULE_STATE.union(_NODE_HOOK_STATE)
        return {name: each for name, each in vars(value).items() if name not in hidden}
    if isinstance(value, dict):
        return list(value.items()) if isinstance(value, collections.OrderedDict) else value
    if isinstance(value, list | collections.deque):
        return list(value)
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if isinstance(value, torch.Generator):
        return hash(value.get_state().numpy().tobytes())
    if isinstance(value, random.Random):
        return hash(value.getstate())
    if isinstance(value, io.StringIO):
        return value.getvalue()
    if isinstance(value, Iterator):
        return operator.length_hint(value)
    if isinstance(value, queue.Queue):
        return list(value.queue)
    if isinstance(value, contextvars.ContextVar):
        return [value.get()]
    if isinstance(value, type(threading.RLock())):
        return repr(value).split()[0]  # "<locked" or "<unlocked"
    if isinstance(value, type) or not type(value).__module__.startswith(("logging", "functools")):
        return {
            name: each for name, each in getattr(value, "__dict__", {}).items() if name[0] != "_"
        }
    return None
