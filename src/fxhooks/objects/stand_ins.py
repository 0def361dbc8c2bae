"""Stand-ins for the modules that shims enter, which keep foreign passes out of the model.

``GraphModule(traced, graph)`` adopts all that a ``get_attr`` node names. If that were the real
``layer1``, a pass that replaces ``layer1.0.bn1`` would do so in the user's model. So a
graph that leaves its traced module has its shims take ``_stand_ins.layer1/0`` for ``layer1.0``.
"""

import operator
from collections.abc import Iterator
from urllib.parse import unquote

from torch import fx, nn

from fxhooks.compat import nn_internals
from fxhooks.compat.nn_internals import child_table
from fxhooks.errors import HookError

HOLDER = "_stand_ins"  # the attribute of a traced module that is its `Holder`
_REAL = "_fxhooks_real"  # the key in __dict__ for the real module, which must not become a child


class StandIn(nn.Module):
    """Has the hooks and the mode of a real module, and none of its children or weights."""

    def __init__(self, module: nn.Module) -> None:
        vars(self).update({**vars(nn.Module()), _REAL: module, "training": module.training})

    def real_module(self) -> nn.Module:
        return self.__dict__[_REAL]

    def train(self, mode: bool = True) -> "StandIn":
        self.real_module().training = mode  # which the graph may have assumed
        return super().train(mode)

    def __getitem__(self, key: int | str) -> nn.Module | None:
        """The child for an item of the real container, so that ``gm.layer1[0]`` finds a block."""
        real = self.real_module()
        item = operator.getitem(real, key)  # type: ignore[call-overload]
        names = (name for name, child in child_table(real).items() if child is item)
        return child_table(self)[next(names, str(key))]

    def forward(self, *args: object, **kwargs: object) -> None:
        raise HookError(
            f"This stands for a {type(self.real_module()).__name__} whose operations are nodes of "
            "the graph now. It takes hooks, but cannot be called. Call the whole GraphModule."
        )

    __call__ = forward


def _of_real_module(name: str) -> property:
    def read(self: StandIn) -> object:
        return getattr(self.real_module(), name)

    def write(self: StandIn, value: object) -> None:
        setattr(self.real_module(), name, value)

    return property(read, write)


for _name in nn_internals.CALL_HOOK_STATE:
    setattr(StandIn, _name, _of_real_module(_name))


class Holder(nn.Module):
    """Has a stand-in as an attribute for each module of a model. They are made on demand."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self)[_REAL] = model

    def __getattr__(self, name: str) -> StandIn:
        if _REAL not in vars(self):
            raise AttributeError(name)
        return StandIn(vars(self)[_REAL].get_submodule(_path_in(name)))


def target_for(path: str) -> str:
    """The ``get_attr`` target of the stand-in for a module. It has no dot in its last part."""
    return f"{HOLDER}.{path.replace('%', '%25').replace('/', '%2F').replace('.', '/')}"


def _path_in(name: str) -> str:
    return unquote(name.replace("/", "."))


def path_of(target: str) -> str:
    """The path of the module that a ``get_attr`` target names, itself or through a stand-in."""
    above, holder, name = f".{target}".rpartition(f".{HOLDER}.")
    return f"{above}.{_path_in(name)}"[1:] if holder else target


def _held_by(gm: nn.Module) -> Iterator[tuple[str, StandIn]]:
    for target, module in list(gm.named_modules()):
        if isinstance(module, StandIn) and path_of(target) != target:
            yield path_of(target), module


def furnish(gm: nn.Module) -> None:
    """Let a plain GraphModule that holds stand-ins take hooks at the usual paths.

    For the layer ``layer1.0.conv``, FX makes a bare ``nn.Module`` at ``layer1.0``. That becomes a
    stand-in too, so a hook that is registered on it reaches the tables that the shims read.
    """
    for path, stand_in in _held_by(gm):
        container = _descend(gm, path)
        if container is not None and type(container) is nn.Module:
            container.__class__ = StandIn
            vars(container).update({_REAL: stand_in.real_module(), "training": stand_in.training})


def original_tree(gm: nn.Module) -> nn.Module:
    """The children of a plain GraphModule, with the real modules where it has stand-ins."""
    tree = nn.Module()
    for name, child in child_table(gm).items():
        if isinstance(child, StandIn):
            child = child.real_module()
        elif type(child) is nn.Module and name != HOLDER:
            child = original_tree(child)
        child_table(tree)[name] = child
    return tree


def _descend(module: nn.Module, path: str) -> nn.Module | None:
    """The module at ``path``, with bare ones added on the way; ``None`` inside a real module."""
    for name in path.split("."):
        if name not in child_table(module):
            is_made = type(module) is nn.Module or isinstance(module, StandIn | fx.GraphModule)
            if not is_made:
                return None
            child_table(module)[name] = nn.Module()
        module = child_table(module)[name]
    return module
