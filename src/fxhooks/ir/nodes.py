"""The special nodes of a traced graph, and the functions through which other code asks about them.

A module that was traced through lies between two *shims*, which run its hooks. This is
``self.block(x, mask=m)``::

    module = self.block
    call = enter(module, (x,), {"mask": m}, "block")     # starts_call, entered_path, given_to
    a, b = call[0], call["mask"]                         # is_argument, given_argument
    y = ...                                              # the block's own nodes, on a and b
    out = leave(call, y)                                 # finishes_call, returned_at, start_of

*Plumbing* is each node that the model did not write: the shims, the guards, and the nodes that
build or read containers for them.
"""

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from torch import fx

from fxhooks import shims
from fxhooks.errors import HookError
from fxhooks.ir import guards, modes
from fxhooks.objects import safe_copies, stand_ins, structures
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.selection import join

# Keys of Node.meta
PLUMBING = "fxhooks_plumbing"  # the node serves a shim or a guard; the model never wrote it
NAME = "fxhooks_name"  # (its index in torchvision's list of node names, its name in that list)
TENSOR = "fxhooks_tensor"  # True for a tensor, False for a number or size; absent if not known
SERIAL = "fxhooks_serial"  # its number in the trace, the same in graphs that share a prefix
ADDED_ID = "fxhooks_id"  # in place of a serial, on a node that was added later (node_ids.py)
BRANCH = "fxhooks_branch"  # on a guard: the first serial at which a continuation may differ
HELD = "fxhooks_held"  # the serial up to which the model's code held its value
PART = "fxhooks_part"  # it only reads a part of a container, and may be computed again
PLACE = "fxhooks_place"  # its `Place`
FULL_NAME = "name"  # on a node that is given to a hook: the name under which it was hooked
LINES = "fxhooks_lines"  # its `Address.lines`, if those are not all the frames of its place
HANDLERS = "fxhooks_handlers"  # the `except` clauses round it: see tracing/values/handlers.py
SOURCE = "fxhooks_source"  # the file and the number of the model's line

# A method that every module has, through which a graph reaches a module: see `add_module_value`
ROOT_METHOD = "extra_repr"

_PLUMBING_TARGETS = (
    shims.enter,
    shims.leave,
    shims.abandon,
    guards.guard,
    guards.has_type,
    guards.is_none,
    guards.negation,
    guards.keep,
    structures.build,
    structures.refill,
    structures.amend,
    structures.raw_item,
)
# The targets of the nodes that start and end a span: a module's call, or a region such as no_grad
OPENERS = (shims.enter, modes.open_mode)
CLOSERS = (shims.leave, shims.abandon, modes.close_mode)


class Place(NamedTuple):
    """Which operation of the model a node is. That is the same in every graph."""

    module: str  # the path of the innermost module that is running
    call: int  # which call of that module this is
    chain: Hashable  # a tuple: each frame from the module's forward on, then the operation's name
    turn: int  # how often that chain has come before in this call, as in a loop


Lines = tuple[tuple[str, int], ...]  # a function's name and a line's offset in it, outermost first


class Address(NamedTuple):
    """A ``Place``, in terms of what can be seen while the model's own code runs on real tensors.

    PyTorch's own frames differ between proxies and tensors, so ``lines`` leaves them out. Python's
    arithmetic on sizes cannot be seen, so ``turn`` only counts operations on tensors. In
    ``x[:, :x.shape[1]]`` the slice has turn 1 in its place, and turn 0 in its address.
    """

    module: str
    call: int
    lines: Lines
    operation: str
    turn: int


class Constant:
    """The target of a node that gives a fixed object, for which FX has no literal.

    Stock FX stores such objects on the model, which tracing must leave as it was.
    """

    __name__ = "constant"

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


