"""An extractor's features from the model's own code, for a call that no graph serves.

The code runs on the pruned model, made whole again with stand-ins for what that has dropped. Node
hooks hand each feature to a tap, and an exception ends the call after the last. A stand-in has no
weights, so each of its tensors is a ``_DroppedWeight``, which decides what happens if it is used.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from fxhooks.compat import nn_internals
from fxhooks.compat.tracing import without_dispatch_modes, without_function_modes
from fxhooks.eager.hook import Hook
from fxhooks.features import requests, taps
from fxhooks.features.follower import Follower, tables_of
from fxhooks.features.recipe import ExtractorRecipe
from fxhooks.features.remainder import Remainder, require_usable
from fxhooks.objects.nesting import Args, Kwargs, map_tensors
from fxhooks.objects.selection import join
from fxhooks.runtime.firing import Firing


class _Finished(Exception):
    """Ends the model's code. Like any error, it lets the ``always_call`` hooks run."""


def is_possible(recipe: object) -> bool:
    """Whether node hooks on the model's own code can deliver every feature of ``recipe``.

    They cannot deliver a feature that is no operation on tensors, such as an item of a tuple.
    """
    if not isinstance(recipe, ExtractorRecipe) or isinstance(recipe.whole, ExtractorRecipe):
        return False
    sites = (request.site for found in recipe.found.values() for request in found)
    return all(s is None or s.module or s.address or s.inner or s.is_bare for s in sites)


def run(
    recipe: ExtractorRecipe, root: nn.Module, hooks: Iterable[Hook], args: Args, kwargs: Kwargs
) -> dict[str, object]:
    """The features of one call. ``root`` is the pruned model, and ``hooks`` are the extractor's."""
    with without_dispatch_modes(), without_function_modes():  # an export must not record stand-ins
        model, mode, output = recipe.remainder.completed(root), root.training, None
        wanted = recipe.found.get(mode) or requests.resolve(None, model, recipe.wanted[mode], mode)
        collector = _Collector(model, wanted)
        _guard_stand_ins(recipe.remainder, root, model, collector.stop_if_all_have_come)
    users = (hook for hook in hooks if not isinstance(hook.function, taps.Delivery))
    with contextlib.ExitStack() as stack:
        for path in recipe.remainder.copies():  # what the model's code assigns must last
            stack.callback(Follower(model.get_submodule(path), root.get_submodule(path)).catch_up)
        if torch.compiler.is_exporting():  # its tracer loses count of the calls that an error ends
            stack.callback(setattr, nn.Module, "__call__", nn.Module.__call__)
            nn.Module.__call__ = nn_internals.MODULE_CALL  # type: ignore[method-assign]
        stack.enter_context(contextlib.suppress(_Finished))
        for tap in (each for alike in collector.taps.values() for each in alike):
            stack.enter_context(taps.opened(tap))
        output = Firing().run_model(model, recipe.method, (*users, *collector.hooks), args, kwargs)
    return collector.features(output)


class _Collector:
    """The taps of one call.

    Attributes:
        taps: for each request its own tap, and those for the same value in its ``Sequential``.
        hooks: the node hooks that serve the taps.
    """

    def __init__(self, model: nn.Module, wanted: list[requests.Request]) -> None:
        self.taps: dict[requests.Request, list[taps.Tap]] = {request: [] for request in wanted}
        self.hooks: list[Hook] = []
        self._order: list[requests.Request] = []
        self._awaited, self._grad_mode = set(wanted), torch.is_grad_enabled()
        for request in wanted:
            _, site, is_input = request
            for each in requests.same_values(model, site, is_input) if site else ():
                if is_input:
                    module = model.get_submodule(str(each.module))
                    tap = taps.Tap(taps.INPUT, each.name, module, takes_last=each.call != 0)
                else:
                    tap = taps.Tap(taps.NODE, each.name, None, is_optional=each.is_from_glob)
                    self.hooks.append(Hook(each, taps.Delivery(each.name), optional=True))
                may_come_again = each.call == -1 or "*" in each.name
                tap.on_take = functools.partial(self._note, request, may_come_again)
                self.taps[request].append(tap)

    def _note(self, request: requests.Request, may_come_again: bool) -> None:
        self._order.append(request)
        if not may_come_again:
            self._awaited.discard(request)
        # A reentrant checkpoint must return, or its result would have no gradient.
        if not self._awaited and torch.is_grad_enabled() == self._grad_mode:
            raise _Finished

    def stop_if_all_have_come(self) -> None:
        if all(any(tap.taken or tap.is_optional for tap in each) for each in self.taps.values()):
            raise _Finished

    def features(self, output: object) -> dict[str, object]:
        features: dict[str, object] = {}
        for request in dict.fromkeys([*self._order, *self.taps]):
            if alike := self.taps[request]:
                tap = next((each for each in alike if each.taken), alike[0])
                features = taps.add_to(features, request.key, tap)
            else:
                features[request.key] = output
        return features


class _DroppedWeight(torch.Tensor):
    """Has the shape and the dtype of a weight. An operation on it gets what ``fetch`` gives."""

    fetch: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if name in ("shape", "dtype", "device", "ndim", "size", "dim"):
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = map_tensors(lambda x: x.fetch() if type(x) is cls else x, (args, kwargs))
        return func(*args, **kwargs or {})


def _guard_stand_ins(
    remainder: Remainder, root: nn.Module, model: nn.Module, stop: Callable[[], None]
) -> None:
    """Make each stand-in's tensors ``_DroppedWeight``s, and give it the real settings and hooks."""
    held = {id(each) for each in (*root.modules(), *root.parameters())}

    def fetch(path: str, real: Any, like: torch.Tensor) -> torch.Tensor:
        stop()
        require_usable(path, real)
        return real.to(like)

    def guard(path: str, table: dict[str, Any], real: Any) -> None:
        stand_in = table.get(name := path.rpartition(".")[2])
        if stand_in is real or id(stand_in) in held:
            return
        if isinstance(stand_in, torch.Tensor):
            table[name] = stand_in.detach().as_subclass(_DroppedWeight)
            table[name].fetch = functools.partial(fetch, path, real, stand_in)
        elif isinstance(stand_in, nn.Module):
            own = (*nn_internals.MEMBER_TABLES, "training", "forward", nn_internals.COMPILED_CALL)
            settings = {} if real is None else vars(real)
            vars(stand_in).update({k: v for k, v in settings.items() if k not in own})
            for inner in tables_of(stand_in):
                for key in list(inner):
                    guard(join(path, key), inner, getattr(real, key, None))

    for path, table, real in remainder.missing(root):
        guard(path, getattr(model.get_submodule(path.rpartition(".")[0]), table), real)
