"""Inputs, outputs and their gradients as return values, so that transforms batch them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from fxhooks.errors import HookError, describe_path
from fxhooks.nesting import Args, Kwargs, map_tensors, tensors_in
from fxhooks.recording.aliases import Aliases
from fxhooks.recording.manager import IoDict, unwrap_single
from fxhooks.recording.probes import Probed, differentiate, map_leaves, with_zero
from fxhooks.recording.targets import can_be_called, require_hookable
from fxhooks.recording.transforms import escaped_from_vmap, inside_transform, shed_finished
from fxhooks.selection import Selector, select

# PyTorch numbers hooks from a counter that has no lock.
_REGISTRATION = threading.RLock()


def capture(
    model: nn.Module,
    where: Selector,
    *,
    fn: Callable[..., object] | None = None,
    grads: bool = False,
    stop: bool = False,
    keep: Callable[[torch.Tensor], object] | None = None,
) -> Callable[..., tuple[Any, IoDict]]:
    """Make a function that calls ``fn`` and returns ``(result, io_dict)``.

    Because the recorded values are returned, they are right under ``vmap``, ``grad`` and the
    other transforms. Each call has hooks of its own, which see only that call's thread::

        run = capture(model, "fc1", fn=lambda x: model(x).square().sum(), grads=True)
        loss, io = torch.vmap(run)(samples)
        io["fc1"]["input"], io["fc1"]["grad_output"]

    ``io_dict[path]`` holds copies of the module's positional ``"input"``, of its ``"kwargs"`` if it
    was given any, and of its ``"output"``. It is empty if the module did not run. If it ran more
    than once, it is the last call's entry, and its ``"calls"`` lists the entries of all. Under a
    transform, which can only return tensors, every other value is replaced by ``()``.

    Args:
        model: An eager or a traced model.
        where: The modules to record: a path or glob, a class, a predicate of ``(path, module)``,
            or a list of these.
        fn: What to call, by default ``model``.
        grads: Add ``"grad_input"`` and ``"grad_output"``, the gradients of the scalar that ``fn``
            returns. No ``.grad`` is touched.
        stop: End the call as soon as all that is selected has run once. The result is ``None``.
        keep: What to store of each tensor, in place of a copy: ``lambda t: t[:, -1].cpu()``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, not a {type(model).__name__}. "
            "Pass a function that calls the model as fn=."
        )
    for name, given in (("fn", fn), ("keep", keep)):
        if given is not None and not callable(given):
            raise TypeError(f"{name} must be callable, not a {type(given).__name__}.")
    if stop and grads:
        raise ValueError(
            "stop=True ends the call before fn returns the scalar that grads=True needs. "
            "Leave one of them out."
        )
    targets = select(model, where)
    require_hookable(model, targets)
    function = model if fn is None else fn
    running = threading.local()

    def run(*args: object, **kwargs: object) -> tuple[object, IoDict]:
        recording = _Recording(targets, running, keep)
        call = partial(function, *args, **kwargs)
        with recording.hooked():
            if grads:
                result = recording.run_with_gradients(call)
            elif stop:
                recording.run_until_recorded(call)
                result = () if inside_transform() else None
            else:
                result = call()
        return result, recording.io_dict()

    return run


class _Recorded(BaseException):
    """Ends a call early. It is no ``Exception``, which the model's own code might catch."""


@dataclass
class _Call:
    values: dict[str, object]
    inputs: list[Probed] = field(default_factory=list)
    output: Probed | None = None


