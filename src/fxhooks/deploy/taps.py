"""The operator ``fxhooks::tap``, and the wrapper that puts it round each selected module.

``tap([*tensors, flags], run, site)`` returns the tensors as the hooks left them, and then new
flags that say of each whether it was kept. Each tap takes the flags of the one before and the
program returns the last, so that no pass drops or reorders them. They also keep the lists from
being empty, which AOTInductor cannot pass. ``run`` tells the C++ side (detail/tap.h) whose hooks
to call. The schema is part of the file format.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxhooks.hooks.observing import observe
from fxhooks.objects import nesting
from fxhooks.objects.nesting import Args, Keys, Kwargs, Nest, tensors_in, with_tensors
from fxhooks.recording.aliases import Aliases, Link, memory_of

Listener = Callable[[int, list[Tensor]], list[Tensor]]
_listener: ContextVar[Listener | None] = ContextVar("fxhooks_tap_listener", default=None)


@dataclass(frozen=True)
class TapSite:
    """One side of one call of a module.

    Attributes:
        places: For each tensor, the keys that lead to it in the arguments or the output.
        shared: For each tensor, whether other code reads its memory later. A C++ hook may not
            change such a one in place.
    """

    path: str
    is_output: bool
    places: tuple[Keys, ...]
    shared: tuple[bool, ...]


@torch.library.custom_op(
    "fxhooks::tap", mutates_args=(), schema="(Tensor[] items, Tensor run, int site) -> Tensor[]"
)
def tap(items: Sequence[Tensor], run: Tensor, site: int) -> list[Tensor]:
    tensors, listener = items[:-1], _listener.get()
    values = listener(site, list(tensors)) if listener else tensors
    kept = [value is tensor for value, tensor in zip(values, tensors, strict=True)]
    copies = [value.clone(memory_format=torch.contiguous_format) for value in values]
    return [*copies, torch.tensor([*kept, True], device="cpu")]


@tap.register_fake
def _tap_shapes(items: Sequence[Tensor], run: Tensor, site: int) -> list[Tensor]:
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


def with_taps(
    model: nn.Module, args: Args, points: dict[str, nn.Module], sites: list[TapSite]
) -> nn.Module:
    """The model as a function of ``run`` and the tensors in ``args``. A call fills ``sites``."""

    # A closure, or export would take the example for state and the points for children.
    class TappedModel(nn.Module):
        def forward(self, run: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            taps = _Taps(run)
            with observe(model, taps.before, taps.after, modules=points), taps:
                outputs = tensors_in(model(*with_tensors(args, tensors)))
            taps.note_reads([*outputs, *model.parameters(), *model.buffers()])
            sites[:] = [
                TapSite(path, is_output, places, tuple(map(taps.is_shared, links)))
                for path, is_output, places, links in taps.made
            ]
            return (*outputs, taps.flags)

    tapped = TappedModel()
    tapped.model = model
    return tapped


@dataclass(eq=False)
class _TapLink(Link):
    """A tensor and the copy that a tap made of it. The compiler drops copies that nothing reads."""

    kept: Tensor  # a run-time flag: no hook replaced the tensor, so the two are still one
    tap: int  # the tap's number

    def carry(self, changed: Tensor, other: Tensor) -> None:
        other.copy_(torch.where(self.kept, changed, other))


class _Taps(Aliases):
    """Makes the taps of one trace, and sees each operation between them.

    A tap passes on copies, so it links each to its original: a later change in place reaches both,
    as it would in eager. It also notes which tap was the last before each read of a tensor.

    Attributes:
        flags: What the last tap has returned.
        made: For each tap its path, whether it is on an output, its places and its links.
    """

    def __init__(self, run: Tensor) -> None:
        super().__init__()
        self.flags = self._run = run
        self.made: list[tuple[str, bool, tuple[Keys, ...], list[_TapLink]]] = []
        self._write_backs: list[Callable[[], None]] = []  # one for each open call
        self._last_read: dict[object, int] = {}  # by memory, the number of taps made by then

    def before(self, path: str, _: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        tapped = self._tap(path, False, (args, kwargs))
        self._write_backs.append(nesting.prepare_write_back((args, kwargs), tapped))
        return tapped

    def after(self, path: str, _: nn.Module, args: Args, kwargs: Kwargs, output: object) -> object:
        self._write_backs.pop()()
        return self._tap(path, True, output)

    def _tap(self, path: str, is_output: bool, nest: Nest) -> Nest:
        sources, number = nesting.tensors_by_place(nest), len(self.made)
        *values, self.flags = tap([*sources.values(), self.flags], self._run, number)
        links = []
        for index, source in enumerate(sources.values()):
            # Code after the tap may rely on the original's strides, in a view.
            copy = torch.empty_like(source).copy_(values[index])
            links.append(_TapLink(source, copy, self.flags[index].to(source.device), number))
        for link in links:
            self.add(link)
        self.made.append((path, is_output, tuple(sources), links))
        return with_tensors(nest, [link.copy for link in links]) if links else nest

    def ignores(self, func: object, kwargs: object) -> bool:
        return False

    def note_call(self, operands: list[Tensor], changed: list[Tensor], result: object) -> None:
        if changed or tensors_in(result):  # asking for a shape reads no values
            self.note_reads(operands)

    def note_reads(self, tensors: Sequence[Tensor]) -> None:
        self._last_read |= dict.fromkeys(map(memory_of, tensors), len(self.made))

    def is_shared(self, link: _TapLink) -> bool:
        """Whether eager would read this tensor's memory after the tap, other than by the copy.

        In eager, a tensor and the copies that earlier taps have linked it to are the same memory.
        """
        earlier = [
            each for *_, links in self.made[: link.tap + 1] for each in links if each is not link
        ]
        memory = memory_of(link.original)
        for each in reversed(earlier):
            if memory_of(each.copy) == memory:
                memory = memory_of(each.original)
        family = {memory}
        for each in earlier:
            if memory_of(each.original) in family:
                family.add(memory_of(each.copy))
        return any(self._last_read.get(member, 0) > link.tap for member in family)
