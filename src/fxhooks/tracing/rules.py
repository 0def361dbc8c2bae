"""The functions and context managers that are not simply traced through, and what is done instead.

Most of PyTorch needs no rule: an operation on a proxy reaches the recorder by itself.
"""

import enum
import logging
import operator
import queue
import sys
import warnings
from typing import Any, NamedTuple

import einops
import torch
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fxhooks.autowrap import EINOPS
from fxhooks.compat import dispatcher
from fxhooks.ir import effects


class Treatment(enum.Enum):
    NODE = enum.auto()  # one node
    NODE_ON_PROXIES = enum.auto()  # one node if it is given a proxy, as under torch.fx.wrap
    NUMBER = enum.auto()  # one node if it is given symbolic numbers, so that they stay symbolic
    UNSEEN = enum.auto()  # one node, which may change whatever it is given
    CHECKPOINT = enum.auto()  # as UNSEEN, but traced through for `eager/naming.py`
    STATEMENT = enum.auto()  # one node, kept for its effect, and not run on the examples
    EFFECT = enum.auto()  # one node, which reaches outside the process; no trace ever runs it
    COLLECTIVE = enum.auto()  # one node; on the examples the sandbox only pretends to send
    QUERY = enum.auto()  # it asks for a setting of PyTorch, which is assumed or read live
    CHECK = enum.auto()  # an assertion whose message is a function
    AXES = enum.auto()  # it gives a dict of sizes, named by a pattern
    REGION = enum.auto()  # a context manager, as a pair of nodes; list it in modes.CONTEXTS too


class Rule(NamedTuple):
    treatment: Treatment
    targets: tuple[Any, ...]


def rules() -> tuple[Rule, ...]:
    """Made for each trace, since importing Dynamo replaces some of PyTorch's functions."""
    return (
        Rule(Treatment.NODE, (*EINOPS.values(), torch.Generator)),
        Rule(Treatment.NODE, (torch.Stream, torch.Event, torch.cuda.Stream, torch.cuda.Event)),
        # These reject a proxy, or convert it, before `__torch_function__` is consulted.
        Rule(Treatment.NODE_ON_PROXIES, (torch.zeros, torch.ones, torch.empty, torch.rand)),
        Rule(Treatment.NODE_ON_PROXIES, (torch.randn, torch.finfo, torch.iinfo)),
        Rule(Treatment.NODE_ON_PROXIES, (torch.broadcast_shapes,)),
        Rule(Treatment.NODE_ON_PROXIES, (torch.from_numpy, torch.autograd.Variable, torch.Tensor)),
        Rule(Treatment.NODE_ON_PROXIES, (torch.FloatTensor, torch.LongTensor, torch.BoolTensor)),
        Rule(Treatment.NODE_ON_PROXIES, (torch.DoubleTensor, torch.IntTensor, torch.ByteTensor)),
        Rule(Treatment.NODE_ON_PROXIES, (torch.nn.Parameter, torch.normal, torch.randint)),
        Rule(Treatment.NODE_ON_PROXIES, (operator.is_, operator.is_not)),
        Rule(Treatment.NUMBER, (int, float, range, min, max, torch.Size)),
        Rule(Treatment.NUMBER, _numpy_functions()),
        Rule(Treatment.UNSEEN, (torch.cond,)),
        Rule(Treatment.CHECKPOINT, (checkpoint,)),
        Rule(Treatment.STATEMENT, (print, warnings.warn, torch.manual_seed)),
        Rule(Treatment.STATEMENT, (logging.debug, logging.info, logging.warning, logging.error)),
        Rule(Treatment.EFFECT, (torch.save, torch.jit.save, torch.export.save, torch.from_file)),
        Rule(Treatment.EFFECT, (torch.cuda.synchronize, torch.accelerator.synchronize)),
        Rule(Treatment.EFFECT, (queue.Queue.put, queue.Queue.get)),
        Rule(Treatment.COLLECTIVE, _collectives()),
        Rule(Treatment.QUERY, (torch.get_default_device,)),
        Rule(Treatment.QUERY, (torch.is_grad_enabled, torch.is_inference_mode_enabled)),
        Rule(Treatment.QUERY, (torch.is_autocast_enabled, torch.get_autocast_dtype)),
        Rule(Treatment.QUERY, (torch.get_default_dtype, torch.is_autocast_cpu_enabled)),
        Rule(Treatment.QUERY, (torch.get_autocast_cpu_dtype, torch.get_autocast_gpu_dtype)),
        Rule(Treatment.CHECK, (dispatcher.check_with,)),
        Rule(Treatment.AXES, (einops.parse_shape,)),
        Rule(Treatment.REGION, (torch.no_grad, torch.enable_grad, torch.set_grad_enabled)),
        Rule(Treatment.REGION, (torch.inference_mode, torch.autocast)),
        Rule(Treatment.REGION, (torch.cuda.device, torch.cuda.StreamContext)),
        Rule(Treatment.REGION, (torch.profiler.record_function, sdpa_kernel)),
    )


def _collectives() -> tuple[object, ...]:
    return tuple(filter(effects.is_collective, vars(torch.distributed).values()))


def _numpy_functions() -> tuple[object, ...]:
    """NumPy's functions of numbers and shapes. ``catching/functions.py`` adds all its ufuncs."""
    numpy = sys.modules.get("numpy")
    names = ("prod", "sum", "max", "min", "round", "clip") if numpy else ()
    return tuple(getattr(numpy, name) for name in names)
