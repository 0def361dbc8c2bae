"""The text of ``print(traced)`` and of ``traced.print_readable()``."""

from collections import Counter
from collections.abc import Sequence

from torch import fx, nn

from fxhooks.ir import guards, nodes
from fxhooks.tables import counted, describe_line, describe_shapes, short_source, text_table

Described = Sequence[tuple[fx.Graph, str]]  # each graph that serves, with why it was traced


def overview(graphs: Described) -> str:
    """A line for each graph."""
    lines = []
    for number, (graph, reason) in enumerate(graphs, 1):
        checks = graph.find_nodes(op="call_function", target=guards.guard)
        sizes = f"{counted(len(_operations(graph)), 'operation')}, {counted(len(checks), 'guard')}"
        lines.append(f"Graph {number} ({sizes}): {reason}")
    return "\n".join(lines) or "No graph yet: the first call is traced."


def listing(graphs: Described, root: nn.Module) -> str:
    """The overview, then a line for each operation of the first graph: name, shape and source."""
    operations = _operations(graphs[0][0]) if graphs else []
    paths = {path for path, _ in root.named_modules(remove_duplicate=False)}
    calls = Counter(node.target for node in operations if node.op == "call_module")
    rows = []
    for node in operations:
        name = node.meta.get(nodes.NAME, (None, node.name))[1]
        if node.op == "call_module" and calls[node.target] == 1:
            name = node.target
        elif name in paths and (node.op, node.target) != ("call_module", name):
            name = node.name  # to a hook, the other name would mean the module at that path
        source = node.meta.get(nodes.SOURCE)
        line = short_source(describe_line(*source)) if source else ""
        rows.append((name, describe_shapes(example_shapes(node)), line))
    return f"{overview(graphs)}\n\n{text_table(('Name', 'Shape', 'Source'), rows)}"


def example_shapes(node: fx.Node) -> list[list[int]]:
    """The shapes of the tensors that a node gave for the example inputs, if there were any."""
    found = node.meta.get("tensor_meta", ())
    described = [found] if hasattr(found, "shape") else found
    return [list(each.shape) for each in described if hasattr(each, "shape")]


def _operations(graph: fx.Graph) -> list[fx.Node]:
    """The model's own calls, without the shims, the guards and the arithmetic on sizes."""
    calls = (node for node in graph.nodes if node.op.startswith("call_"))
    own = (node for node in calls if not nodes.is_plumbing(node))
    return [node for node in own if node.meta.get(nodes.TENSOR) is not False]
