"""An extractor's features from the model's own code, for a call that no graph serves.

The code runs on the pruned model, made whole again with stand-ins for what that has dropped. Node
hooks hand each feature to a tap, and an exception ends the call after the last. A stand-in has no
weights, so each of its tensors is a ``_DroppedWeight``, which decides what happens if it is used.
"""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxhooks.compat import nn_internals
from fxhooks.compat.nn_internals import buffer_table, parameter_table
from fxhooks.eager.hook import Hook
from fxhooks.errors import GuardError
from fxhooks.features import requests, taps
from fxhooks.features.recipe import ExtractorRecipe
from fxhooks.features.remainder import Member, Remainder
from fxhooks.features.requests import Request
from fxhooks.ir.sites import Site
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
    recipe: ExtractorRecipe, root: nn.Module, hooks: list[Hook], args: Args, kwargs: Kwargs
) -> dict[str, object]:
    """The features of one call. ``root`` is the pruned model, and ``hooks`` are the user's."""
    model, mode = recipe.remainder.completed(root), root.training
    wanted = recipe.found.get(mode) or requests.resolve(None, model, recipe.wanted[mode], mode)
    collector = _Collector(model, wanted)
    _guard_stand_ins(recipe.remainder, root, model, collector.stop_if_all_have_come)
    output = None
    with contextlib.ExitStack() as stack:
        stack.callback(_hand_back, recipe.remainder, root, model)
        stack.enter_context(contextlib.suppress(_Finished))
        for tap in (each for alike in collector.taps.values() for each in alike):
            stack.enter_context(taps.opened(tap))
        every = (*hooks, *collector.deliveries)
        output = Firing().run_model(model, recipe.method, every, args, kwargs)
    return collector.features(output)


class _Collector:
    """The taps of one call.

    Attributes:
        taps: for each request its own tap, and those for the same value in its ``Sequential``.
        deliveries: the node hooks that serve the taps.
    """

    def __init__(self, model: nn.Module, wanted: list[Request]) -> None:
        self.taps: dict[Request, list[taps.Tap]] = {request: [] for request in wanted}
        self.deliveries: list[Hook] = []
        self._order: list[Request] = []
        self._grad_mode = torch.is_grad_enabled()
        for request in wanted:
            if (site := request.site) is None:
                continue
            paths = list(requests.same_values(model, site.module or "", request.is_input))
            others = [Site(path, path, -1) for path in paths[1:] if site.module]
            self.taps[request] = [self._tap(model, request, each) for each in (site, *others)]

    def _tap(self, model: nn.Module, request: Request, site: Site) -> taps.Tap:
        if request.is_input:
            module = model.get_submodule(str(site.module))
            tap = taps.Tap(taps.INPUT, site.name, module, takes_last=site.call != 0)
        else:
            tap = taps.Tap(taps.NODE, site.name, None, is_optional=site.is_from_glob)
            self.deliveries.append(Hook(site, taps.Delivery(site.name), optional=True))

        def on_take() -> None:
            self._order.append(request)
            # A reentrant checkpoint must return, or its result would have no gradient.
            is_free = torch.is_grad_enabled() == self._grad_mode
            if is_free and all(map(self._is_final, self.taps)):
                raise _Finished

        tap.on_take = on_take
        return tap

    def _is_final(self, request: Request) -> bool:
        site = request.site
        may_come_again = site is None or site.call == -1 or "*" in site.name
        return not may_come_again and bool(self.taps[request][0].taken)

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
        name = getattr(func, "__self__", func).__name__ if func.__name__ == "__get__" else None
        if (name or func.__name__) in ("shape", "dtype", "device", "ndim", "size", "dim"):
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = map_tensors(
            lambda each: each.fetch() if isinstance(each, cls) else each, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def _guard_stand_ins(
    remainder: Remainder, root: nn.Module, model: nn.Module, stop: Callable[[], None]
) -> None:
    """Make each stand-in's tensors ``_DroppedWeight``s, and give it the real settings and hooks."""
    held = {id(each) for each in (*root.modules(), *root.parameters())}

    def guard(path: str, table: dict[str, Any], name: str, real: Any) -> None:
        stand_in = table.get(name)
        if stand_in is None or stand_in is real or id(stand_in) in held:
            return
        if isinstance(stand_in, torch.Tensor):
            table[name] = stand_in.detach().as_subclass(_DroppedWeight)
            table[name].fetch = lambda: _use(path, real, stop).to(stand_in)
            return
        if real is not None:
            own = (*nn_internals.MEMBER_TABLES, "training", "forward", nn_internals.COMPILED_CALL)
            vars(stand_in).update({k: v for k, v in vars(real).items() if k not in own})
        for inner in nn_internals.MEMBER_TABLES:
            for key in list(getattr(stand_in, inner)):
                member = None if real is None else getattr(real, inner).get(key)
                guard(join(path, key), getattr(stand_in, inner), key, member)
        for key in [k for k, v in vars(stand_in).items() if isinstance(v, torch.Tensor)]:
            guard(join(path, key), vars(stand_in), key, getattr(real, key, None))

    for path, table, name, real in remainder.missing(root):
        guard(join(path, name), getattr(model.get_submodule(path), table), name, real)


def _use(path: str, real: Member | None, stop: Callable[[], None]) -> torch.Tensor:
    stop()
    if not isinstance(real, torch.Tensor) or (real.requires_grad and torch.is_grad_enabled()):
        why = "no longer exists" if real is None else "its optimizer would never train"
        raise GuardError(
            f"No graph serves this call, and the model's own code needs {path!r}, which the "
            f"extractor dropped and which {why}. Create the extractor with example inputs like "
            "these."
        )
    return real


def _hand_back(remainder: Remainder, root: nn.Module, model: nn.Module) -> None:
    """Keep what the model's code has assigned to the modules that were copied for the call."""
    for path in remainder.copies():
        own, used = root.get_submodule(path), model.get_submodule(path)
        for name, value in vars(used).items():
            is_rebound = isinstance(value, types.MethodType) or name == "forward"
            if name not in nn_internals.MODULE_STATE and not is_rebound:
                vars(own)[name] = value
        for table in (parameter_table, buffer_table):
            table(own).update({k: v for k, v in table(used).items() if k in table(own)})
