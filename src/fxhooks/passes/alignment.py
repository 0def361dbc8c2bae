"""Pairing the nodes of a graph that has no shims with those of the model's own trace."""

import difflib
import itertools
import operator
from collections.abc import Collection, Iterator
from functools import partial

from torch import fx, nn

from fxhooks.codegen.retracing import is_mode
from fxhooks.compat import dispatcher, nn_internals
from fxhooks.ir import effects, nodes
from fxhooks.ir.call_tree import CallTree, Span
from fxhooks.ir.folding import Folding
from fxhooks.ir.torchvision_names import node_names
from fxhooks.passes import exported
from fxhooks.passes.correspondence import IDLE


def _token(node: fx.Node) -> tuple[str, str]:
    """What the two tracers agree on: stock FX has no ``+=``, and some operators as methods."""
    if node.op == "call_module":
        return node.op, str(node.target)
    name = effects.name_of(node).strip("_")
    if effects.is_augmented_assignment(node):
        name = name[1:]
    return "call", {"div": "truediv"}.get(name, name)


def is_operation(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method", "call_module")


def _same_operations(
    expected: list[fx.Node], found: list[fx.Node]
) -> Iterator[tuple[fx.Node, fx.Node]]:
    """The common subsequence of two lists of operations, by a patience diff.

    A plain diff is quadratic, since each block has the same functions. The paths of layers are
    almost unique, so those are matched first, and then each short stretch between two of them.
    """

    def matches(left: list[fx.Node], right: list[fx.Node]) -> list[tuple[fx.Node, fx.Node]]:
        tokens = list(map(_token, left)), list(map(_token, right))
        blocks = difflib.SequenceMatcher(None, *tokens, autojunk=False).get_matching_blocks()
        return [(left[a + step], right[b + step]) for a, b, size in blocks for step in range(size)]

    layers = matches(*([n for n in each if n.op == "call_module"] for each in (expected, found)))
    remaining = iter(expected), iter(found)
    for ends in (*layers, (None, None)):
        stretches = zip(remaining, ends, strict=True)
        yield from matches(*(list(iter(partial(next, each, None), end)) for each, end in stretches))
    yield from layers


class Alignment:
    """Pairs a foreign graph's nodes with the model's own, and judges which calls it has whole.

    Two nodes are *twins* if they do the same operation at the same place in the sequence. That is
    a guess, as in any diff, so ``is_intact`` also compares how a call's twins are wired.

    Args:
        graph: the graph without shims, which a pass may have edited.
        reference: the model's own trace, with shims.
    """

    def __init__(self, graph: fx.Graph, reference: fx.Graph) -> None:
        self.folding = Folding(reference)
        self.graph, self.reference = graph, reference
        expected = [node for node in node_names(reference) if is_operation(node)]
        found = [node for node in graph.nodes if is_operation(node)]
        self.twins = dict(_same_operations(expected, found))
        inputs = (each.find_nodes(op="placeholder") for each in (reference, graph))
        self.twins.update(zip(*inputs, strict=False))
        self.twins[reference.output_node()] = graph.output_node()
        self.origins = {twin: node for node, twin in self.twins.items()}
        tree = CallTree(reference)
        # The operations in each call of a module
        self.inside: dict[Span, list[fx.Node]] = {s: [] for s in tree.spans if s.path is not None}
        for node in expected:
            for span in tree.open_at(node):
                if span in self.inside and node.target is not getattr:  # stock FX reads lazily
                    self.inside[span].append(node)

    def is_complete(self) -> bool:
        """Whether every operation of the graph is one of the model's."""
        return all(node in self.origins for node in self.graph.nodes if is_operation(node))

    def is_absent(self, call: Span) -> bool:
        """Whether the graph leaves out this call altogether, as an extractor may."""
        return bool(self.inside[call]) and not any(node in self.twins for node in self.inside[call])

    def is_intact(self, call: Span, model: nn.Module) -> bool:
        """Whether the graph does in this call just what the model does."""
        inputs = self._inputs(call)
        if inputs is None:
            return False
        # Stock FX records the hooks that were there, and they must not run twice.
        is_hooked = nn_internals.has_hooks(model.get_submodule(str(call.path)))
        return not (is_hooked and self._has_extra_nodes_at_edge(call, inputs))

    def _inputs(self, call: Span) -> dict[fx.Node, fx.Node] | None:
        """For each value that the module reads from outside, the graph's own node for it.

        ``None`` unless the graph has all of the module's nodes, in one run, wired as in the model.
        """
        if not all(node in self.twins for node in self.inside[call]):
            return None
        twins = [self.twins[node] for node in self.inside[call]]
        node = twins[0] if twins else None
        while node is not None and node is not twins[-1]:  # look for nodes that a pass put between
            node = node.next
            if is_operation(node) and node not in self.origins and node.target is not getattr:
                return None
        found: dict[fx.Node, fx.Node] = {}
        inside = set(self.inside[call])
        for node, twin in zip(self.inside[call], twins, strict=True):
            wanted = self.folding.resolve((node.args, dict(node.kwargs)))
            if node.target is dispatcher.assert_true:  # its message may quote a proxy's name
                wanted = (self.folding.resolve(node.args[0]), *twin.args[1:]), dict(twin.kwargs)
            if not self._agree(wanted, (twin.args, dict(twin.kwargs)), inside, found):
                return None
        return found

    def _agree(
        self, wanted: object, given: object, inside: set[fx.Node], found: dict[fx.Node, fx.Node]
    ) -> bool:
        """Whether twins have the same arguments. Those from outside are added to ``found``."""
        if isinstance(wanted, fx.Node):
            if wanted in inside:
                return self.twins[wanted] is given
            if nodes.NAME not in wanted.meta or wanted.op == "get_attr":
                return True  # a weight, or what stock FX has folded into a constant
            return isinstance(given, fx.Node) and found.setdefault(wanted, given) is given
        pairs = _paired(wanted, given)
        if pairs is None:
            is_nan = wanted != wanted
            return not isinstance(given, fx.Node) and bool(wanted == given or is_nan)
        return all(self._agree(*pair, inside, found) for pair in pairs)

    def _has_extra_nodes_at_edge(self, call: Span, inputs: dict[fx.Node, fx.Node]) -> bool:
        """Whether nodes that the model's code does not have touch the module's edge."""
        assert call.end is not None
        outputs = nodes.nodes_in(self.folding.resolve(call.end.args[1]))
        users = [user for each in outputs if each in self.twins for user in self.twins[each].users]
        return any(is_operation(n) and n not in self.origins for n in (*inputs.values(), *users))


def exported_origins(
    graph: fx.Graph, reference: fx.Graph, model: nn.Module, busy: Collection[str]
) -> dict[fx.Node, fx.Node]:
    """For each node of an exported graph, the operation of the model that it is a part of.

    Export notes on each node which modules were running, and which Python function it comes from.

    Args:
        busy: the paths of the modules that compute something in the exported program.
    """
    leaves = {node.target for node in reference.find_nodes(op="call_module")}

    def operation_of(node: fx.Node) -> tuple[str, tuple[str, str]]:
        """What tells one operation from the next, and what to compare it by."""
        for call, (path, _) in node.meta.get("nn_module_stack", {}).items():
            if path in leaves:
                return call, (path, "")
        call, function = node.meta.get("torch_fn") or (node.name, effects.name_of(node))
        return call, (nodes.innermost_module(node), _bare_name(function.rpartition(".")[2]))

    runs = itertools.groupby(list(filter(exported.is_operation, graph.nodes)), operation_of)
    found = [(token, list(run)) for (_, token), run in runs]
    expected = [node for node in node_names(reference) if is_operation(node)]
    tokens = [
        (str(n.target), "")
        if n.op == "call_module"
        else (nodes.innermost_module(n), _bare_name(_token(n)[1]))
        for n in expected
    ]
    matcher = difflib.SequenceMatcher(None, tokens, [token for token, _ in found], autojunk=False)
    origins = {graph.output_node(): reference.output_node()}
    for kind, start, end, first, last in matcher.get_opcodes():
        if kind == "equal":
            for node, (_, run) in zip(expected[start:end], found[first:last], strict=True):
                origins.update(dict.fromkeys(run, node))
            continue
        # A function that is one node of the reference has become many, in the same module.
        whole = [
            n for n in expected[start:end] if n.op != "call_module" and effects.is_opaque(n, model)
        ]
        for (path, _), run in found[first:last]:
            owners = [node for node in whole if nodes.innermost_module(node) == path]
            if len(owners) == 1:
                origins.update(dict.fromkeys(run, owners[0]))
    for node in expected:
        if node.op == "call_module":
            node.meta[IDLE] = node.target not in busy and len(node.all_input_nodes) == 1
        elif effects.is_opaque(node, model) and nodes.innermost_module(node) not in busy:
            inputs = [each for each in node.all_input_nodes if not is_mode(each)]
            node.meta[IDLE] = len(inputs) == 1 and node.meta.get(nodes.TENSOR) is True
    parameters = {node.target: node for node in reference.find_nodes(op="placeholder")}
    for node in graph.find_nodes(op="placeholder"):
        if node.target in parameters:
            origins[node] = parameters[node.target]
    return origins


def _bare_name(name: str) -> str:
    name = name.strip("_")
    return {"truediv": "div", "rsub": "sub", "rdiv": "div", "rpow": "pow"}.get(name, name)


def _paired(left: object, right: object) -> list[tuple[object, object]] | None:
    """The parts of two literals of one shape, side by side; ``None`` if they are not that."""
    if isinstance(left, slice) and isinstance(right, slice):
        bounds = operator.attrgetter("start", "stop", "step")
        return list(zip(bounds(left), bounds(right), strict=True))
    if isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
        return [(left[key], right[key]) for key in right]
    if isinstance(left, tuple | list) and isinstance(right, tuple | list):
        return list(zip(left, right, strict=True)) if len(left) == len(right) else None
    return None
