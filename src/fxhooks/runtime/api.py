"""The ways to ask for a trace: ``symbolic_trace``, and ``graph_for_leaving``."""

from collections.abc import Callable, Mapping

from torch import fx, nn

from fxhooks.assumptions.facts import Assumptions
from fxhooks.errors import TraceError
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.objects.selection import Selector
from fxhooks.runtime.module import TracedModule
from fxhooks.tracing.examples.shadows import copy_in_mode
from fxhooks.tracing.failures import NeedsExamples
from fxhooks.tracing.recipe import Recipe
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


def graph_for_leaving(
    model: nn.Module, graph: fx.Graph, training: bool | None = None
) -> fx.Graph | None:
    """The most general graph of ``model`` in a mode, for the calls that ``graph`` was traced for.

    Many models take a shortcut that depends on data, unless they are being compiled::

        if not torch.compiler.is_compiling() and mask.all():
            mask = None

    An ordinary trace answers no, as eager does, and the graph guards the shortcut. A traced
    module traces again when that guard misses, but a graph that ``strip``, ``transform``, ``split``
    or a compiler has taken could only raise. So that graph comes from a trace that answers yes, in
    which the model takes its general path.

    Args:
        model: the whole model, as ``viewed_model()`` of a traced module gives it.
        graph: a graph of that model, of any mode, which has not been edited or cut.
        training: the mode that ``model.train`` would set; ``None`` is for the model as it is now.

    Returns:
        ``graph`` itself, if it fits and no trace would give a more general one. Otherwise a new
        graph with no node hooks, or ``None`` if the model cannot be traced in that mode.
    """
    known = provenance_or_blank(graph)
    root = model if training is None else copy_in_mode(model, training)
    fitting = graph if _fits(known.assumptions, model, root) else None
    is_general, recipe = not known.assumptions.takes_shortcuts, known.recipe
    if (fitting and is_general) or not isinstance(recipe, Recipe) or recipe.max_graphs == 1:
        return fitting
    try:
        new = recipe.trace_for_leaving(root, graph, original=model)
    except TraceError:
        return fitting
    # The made-up data may have led down a branch that the user's inputs never take.
    return fitting if fitting and provenance_or_blank(new).branches_on_data else new


def _fits(assumptions: Assumptions, model: nn.Module, in_mode: nn.Module) -> bool:
    """Whether ``model`` would satisfy the assumptions, if it had the modes of its copy."""
    facts = (f.holds_in(in_mode if f.name == "training" else model) for f in assumptions.facts)
    return all(facts) and all(each.holds() for each in assumptions.ambient + assumptions.variables)
