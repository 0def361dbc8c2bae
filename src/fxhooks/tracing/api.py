"""``symbolic_trace``."""

from collections.abc import Callable, Mapping

from torch import fx, nn

from fxhooks.runtime.module import TracedModule
from fxhooks.selection import Selector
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
) -> fx.GraphModule:
    """Trace a model into a GraphModule on which every hook fires as it does in eager.

    The result is a second view of ``root``: they share children, weights, hooks and attributes.

    Args:
        root: a module, or a function.
        concrete_args: values, by parameter name, that the graph may take as constant.
        example_args: positional inputs, as a tuple. With examples, code may branch on shapes.
        example_kwargs: keyword inputs.
        leaf_modules: modules to call whole, not to trace through.
        hooked: ``"leaf"`` calls whole each module that has hooks now; ``"inline"`` traces it.
        hookable: the modules that get shims. By default, all that are traced through.
        auto_leaf: whether a module that cannot be traced becomes a leaf, or is an error.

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
    )
    graph = tracer.trace(root, concrete_args)
    return TracedModule(tracer.root, graph)
