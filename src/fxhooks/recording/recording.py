"""One call of a function that ``capture`` has made: its hooks, and what they have recorded."""

import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import saved_tensors_hooks

from fxhooks.compat import recording as compat
from fxhooks.editing.node_hooks import add_hooks, graphs_of
from fxhooks.errors import HookError, UnreachableHookWarning, describe_path
from fxhooks.nesting import Args, Kwargs, map_tensors
from fxhooks.recording import threads
from fxhooks.recording.aliases import Aliases, memory_of
from fxhooks.recording.copies import Copier
from fxhooks.recording.manager import IoDict, unwrap_single
from fxhooks.recording.node_queries import NodeQuery, on_new_graphs
from fxhooks.recording.probes import Probed, differentiate, with_zero
from fxhooks.recording.targets import can_be_called
from fxhooks.recording.transforms import escaped_from_vmap, shed_finished
from fxhooks.torch_private import saved_tensor_hooks_are_allowed

# PyTorch numbers hooks from a counter that has no lock.
_REGISTRATION = threading.RLock()
_Target = nn.Module | str  # a node goes by its name


@dataclass(eq=False)
class Plan:
    """What every call of one captured function records.

    Attributes:
        members: all the modules of the model.
        modules: those that are selected, by path.
        named: the paths and names that were given in full, and so are expected to run.
        keys: the keys of an entry.
        lists_every_call: whether ``"calls"``, if among the keys, is there for a single call too.
    """

    model: nn.Module
    members: list[nn.Module]
    modules: dict[str, nn.Module]
    queries: list[NodeQuery]
    named: list[str]
    keys: frozenset[str]
    lists_every_call: bool
    keep: Callable[[Tensor], object] | None


@dataclass
class _Call:
    """One call of a module or a node. With gradients it also holds the probes."""

    values: dict[str, object]
    inputs: list[Probed] = field(default_factory=list)
    output: Probed | None = None


class _Stop(BaseException):
    """Ends a call early. It is no ``Exception``, which the model's own code might catch."""


class _StopAsError(_Stop, Exception):
    """PyTorch runs ``always_call`` hooks only for an ``Exception``, so then it must be one."""


