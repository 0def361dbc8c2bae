"""``explain``: what a traced module calls whole, assumes and guards."""

import dataclasses
from collections import ChainMap, defaultdict

from torch import fx

from fxhooks.ir import guards, nodes
from fxhooks.ir.provenance import provenance_of, provenance_or_blank
from fxhooks.runtime.listing import overview
from fxhooks.runtime.module import TracedModule
from fxhooks.tables import first_and_more


@dataclasses.dataclass(frozen=True)
class GraphExplanation:
    """One graph of a traced module. ``str()`` of it says why it was traced.

    Attributes:
        reason: why it was traced.
        graph: the graph itself.
        leaves, functions, assumptions, guards: as in ``Explanation``.
    """

    reason: str
    graph: fx.Graph
    leaves: dict[str, str]
    functions: dict[str, str]
    assumptions: list[str]
    guards: list[str]

    def __str__(self) -> str:
        return self.reason


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What ``explain`` returns. It prints what any graph keeps whole, and counts the rest.

    Attributes:
        leaves: why each module that is not a layer of PyTorch or einops is called whole, by path.
        assumptions: what the entry check of the first graph that serves requires.
        guards: the conditions that the same graph tests while it runs.
        functions: why each function that the same graph keeps whole is not traced, by name.
        graphs: the same for each graph of the module.
    """

    leaves: dict[str, str]
    assumptions: list[str]
    guards: list[str]
    functions: dict[str, str]
    graphs: list[GraphExplanation]

    def __str__(self) -> str:
        lines = []
        for title, field in (("Leaves", "leaves"), ("Functions kept whole", "functions")):
            reasons = ChainMap(*(getattr(each, field) for each in self.graphs))
            names = defaultdict(list)  # a model's blocks are mostly alike, and share one line
            for name, reason in reasons.items():
                names[reason].append(name)
            lines.append(f"{title} ({len(reasons)})")
            lines += [f"  {first_and_more(alike)}: {reason}" for reason, alike in names.items()]
        lines.append(f"Assumptions ({len(self.assumptions)}) and guards ({len(self.guards)})")
        return "\n".join([*lines, overview([(each.graph, each.reason) for each in self.graphs])])


def explain(gm: fx.GraphModule) -> Explanation:
    """List what a traced module keeps whole and why, its assumptions, its guards and its graphs.

    A graph that the module has replaced by a better one, as after a trace without examples, is
    left out.
    """
    if isinstance(gm, TracedModule):
        described = gm.graph_set().descriptions()
    elif isinstance(gm, fx.GraphModule) and provenance_of(gm.graph) is not None:
        described = [(gm.graph, "the first trace")]
    else:
        raise TypeError(
            f"This {type(gm).__name__} was not traced by fxhooks, so there is nothing to explain. "
            "Pass the result of fxhooks.symbolic_trace."
        )
    graphs = [_explain_graph(graph, reason) for graph, reason in described]
    if not graphs:  # it waits for its first call
        return Explanation({}, [], [], {}, [])
    first = graphs[0]
    return Explanation(first.leaves, first.assumptions, first.guards, first.functions, graphs)


def _explain_graph(graph: fx.Graph, reason: str) -> GraphExplanation:
    known, called = provenance_or_blank(graph), nodes.whole_modules(graph)
    checks = graph.find_nodes(op="call_function", target=guards.guard)
    messages = [str(node.kwargs.get("message") or node.args[1]) for node in checks]
    return GraphExplanation(
        reason,
        graph,
        {path: why for path, why in known.leaves.items() if path in called},
        dict(known.functions),
        known.assumptions.in_words(),
        [message.partition(". Trace ")[0] for message in messages],
    )
