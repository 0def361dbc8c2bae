"""Features for which a graph has no node, as they lie in a leaf, a whole function or a checkpoint.

A *tap* is open in one thread while that code runs, and hooks hand it the value::

    tap = Tap(OUTPUT, "encoder.layers.0", layer)
    with opened(tap):
        x = encoder(x)
    return add_to(features, key, tap)

A module's input or output comes through a module hook, which also works in a stripped graph. Any
other value comes through a ``Delivery``, a node hook that the extractor keeps on itself.
"""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import fx, nn

from fxhooks.compat import dispatcher
from fxhooks.eager.hook import Hook
from fxhooks.eager.parts import watching
from fxhooks.errors import HookError, UnreachableHookWarning
from fxhooks.ir import attention, nodes
from fxhooks.objects.nesting import Args, Kwargs, map_tensors, tensors_in
from fxhooks.objects.safe_copies import copy_on_gradient_path

# The kinds of tap, besides the names of the parts of a multi-head layer's attention
OUTPUT, INPUT, NODE = "output", "input", "node"
SITE = "fxhooks_site"  # in the meta of a new tap's node: where it needs a ``Delivery``

_thread = threading.local()


@dataclasses.dataclass(eq=False)
class Tap:
    """Takes one feature during one call, or each that a glob matches.

    Attributes:
        kind: what to take of ``module``; or ``NODE``, for what a ``Delivery`` of ``name`` is given.
        takes_last: which to keep of a value that comes several times.
        is_optional: whether a glob has led to it, so that the value need not exist.
        taken: by name, each value with a copy of it and the versions of its tensors.
        on_take: is called after a value has come.
    """

    kind: str
    name: str
    module: nn.Module | None
    takes_last: bool = True
    is_optional: bool = False
    on_take: Callable[[], None] = lambda: None
    taken: dict[str, tuple[object, object, object]] = dataclasses.field(default_factory=dict)

    def hook(self) -> contextlib.AbstractContextManager[object]:
        module, kind = self.module, self.kind
        if kind not in (OUTPUT, INPUT, NODE):  # older files say "weights"
            return watching(module, attention.WEIGHTS if kind == "weights" else kind, self.take)
        if module is None:
            return contextlib.nullcontext()
        if kind == INPUT:
            return module.register_forward_pre_hook(self._take_inputs, with_kwargs=True)
        return module.register_forward_hook(lambda module, args, output: self.take(output))

    def _take_inputs(self, _: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.take(as_one(args, kwargs))

    def take(self, value: object, name: str | None = None) -> None:
        name = name or self.name
        # Another thread may be calling the same module.
        if self in _open_taps() and (self.takes_last or name not in self.taken):
            self.taken[name] = value, map_tensors(copy_on_gradient_path, value), _versions(value)
            self.on_take()


@contextlib.contextmanager
def opened(tap: Tap) -> Iterator[None]:
    _open_taps().append(tap)
    try:
        with tap.hook():
            yield
    finally:
        _open_taps().remove(tap)


def add_to(
    features: dict[str, object], key: str, tap: Tap, reentrant: object = None
) -> dict[str, object]:
    """Put in what a tap has taken, or the copy of that if it has been overwritten since.

    Args:
        reentrant: the result of the code that the tap was open for, if that is a checkpoint which
            runs its function without gradients.
    """
    found = {}
    for name, (value, copy, versions) in tap.taken.items():
        needs_gradient = _has_gradient((reentrant, value))
        value = value if versions and versions == _versions(value) else copy
        if needs_gradient and not _has_gradient(value):
            raise HookError(
                f"The feature {name!r} would have no gradient, since it lies inside a checkpoint "
                "with use_reentrant=True. Checkpoint with use_reentrant=False."
            )
        found[key if name == tap.name else name] = value
    if not (found or tap.is_optional):
        warn_of_missing(tap.name)
    return {name: each for name, each in features.items() if name != key or key in found} | found


def warn_of_missing(name: str) -> None:
    warnings.warn(
        f"The feature {name!r} is left out, as this call did not run it.",
        UnreachableHookWarning,
        stacklevel=3,
    )


def _has_gradient(value: object) -> bool:
    return any(each.requires_grad for each in tensors_in(value))


@dataclasses.dataclass(frozen=True)
class Delivery:
    """A node hook that hands its value to the open taps of this name."""

    name: str

    def __call__(self, node: fx.Node, args: object, output: object) -> None:
        for tap in _open_taps():
            if tap.kind == NODE and tap.name == self.name:
                tap.take(output, node.meta[nodes.FULL_NAME] if "*" in self.name else None)


def deliveries_for(graph: fx.Graph) -> list[Hook]:
    """The node hooks that the taps of a newly cut graph need. A copy of it has them already."""
    found = graph.find_nodes(op="call_function", target=Tap)
    sites = filter(None, [node.meta.pop(SITE, None) for node in found])
    return [Hook(site, Delivery(site.name)) for site in sites]


def as_one(args: Args, kwargs: Mapping[str, object]) -> Any:
    """A module's inputs as one feature."""
    return args[0] if len(args) == 1 else args or kwargs


def _open_taps() -> list[Tap]:
    return vars(_thread).setdefault("taps", [])


def _versions(value: object) -> list[int] | None:
    tensors = tensors_in(value)
    if any(each.is_inference() for each in tensors):  # they do not count their changes
        return None
    return [dispatcher.mutation_count(each) for each in tensors]
