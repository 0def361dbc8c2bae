"""Checkpoints over a part of a sequence of modules.

``checkpoint_sequential`` and its kin give each checkpoint a closure over the *whole* sequence::

    def forward(x):
        for index in range(start, end + 1):
            x = functions[index](x)
        return x

Going by its inputs, each of those nodes may call every block, so an extractor would run and hold
them all. Here such a node becomes ``checkpoint(run_in_turn, x, block_2, block_3)``.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint

from fxhooks.ir import effects, nodes
from fxhooks.ir.folding import Folding
from fxhooks.objects import structures

_PURE_BUILTINS = {"range", "len", "enumerate"}


def run_in_turn(value: object, *modules: Callable[[object], object]) -> object:
    for module in modules:
        value = module(value)
    return value


def narrow(graph: fx.Graph) -> None:
    """Give each checkpoint over a sequence only the modules that it calls."""
    checkpoints = graph.find_nodes(op="call_function", target=checkpoint)
    folding = Folding(graph) if checkpoints else None
    for node in checkpoints:
        function, *inputs = node.args
        is_closure = nodes.target_in(function, (structures.closure,)) and len(inputs) == 1
        if folding and is_closure and (modules := _called_by(function, folding)):
            with graph.inserting_before(node):
                runner = nodes.add_plumbing(graph, nodes.Constant(run_in_turn))
            node.args = (runner, *inputs, *modules)
            if not function.users:
                _erase_closure(function)


def _erase_closure(closure: fx.Node) -> None:
    """Erase a closure, and the guards that it has left the length of its list as it was."""
    graph, lists = closure.graph, [each for each in closure.all_input_nodes if each.target is list]
    graph.erase_node(closure)
    for sequence in lists:
        if all(user.target is len and nodes.is_plumbing(user) for user in sequence.users):
            tests = [test for length in sequence.users for test in length.users]
            for guard in [user for test in tests for user in test.users]:
                graph.erase_node(guard)


def stop_after(node: fx.Node, paths: Collection[str]) -> None:
    """If a node runs modules in turn, end it with the last that holds one of ``paths``."""
    runner = node.all_input_nodes[0].target if node.target is checkpoint else None
    while isinstance(runner, nodes.Constant) and runner.value is run_in_turn and len(node.args) > 3:
        if any(nodes.is_within(path, str(effects.module_in(node.args[-1]))) for path in paths):
            return
        node.args = node.args[:-1]


def _called_by(closure: Any, folding: Folding) -> list[fx.Node]:
    """The modules through which a closure passes its argument; none if it may do anything else.

    The closure is run, on probes in place of its modules. That is safe and tells all, since its
    code names no attribute and no global, and its cells hold nothing but constants and modules.
    """
    template, cells, *defaults = folding.resolve(closure.args)
    function, called, values = template.target.value, [], [_Opaque()]

    def probe_for(node: fx.Node) -> Any:
        is_unchanged = all(nodes.target_in(user, (structures.closure, len)) for user in node.users)
        if node.target is list and is_unchanged:
            return fx.map_arg(folding.resolve(node.args[0]), probe_for)
        if effects.module_in(node) is None:
            raise TypeError("The closure holds a value that is not known.")

        def probe(value: object) -> object:
            if value is not values[-1]:
                raise TypeError("A module is not given the result of the one before it.")
            called.append(node)
            values.append(_Opaque())
            return values[-1]

        return probe

    code = function.__code__
    has_inner_code = any(isinstance(each, type(code)) for each in code.co_consts)
    if any(defaults) or has_inner_code or not _PURE_BUILTINS.issuperset(code.co_names):
        return []
    try:
        result = structures.closure(function, fx.map_arg(cells, probe_for), None, None)(values[0])
    except (TypeError, LookupError):
        return []
    return called if result is values[-1] else []


class _Opaque:
    """Stands for a module's input. Any operation on it raises a ``TypeError``."""

    __bool__ = __eq__ = None  # type: ignore[assignment]
