"""The operator ``fxhooks::tap``, and the wrapper that puts it round each selected module.

``tap([*tensors, flags], run, site)`` returns the tensors as the hooks left them, and then new
flags that say of each whether it was kept. Each tap takes the flags of the one before and the
program returns the last, so that no pass drops or reorders them. They also keep the lists from
being empty, which AOTInductor cannot pass. ``run`` tells the C++ side (detail/tap.h) whose hooks
to call. The schema is part of the file format.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fxhooks.deploy.readers import Readers, TapLink
from fxhooks.objects.nesting import (
    Args,
    Keys,
    Kwargs,
    Nest,
    prepare_write_back,
    tensors_by_place,
    tensors_in,
    with_tensors,
)

Listener = Callable[[int, list[torch.Tensor]], list[torch.Tensor]]
_listener: ContextVar[Listener | None] = ContextVar("fxhooks_tap_listener", default=None)


@dataclass(frozen=True)
class TapSite:
    """One side of one call of a module."""

    path: str
    is_output: bool
    places: tuple[Keys, ...]
    """For each tensor, the keys that lead to it in the arguments or the output."""
    shared: tuple[bool, ...]
    """For each tensor, whether other code reads its memory later."""


@torch.library.custom_op(
    "fxhooks::tap", mutates_args=(), schema="(Tensor[] items, Tensor run, int site) -> Tensor[]"
)
def tap(items: Sequence[torch.Tensor], run: torch.Tensor, site: int) -> list[torch.Tensor]:
    tensors, listener = items[:-1], _listener.get()
    values = listener(site, list(tensors)) if listener else tensors
    kept = [value is tensor for value, tensor in zip(values, tensors, strict=True)]
    copies = [value.clone(memory_format=torch.contiguous_format) for value in values]
    return [*copies, torch.tensor([*kept, True], device="cpu")]


@tap.register_fake
def _tap_shapes(items: Sequence[torch.Tensor], run: torch.Tensor, site: int) -> list[torch.Tensor]:
    copies = [tensor.new_empty(tensor.shape) for tensor in items[:-1]]
    return [*copies, run.new_empty(len(items), dtype=torch.bool)]


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Have ``listener(site, tensors)`` play the C++ hooks, while a program runs in Python."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class TappedModel(nn.Module):
    """A model as a function of flat tensors, with taps. ``report`` receives their sites."""

    def __init__(
        self,
        model: nn.Module,
        args: Args,
        points: dict[str, nn.Module],
        report: Callable[[list[TapSite]], None],
    ) -> None:
        super().__init__()
        self.model = model
        # In closures, or export would take the example for state and the points for children.
        self._arguments = lambda tensors: with_tensors(args, tensors)
        self._points = lambda: points
        self._report = report

    def forward(self, run: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        taps = _Taps(run)
        with ExitStack() as stack:
            for path, module in self._points().items():
                before, after = partial(taps.before, path), partial(taps.after, path)
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after))
            with taps.readers:
                outputs = tensors_in(self.model(*self._arguments(tensors)))
        taps.readers.note_reads([*outputs, *self.parameters(), *self.buffers()])
        self._report(taps.sites())
        return (*outputs, taps.last)


class _Taps:
    """The taps of one trace."""

    def __init__(self, run: torch.Tensor) -> None:
        self.readers = Readers()
        self.last = run
        self._run = run
        self._taps: list[tuple[str, bool, tuple[Keys, ...], list[TapLink]]] = []
        self._open_calls: list[Callable[[], None]] = []

    def before(
        self, path: str, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        tapped = self._tap(path, False, (args, kwargs))
        self._open_calls.append(prepare_write_back((args, kwargs), tapped))
        return tapped

    def after(self, path: str, module: nn.Module, args: Args, output: object) -> object:
        self._open_calls.pop()()
        return self._tap(path, True, output)

    def sites(self) -> list[TapSite]:
        return [
            TapSite(path, is_output, places, tuple(map(self.readers.is_shared, links)))
            for path, is_output, places, links in self._taps
        ]

    def _tap(self, path: str, is_output: bool, nest: Nest) -> Nest:
        sources = tensors_in(nest)
        *values, self.last = tap([*sources, self.last], self._run, len(self._taps))
        # Code after the tap may rely on the original's strides, in a view.
        copies = [torch.empty_like(s).copy_(v) for s, v in zip(sources, values, strict=True)]
        kept = [self.last[index].to(source.device) for index, source in enumerate(sources)]
        links = list(map(self.readers.link, sources, copies, kept))
        self._taps.append((path, is_output, tuple(tensors_by_place(nest)), links))
        return with_tensors(nest, copies) if copies else nest
