"""``symbolic_trace``."""

from collections.abc import Callable, Mapping

from torch import fx, nn

from fxhooks.runtime.module import TracedModule
from fxhooks.selection import Selector
from fxhooks.tracing.failures import NeedsExamples
from fxhooks.tracing.tracer import HookTracer


def symbolic_trace(
    root: nn.Module | Callable[..., object],
    concrete_args: dict[str, object] | None = None,
    *,
    example_args: object = None,
    example_kwargs: Mapping[str, object] | None = None,
    leaf_modules: Selector = (),
    hooked: str = "leaf",
    hookable: "Selector | None" = None,
    auto_leaf: bool = True,
    max_graphs: int = 32,
) -> fx.GraphModule:
    """Trace a model into a GraphModule on which every hook fires as it does in eager.

    The result is a second view of ``root``: they share children, weights, hooks and attributes.

    Args:
        root: a module, a method of one, or a function.
        concrete_args: values, by parameter name, that the graph may take as constant.
        example_args: positional inputs, as a tuple. With examples, code may branch on shapes.
            A root that needs them and is given none is traced at its first call.
        example_kwargs: keyword inputs.
        leaf_modules: modules to call whole, not to trace through.
        hooked: ``"leaf"`` calls whole each module that has hooks now; ``"inline"`` traces it.
        hookable: the modules that get shims. By default, all that are traced through.
        auto_leaf: whether code that cannot be traced is kept whole, or is an error.
        max_graphs: the most graphs to keep. A call that none covers gets a new one; with 1, never.

    Raises:
        TraceError: the root's own code cannot be recorded faithfully.
    """
    tracer = HookTracer(
        example_args=example_args,
        example_kwargs=example_kwargs,
        leaf_modules=leaf_modules,
        hooked=hooked,
        hookable=hookable,
        auto_leaf=auto_leaf,
        max_graphs=max_graphs,
    )
    try:
        graph = tracer.trace(root, concrete_args)
    except NeedsExamples as error:
        if max_graphs == 1:
            raise
        return TracedModule(tracer.root, [], recipe=tracer.recipe, untraced=error)
    return TracedModule(tracer.root, graph)