class Recording:
    """The hooks of one call, which are on the model within the ``with`` block.

    Other threads may call the model meanwhile, with or without a recording of their own, and fire
    these hooks too. So each hook first asks ``_is_mine``.

    On leaving, the recording lets go of every tensor. Its hooks may outlive it, since FX keeps all
    code that it has generated, and they then do nothing.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._thread = threading.get_ident()
        self._undo = ExitStack()
        self._targets: dict[str, _Target] = dict(plan.modules)
        self._unresolved = list(plan.queries)
        self._copier = Copier()
        self._open_calls: dict[tuple[int, _Target], list[_Call]] = defaultdict(list)  # by thread
        self._calls: dict[_Target, list[_Call]] = defaultdict(list)
        self._strays: set[_Target] = set()  # what has run on a thread that no caller accounts for
        self._saw_transform = False
        # For stop=True
        self._awaited: set[_Target] | None = None  # what has yet to run
        self._has_stopped = False
        # For grads=True
        self._zero: Tensor | None = None
        self._aliases = Aliases()
        self._detaches = False
        self._backward: int | None = None  # the number of the backward pass, once that has begun

    def __enter__(self) -> "Recording":
        with ExitStack() as undo:
            self._undo = undo
            undo.enter_context(threads.working_for(self._plan, self))
            # Code that torch.compile has compiled does not notice new hooks.
            for owner, name, function in compat.compilable_attributes(self._plan.members):
                if compat.uncompiled(function) is not function or threads.is_replaced(owner, name):
                    undo.enter_context(threads.replacing(owner, name, compat.uncompiled))
            with _REGISTRATION:
                self._add_hooks()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with _REGISTRATION:
            self._undo.close()
        self._calls.clear()
        self._open_calls.clear()
        self._copier.forget()
        self._aliases, self._zero, self._backward = Aliases(), None, None

    def _add_hooks(self) -> None:
        for module in dict.fromkeys(self._plan.modules.values()):
            self._undo.push(module.register_forward_pre_hook(self._on_start, with_kwargs=True))
            self._undo.push(module.register_forward_hook(self._on_end))
        for gm in dict.fromkeys(query.gm for query in self._unresolved):
            if graphs_of(gm):
                self._hook_nodes(gm)
            else:
                self._undo.enter_context(on_new_graphs(gm, partial(self._hook_nodes, gm)))

    def _hook_nodes(self, gm: fx.GraphModule, _: fx.Graph | None = None) -> None:
        """All at once, since another tracer's graph is compiled again for each addition."""
        hooks = []
        for query in [each for each in self._unresolved if each.gm is gm]:
            self._unresolved.remove(query)
            hooks += query.hooks(
                self._on_node_start, self._on_keywords, self._on_node_end, skipping=self._targets
            )
            self._targets.update({name: name for name in query.names()})
            if self._awaited is not None:
                self._awaited.update(query.names())
        self._undo.push(add_hooks(gm, hooks))

    # Stopping early, and gradients

    def run_until_recorded(self, function: Callable[[], object]) -> None:
        # A glob takes in containers such as ModuleList, which are never called.
        targets = self._targets.values()
        self._awaited = {each for each in targets if isinstance(each, str) or can_be_called(each)}
        try:
            function()
        except (_Stop, Exception):  # a handler of the model's may have raised another in its place
            if not self._has_stopped:
                raise

    def run_with_gradients(
        self, function: Callable[[], object], has_aux: bool, create_graph: bool
    ) -> object:
        keeps_graph = create_graph or torch.is_grad_enabled()
        self._detaches = not (create_graph or compat.inside_derivative())
        calls: list[_Call] = []

        def body(zero: Tensor) -> tuple[object, list[dict[str, object]]]:
            self._zero = zero
            with self._aliases:
                result = function()
            scalar = _scalar_in(result, has_aux)
            self._settle()
            calls.extend(call for each in self._calls.values() for call in each)
            self._add_gradients(scalar, calls, keeps_graph)
            return result, [call.values for call in calls]

        result, values = with_zero(body)
        for call, each in zip(calls, values, strict=True):
            call.values = each
        if keeps_graph or compat.inside_transform():
            return result
        return map_tensors(Tensor.detach, result)

    def _add_gradients(self, scalar: Tensor, calls: list[_Call], keeps_graph: bool) -> None:
        nests = [nest for call in calls for nest in (*call.inputs, call.output) if nest]
        probes = [probe for nest in nests for probe in nest.probes.values()]
        self._backward = -2  # no pass has this number
        with scalar.register_hook(self._note_backward) if scalar.requires_grad else nullcontext():
            found = differentiate(
                scalar,
                probes,
                create_graph=keeps_graph and not self._detaches,
                retain_graph=keeps_graph,
            )
        for call in calls:
            gradients = {
                "grad_input": tuple(argument.gradients(found) for argument in call.inputs),
                "grad_output": call.output and call.output.gradients(found),
            }
            for key in filter(self._plan.keys.__contains__, gradients):
                nest = gradients[key]
                call.values[key] = unwrap_single(map_tensors(self._kept, nest))

    def _note_backward(self, _: Tensor) -> None:
        self._backward = compat.running_backward()

    # The result

    def io_dict(self) -> IoDict:
        self._settle()
        io_dict: IoDict = {}
        for path, target in self._targets.items():
            entries = [call.values for call in self._calls[target]]
            io_dict[path] = dict(entries[-1]) if entries else {}
            if "calls" in self._plan.keys and (len(entries) > 1 or self._plan.lists_every_call):
                io_dict[path]["calls"] = list(map(dict, entries))
        self._report_missing(
            [path for path, each in self._targets.items() if not self._calls[each]]
        )
        return io_dict

    def _report_missing(self, paths: list[str]) -> None:
        for path in paths:
            if self._targets[path] in self._strays:
                raise HookError(
                    f"{path!r} ran only on a thread that this call did not start, so its values "
                    "cannot be told from another caller's. Start the model's work with "
                    "threading.Thread or a ThreadPoolExecutor, or use ForwardHookManager."
                )
        if len(paths) < len(self._targets):
            paths = [path for path in paths if path in self._plan.named]
        if paths:
            warnings.warn(
                f"The call never reached {', '.join(map(repr, paths))}, so nothing is recorded "
                "there. If fn calls a traced or compiled version of the model, give that to "
                "capture as the model.",
                UnreachableHookWarning,
                stacklevel=4,
            )

    def _settle(self) -> None:
        """Bring the recorded values out of the transforms that ``fn`` itself applied."""
        if not self._saw_transform:
            return
        for path, target in self._targets.items():
            if escaped_from_vmap([call.values for call in self._calls[target]]):
                raise HookError(
                    f"fn calls {describe_path(path)} under a torch.vmap of its own, from which "
                    "values cannot be taken. Apply vmap to the captured function instead: "
                    "torch.vmap(fxhooks.capture(model, where, fn=fn_of_one_sample))"
                )
            for call in self._calls[target]:
                call.values = map_tensors(shed_finished, call.values)

    # The hooks

    def _is_mine(self, target: _Target) -> bool:
        """Whether this thread is working for this call."""
        if self._has_stopped:  # and a handler of the model's has carried on
            return False
        current = threads.open_calls().get(self._plan)
        # On a GPU, checkpoints are recomputed on autograd's own threads.
        if current is self or self._backward == compat.running_backward():
            return True
        if not threads.open_calls() and not any(each is self._plan.model for each in _callers()):
            self._strays.add(target)
        return False

    def _on_node_start(self, name: str, node: fx.Node, args: Args) -> Args | None:
        replaced = self._on_start(name, args, {})
        return None if replaced is None else replaced[0]

    def _on_keywords(self, name: str, node: fx.Node, args: Args) -> None:
        if self._is_mine(name) and (started := self._open_calls[threading.get_ident(), name]):
            self._record(started[-1], name, "kwargs", args[0])

    def _on_node_end(self, name: str, node: fx.Node, args: Args, output: object) -> object:
        if not self._open_calls[threading.get_ident(), name]:  # it has no arguments, and no start
            self._on_start(name, (), {})
        return self._on_end(name, args, output)

    def _on_start(
        self, target: _Target, args: Args, kwargs: Kwargs | None = None
    ) -> tuple[Args, Kwargs | None] | None:
        """PyTorch gives no ``kwargs`` if another thread is just then removing this hook."""
        if not self._is_mine(target):
            return None
        call = _Call({})
        self._record(call, target, "input", args)
        if kwargs:
            self._record(call, target, "kwargs", kwargs)
        self._open_calls[threading.get_ident(), target].append(call)
        if self._zero is None or "grad_input" not in self._plan.keys:
            return None
        call.inputs = [Probed(argument, self._zero, self._aliases) for argument in args]
        return tuple(argument.value for argument in call.inputs), kwargs

    def _on_end(self, target: _Target, args: Args, output: object) -> object:
        started = self._open_calls.get((threading.get_ident(), target))
        if not started or not self._is_mine(target):
            return None
        call = started.pop()
        self._record(call, target, "output", output)
        # A checkpoint's recomputation needs its probes, to save the same tensors, but is no call.
        if self._backward is None:
            if "calls" not in self._plan.keys:
                self._calls[target].clear()
            self._calls[target].append(call)
        if self._awaited is not None:
            self._awaited.discard(target)
            self._stop_if_complete()
        for argument in call.inputs:
            argument.write_back()
        if self._zero is None or "grad_output" not in self._plan.keys:
            return None
        call.output = Probed(output, self._zero, self._aliases)
        return call.output.value

    def _stop_if_complete(self) -> None:
        if self._awaited or self._unresolved or threading.get_ident() != self._thread:
            return
        self._has_stopped = True
        modules = (*self._plan.members, *_callers())
        raise _StopAsError if compat.has_always_call_hooks(modules) else _Stop

    def _record(self, call: _Call, target: _Target, key: str, value: object) -> None:
        if key in self._plan.keys and self._backward is None:
            self._saw_transform = self._saw_transform or compat.inside_transform()
            value = unwrap_single(value)
            call.values[key] = self._copier.copy(value, (target, key), self._stored, self._held)

    def _stored(self, tensor: Tensor) -> object:
        tensor = tensor.detach() if self._detaches else tensor
        return tensor.clone() if self._plan.keep is None else self._kept(tensor)

    def _held(self, tensor: Tensor) -> Tensor:
        """The copy of a tensor inside a plain object. ``keep`` was not written for those."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._detaches):
            return self._copier.shared_clone(tensor)

    def _kept(self, tensor: Tensor) -> object:
        if self._plan.keep is None:
            return tensor
        # What keep saves for its backward pass must not be left to a checkpoint round the module,
        # whose recomputation does not call keep. It is copied, as the model may yet overwrite it.
        saving: Any = nullcontext()
        if tensor.requires_grad and saved_tensor_hooks_are_allowed():
            saving = saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy)
        with saving:
            kept = self._plan.keep(tensor)
        memory = memory_of(tensor)
        return map_tensors(lambda each: each.clone() if memory_of(each) == memory else each, kept)


def _callers() -> Iterator[nn.Module]:
    """The modules whose calls are on this thread's stack."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" or "call" in frame.f_code.co_name:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module):
                yield owner
        frame = frame.f_back


def _scalar_in(result: object, has_aux: bool) -> Tensor:
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise HookError(
                f"has_aux=True needs fn to return (loss, aux), not a {type(result).__name__}"
                + (f" of {len(result)}." if isinstance(result, tuple | list) else ".")
            )
        result = result[0]
    if isinstance(result, Tensor):
        if result.numel() == 1 and result.is_floating_point():
            return result
        found = f"a {result.dtype} tensor of shape {list(result.shape)}"
    else:
        found = f"a {type(result).__name__}"
    raise HookError(
        f"grads=True needs a floating-point scalar to differentiate, but fn returned {found}. "
        "Pass one that returns a loss, such as fn=lambda x: model(x).sum(), or that returns "
        "(loss, aux) with has_aux=True."
    )
