"""Finding the *origin* of a node: the node of the model's own trace that it was made from.

``Correspondence`` starts from these pairs. There are three ways to find them:

- ``after_pass``: ``transform`` has noted its origin on each node, and most passes keep that note.
- ``Alignment``: a stock graph has the same operations as the trace, so a diff pairs them.
- ``after_export``: an exported graph has other operators, and notes where each comes from.
"""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial

from torch import fx, nn

from fxhooks.codegen.retracing import is_mode
from fxhooks.compat import dispatcher, nn_internals
from fxhooks.ir import effects, nodes
from fxhooks.ir.call_tree import CallTree, Span
from fxhooks.ir.folding import Folding
from fxhooks.ir.shim_edits import IDLE
from fxhooks.ir.torchvision_names import node_names
from fxhooks.ir.traced_graph import modules_round
from fxhooks.objects.nesting import children
from fxhooks.passes import exported
from fxhooks.passes.dataflow import conversion

Origins = dict[fx.Node, fx.Node]
# In Node.meta["custom"], which FX's Transformer and torch.export both copy to the nodes they make
ORIGIN = "fxhooks_origin"
# By the name of an operator in one tracer, the name under which it is compared
_SYNONYMS = {"truediv": "div", "rsub": "sub", "rdiv": "div", "rpow": "pow"}


def after_pass(graph: fx.Graph, root: nn.Module, reference: fx.Graph) -> Origins:
    """The origins in a pass's result, whose paths are those of ``root``."""
    by_name = {node.name: node for node in reference.nodes}
    body = (node for node in graph.nodes if node.op != "placeholder")
    noted = ((node, node.meta.get("custom", {}).get(ORIGIN)) for node in body)
    origins = {node: by_name[name] for node, name in noted if name in by_name}
    origins |= _of_inputs_and_output(graph, reference)

    # A pass that drops each node's meta still calls the layers by their paths. A strict export,
    # which also drops it, says on each node which layer was running.
    calls, runs, taken = defaultdict(list), defaultdict(list), set(origins.values())
    for call in reference.find_nodes(op="call_module"):
        calls[call.target].append(call)
    for call in graph.find_nodes(op="call_module"):
        runs[call.target].append([call])
    if runs.keys().isdisjoint(calls) and not any(old.op == "call_module" for old in taken):
        work = [n for n in graph.nodes if exported.does_own_work(n) and not conversion(n, root)]
        for path, group in itertools.groupby(work, partial(_running_layer, calls)):
            runs[path].append(list(group))
    for path, found in runs.items():
        if len(found) == len(calls[path]) and taken.isdisjoint(calls[path]):
            for run, call in zip(found, calls[path], strict=True):
                origins.update((node, call) for node in run if node not in origins)
    return origins


def _running_layer(layers: Collection[object], node: fx.Node) -> str | None:
    """Dynamo spells the path ``layer1.0.conv`` as ``getattr(L['self'].layer1, '0').conv``."""
    words = (re.findall(r"\w+", each.rpartition("L['self']")[2]) for each in modules_round(node))
    return next((path for path in map(".".join, words) if path in layers), None)


def _of_inputs_and_output(graph: fx.Graph, reference: fx.Graph) -> Origins:
    parameters = {node.target: node for node in reference.find_nodes(op="placeholder")}
    inputs = (node for node in graph.find_nodes(op="placeholder") if node.target in parameters)
    origins = {node: parameters[node.target] for node in inputs}
    return origins | {graph.output_node(): reference.output_node()}


def after_export(
    graph: fx.Graph, reference: fx.Graph, model: nn.Module, busy: Collection[str]
) -> Origins:
    """The origins in the graph of an exported program. Several nodes may have the same one.

    Export notes on each node which modules were running, and which Python function it comes from.
    The nodes of one layer or function form a run, and a diff pairs the runs with the trace's nodes.

    Args:
        busy: the paths of the modules that compute something in the exported program.
    """
    leaves = {node.target for node in reference.find_nodes(op="call_module")}

    def run_of(node: fx.Node) -> tuple[str, tuple[str, str]]:
        """A key that the nodes of one run share, and the run's token for the diff."""
        for call, (path, _) in node.meta.get("nn_module_stack", {}).items():
            if path in leaves:
                return call, (path, "")
        call, function = node.meta.get("torch_fn") or (node.name, effects.name_of(node))
        name = function.rpartition(".")[2].strip("_")
        return call, (nodes.innermost_module(node), _SYNONYMS.get(name, name))

    work = [node for node in graph.nodes if exported.does_own_work(node)]
    runs = [(token, list(run)) for (_, token), run in itertools.groupby(work, run_of)]
    expected = _calls_in(node_names(reference))
    tokens = [(_token(n)[0] or nodes.innermost_module(n), _token(n)[1]) for n in expected]
    matcher = difflib.SequenceMatcher(None, tokens, [token for token, _ in runs], autojunk=False)
    origins = _of_inputs_and_output(graph, reference)
    for kind, start, end, first, last in matcher.get_opcodes():
        if kind == "equal":
            pairs = zip(expected[start:end], runs[first:last], strict=True)
            origins.update((new, old) for old, (_, run) in pairs for new in run)
            continue
        # A function that is kept whole is one node of the reference, and many in the same module.
        whole = [n for n in expected[start:end] if not _token(n)[0] and effects.is_opaque(n, model)]
        for (path, _), run in runs[first:last]:
            owners = [node for node in whole if nodes.innermost_module(node) == path]
            if len(owners) == 1:
                origins.update(dict.fromkeys(run, owners[0]))
    for node in expected:  # one that left no node in the program must have returned its input
        if node.op == "call_module":
            node.meta[IDLE] = node.target not in busy and len(node.all_input_nodes) == 1
        elif effects.is_opaque(node, model) and nodes.innermost_module(node) not in busy:
            inputs = [each for each in node.all_input_nodes if not is_mode(each)]
            node.meta[IDLE] = len(inputs) == 1 and node.meta.get(nodes.TENSOR) is True
    return origins


