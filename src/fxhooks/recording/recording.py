"""One call of a function that ``capture`` has made: its hooks, and what they have recorded."""

import sys
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import saved_tensors_hooks

from fxhooks.compat import recording as compat
from fxhooks.compat.checkpoints import is_recomputing
from fxhooks.compat.dispatcher import saved_tensor_hooks_are_allowed
from fxhooks.eager.patches import wrapped_attributes
from fxhooks.errors import HookError, UnreachableHookWarning, callers_level, describe_path
from fxhooks.hooks.observing import observe
from fxhooks.ir.unseen import can_be_called
from fxhooks.objects.nesting import Args, Kwargs, map_tensors
from fxhooks.objects.selection import glob
from fxhooks.recording import threads
from fxhooks.recording.aliases import memory_of
from fxhooks.recording.copies import Copier, map_record
from fxhooks.recording.manager import IoDict, unwrap_single
from fxhooks.recording.probes import Probed, Prober
from fxhooks.recording.targets import Selection
from fxhooks.recording.transforms import escaped_from_vmap, shed_finished

# PyTorch numbers hooks from a counter that has no lock.
_REGISTRATION = threading.RLock()


@dataclass(slots=True)
class _Call:
    """One call of a module or a node. With gradients it also holds the probes."""

    values: dict[str, object]
    inputs: tuple[Probed, ...] = ()
    output: Probed | None = None


class _Stop(BaseException):
    """Ends a call early. It is no ``Exception``, which the model's own code might catch."""


class _StopAsError(_Stop, Exception):
    """PyTorch runs ``always_call`` hooks only for an ``Exception``, so then it must be one."""