class NodeHook:
    """Calls a user's hook on the node named ``subject``, and applies what the hook returns.

    In a graph it is the target of a node of its own, before or after the subject. Code that has no
    such node calls ``before``, ``after`` or ``on_part`` directly. ``node`` is not pickled: after
    copying or loading a graph, call ``relink_node_hooks``.
    """

    __name__ = "node_hook"
    with_kwargs = False

    def __init__(self, hook: Callable[..., Any], node: fx.Node, with_kwargs: bool = False) -> None:
        self.hook = hook
        self.node = node
        self.subject = node.name
        self.with_kwargs = with_kwargs
        self.name = node.meta.get(FULL_NAME, node.name)

    def call_hook(self, args: Args, kwargs: Kwargs, *output: Any) -> Any:
        if self.with_kwargs:
            return self.hook(self.node, args, kwargs, *output)
        return self.hook(self.node, args, *output)

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        result = self.call_hook(args, kwargs)
        if result is None:
            return args, kwargs
        if self.with_kwargs:
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise HookError(
                    f"A pre-hook with with_kwargs=True on node {self.subject!r} must return None "
                    f"or (args, kwargs), not a {type(result).__name__}."
                )
            return tuple(result[0]), result[1]
        result = result if isinstance(result, tuple) else (result,)
        if len(result) != len(args):
            raise HookError(
                f"A pre-hook on node {self.subject!r} returned {len(result)} arguments, and the "
                f"node takes {len(args)}. Return None, or one value for each argument."
            )
        return result, kwargs

    def after(self, args: Args, kwargs: Kwargs, output: Any) -> Any:
        result = self.call_hook(args, kwargs, output)
        return output if result is None else result

    def on_part(self, value: Any) -> Any:
        """Call the hook on a part of an attention, such as its weights, with no arguments."""
        return self.call_hook((), {}, value)

    def __call__(self, args: Args, *output: Any, kwargs: Kwargs | None = None) -> Any:
        """Run as a node: a hook if there is an ``output``, and otherwise a pre-hook.

        Returns:
            The output. For a pre-hook, one flat tuple: the arguments, then the keywords' values.
        """
        kwargs = dict(kwargs or {})
        if output:
            return self.after(args, kwargs, output[0])
        keys = list(kwargs)
        new_args, kwargs = self.before(args, kwargs)
        if len(new_args) != len(args) or kwargs.keys() != set(keys):
            raise HookError(
                f"A pre-hook on node {self.subject!r} added or removed an argument, which a plain "
                "graph cannot follow. Only replace values, or hook the traced module or the model."
            )
        return (*new_args, *(kwargs[key] for key in keys))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "node"}


def relink_node_hooks(graph: fx.Graph) -> None:
    """Make the node hooks of a copied or loaded graph see that graph's own nodes."""
    by_name = {node.name: node for node in graph.nodes}
    for node in by_name.values():
        if isinstance(node.target, NodeHook):
            hook, subject = node.target, by_name.get(node.target.subject, node)
            subject.meta[FULL_NAME] = getattr(hook, "name", subject.name)
            retarget(node, NodeHook(hook.hook, subject, hook.with_kwargs))


def retarget(
    node: fx.Node, target: Any, args: tuple[Any, ...] | None = None, op: str = "call_function"
) -> fx.Node:
    """Replace a node by a new one, which keeps its keywords, its ``meta`` and by default its args.

    Assigning to ``node.target`` would leave the index behind ``graph.find_nodes`` stale.
    """
    graph = node.graph
    with graph.inserting_before(node):
        new = graph.create_node(op, target, node.args if args is None else args, node.kwargs)
    new.meta = node.meta
    node.replace_all_uses_with(new)
    graph.erase_node(node)
    return new


