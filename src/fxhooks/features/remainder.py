"""What pruning has taken out of a model, in a form that is enough to trace that model again.

The model's code still reaches for the parts that an extractor has dropped. They are kept as
outlines, with shapes in place of weights, so that the weights themselves can be freed.
"""

import copy
import dataclasses
import itertools
import pickle
import types
import warnings
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxhooks.compat import nn_internals
from fxhooks.errors import GuardError
from fxhooks.features.pruning import Pruning, used_paths, weights_of, whole_paths
from fxhooks.ir import nodes
from fxhooks.objects.copies import shallow_copy
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import join

Member = nn.Module | torch.Tensor


class Home(NamedTuple):
    """The device and dtype of a model's first weight, which tell whether it has been moved."""

    device: torch.device
    dtype: torch.dtype


Move = dict[Any, Any]  # the new device and dtype, by the old


@dataclasses.dataclass(frozen=True)
class TensorOutline:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_parameter: bool


@dataclasses.dataclass(frozen=True)
class ModuleOutline:
    cls: type[nn.Module]
    state: dict[str, object]


def _home_of(model: nn.Module) -> Home | None:
    weights = filter(torch.is_floating_point, model.parameters())
    return next((Home(each.device, each.dtype) for each in weights), None)


def _outline(value: object, inside: frozenset[int] = frozenset()) -> object:
    if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
        if id(value) in inside:
            return None
        skipped = (*nn_internals.HOOK_STATE, nn_internals.COMPILED_CALL)
        state = {name: each for name, each in vars(value).items() if name not in skipped}
        inside |= {id(value)}
        return ModuleOutline(type(value), {k: _outline(v, inside) for k, v in state.items()})
    if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, nn.Parameter):
        # Tables of indices and masks stay, as the model's code may look into them.
        if not value.is_floating_point() or value.layout is not torch.strided:
            return value
        is_parameter = type(value) is nn.Parameter
        return TensorOutline(tuple(value.shape), value.dtype, value.device, is_parameter)
    if type(value) is list:
        return [_outline(each, inside) for each in value]
    if type(value) is dict:
        return {key: _outline(each, inside) for key, each in value.items()}
    return None if isinstance(value, weakref.ref) else value


def _build(outline: Any, move: Move, training: bool) -> Any:
    """The stand-in for an outline. All the elements of a tensor share the memory of one."""
    if isinstance(outline, ModuleOutline):
        module, state = object.__new__(outline.cls), _build(outline.state, move, training)
        vars(module).update(vars(nn.Module()) | state, training=training)
        return module
    if isinstance(outline, TensorOutline):
        where = (move.get(each, each) for each in (outline.device, outline.dtype))
        value = torch.zeros(()).to(*where).expand(outline.shape)
        return nn.Parameter(value) if outline.is_parameter else value
    if type(outline) is list:
        return [_build(each, move, training) for each in outline]
    if type(outline) is dict:
        return {key: _build(each, move, training) for key, each in outline.items()}
    is_moved = isinstance(outline, torch.Tensor) and outline.device in move
    return outline.to(move[outline.device]) if is_moved else outline


@dataclasses.dataclass(frozen=True)
class Dropped:
    """A child or a weight that a pruned module has lost.

    Attributes:
        kept: the member itself, unless the model has been seen to use it for something else.
        original: otherwise a weak reference to it.
    """

    outline: object
    kept: Member | None
    original: "weakref.ref[Member] | None" = None

    def real(self) -> Member | None:
        return self.kept if self.original is None else self.original()

    def __deepcopy__(self, memo: dict[int, object]) -> "Dropped":
        return Dropped(self.outline, copy.deepcopy(self.kept, memo))

    def __reduce__(self) -> tuple[object, ...]:
        try:
            pickle.dumps((self.outline, _outline(self.kept)))
        except (pickle.PicklingError, AttributeError, TypeError):
            return Dropped, (None, None)  # an extractor is saved, whatever its model's head holds
        return Dropped, (self.outline, self.kept)