class Recording:
    """The hooks of one call, which are on the model within ``hooked()``.

    Other threads may call the model meanwhile, with or without a recording of their own, and fire
    these hooks too. So each hook first asks ``_is_mine``.

    Args:
        keys: the keys of an entry.
        keep: what to store of each tensor, in place of a copy.
        prober: given if gradients are wanted.
    """

    def __init__(
        self,
        selection: Selection,
        keys: frozenset[str],
        keep: Callable[[Tensor], object] | None,
        prober: Prober | None,
    ) -> None:
        self._selection, self._keys, self._keep, self._prober = selection, keys, keep, prober
        self._detaches = prober is not None and prober.detaches
        self._thread, self._copier = threading.get_ident(), Copier()
        self._calls: dict[str, list[_Call]] = {path: [] for path in selection.modules}
        self._open_calls: dict[tuple[int, str], list[_Call]] = defaultdict(list)  # by thread
        self._open_callers: Counter[tuple[int, nn.Module]] = Counter()  # those of shared modules
        self._patched: set[str] = set()  # the modules whose output a node hook may replace
        self._strays: set[str] = set()  # what has run on a thread that no caller accounts for
        self._expected: list[str] = []  # the values between modules that may run
        self._awaited: set[str] | None = None  # with stop=True, what has yet to run
        self._has_stopped = self._saw_transform = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Afterwards the recording lets go of every tensor.

        Its hooks may outlive it, since FX keeps all code that it has generated. They do nothing.
        """
        selection, handles = self._selection, ExitStack()
        try:
            with (
                threads.working_for(selection, self),
                # Code that torch.compile has compiled does not notice new hooks.
                wrapped_attributes.on(selection.compiled_attributes()),
            ):
                with _REGISTRATION:
                    self._add_hooks(handles.push)
                yield
        finally:
            with _REGISTRATION:
                handles.close()
            self._calls.clear()
            self._open_calls.clear()
            self._prober = None

    def _add_hooks(self, hold: Callable[[Any], Any]) -> None:
        selection = self._selection
        model, modules, names = selection.model, selection.modules, selection.names
        handle = hold(observe(model, self._on_start, self._on_end, modules=modules, values=names))
        if selection.callers:
            opening, closing = partial(self._count_open, 1), partial(self._count_open, -1)
            hold(observe(model, opening, closing, modules=selection.callers))
        patches = selection.patches()
        for path in (path for path in modules if patches and modules[path] in patches):
            owner, name = patches[modules[path]]
            hold(observe(owner, None, partial(self._on_patched, path), values=[name]))
            self._patched.add(path)
        known = [*handle.names, *handle.candidates]
        # A module that is traced at its first call cannot tell yet what a glob matches.
        self._expected = known + [n for n in names if not any(map(glob(n).fullmatch, known))]
        self._calls.update({name: [] for name in (*handle.names, *names) if "*" not in name})

    # Running the function

    def run_until_recorded(self, function: Callable[[], object]) -> None:
        # A glob takes in containers such as ModuleList, which are never called.
        modules = (path for path, each in self._selection.modules.items() if can_be_called(each))
        self._awaited = {*modules, *self._expected}
        try:
            function()
        except (_Stop, Exception):  # a handler of the model's may have raised another in its place
            if not self._has_stopped:
                raise

    def run_with_gradients(self, prober: Prober, function: Callable[[], object]) -> object:
        calls: list[_Call] = []

        def body() -> tuple[object, list[dict[str, object]]]:
            with prober:
                result = function()
            self._settle()
            calls.extend(call for each in self._calls.values() for call in each)
            nests = (nest for call in calls for nest in (*call.inputs, call.output) if nest)
            found = prober.differentiate(result, nests)
            for call in calls:
                gradients = {
                    "grad_input": tuple(argument.gradients(found) for argument in call.inputs),
                    "grad_output": call.output and call.output.gradients(found),
                }
                for key in filter(self._keys.__contains__, gradients):
                    call.values[key] = unwrap_single(map_tensors(self._kept, gradients[key]))
            return result, [call.values for call in calls]

        result, values = prober.run(body)
        for call, each in zip(calls, values, strict=True):
            call.values = each
        is_wanted = prober.keeps_graph or compat.inside_transform()
        return result if is_wanted else map_tensors(Tensor.detach, result)

    # The result

    def io_dict(self, lists_every_call: bool) -> IoDict:
        self._settle()
        io_dict: IoDict = {}
        for name, calls in self._calls.items():
            entry = dict(calls[-1].values) if calls else {}
            if "calls" in self._keys and (len(calls) > 1 or lists_every_call):
                entry["calls"] = [call.values for call in calls]
            io_dict[self._selection.spellings.get(name, name)] = entry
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
        paths = [name for name in self._selection.spellings if not self._calls.get(name)]
        if not any(self._calls.values()):
            paths = [*self._selection.modules, *self._selection.names]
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
        for path, calls in self._calls.items() if self._saw_transform else ():
            if escaped_from_vmap([call.values for call in calls]):
                raise HookError(
                    f"fn calls {describe_path(path)} under a torch.vmap of its own, from which "
                    "values cannot be taken. Apply vmap to the captured function instead: "
                    "torch.vmap(fxhooks.capture(model, where, fn=fn_of_one_sample))"
                )
            for call in calls:
                call.values = map_tensors(shed_finished, call.values)

    # The hooks. PyTorch leaves out `kwargs` if another thread is just then removing one.

    def _is_mine(self, name: str) -> bool:
        """Whether this thread is working for this call."""
        if self._has_stopped:  # and a handler of the model's has carried on
            return False
        calls = threads.open_calls.get()
        # On a GPU, checkpoints are recomputed on autograd's own threads.
        if calls.get(self._selection) is self or (self._prober and self._prober.is_in_backward()):
            return True
        if not calls and not any(each is self._selection.model for each in _callers()):
            self._strays.add(name)
        return False

    def _count_open(self, step: int, path: str, module: nn.Module, *_: object) -> None:
        self._open_callers[threading.get_ident(), module] += step

    def _is_under(self, path: str) -> bool:
        """Whether a module that has several paths is being called under this one.

        If one activation is ``act``, ``a.act`` and ``b.act``, then while ``b`` runs it is
        ``b.act``: that path has the most open modules, and then the fewest that are not open.
        """

        def fit(way: list[nn.Module]) -> tuple[int, int]:
            opened = sum(self._open_callers[threading.get_ident(), each] > 0 for each in way)
            return opened, opened - len(way)

        ways = self._selection.shared[path]
        return fit(ways[path]) == max(map(fit, ways.values()))

    def _on_start(self, name: str, _: object, args: Args, kwargs: Kwargs | None = None) -> object:
        if (name in self._selection.shared and not self._is_under(name)) or not self._is_mine(name):
            return None
        call = _Call({})
        self._open_calls[threading.get_ident(), name].append(call)
        self._record(call, "input", args)
        if kwargs:
            self._record(call, "kwargs", kwargs)
        if self._prober is None or "grad_input" not in self._keys:
            return None
        call.inputs = tuple(Probed(argument, self._prober) for argument in args)
        return tuple(argument.value for argument in call.inputs), kwargs

    def _on_end(self, name: str, subject: object, *call: object) -> object:
        started = self._open_calls[threading.get_ident(), name]
        if not started and isinstance(subject, fx.Node):  # it has no arguments, and so no start
            self._on_start(name, subject, ())
        if not started or not self._is_mine(name):
            return None
        return self._finish(name, started.pop(), call[-1], is_final=name not in self._patched)

    def _on_patched(self, path: str, *call: object) -> object:
        """Take a module's output again, as a node hook has left it."""
        if not self._is_mine(path):
            return None
        is_listed = self._calls[path] and not is_recomputing()
        return self._finish(path, self._calls[path].pop() if is_listed else _Call({}), call[-1])

    def _finish(self, name: str, call: _Call, output: object, is_final: bool = True) -> object:
        self._record(call, "output", output)
        # A checkpoint's recomputation needs its probes, to save the same tensors, but is no call.
        if not is_recomputing():
            calls = self._calls.setdefault(name, [])
            if "calls" not in self._keys:
                calls.clear()
            calls.append(call)
        if self._awaited is not None and is_final:
            self._awaited.discard(name)
            if not self._awaited and threading.get_ident() == self._thread:
                self._has_stopped = True
                modules = (*self._selection.members, *_callers())
                raise _StopAsError if compat.has_always_call_hooks(modules) else _Stop
        for argument in call.inputs:
            argument.write_back()
        if self._prober is None or "grad_output" not in self._keys:
            return None
        call.output = Probed(output, self._prober)
        return call.output.value

    def _record(self, call: _Call, key: str, value: object) -> None:
        if key in self._keys and not is_recomputing():
            self._saw_transform = self._saw_transform or compat.inside_transform()
            mode = None if self._keep else self._prober  # it need not see mere copying
            stores = self._stored, self._held
            call.values[key] = compat.outside_of(mode, map_record, *stores, unwrap_single(value))

    def _stored(self, tensor: Tensor) -> object:
        tensor = tensor.detach() if self._detaches else tensor
        return tensor.clone() if self._keep is None else self._kept(tensor)

    def _held(self, tensor: Tensor, slot: Any) -> Tensor:
        """The copy of a tensor inside a plain object. ``keep`` was not written for those."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._detaches):
            return self._copier.clone(tensor, slot)

    def _kept(self, tensor: Tensor) -> object:
        if self._keep is None:
            return tensor
        # What keep saves for its backward pass must not be left to a checkpoint round the module,
        # whose recomputation does not call keep. It is copied, as the model may yet overwrite it.
        saving = saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy)
        with saving if tensor.requires_grad and saved_tensor_hooks_are_allowed() else nullcontext():
            kept = self._keep(tensor)
        memory = memory_of(tensor)
        return map_tensors(lambda each: each.clone() if memory_of(each) == memory else each, kept)


def _callers() -> Iterator[nn.Module]:
    """The modules whose calls are on this thread's stack."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        is_call = frame.f_code.co_name == "forward" or "call" in frame.f_code.co_name
        if is_call and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            yield owner
