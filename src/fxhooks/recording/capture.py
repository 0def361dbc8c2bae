"""Inputs, outputs and their gradients as return values, so that transforms batch them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import fx, nn

from fxhooks.editing.node_hooks import add_hooks, graphs_of
from fxhooks.errors import HookError, describe_path
from fxhooks.nesting import Args, Kwargs, map_tensors, tensors_in
from fxhooks.recording.aliases import Aliases, memory_of
from fxhooks.recording.manager import IoDict, unwrap_single
from fxhooks.recording.node_queries import NodeQuery, on_new_graphs, sort_targets
from fxhooks.recording.probes import Probed, differentiate, map_leaves, with_zero
from fxhooks.recording.targets import can_be_called, require_hookable
from fxhooks.recording.transforms import escaped_from_vmap, inside_transform, layers, shed_finished
from fxhooks.selection import Selector

# PyTorch numbers hooks from a counter that has no lock.
_REGISTRATION = threading.RLock()
_Target = nn.Module | str  # a node goes by its name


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
            or a list of these. On a traced model, a name or a glob that matches no module names
            nodes, as ``summary`` lists them.
        fn: What to call, by default ``model``.
        grads: Add ``"grad_input"`` and ``"grad_output"``, the gradients of the scalar that ``fn``
            returns. No ``.grad`` is touched.
        stop: End the call as soon as all that is selected has run once. The result is ``None``.
        keep: What to store of each tensor, in place of a copy: ``lambda t: t[:, -1].cpu()``. A
            slice is copied, so that later changes do not reach it; the tensor itself is not.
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
    modules, queries = sort_targets(model, where)
    require_hookable(model, modules)
    function = model if fn is None else fn
    running = threading.local()

    def run(*args: object, **kwargs: object) -> tuple[object, IoDict]:
        recording = _Recording(modules, queries, running, keep)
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
        modules: dict[str, nn.Module],
        queries: list[NodeQuery],
        running: threading.local,
        keep: Callable[[torch.Tensor], object] | None,
    ) -> None:
        self.targets: dict[str, _Target] = dict(modules)
        self.modules = set(modules.values())
        self.unresolved = list(queries)
        self.running = running
        self.keep = keep
        self.awaited: set[_Target] = set()  # what has yet to run
        self.stops = False
        self.saw_transform = False
        self.zero: torch.Tensor | None = None
        self.aliases = Aliases()
        self.open_calls: dict[_Target, list[_Call]] = defaultdict(list)
        self.calls: dict[_Target, list[_Call]] = defaultdict(list)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        undo = ExitStack()
        try:
            undo.callback(setattr, self.running, "recording", self._current())
            self.running.recording = self
            with _REGISTRATION:
                for module in self.modules:
                    undo.push(module.register_forward_pre_hook(self._on_start, with_kwargs=True))
                    undo.push(module.register_forward_hook(self._on_end))
                for gm in dict.fromkeys(query.gm for query in self.unresolved):
                    if graphs_of(gm):
                        self._hook_nodes(gm, undo)
                    else:
                        undo.enter_context(on_new_graphs(gm, partial(self._hook_nodes, gm, undo)))
            # A glob takes in containers such as ModuleList, which are never called.
            self.awaited.update(each for each in self.modules if can_be_called(each))
            yield
        finally:
            with _REGISTRATION:
                undo.close()

    def _hook_nodes(self, gm: fx.GraphModule, undo: ExitStack, _: fx.Graph | None = None) -> None:
        """All at once, since another tracer's graph is compiled again for each addition."""
        hooks = []
        for query in [each for each in self.unresolved if each.gm is gm]:
            self.unresolved.remove(query)
            hooks += query.hooks(
                self._on_node_start, self._on_keywords, self._on_node_end, skipping=self.targets
            )
            self.targets.update({name: name for name in query.names()})
            self.awaited.update(query.names())
        undo.push(add_hooks(gm, hooks))

    def run_until_recorded(self, function: Callable[[], object]) -> None:
        self.stops = True
        try:
            function()
        except _Recorded as ending:
            if ending.args[0] is not self:  # it is that of a capture around this one
                raise

    def run_with_gradients(self, function: Callable[[], object]) -> object:
        create_graph = torch.is_grad_enabled()
        finished: dict[_Target, list[_Call]] = defaultdict(list)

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
        for path, target in self.targets.items():
            entries = [dict(call.values) for call in self.calls[target]]
            io_dict[path] = dict(entries[-1]) if entries else {}
            if len(entries) > 1:
                io_dict[path]["calls"] = entries
        return cast(IoDict, map_leaves(_tensor_or_gap, io_dict)) if inside_transform() else io_dict

    def _settle(self) -> None:
        """Bring the recorded values out of the transforms that ``fn`` itself applied."""
        if not self.saw_transform:
            return
        for path, target in self.targets.items():
            if escaped_from_vmap([call.values for call in self.calls[target]]):
                raise HookError(
                    f"fn calls {describe_path(path)} under a torch.vmap of its own, from which "
                    "values cannot be taken. Apply vmap to the captured function instead: "
                    "torch.vmap(fxhooks.capture(model, where, fn=fn_of_one_sample))"
                )
            for call in self.calls[target]:
                call.values = map_tensors(shed_finished, call.values)

    def _current(self) -> "_Recording | None":
        """The innermost call of the captured function on this thread."""
        return getattr(self.running, "recording", None)

    def _stored(self, value: object) -> object:
        return map_tensors(self._stored_tensor, unwrap_single(value))

    def _stored_tensor(self, tensor: torch.Tensor) -> object:
        self.saw_transform = self.saw_transform or len(layers(tensor)) > 1
        if self.keep is None:
            return tensor.clone()
        return map_tensors(partial(_apart_from, tensor), self.keep(tensor))

    def _on_node_start(self, name: str, node: fx.Node, args: Args) -> Args | None:
        replaced = self._on_start(name, args, {})
        return None if replaced is None else replaced[0]

    def _on_keywords(self, name: str, node: fx.Node, args: Args) -> None:
        if self._current() is self and self.open_calls[name]:
            self.open_calls[name][-1].values["kwargs"] = self._stored(args[0])

    def _on_node_end(self, name: str, node: fx.Node, args: Args, output: object) -> object:
        if not self.open_calls[name]:  # a value without arguments has no start
            self._on_start(name, (), {})
        return self._on_end(name, args, output)

    def _on_start(self, target: _Target, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if self._current() is not self:
            return None
        call = _Call({"input": self._stored(args)})
        if kwargs:
            call.values["kwargs"] = self._stored(kwargs)
        self.open_calls[target].append(call)
        if self.zero is None:
            return None
        call.inputs = [Probed(argument, self.zero, self.aliases) for argument in args]
        return tuple(argument.value for argument in call.inputs), kwargs

    def _on_end(self, target: _Target, args: Args, output: object) -> object:
        if self._current() is not self or not self.open_calls[target]:
            return None
        call = self.open_calls[target].pop()
        call.values["output"] = self._stored(output)
        self.calls[target].append(call)
        self.awaited.discard(target)
        if self.stops and not (self.awaited or self.unresolved):
            raise _Recorded(self)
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


def _apart_from(whole: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """A slice is a view, which would hold on to the whole, and follow its later changes."""
    is_part = memory_of(kept) == memory_of(whole) and not kept.is_same_size(whole)
    return kept.clone() if is_part else kept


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
