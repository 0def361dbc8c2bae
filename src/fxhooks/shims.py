"""The two nodes that bracket a module traced through, and run its hooks as its call would.

A graph has a module's operations, and no call of it, so ``nn.Module.__call__`` never runs the
module's hooks. The shims are the two halves of that method::

    call = enter(block, (x,), {})   # the pre-hooks, and the start of the backward hooks
    y = call[0].relu()              # the module's own nodes, on what the pre-hooks have left
    y = leave(call, y)              # the forward hooks, and the end of the backward hooks

Both read the module's hook tables at each call, so hooks can come and go after tracing. A hook may
also change what the trace took as fixed, such as the length of a tuple. A shim's ``layout`` says
what that is (``layouts.py``). ``enter`` and ``leave`` then raise. Generated code calls ``start``
and ``finish`` in their place, which only note the change, so that another graph can carry on.

The signatures of ``enter``, ``leave`` and ``abandon`` are part of the saved format.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils.hooks import BackwardHook

from fxhooks.compat import module_calls, nn_internals
from fxhooks.errors import HookError, UnreachableHookWarning, describe_path
from fxhooks.objects import layouts
from fxhooks.objects.layouts import Layout
from fxhooks.objects.stand_ins import StandIn

Keywords = dict[str, object]
Receivers = Mapping[int, nn.Module] | None


class Call:
    """One open call of a module. Index it for an argument, as the pre-hooks left it.

    Attributes:
        backward: PyTorch's helper for the full backward hooks of this call, if there are any.
        legacy_backward: the hooks from ``register_backward_hook``.
        hooked: whether forward hooks are still to run, at the end or after an error.
        change: what a hook has done that the graph cannot follow, if anything.
        receivers: by a hook's key, the object to give that hook in place of the module.
    """

    backward: BackwardHook | None = None
    legacy_backward: Sequence[object] = ()
    hooked = True
    change: str | None = None

    def __init__(
        self, module: nn.Module, args: Any, kwargs: Any, path: str, receivers: Receivers
    ) -> None:
        self.module, self.args, self.kwargs, self.path = module, args, kwargs, path
        self.receivers = receivers or {}

    def __getitem__(self, key: int | str) -> object:
        return self.kwargs[key] if isinstance(key, str) else self.args[key]

    def run_hook(self, key: int, hook: Callable[..., object], output: object) -> object:
        """Run one forward hook, and return the output as it leaves it."""
        module = self.receivers.get(key, self.module)
        if module_calls.takes_kwargs(self.module, key):
            result = hook(module, self.args, self.kwargs, output)
        else:
            result = hook(module, self.args, output)
        return output if result is None else result

    def unwind(self, error: BaseException) -> None:
        """End the call because the module's body raised."""
        if self.hooked and isinstance(error, Exception):
            self.fail(None, [])

    def fail(self, output: object, fired: list[int]) -> None:
        """Run the ``always_call`` hooks that have not fired, and end the call."""
        self.hooked = False
        for key, hook in module_calls.forward_hooks(self.module):
            try:
                if key not in fired and module_calls.is_always_called(self.module, key):
                    output = self.run_hook(key, hook, output)
            except Exception as error:
                warnings.warn(
                    f"A forward hook with ``always_call=True`` on {self.describe()} raised while "
                    f"another error was on its way, and was silenced: {error}",
                    stacklevel=2,
                )

    def describe(self) -> str:
        return f"module {self.path!r}" if self.path else f"a {type(self.module).__name__}"

    def note(self, kind: str, change: str | None) -> None:
        if change and not self.change:
            self.change = f"A {kind} on {self.describe()} {change}"

    def refusal(self) -> HookError:
        return HookError(
            f"{self.change}. The graph was recorded with that fixed, and cannot follow. Register "
            "the hook before tracing, or keep the module whole with leaf_modules=."
        )


@fx.has_side_effect
def enter(
    module: nn.Module, args: Any, kwargs: Keywords, path: str = "", layout: Layout = None, /
) -> Call:
    """Run the pre-hooks of ``module`` and start its backward hooks."""
    call = start(module, args, kwargs, path, layout)
    if call.change:
        call.fail(None, [])
        raise call.refusal()
    return call


def start(
    module: nn.Module,
    args: Any,
    kwargs: Keywords,
    path: str = "",
    layout: Layout = None,
    receivers: Receivers = None,
) -> Call:
    """``enter`` for generated code, which looks at ``change`` and may carry on in another graph."""
    if type(module) is StandIn:
        module = module.real_module()
    call = Call(module, args, dict(kwargs), path, receivers)
    pre_hooks = module_calls.pre_hooks(module)
    if module_calls.has_backward_hooks(module):
        before, full, call.legacy_backward = _backward_hooks(call)
        if before or full:
            call.backward = BackwardHook(module, full, before)
    elif not pre_hooks:
        # As in eager, a hook added during a call that began with none waits for the next call.
        call.hooked = len(module_calls.forward_hooks(module)) > 0
    try:
        if pre_hooks:
            _run_pre_hooks(call, pre_hooks, layout)
        if call.backward is not None:
            call.args = call.backward.setup_input_hook(call.args)
    except Exception:
        call.fail(None, [])
        raise
    return call