class Remainder:
    """Knows how each pruned copy in ``root`` differs from its original in ``model``.

    ``completed`` fills the gaps with stand-ins, so that the model's code can be traced again. Once
    the new graph is cut, ``put_back`` gives the pruned model the real members that it still uses.
    A member that the model was seen to use, such as its head, is only held weakly.
    """

    def __init__(self, pruning: Pruning) -> None:
        def drop(path: str, member: Member) -> Dropped:
            if path in pruning.seen and list(weights_of(member)):
                return Dropped(_outline(member), None, weakref.ref(member))
            return Dropped(_outline(member), member)

        self._home = _home_of(pruning.root)
        # For each copy and each of its tables, all the original's names; None marks what it holds.
        self._tables: dict[str, dict[str, dict[str, Dropped | None]]] = {}
        for path, table in itertools.product(pruning.copies, nn_internals.MEMBER_TABLES):
            held = getattr(pruning.root.get_submodule(path), table)
            self._tables.setdefault(path, {})[table] = {
                name: None if name in held else drop(join(path, name), each)
                for name, each in getattr(pruning.model.get_submodule(path), table).items()
            }

    def copies(self) -> frozenset[str]:
        return frozenset(self._tables)

    def completed(self, root: nn.Module) -> nn.Module:
        """A shallow copy of the pruned model, with stand-ins for all that it has lost."""
        held = {id(each) for each in (*root.modules(), *root.parameters())}
        with torch.inference_mode(False):
            return self._complete("", root, held, self._move(root))

    def _complete(self, path: str, module: nn.Module, held: set[int], move: Move) -> nn.Module:
        result = shallow_copy(module)
        for name, value in vars(module).items():
            if isinstance(value, types.MethodType) and type(value.__self__) is type(module):
                vars(result)[name] = types.MethodType(value.__func__, result)
        for table, names in self._tables[path].items():
            own, stand_ins = getattr(result, table), {}
            for name, dropped in names.items():
                if dropped is not None and name not in own and dropped.outline is not None:
                    stand_ins[name] = dropped.real()  # it may be held under a second name
                    if id(stand_ins[name]) not in held:
                        stand_ins[name] = _build(dropped.outline, move, module.training)
                elif join(path, name) in self._tables and own.get(name) is not None:
                    own[name] = self._complete(join(path, name), own[name], held, move)
            _insert(own, stand_ins, names)
        return result

    def _move(self, root: nn.Module) -> Move:
        pairs = zip(self._home or (), _home_of(root) or (), strict=False)
        return {old: new for old, new in pairs if old != new}

    def put_back(self, root: nn.Module, graph: fx.Graph, essential: fx.Graph) -> None:
        """Give the pruned model what a new graph needs of the members that it has lost.

        A borrowed weight (see ``Pruning``) will do, unless the graph's ``essential`` part uses it.

        Raises:
            GuardError: one has been freed, or would silently miss its training.
        """
        uses = {each: (whole_paths(each), used_paths([each])) for each in {graph, essential}}

        def is_needed(path: str) -> bool:
            above, _, name = path.rpartition(".")
            is_borrowed = name in getattr(root.get_submodule(above), nn_internals.BUFFERS)
            whole, used = uses[essential if is_borrowed else graph]
            return path in used or not whole.isdisjoint(["", *nodes.prefixes([path])])

        needed, move = [each for each in self.missing(root) if is_needed(each[0])], self._move(root)
        held = set(map(id, root.parameters()))
        trainable = [path for path, _, real in needed if require_usable(path, real, held)]
        for path, table, real in needed:
            above, _, name = path.rpartition(".")
            owner, holder = root.get_submodule(above), nn.Module()
            getattr(holder, table)[name] = real  # so that a weight is moved as a module's is
            holder.train(owner.training)
            for target in move.values():
                holder.to(target)
            getattr(owner, nn_internals.BUFFERS).pop(name, None)  # it was borrowed
            _insert(getattr(owner, table), getattr(holder, table), self._tables[above][table])
        if trainable:
            warnings.warn(
                f"This call needs {trainable[0]!r}, which the extractor had dropped. It holds that "
                "from now on, but an optimizer that was made earlier does not.",
                stacklevel=2,
            )

    def missing(self, root: nn.Module) -> Iterator[tuple[str, str, Member | None]]:
        """Each member that the pruned model lacks now: its path, its table, and it if it lives."""
        for path, tables in self._tables.items():
            owner = find_module(root, path)
            for table, names in tables.items() if owner is not None else ():
                for name, dropped in names.items():
                    if dropped is not None and name not in getattr(owner, table):
                        yield join(path, name), table, dropped.real()


def require_usable(path: str, real: Member | None, held: Container[int] = ()) -> bool:
    """Raise unless a call may use a dropped member. Returns whether it has weights that train.

    Args:
        held: the ids of the weights that the extractor holds under other names.
    """
    is_trainable = any(each.requires_grad and id(each) not in held for each in weights_of(real))
    if real is None or (is_trainable and torch.is_grad_enabled()):
        why, other_way = "no longer exists", "keep the model"
        if real is not None:
            why, other_way = "its optimizer would never train", "call it under torch.no_grad()"
        raise GuardError(
            f"This call needs {path!r}, which the extractor dropped and which {why}. Make the "
            f"extractor from the model as it is now, with examples like this call, or {other_way}."
        )
    return is_trainable


def _insert(table: dict[str, object], members: dict[str, Any], order: Iterable[str]) -> None:
    """Add members where the original had them, since a ``Sequential`` runs them in that order."""
    merged = table | members
    table.clear()
    table.update({name: merged[name] for name in order if name in merged} | merged)
