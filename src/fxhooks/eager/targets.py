"""Node hooks, sorted by the module whose calls or whose own code they concern."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fxhooks.autowrap import EINOPS
from fxhooks.eager import operations
from fxhooks.eager.hook import Hook
from fxhooks.ir import attention, nodes
from fxhooks.ir.torchvision_names import without_number
from fxhooks.objects.selection import glob


@dataclasses.dataclass
class Target:
    """The hooks of one module, each list in the order in which they were registered.

    Attributes:
        on_calls: those on a call of the module as a whole.
        on_operations: those on what its own code computes, attention's parts aside.
        on_parts: those that may name a part of an attention in its own code.
        stems: the names of the operations to look at, without numbers; ``None`` for all.
        impossible: those on a value that only a graph has, such as an item of a tuple.
        is_by_parent: whether, for a module with several paths, only its parent's calls count.
    """

    on_calls: list[Hook] = dataclasses.field(default_factory=list)
    on_operations: list[Hook] = dataclasses.field(default_factory=list)
    on_parts: list[Hook] = dataclasses.field(default_factory=list)
    stems: set[str] | None = dataclasses.field(default_factory=set)
    impossible: list[Hook] = dataclasses.field(default_factory=list)
    is_by_parent: bool = False

    def add(self, hook: Hook) -> None:
        site = hook.site
        self.is_by_parent |= site.within is not None
        stem = without_number(site.ending.rpartition(".")[2])
        if site.inner is not None or (site.is_bare and stem in attention.PARTS):
            self.on_parts.append(hook)
        elif site.is_call:
            self.on_calls.append(hook)
        elif site.is_bare and "*" in stem:
            self.on_operations.append(hook)
            self.stems = None
            if not hook.before and any(map(glob(stem).fullmatch, attention.PARTS)):
                self.on_parts.append(hook)
        elif site.is_bare or site.address is not None:
            self.on_operations.append(hook)
            if self.stems is not None:
                own = operations.stem_of(site.address.operation) if site.address else stem
                self.stems.update(operations.stems_named(own))
        elif not hook.optional:
            self.impossible.append(hook)

    @property
    def watches_own_code(self) -> bool:
        return bool(self.on_operations or self.on_parts or self.impossible)

    @property
    def only_records_parts(self) -> bool:
        return all(hook.optional for hook in self.on_parts)

    @property
    def needs_einops(self) -> bool:
        has_stem = self.stems is None or not self.stems.isdisjoint(EINOPS)
        return has_stem or bool(self.on_parts)  # `rearrange` may fold the heads


def targets_of(hooks: Iterable[Hook]) -> dict[str, Target]:
    """A target for each module with hooks, and an empty one for each module above those."""
    targets: dict[str, Target] = defaultdict(Target)
    for hook in hooks:
        targets[hook.site.owner].add(hook)
    above = {"", *nodes.prefixes(targets)} if targets else ()
    return {path: targets[path] for path in above}


def for_method(hooks: Sequence[Hook], method: str, is_forward: bool) -> list[Hook]:
    """The hooks as they apply when a method is called by itself, and not by ``forward``.

    The root's own operations are then reached without the frames that led to that method.

    Args:
        method: the name that the method's frames have.
        is_forward: whether ``forward`` is that very function, and not merely named like it.
    """
    found, first = [], 0 if is_forward else 1
    for hook in hooks:
        site = hook.site
        if site.owner:
            found.append(hook)
        elif site.place is not None and method in nodes.functions_in(site.place)[first:]:
            if site.address is not None:
                start = [name for name, _ in site.address.lines].index(method, first)
                address = site.address._replace(lines=site.address.lines[start:])
                site = dataclasses.replace(site, address=address)
            found.append(dataclasses.replace(hook, site=site))
    return found