class Alignment:
    """Pairs a stock graph's nodes with the model's own, and judges which calls it has whole.

    Two nodes are *twins* if they do the same operation at the same place in the sequence. That is
    a guess, as in any diff, so ``is_intact`` also compares how a call's twins are wired.

    Args:
        graph: the graph without shims, which a pass may have edited.
        reference: the model's own trace, with shims.

    Attributes:
        twins: the graph's node for each of the reference. ``origins`` is the reverse.
        extra: the graph's operations that are not the model's.
        inside: the operations in each call of a module.
    """

    def __init__(self, graph: fx.Graph, reference: fx.Graph) -> None:
        self.reference, self._folding, tree = reference, Folding(reference), CallTree(reference)
        expected, found = _calls_in(node_names(reference)), _calls_in(graph.nodes)
        inputs = (each.find_nodes(op="placeholder") for each in (reference, graph))
        self.twins = dict([*_diff(expected, found), *zip(*inputs, strict=False)])
        self.twins[reference.output_node()] = graph.output_node()
        self.origins = {twin: node for node, twin in self.twins.items()}
        self.extra = set(found) - self.origins.keys()
        self.inside: dict[Span, list[fx.Node]] = {span: [] for span in tree.spans}
        # Stock FX records `x.shape` where it is first used, so its position tells nothing.
        for node in (each for each in expected if each.target is not getattr):
            for span in tree.open_at(node):
                self.inside[span].append(node)

    def is_absent(self, call: Span) -> bool:
        """Whether the graph leaves out this call altogether, as an extractor may."""
        return bool(self.inside[call]) and self.twins.keys().isdisjoint(self.inside[call])

    def is_intact(self, call: Span, model: nn.Module) -> bool:
        """Whether the graph has all the nodes of a call, in one run, and wired as in the model."""
        if not all(node in self.twins for node in self.inside[call]):
            return False
        twins = {node: self.twins[node] for node in self.inside[call]}
        for node, following in itertools.pairwise(twins.values()):
            while (node := node.next) is not following:  # look for nodes that a pass put between
                if node in self.extra and node.target is not getattr:
                    return False
        # `_agree` adds the values from outside the call. Each must have one twin at all its uses.
        seen = dict(twins)
        if not all(self._agree(*self._arguments(*pair), seen) for pair in twins.items()):
            return False
        # Stock FX records the hooks that were there, and they must not run twice.
        outputs = nodes.nodes_in(self._folding.resolve(call.end))
        edge = [user for each in outputs if each in self.twins for user in self.twins[each].users]
        edge += [twin for node, twin in seen.items() if node not in twins]
        is_hooked = nn_internals.has_hooks(model.get_submodule(str(call.path)))
        return not is_hooked or self.extra.isdisjoint(edge)

    def _arguments(self, node: fx.Node, twin: fx.Node) -> tuple[object, object]:
        if node.target is dispatcher.assert_true:  # its message may quote a proxy's name
            return self._folding.resolve(node.args[0]), twin.args[0]
        return self._folding.resolve((node.args, node.kwargs)), (twin.args, twin.kwargs)

    def _agree(self, wanted: object, given: object, seen: dict[fx.Node, fx.Node]) -> bool:
        """Whether an argument in the graph is the twin of one in the reference, or is equal."""
        if isinstance(wanted, fx.Node):
            if nodes.NAME not in wanted.meta or wanted.op == "get_attr":
                return True  # a weight, or what stock FX has folded into a constant
            return isinstance(given, fx.Node) and seen.setdefault(wanted, given) is given
        left, right = _parts_of(wanted), _parts_of(given)
        if left is None or right is None or left.keys() != right.keys():
            return not isinstance(given, fx.Node) and bool(wanted == given or wanted != wanted)
        return all(self._agree(left[key], right[key], seen) for key in left)


def _parts_of(value: object) -> dict[object, object] | None:
    return children((value.start, value.stop, value.step) if isinstance(value, slice) else value)


def _calls_in(graph_nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in graph_nodes if node.op.startswith("call_")]


def _token(node: fx.Node) -> tuple[str, str]:
    """What all tracers agree on: the path of a layer, or else the name of an operation."""
    if node.op == "call_module":
        return str(node.target), ""
    name = effects.name_of(node).strip("_")
    name = name[1:] if effects.is_augmented_assignment(node) else name  # stock FX has no `+=`
    return "", _SYNONYMS.get(name, name)


def _diff(expected: list[fx.Node], found: list[fx.Node]) -> Iterator[tuple[fx.Node, fx.Node]]:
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
