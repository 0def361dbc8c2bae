"""A transformed module, and the model that it is a view of."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx, nn

from fxhooks.compat import fx_internals, nn_internals
from fxhooks.compat.nn_internals import MODULE_CALL, child_table
from fxhooks.errors import GuardError, HookError, UnreachableHookWarning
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
    """

    item_names: tuple[str, ...] = ()
    fixed_names: frozenset[str] = frozenset()
    __jit_ignored_attributes__ = ("item_names", "fixed_names")

    def __setattr__(self, name: str, value: Any) -> None:
        # No graph calls the `forward` of a block that it has dissolved.
        is_block = type(self) in (Container, ItemContainer)
        is_fixed = name in self.fixed_names or (name == "forward" and is_block)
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
        item = child_table(self).get(name)
        if item is None:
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


def is_bare(module: nn.Module) -> bool:
    """Whether a module only holds others, and has no ``forward``."""
    return type(module) in (nn.Module, Container, ItemContainer)


def add_module(root: nn.Module, path: str, module: nn.Module | None = None) -> nn.Module:
    """The module at ``path``. If there is none, ``module`` or a bare one is put there."""
    if find_module(root, path) is None:
        above, _, name = path.rpartition(".")
        child_table(add_module(root, above))[name] = nn.Module() if module is None else module
    return find_module(root, path)


def imitate(module: nn.Module, original: nn.Module, is_wanted: Callable[[object], bool]) -> None:
    """Make a bare module a ``Container``, with the original's item names and plain attributes."""
    names = original.item_names if isinstance(original, Container) else ()
    if isinstance(original, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        names = tuple(child_table(original))
    if is_bare(module):
        module.__class__ = ItemContainer if names else Container
    vars(module)["item_names"] = names
    for name, value in vars(original).items():
        is_internal = name.startswith("_") or name in fx_internals.GRAPH_MODULE_STATE
        if is_wanted(value) and not is_internal and not hasattr(module, name):
            vars(module)[name] = copy_with(lambda tensor: tensor, value, {})


def fix_attributes(root: nn.Module, known: Provenance) -> None:
    """Tell each ``Container`` what the graph has assumed of it, and which children it dissolved."""
    facts = known.assumptions.facts
    fixed = {(fact.path, fact.name) for fact in facts if fact.is_setting} - known.written
    for path in {*dict(root.named_modules()), *(fact.path for fact in facts)}:
        module = find_module(root, path)
        if path and (module is None or is_bare(module)):
            fixed.add(path.rpartition(".")[::2])
    for path, name in fixed:
        owner = find_module(root, path)
        if isinstance(owner, Container) and name != "training":
            vars(owner)["fixed_names"] = owner.fixed_names | {name}


class Transformed(Container):
    """The layers, weights and attributes that a pass has made. Its graph is kept by its view.

    Attributes:
        fused_layers: the paths of layers that now do the work of those after them too.
        lost_modules: the paths of modules that had shims or were called, and are neither now.
        out_of_reach: the paths of the modules in here whose hooks the graph does not fire.
        exempt: for each mode, the paths that the model's own ``train`` leaves in the other.
        is_exported: whether the graph has been through ``torch.export``, which fixes its mode.
    """

    fused_layers: frozenset[str] = frozenset()
    lost_modules: frozenset[str] = frozenset()
    out_of_reach: tuple[str, ...] = ()
    exempt: Mapping[bool, frozenset[str]] | None = None
    is_exported = False

    def __init__(self, gm: fx.GraphModule) -> None:
        super().__init__()
        for name in nn_internals.MODULE_STATE:
            vars(self)[name] = copy.copy(getattr(gm, name))
        take_over_state(self, gm)
        # If the graph writes to the root's attributes, they are on the root that the pass got.
        first_root = getattr(gm.extra_repr, "__self__", gm)
        _take_over_values(self, first_root)
        for name, value in nn_internals.buffer_table(first_root).items():
            if not hasattr(self, name):
                self.register_buffer(name, value, nn_internals.is_saved_buffer(first_root, name))
        for table in nn_internals.hook_tables(self).values():
            for key, hook in list(table.items()):
                if exported.is_own_hook(hook):
                    del table[key]

    def train(self, mode: bool = True) -> "Transformed":
        super().train(mode)
        exempt = self.exempt[mode] if self.exempt else frozenset()
        for path, module in self.named_modules() if exempt else ():
            if path in exempt and is_bare(module):
                module.training = not mode
            elif path in exempt:  # with what the pass has put into the layer
                module.train(not mode)
        return self

    def follow_modes(self, model: nn.Module) -> None:
        """Let ``train`` spare what the model's own does, such as a frozen BatchNorm."""
        if isinstance(model, Transformed):
            self.exempt = model.exempt
        elif any(type(each).train is not nn.Module.train for each in model.modules()):
            self.exempt = {mode: _left_in_other_mode(model, mode) for mode in (True, False)}

    def add_containers(self, paths: Iterable[str], model: nn.Module) -> None:
        """Have a module at each path, and make the bare ones look like those of the model.

        FX leaves its containers in training mode, and without the attributes that hooks may read.
        """
        for path in paths:
            add_module(self, path)
        for whole in [each for each in self.children() if isinstance(each, WholeModule)]:
            for path, module in whole.module.named_modules(prefix=whole.path):
                add_module(self, path, module)
        for path, module in self.named_modules():
            original = find_module(model, path)
            if is_bare(module) or module is self:
                is_in_same_mode = original is not None and self.training == model.training
                module.training = original.training if is_in_same_mode else self.training
                if original is not None:
                    imitate(module, original, _is_plain)
                    vars(module)["fixed_names"] = getattr(original, "fixed_names", frozenset())


def _is_plain(value: object) -> bool:
    return not callable(value) and not isinstance(value, torch.Tensor)


class TransformedView(TracedModule):
    """What ``transform`` returns."""

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if nn.Module.__call__ is MODULE_CALL and not torch.compiler.is_compiling():  # not tracing
            warn_of_hooks_out_of_reach(self.viewed_model())
        return nn.Module.__call__(self, *args, **kwargs)

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        """Defined only so that copies and pickles of this module get this class."""
        super()._restore(model, graphs, extra)


def warn_of_hooks_out_of_reach(root: nn.Module) -> None:
    for path in root.out_of_reach if isinstance(root, Transformed) else ():
        module = find_module(root, path)
        if module is not None and nn_internals.has_hooks(module):
            warnings.warn(
                f"The hooks on module {path!r} do not fire: a pass has fused, replaced or removed "
                "a value that they need. Hook a module around it, or keep the pass off it.",
                UnreachableHookWarning,
                stacklevel=3,
            )


def _left_in_other_mode(model: nn.Module, mode: bool) -> frozenset[str]:
    modules = copy_in_mode(model, mode).named_modules()
    return frozenset(path for path, each in modules if path and each.training != mode)


def take_over_state(new: nn.Module, old: nn.Module) -> None:
    """Copy what a pass keeps on its root: plain attributes, and hooks that save packed weights."""
    _take_over_values(new, old)
    for name in nn_internals.STATE_DICT_HOOK_STATE:  # these hold a reference to their module
        vars(new)[name] = copy.deepcopy(getattr(old, name), {id(old): new})


def _take_over_values(new: nn.Module, old: nn.Module) -> None:
    for name, value in vars(old).items():
        is_method = getattr(value, "__self__", None) is old  # export overrides train and eval
        is_own = name in fx_internals.GRAPH_MODULE_STATE or name in nn_internals.MODULE_STATE
        if not (is_own or is_method or hasattr(new, name)):
            vars(new)[name] = value
