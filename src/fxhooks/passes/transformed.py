"""The tree of modules that a graph keeps once it has left its model, and a transformed module."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import torch
from torch import fx, nn

from fxhooks.compat import fx_internals, nn_internals
from fxhooks.compat.nn_internals import child_table
from fxhooks.errors import GuardError, HookError, UnreachableHookWarning
from fxhooks.ir import nodes
from fxhooks.ir.provenance import Provenance
from fxhooks.objects.patterns import MISSING, find_module
from fxhooks.objects.structures import copy_with, is_same_constant
from fxhooks.passes import exported
from fxhooks.passes.module_values import WholeModule
from fxhooks.runtime.module import TracedModule
from fxhooks.tracing.examples.shadows import copy_in_mode


class Container(nn.Module):
    """What is left of a module whose operations are nodes of a graph now.

    It holds the module's children, so that ``small.layer1[0]`` finds a block, and refuses a new
    value for an attribute that the graph holds as a constant, or for a child that it has dissolved.

    Attributes:
        item_names: the names of the items that the model has here, those that are gone included.
        fixed_names: the names of those attributes and children.
        out_of_reach: on a root, the paths of the modules in it whose hooks the graph cannot fire.
    """

    item_names: tuple[str, ...] = ()
    fixed_names: frozenset[str] = frozenset()
    out_of_reach: tuple[str, ...] = ()
    __jit_ignored_attributes__ = ("item_names", "fixed_names", "out_of_reach")

    def __setattr__(self, name: str, value: Any) -> None:
        # No graph calls the `forward` of a block that it has dissolved.
        is_fixed = name in self.fixed_names or (name == "forward" and is_container(self))
        if is_fixed and not is_same_constant(getattr(self, name, MISSING), value):
            raise GuardError(
                f"Setting `{name}` would have no effect, since the graph was made for its old "
                "value. Set it on the model, and make this module again."
            )
        super().__setattr__(name, value)

    def __getitem__(self, key: int | str | slice) -> nn.Module:
        if not self.item_names or not isinstance(key, int | str | slice):
            raise TypeError(f"This {type(self).__name__} cannot be indexed with {key!r}.")
        if isinstance(key, slice):
            return nn.ModuleList(self[name] for name in self.item_names[key])
        name = key if isinstance(key, str) else self.item_names[key]
        if name not in self.item_names:
            raise KeyError(name)
        if (item := child_table(self).get(name)) is None:
            raise HookError(
                f"Item {key!r} of this container is gone: the pass has fused or removed it, or "
                "the graph does not use it. Take a module round it."
            )
        return item


class ItemContainer(Container):
    """What is left of a ``Sequential`` or the like.

    Only this class has ``__len__``, which would make a container without items false in an ``if``.
    """

    def __len__(self) -> int:
        return len(self.item_names)


def is_container(module: nn.Module) -> bool:
    """Whether a module is a bare ``nn.Module`` or ``Container``, which has no ``forward``."""
    return type(module) in (nn.Module, Container, ItemContainer)


def add_module(root: nn.Module, path: str, module: nn.Module | None = None) -> nn.Module:
    """The module at ``path``. If there is none, ``module`` or a bare one is put there."""
    if find_module(root, path) is None:
        above, _, name = path.rpartition(".")
        child_table(add_module(root, above))[name] = nn.Module() if module is None else module
    return find_module(root, path)


def imitate(
    root: Container,
    model: nn.Module,
    known: Provenance,
    is_wanted: Callable[[object], bool],
    shared: Set[str] = frozenset(),
) -> list[str]:
    """Make the root, and each bare module in it, a ``Container`` that looks like the model's.

    FX leaves its containers in training mode, and without the attributes that hooks may read.

    Args:
        known: what the graph has assumed, which the containers then refuse to change.
        is_wanted: says which values of attributes to copy.
        shared: the paths of modules that belong to the model, and must stay as they are.

    Returns:
        The paths of the containers.
    """
    modules = dict(root.named_modules())
    bare = [path for path, module in modules.items() if is_container(module)]
    own = [path for path in bare if shared.isdisjoint(nodes.prefixes([path]))]
    for path in ("", *own):
        module, original = modules[path], find_module(model, path)
        is_in_same_mode = original is not None and root.training == model.training
        module.training = original.training if is_in_same_mode else root.training
        if original is not None:
            _imitate_module(module, original, is_wanted)
    facts = known.assumptions.facts
    settings = {(fact.path, fact.name) for fact in facts if fact.is_setting} - known.written
    dissolved = {*bare, *(fact.path for fact in facts if find_module(root, fact.path) is None)}
    for path, name in settings | {path.rpartition(".")[::2] for path in dissolved}:
        if isinstance(owner := modules.get(path), Container) and name != "training":
            vars(owner)["fixed_names"] = owner.fixed_names | {name}
    return own


def _imitate_module(module: nn.Module, original: Any, is_wanted: Callable[[object], bool]) -> None:
    earlier = original if isinstance(original, Container) else Container
    has_items = isinstance(original, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    names = tuple(child_table(original)) if has_items else earlier.item_names
    if is_container(module):
        module.__class__ = ItemContainer if names else Container
    vars(module).update(item_names=names, fixed_names=earlier.fixed_names)
    for name, value in vars(original).items():
        is_internal = name.startswith("_") or name in fx_internals.GRAPH_MODULE_STATE
        if not is_internal and is_wanted(value) and not hasattr(module, name):
            vars(module)[name] = copy_with(lambda tensor: tensor, value, {})


def warn_of_hooks_out_of_reach(root: nn.Module) -> None:
    """Warn of each hooked module that the root holds, but that its graph never calls."""
    is_traced = torch.compiler.is_compiling() or nn.Module.__call__ is not nn_internals.MODULE_CALL
    for path in root.out_of_reach if isinstance(root, Container) and not is_traced else ():
        if (module := find_module(root, path)) is not None and nn_internals.has_hooks(module):
            warnings.warn(
                f"The hooks on module {path!r} do not fire: strip has dissolved it, or a pass has "
                "fused, replaced or removed a value that they need. Hook it on the traced module, "
                "hook a module that this graph runs, or keep the pass off it.",
                UnreachableHookWarning,
                stacklevel=3,
            )


def call_with_warnings(gm: nn.Module, /, *args: object, **kwargs: object) -> object:
    warn_of_hooks_out_of_reach(gm.viewed_model() if isinstance(gm, TracedModule) else gm)
    return nn.Module.__call__(gm, *args, **kwargs)


class Transformed(Container):
    """The layers, weights and attributes that a pass has made. Its graph is kept by its view.

    Attributes:
        fused_layers: the paths of layers that now do the work of those after them too.
        lost_modules: the paths of modules that had shims or were called, and are neither now.
        exempt: for each mode, the paths of the modules that the model's own ``train`` keeps in
            the other mode, as it may a frozen BatchNorm.
        is_exported: whether the graph has been through ``torch.export``, which fixes its mode.
    """

    fused_layers: frozenset[str] = frozenset()
    lost_modules: frozenset[str] = frozenset()
    exempt: Mapping[bool, frozenset[str]] | None = None
    is_exported = False

    def __init__(self, gm: fx.GraphModule) -> None:
        super().__init__()
        for name in nn_internals.MODULE_STATE:
            vars(self)[name] = copy.copy(getattr(gm, name))
        take_over_state(self, gm)
        # If the graph writes to the root's attributes, they are on the root that the pass got.
        first_root = nodes.root_value(gm)
        _take_over_values(self, first_root)
        for name, value in nn_internals.buffer_table(first_root).items():
            if not hasattr(self, name):
                self.register_buffer(name, value, nn_internals.is_saved_buffer(first_root, name))
        for table in nn_internals.hook_tables(self).values():
            for key in [key for key, hook in table.items() if exported.is_own_hook(hook)]:
                del table[key]

    def train(self, mode: bool = True) -> "Transformed":
        super().train(mode)
        exempt = self.exempt[mode] if self.exempt else frozenset()
        for path, module in self.named_modules() if exempt else ():
            if path in exempt and is_container(module):
                module.training = not mode
            elif path in exempt:  # with what the pass has put into the layer
                module.train(not mode)
        return self

    def follow(self, model: nn.Module, known: Provenance, paths: Iterable[str]) -> None:
        """Make this tree look like the model's, and have ``train`` exempt the same modules.

        Args:
            paths: those at which the graph needs a module. A missing one becomes a container.
        """
        for path in paths:
            add_module(self, path)
        for whole in [each for each in self.children() if isinstance(each, WholeModule)]:
            for path, module in whole.module.named_modules(prefix=whole.path):
                add_module(self, path, module)
        imitate(self, model, known, lambda value: not (callable(value) or torch.is_tensor(value)))
        if isinstance(model, Transformed):
            self.exempt = model.exempt
        elif any(type(each).train is not nn.Module.train for each in model.modules()):
            self.exempt = {mode: _left_in_other_mode(model, mode) for mode in (True, False)}


class TransformedView(TracedModule):
    """What ``transform`` returns."""

    __call__ = call_with_warnings

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        """Defined only so that copies and pickles of this module get this class."""
        super()._restore(model, graphs, extra)


def _left_in_other_mode(model: nn.Module, mode: bool) -> frozenset[str]:
    modules = copy_in_mode(model, mode).named_modules()
    return frozenset(path for path, each in modules if path and each.training != mode)


def take_over_state(new: nn.Module, old: nn.Module) -> None:
    """Copy what a pass keeps on its root: plain attributes, and hooks that save packed weights."""
    _take_over_values(new, old)
    for name in nn_internals.STATE_DICT_HOOK_STATE:  # these hold a reference to their module
        vars(new)[name] = copy.deepcopy(getattr(old, name), {id(old): new})


def _take_over_values(new: nn.Module, old: nn.Module) -> None:
    """Copy the plain attributes that ``new`` lacks."""
    for name, value in vars(old).items():
        is_method = getattr(value, "__self__", None) is old  # export overrides train and eval
        is_own = name in fx_internals.GRAPH_MODULE_STATE or name in nn_internals.MODULE_STATE
        if not (is_own or is_method or hasattr(new, name)):
            vars(new)[name] = value
