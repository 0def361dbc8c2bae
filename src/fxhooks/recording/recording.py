"""One call of a function that ``capture`` has made: its hooks, and what they have recorded."""

import sys
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import RemovableHandle

from fxhooks.compat import recording as compat
from fxhooks.compat.checkpoints import is_recomputing
from fxhooks.compat.dispatcher import saved_tensor_hooks_are_allowed
from fxhooks.errors import HookError, UnreachableHookWarning, callers_level, describe_path
from fxhooks.hooks.node_hooks import observe
from fxhooks.ir.unseen import can_be_called
from fxhooks.objects.nesting import Args, Kwargs, map_tensors
from fxhooks.objects.selection import glob
from fxhooks.recording import threads
from fxhooks.recording.aliases import Aliases, memory_of
from fxhooks.recording.copies import Copier, map_record
from fxhooks.recording.manager import IoDict, unwrap_single
from fxhooks.recording.probes import Probed, differentiate, with_zero
from fxhooks.recording.targets import ignore, patches_of_outputs
from fxhooks.recording.transforms import escaped_from_vmap, shed_finished

# PyTorch numbers hooks from a counter that has no lock.
_REGISTRATION = threading.RLock()


@dataclass(eq=False)
class CapturePlan:
    """What every call of one captured function records.

    Attributes:
        members: all the modules of the model.
        modules: those that are selected, by path.
        names: the names and globs of values between modules.
        spellings: each path or name that was given in full, and how it was written.
        shared: for a module with several paths, the modules above it along each of them.
        keys: the keys of an entry.
        lists_every_call: whether ``"calls"``, if among the keys, is there for a single call too.
    """

    model: nn.Module
    members: list[nn.Module]
    modules: dict[str, nn.Module]
    names: list[str]
    spellings: dict[str, str]
    shared: dict[str, dict[str, list[nn.Module]]]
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

    def __init__(self, plan: CapturePlan) -> None:
        self._plan = plan
        self._thread = threading.get_ident()
        self._undo = ExitStack()
        self._copier = Copier()
        self._calls: dict[str, list[_Call]] = {path: [] for path in plan.modules}
        self._open_calls: dict[tuple[int, str], list[_Call]] = defaultdict(list)  # by thread
        self._open_callers: Counter[tuple[int, nn.Module]] = Counter()  # those of shared modules
        self._patched: set[str] = set()  # the modules whose output a node hook may replace
        self._strays: set[str] = set()  # what has run on a thread that no caller accounts for
        self._saw_transform = False
        # For stop=True
        self._expected: list[str] = []  # the values between modules that may run
        self._awaited: set[str] | None = None  # what has yet to run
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
        self._aliases, self._zero, self._backward = Aliases(), None, None

    def _add_hooks(self) -> None:
        plan, undo = self._plan, self._undo
        handles: list[RemovableHandle] = []  # there may be thousands, which an ExitStack slows
        undo.callback(_remove_all, handles)
        for path, module in plan.modules.items():
            start, end = partial(self._on_module_start, path), partial(self._on_module_end, path)
            handles.append(module.register_forward_pre_hook(start, with_kwargs=True))
            handles.append(module.register_forward_hook(end))
        ways = (way for each in plan.shared.values() for way in each.values())
        for caller in {module for way in ways for module in way}:
            handles.append(caller.register_forward_pre_hook(partial(self._count_open, 1)))
            handles.append(caller.register_forward_hook(partial(self._count_open, -1)))
        patches = patches_of_outputs(plan.members)
        for path, module in plan.modules.items() if patches else ():
            if module in patches:
                undo.push(observe(*patches[module], ignore, partial(self._on_patched, path)))
                self._patched.add(path)
        if plan.names:
            handle = undo.enter_context(
                observe(plan.model, plan.names, self._on_start, self._on_node_end)
            )
            known = [*handle.names, *handle.candidates]
            # A module that is traced at its first call cannot tell yet what a glob matches.
            unknown = (each for each in plan.names if not any(map(glob(each).fullmatch, known)))
            self._expected = [*known, *unknown]
            self._calls.update(
                {name: [] for name in (*handle.names, *plan.names) if "*" not in name}
            )

    # Stopping early, and gradients

    def run_until_recorded(self, function: Callable[[], object]) -> None:
        # A glob takes in containers such as ModuleList, which are never called.
        modules = (path for path, module in self._plan.modules.items() if can_be_called(module))
        self._awaited = {*modules, *self._expected}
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
        for name, calls in self._calls.items():
            entry = io_dict[self._plan.spellings.get(name, name)] = {}
            if calls:
                entry.update(calls[-1].values)
            if "calls" in self._plan.keys and (len(calls) > 1 or self._plan.lists_every_call):
                entry["calls"] = [call.values for call in calls]
        self._report_missing()
        return io_dict

    def _report_missing(self) -> None:
        for name in self._strays:
            if not self._calls.get(name):
                raise HookError(
                    f"{name!r} ran only on a thread that this call did not start, so its values "
                    "cannot be told from another caller's. Start the model's work with "
                    "threading.Thread or a ThreadPoolExecutor, or use ForwardHookManager."
                )
        if any(self._calls.values()):
            paths = [name for name in self._plan.spellings if not self._calls.get(name)]
        else:
            paths = [*self._plan.modules, *self._plan.names]
        if paths:
            warnings.warn(
                f"The call never reached {', '.join(map(repr, paths))}, so nothing is recorded "
                "there. If fn calls a traced or compiled version of the model, give that to "
                "capture as the model.",
                UnreachableHookWarning,
                stacklevel=callers_level(),
            )

    def _settle(self) -> None:
        """Bring the recorded values out of the transforms that ``fn`` itself applied."""
        if not self._saw_transform:
            return
        for path, calls in self._calls.items():
            if escaped_from_vmap([call.values for call in calls]):
                raise HookError(
                    f"fn calls {describe_path(path)} under a torch.vmap of its own, from which "
                    "values cannot be taken. Apply vmap to the captured function instead: "
                    "torch.vmap(fxhooks.capture(model, where, fn=fn_of_one_sample))"
                )
            for call in calls:
                call.values = map_tensors(shed_finished, call.values)

    # The hooks

    def _is_mine(self, name: str) -> bool:
        """Whether this thread is working for this call."""
        if self._has_stopped:  # and a handler of the model's has carried on
            return False
        current = threads.open_calls().get(self._plan)
        # On a GPU, checkpoints are recomputed on autograd's own threads.
        if current is self or self._backward == compat.running_backward():
            return True
        if not threads.open_calls() and not any(each is self._plan.model for each in _callers()):
            self._strays.add(name)
        return False

    def _count_open(self, step: int, module: nn.Module, *_: object) -> None:
        self._open_callers[threading.get_ident(), module] += step

    def _is_under(self, path: str) -> bool:
        """Whether a module is being called under this one of its paths.

        If one activation is ``act``, ``a.act`` and ``b.act``, then while ``b`` runs it is
        ``b.act``: that path has the most open modules, and then the fewest that are not open.
        """
        if path not in self._plan.shared:
            return True

        def fit(way: list[nn.Module]) -> tuple[int, int]:
            opened = sum(self._open_callers[threading.get_ident(), each] > 0 for each in way)
            return opened, opened - len(way)

        ways = self._plan.shared[path]
        return fit(ways[path]) == max(map(fit, ways.values()))

    def _on_module_start(
        self, path: str, module: nn.Module, args: Args, kwargs: Kwargs | None = None
    ) -> tuple[Args, Kwargs] | None:
        """PyTorch gives no ``kwargs`` if another thread is just then removing this hook."""
        return self._on_start(path, args, kwargs or {}) if self._is_under(path) else None

    def _on_module_end(self, path: str, module: nn.Module, args: Args, output: object) -> object:
        started = self._open_calls.get((threading.get_ident(), path))
        if not started or not self._is_mine(path):
            return None
        return self._finish(path, started.pop(), output, is_final=path not in self._patched)

    def _on_patched(
        self, path: str, name: str, args: Args, kwargs: Kwargs, output: object
    ) -> object:
        """Take a module's output again, as a node hook has left it."""
        if not self._is_mine(path):
            return None
        is_listed = self._calls[path] and not is_recomputing()
        return self._finish(path, self._calls[path].pop() if is_listed else _Call({}), output)

    def _on_node_end(self, name: str, args: Args, kwargs: Kwargs, output: object) -> object:
        if not self._is_mine(name):
            return None
        started = self._open_calls[threading.get_ident(), name]
        if not started:  # it has no arguments, and so no start
            self._on_start(name, (), {})
        return self._finish(name, started.pop(), output)

    def _on_start(self, name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if not self._is_mine(name):
            return None
        call = _Call({})
        self._record(call, name, "input", args)
        if kwargs:
            self._record(call, name, "kwargs", kwargs)
        self._open_calls[threading.get_ident(), name].append(call)
        if self._zero is None or "grad_input" not in self._plan.keys:
            return None
        call.inputs = [Probed(argument, self._zero, self._aliases) for argument in args]
        return tuple(argument.value for argument in call.inputs), kwargs

    def _finish(self, name: str, call: _Call, output: object, is_final: bool = True) -> object:
        self._record(call, name, "output", output)
        # A checkpoint's recomputation needs its probes, to save the same tensors, but is no call.
        if not is_recomputing():
            calls = self._calls.setdefault(name, [])
            if "calls" not in self._plan.keys:
                calls.clear()
            calls.append(call)
        if self._awaited is not None and is_final:
            self._awaited.discard(name)
            self._stop_if_complete()
        for argument in call.inputs:
            argument.write_back()
        if self._zero is None or "grad_output" not in self._plan.keys:
            return None
        call.output = Probed(output, self._zero, self._aliases)
        return call.output.value

    def _stop_if_complete(self) -> None:
        if self._awaited or threading.get_ident() != self._thread:
            return
        self._has_stopped = True
        modules = (*self._plan.members, *_callers())
        raise _StopAsError if compat.has_always_call_hooks(modules) else _Stop

    def _record(self, call: _Call, name: str, key: str, value: object) -> None:
        if key in self._plan.keys and not is_recomputing():
            self._saw_transform = self._saw_transform or compat.inside_transform()
            value = unwrap_single(value)
            call.values[key] = map_record(self._stored, self._held, value)

    def _stored(self, tensor: Tensor) -> object:
        tensor = tensor.detach() if self._detaches else tensor
        return tensor.clone() if self._plan.keep is None else self._kept(tensor)

    def _held(self, tensor: Tensor, slot: Any) -> Tensor:
        """The copy of a tensor inside a plain object. ``keep`` was not written for those."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._detaches):
            return self._copier.clone(tensor, slot)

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


def _remove_all(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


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