def add_plumbing(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    """Add a node of plumbing: a call of a function, or for a path a ``get_attr`` node."""
    node = graph.create_node(
        "get_attr" if isinstance(target, str) else "call_function", target, args
    )
    node.meta[PLUMBING] = True
    return node


def add_module_value(add: Callable[..., fx.Node], path: str) -> fx.Node:
    """Add the nodes that give a module itself, as for ``self.count = n`` or ``f(self.block)``.

    They read ``block.extra_repr.__self__``. A plain ``get_attr`` cannot name the root, and would
    let ``GraphModule(traced, graph)`` adopt the model's own block, which a pass might then edit.
    ``effects.module_in`` gives the path back.

    Args:
        add: adds a node for ``(target, *args)``, as ``add_plumbing`` does.
    """
    return add(getattr, add(join(path, ROOT_METHOD)), "__self__")


def leads_to_root(node: fx.Node) -> bool:
    """Whether this is the ``get_attr`` node whose users give the root as a value."""
    return node.op == "get_attr" and node.target == ROOT_METHOD


def root_value(gm: fx.GraphModule) -> Any:
    """The root that ``gm``'s graph gets as a value. After a pass, that is the pass's input."""
    return getattr(getattr(gm, ROOT_METHOD), "__self__", gm)


def shield_from_node_hooks(graph: fx.Graph) -> None:
    """If node hooks are nodes of a graph, always copy each feature that they might write to."""
    if any(isinstance(node.target, NodeHook) for node in graph.nodes):
        for node in graph.find_nodes(op="call_function", target=safe_copies.kept_from_hooks):
            retarget(node, safe_copies.kept_safe, node.args[:1])


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """A deep copy whose node hooks are given the copy's nodes."""
    result = copy.deepcopy(graph)
    relink_node_hooks(result)
    return result


def fetch(root: Any, target: str) -> Any:
    """The attribute at a dotted path, which is ``root`` if the path is empty."""
    return functools.reduce(getattr, target.split("."), root) if target else root


def first_of_body(graph: fx.Graph) -> fx.Node:
    """The first node that is no placeholder. Checks of the arguments go in front of it."""
    return next(node for node in graph.nodes if node.op != "placeholder")


def nodes_in(value: Any) -> list[fx.Node]:
    """The nodes in a nest of arguments, in order and with repeats."""
    found: list[Any] = []
    fx.map_arg(value, found.append)
    return found


def target_in(node: Any, targets: tuple[Any, ...]) -> bool:
    """Whether ``node`` is a node whose target is, by identity, one of ``targets``."""
    return isinstance(node, fx.Node) and any(node.target is each for each in targets)


def starts_call(node: fx.Node) -> bool:
    """Whether this is the shim that runs a module's pre-hooks."""
    return node.target is shims.enter


def finishes_call(node: fx.Node) -> bool:
    """Whether this is the shim that runs a module's forward hooks, and gives its output."""
    return node.target is shims.leave


def ends_call(node: fx.Node) -> bool:
    """Whether this finishes a call, or abandons one that the graph does not run to its end."""
    return node.target is shims.leave or node.target is shims.abandon


def is_shim(node: fx.Node) -> bool:
    return starts_call(node) or ends_call(node)


def call_starts(graph: fx.Graph) -> list[fx.Node]:
    """The shims that start the calls of modules, in order."""
    return graph.find_nodes(op="call_function", target=shims.enter)


def start_of(node: fx.Node) -> fx.Node:
    """The node that opened the call or the region which this one closes; else the node itself."""
    return node.all_input_nodes[0] if target_in(node, CLOSERS) else node


def given_to(node: fx.Node) -> tuple[Any, Any]:
    """A node's arguments and keywords. For a shim they are the module's, before its pre-hooks."""
    if is_shim(node):
        _, args, kwargs, *_ = start_of(node).args
        return args, kwargs
    return node.args, node.kwargs


def returned_at(end: fx.Node) -> Any:
    """What a module's own code returned, before its forward hooks; ``None`` if it was abandoned."""
    return end.args[1] if finishes_call(end) else None


def entered_path(node: fx.Node) -> str | None:
    """The path of the module that this node enters, if it is an ``enter`` shim."""
    if node.target is not shims.enter:
        return None
    module = node.all_input_nodes[0]
    return stand_ins.path_of(str(module.target)) if module.op == "get_attr" else str(node.args[3])


def entered_paths(graph: fx.Graph) -> list[str]:
    """The path of the module of each call that has shims, in order and with repeats."""
    return [str(entered_path(start)) for start in call_starts(graph)]


def shim_path(node: fx.Node) -> str | None:
    """For a ``get_attr`` node that gives a shim its module, that module's path; else ``None``.

    The node may name the module itself, or its stand-in (``objects/stand_ins.py``).
    """
    if node.op != "get_attr":
        return None
    path = stand_ins.path_of(str(node.target))
    is_entered = any(user.target is shims.enter and user.args[0] is node for user in node.users)
    return path if is_entered or path != node.target else None


def use_stand_ins(graph: fx.Graph) -> None:
    """Have each shim take its module's stand-in, so that no pass can adopt the module itself."""
    for node in graph.find_nodes(op="call_function", target=shims.enter):
        module = node.args[0]
        if module.op != "get_attr" or not module.target or shim_path(module) != module.target:
            continue
        target = stand_ins.target_for(module.target)
        if len(module.users) == 1 and module not in nodes_in(node.args[1:]):
            module.target = target
        else:
            with graph.inserting_before(node):
                node.update_arg(0, graph.create_node("get_attr", target))


def functions_in(place: Place) -> list[str]:
    """The names of the functions that are running at a place, from the module's ``forward`` on."""
    frames = place.chain[:-1] if isinstance(place.chain, tuple) else ()
    return [name for name, _ in frames]


def innermost_module(node: fx.Node) -> str:
    """The path of the module whose code made this node, where FX has noted it."""
    stack = node.meta.get("nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else ""


def is_argument(node: fx.Node) -> bool:
    """Whether this node takes one argument out of an ``enter`` shim."""
    return node.target is operator.getitem and target_in(node.args[0], (shims.enter,))


def given_argument(node: Any) -> Any:
    """For a node that takes an argument out of an ``enter`` shim, what was put in."""
    call, key = node.args
    return call.args[2 if isinstance(key, str) else 1][key]


def is_plumbing(node: fx.Node) -> bool:
    """Whether this is a shim, a guard or one of their helpers, and not the model's own work."""
    if node.meta.get(PLUMBING) or target_in(node, _PLUMBING_TARGETS) or is_argument(node):
        return True
    return node.op == "get_attr" and any(user.target is shims.enter for user in node.users)


def whole_modules(graph: fx.Graph) -> set[str]:
    """The paths of the leaves, and of the members that nodes other than shims take as values.

    Any module at or below such a path may run without shims. The paths of weights are included.
    """
    paths = set()
    for node in graph.nodes:
        if node.op == "call_module":
            paths.add(node.target)
        elif node.op == "get_attr" and any(
            user.target is not shims.enter or user.args[0] is not node for user in node.users
        ):
            path, _, name = str(node.target).rpartition(".")
            paths.add(path if name == ROOT_METHOD else node.target)
    return paths


def prefixes(paths: Iterable[str]) -> set[str]:
    """The paths and their ancestors, without the root: ``a.b`` gives ``{"a", "a.b"}``."""
    parts = [path.split(".") for path in paths]
    return {".".join(each[: end + 1]) for each in parts for end in range(len(each))}


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(f"{ancestor}.")


def fires_hooks(gm: fx.GraphModule, path: str) -> bool:
    """Whether calling ``gm`` can fire the hooks of the module at ``path``."""
    module = gm.get_submodule(path)
    if module is gm:
        return True
    names = [name for name, each in gm.named_modules(remove_duplicate=False) if each is module]
    whole = whole_modules(gm.graph)
    entered = {entered_path(node) for node in gm.graph.nodes}
    return any(name in entered or any(is_within(name, each) for each in whole) for name in names)