def _backward_hooks(call: Call) -> list[list[Callable[..., object]]]:
    """The backward pre-hooks, full hooks and legacy hooks, each bound to its receiver, if any."""

    def bound(hook: Callable[..., object], receiver: nn.Module) -> Callable[..., object]:
        return lambda _, *gradients: hook(receiver, *gradients)

    tables = nn_internals.hook_tables(call.module)
    own = {**tables["backward pre-hook"], **tables["backward hook"]}
    moved = {id(own[key]): bound(own[key], to) for key, to in call.receivers.items() if key in own}
    groups = nn_internals.backward_hooks(call.module)
    return [[moved.get(id(hook), hook) if moved else hook for hook in group] for group in groups]


def _run_pre_hooks(call: Call, hooks: module_calls.Hooks, layout: Layout) -> None:
    with_kwargs = getattr(call.module, nn_internals.PRE_HOOKS_WITH_KWARGS)
    # Only a hook that is handed a container can change something without returning it.
    may_change = layout or with_kwargs
    before = layouts.outline_arguments(call.args, call.kwargs, layout) if may_change else None
    for key, hook in hooks:
        module = call.receivers.get(key, call.module)
        if key not in with_kwargs:
            if (result := hook(module, call.args)) is not None:
                before = before or layouts.outline_arguments(call.args, call.kwargs, layout)
                call.args = result if isinstance(result, tuple) else (result,)
        elif (result := hook(module, call.args, call.kwargs)) is not None:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise RuntimeError(
                    f"A forward pre-hook with with_kwargs=True on {call.describe()} must return "
                    f"None or a tuple of (new_args, new_kwargs), not {result}."
                )
            call.args, call.kwargs = result
    if before is not None:
        call.note("forward pre-hook", layouts.change_in_arguments(before, call.args, call.kwargs))


@fx.has_side_effect
def leave(call: Call, output: Any, layout: Layout = None, /) -> Any:
    """Run the forward hooks of the module that was entered, and end its backward hooks."""
    output = finish(call, output, layout)
    if call.change:
        raise call.refusal()
    return output


def finish(call: Call, output: Any, layout: Layout = None) -> Any:
    """``leave`` for generated code, which looks at ``change`` itself."""
    call.change = None
    if not call.hooked:
        return output
    before = None if layout is None else layouts.outline(output, layout)
    fired: list[int] = []
    try:
        for key, hook in module_calls.forward_hooks(call.module):
            fired.append(key)
            output = call.run_hook(key, hook, output)
        if before is not None:
            call.note("forward hook", layouts.change(before, output, "the output"))
        if call.backward is not None or call.legacy_backward:
            output = _end_backward_hooks(call, output)
    except Exception:
        call.fail(output, fired)
        raise
    call.hooked = False  # so that an error from here on does not run them again
    return output


def call_with_hooks(
    module: nn.Module,
    forward: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Keywords,
    receivers: Receivers = None,
) -> object:
    """What calling ``module`` would do, with ``forward`` in the place of its own."""
    call = start(module, args, kwargs, "", None, receivers)
    try:
        output = forward(*call.args, **call.kwargs)
    except Exception as error:
        call.unwind(error)
        raise
    return finish(call, output)


def _end_backward_hooks(call: Call, output: Any) -> Any:
    if call.backward is not None:
        if not isinstance(output, torch.Tensor | tuple):
            warnings.warn(
                f"For backward hooks to be called, {call.describe()} must return a Tensor or a "
                f"tuple of Tensors, not {type(output)}.",
                stacklevel=2,
            )
        output = call.backward.setup_output_hook(output)
    if call.legacy_backward and (grad_fn := _first_tensor(output).grad_fn) is not None:
        attach = nn_internals.attach_legacy_backward_hooks
        attach(call.module, call.legacy_backward, call.args, output, grad_fn)
    return output


def _first_tensor(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, dict):
        return next(each for each in output.values() if isinstance(each, torch.Tensor))
    return _first_tensor(output[0])


@fx.has_side_effect
def abandon(call: Call, /) -> None:
    """Stand in for ``leave`` where the graph stops before the module's end.

    As after an error, only the ``always_call`` hooks run: they undo what a pre-hook has set up.
    """
    warn_if_unreachable(call.module, call.path)
    if call.hooked:
        call.fail(None, [])


def warn_if_unreachable(module: nn.Module, path: str) -> None:
    """Warn of hooks that wait for the end of a module that is cut midway."""
    tables = nn_internals.hook_tables(module)
    waits = any(not module_calls.is_always_called(module, key) for key in tables["forward hook"])
    if waits or tables["backward hook"] or tables["backward pre-hook"]:
        warnings.warn(
            f"The graph stops inside {describe_path(path)}, so its forward and backward hooks do "
            "not fire. Ask for its output too, or hook a module that runs to its end.",
            UnreachableHookWarning,
            stacklevel=3,
        )


fx.wrap("enter")
fx.wrap("leave")
fx.wrap("abandon")