class _Recording:
    """One call of a captured function."""

    def __init__(
        self,
        targets: dict[str, nn.Module],
        running: threading.local,
        keep: Callable[[torch.Tensor], object] | None,
    ) -> None:
        self.targets = targets
        self.running = running
        self.keep = keep
        self.awaited: set[nn.Module] = set()  # with stop=True, what has yet to run
        self.zero: torch.Tensor | None = None
        self.aliases = Aliases()
        self.open_calls: dict[nn.Module, list[_Call]] = defaultdict(list)
        self.calls: dict[nn.Module, list[_Call]] = defaultdict(list)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(setattr, self.running, "recording", self._current())
            self.running.recording = self
            with _REGISTRATION:
                for module in set(self.targets.values()):
                    undo.push(module.register_forward_pre_hook(self._on_start, with_kwargs=True))
                    undo.push(module.register_forward_hook(self._on_end))
            yield

    def run_until_recorded(self, function: Callable[[], object]) -> None:
        # A glob takes in containers such as ModuleList, which are never called.
        self.awaited = set(filter(can_be_called, self.targets.values()))
        try:
            function()
        except _Recorded as ending:
            if ending.args[0] is not self:  # it is that of a capture around this one
                raise

    def run_with_gradients(self, function: Callable[[], object]) -> object:
        create_graph = torch.is_grad_enabled()
        finished: dict[nn.Module, list[_Call]] = defaultdict(list)

        def body(zero: torch.Tensor) -> list[torch.Tensor]:
            self.zero = zero
            with self.aliases:
                scalar = _require_scalar(function())
            self._settle()
            # Checkpointing calls modules again in the backward pass. Those calls need their probes,
            # so that they save the same tensors, but they are not calls to report.
            finished.update(self.calls)
            self.calls = defaultdict(list)
            calls = [call for each in finished.values() for call in each]
            self._add_gradients(scalar, calls, create_graph)
            return [scalar, *tensors_in([call.values for call in calls])]

        # Tensors leave a transform only by being returned, and nothing else may be returned.
        tensors = iter(with_zero(body))
        result = next(tensors)
        self.calls = finished
        for each in finished.values():
            for call in each:
                call.values = map_tensors(lambda _: next(tensors), call.values)
        return result

    def io_dict(self) -> IoDict:
        self._settle()
        io_dict: IoDict = {}
        for path, module in self.targets.items():
            entries = [dict(call.values) for call in self.calls[module]]
            io_dict[path] = dict(entries[-1]) if entries else {}
            if len(entries) > 1:
                io_dict[path]["calls"] = entries
        return cast(IoDict, map_leaves(_tensor_or_gap, io_dict)) if inside_transform() else io_dict

    def _settle(self) -> None:
        """Bring the recorded values out of the transforms that ``fn`` itself applied."""
        for path, module in self.targets.items():
            if escaped_from_vmap([call.values for call in self.calls[module]]):
                raise HookError(
                    f"fn calls {describe_path(path)} under a torch.vmap of its own, from which "
                    "values cannot be taken. Apply vmap to the captured function instead: "
                    "torch.vmap(fxhooks.capture(model, where, fn=fn_of_one_sample))"
                )
            for call in self.calls[module]:
                call.values = map_tensors(shed_finished, call.values)

    def _current(self) -> "_Recording | None":
        """The innermost call of the captured function on this thread."""
        return getattr(self.running, "recording", None)

    def _stored(self, value: object) -> object:
        return map_tensors(self.keep or torch.clone, unwrap_single(value))

    def _on_start(
        self, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        if self._current() is not self:
            return None
        call = _Call({"input": self._stored(args)})
        if kwargs:
            call.values["kwargs"] = self._stored(kwargs)
        self.open_calls[module].append(call)
        if self.zero is None:
            return None
        call.inputs = [Probed(argument, self.zero, self.aliases) for argument in args]
        return tuple(argument.value for argument in call.inputs), kwargs

    def _on_end(self, module: nn.Module, args: Args, output: object) -> object:
        if self._current() is not self or not self.open_calls[module]:
            return None
        call = self.open_calls[module].pop()
        call.values["output"] = self._stored(output)
        self.calls[module].append(call)
        if self.awaited == {module}:
            raise _Recorded(self)
        self.awaited.discard(module)
        if self.zero is None:
            return None
        for argument in call.inputs:
            argument.write_back()
        call.output = Probed(output, self.zero, self.aliases)
        return call.output.value

    def _add_gradients(self, scalar: torch.Tensor, calls: list[_Call], create_graph: bool) -> None:
        nests = [nest for call in calls for nest in (*call.inputs, call.output) if nest]
        probes = [probe for nest in nests for probe in nest.probes.values()]
        found = differentiate(scalar, probes, create_graph=create_graph)
        for call in calls:
            assert call.output is not None
            inputs = tuple(argument.gradients(found) for argument in call.inputs)
            for key, nest in (
                ("grad_input", inputs),
                ("grad_output", call.output.gradients(found)),
            ):
                call.values[key] = self._stored(nest) if self.keep else unwrap_single(nest)


def _require_scalar(result: object) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        if result.numel() == 1 and result.is_floating_point():
            return result
        found = f"a {result.dtype} tensor of shape {list(result.shape)}"
    else:
        found = f"a {type(result).__name__}"
    raise HookError(
        f"grads=True needs a floating-point scalar to differentiate, but fn returned {found}. "
        "Pass one that returns a loss, such as fn=lambda x: model(x).sum()."
    )


def _tensor_or_gap(value: object) -> object:
    return value if isinstance(value, torch.Tensor) else ()
