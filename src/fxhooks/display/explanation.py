"""``explain``: what a traced module calls whole, assumes and guards."""

import dataclasses

from torch import fx

from fxhooks.runtime import guards, nodes
from fxhooks.runtime.code.generator import provenance_of, provenance_or_blank
from fxhooks.runtime.module import TracedModule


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
    """Prints as a report.

    Attributes:
        leaves: why each module that is not a layer of PyTorch or einops is called whole, by path.
        assumptions: what the entry check of ``gm.graph`` requires.
        guards: what that graph checks on its way.
        functions: why each function that is one node of it is, by name.
        graphs: the same for each graph of the module.
    """

    leaves: dict[str, str]
    assumptions: list[str]
    guards: list[str]
    functions: dict[str, str]
    graphs: list[GraphExplanation]

    def __str__(self) -> str:
        sections = {
            "Leaves": [f"{path}: {reason}" for path, reason in self.leaves.items()],
            "Functions kept whole": [f"{name}: {why}" for name, why in self.functions.items()],
            "Assumptions": self.assumptions,
            "Guards": self.guards,
            "Graphs": [each.reason for each in self.graphs],
        }
        return "\n".join(
            "\n  ".join([f"{title} ({len(lines)})", *lines]) for title, lines in sections.items()
        )


def explain(gm: fx.GraphModule) -> Explanation:
    """List what a traced module keeps whole and why, its assumptions, its guards and its graphs."""
    described = gm.graph_set().descriptions() if isinstance(gm, TracedModule) else []
    if isinstance(gm, TracedModule) and not described:  # it waits for its first call
        return Explanation({}, [], [], {}, [])
    if not isinstance(gm, fx.GraphModule) or provenance_of(gm.graph) is None:
        raise TypeError(
            f"This {type(gm).__name__} was not traced by fxhooks, so there is nothing to explain. "
            "Pass the result of fxhooks.symbolic_trace."
        )
    shown = _explain_graph(gm.graph, "the first trace")
    graphs = [_explain_graph(graph, reason) for graph, reason in described] or [shown]
    return Explanation(shown.leaves, shown.assumptions, shown.guards, shown.functions, graphs)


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
