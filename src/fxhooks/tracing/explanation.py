"""``explain``: what a traced module calls whole, assumes and guards."""

import dataclasses

from torch import fx

from fxhooks.runtime import guards, nodes
from fxhooks.runtime.code.generator import provenance_of


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Prints as a report.

    Attributes:
        leaves: why each module that is not a layer of PyTorch or einops is called whole, by path.
        assumptions: what the entry check requires.
        guards: what is checked in mid-graph.
    """

    leaves: dict[str, str]
    assumptions: list[str]
    guards: list[str]

    def __str__(self) -> str:
        leaves = [f"{path}: {reason}" for path, reason in self.leaves.items()]
        sections = {"Leaves": leaves, "Assumptions": self.assumptions, "Guards": self.guards}
        return "\n".join(
            "\n  ".join([f"{title} ({len(lines)})", *lines]) for title, lines in sections.items()
        )


def explain(gm: fx.GraphModule) -> Explanation:
    """List the leaves of a traced module with their reasons, its assumptions and its guards."""
    known = provenance_of(gm.graph) if isinstance(gm, fx.GraphModule) else None
    if known is None:
        raise TypeError(
            f"This {type(gm).__name__} was not traced by fxhooks, so there is nothing to explain. "
            "Pass the result of fxhooks.symbolic_trace."
        )
    called = nodes.whole_modules(gm.graph)
    checks = gm.graph.find_nodes(op="call_function", target=guards.guard)
    return Explanation(
        {path: reason for path, reason in known.leaves.items() if path in called},
        known.assumptions.in_words(),
        [
            str(node.kwargs.get("message") or node.args[1]).partition(". Trace ")[0]
            for node in checks
        ],
    )
