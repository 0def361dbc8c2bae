"""``strip``: a plain GraphModule, for tools that cannot take shims."""

import operator

from torch import fx, nn

from fxhooks.codegen import retracing
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import HookError, describe_path
from fxhooks.ir import effects, guards, nodes, shim_edits
from fxhooks.ir.folding import without_shims
from fxhooks.ir.memory import Memory
from fxhooks.ir.provenance import provenance_of, provenance_or_blank
from fxhooks.objects.state import collector_paused
from fxhooks.passes import exported, leaving
from fxhooks.passes.plain_code import PlainCodeGen, has_untraceable_nodes
from fxhooks.passes.plain_module import plain_module
from fxhooks.runtime.module import TracedModule

_GUARDS = (guards.guard, guards.check, guards.keep, *exported.INPUT_GUARDS)


@collector_paused()
def strip(gm: fx.GraphModule, *, guards: bool = True) -> fx.GraphModule:
    """A new, plain GraphModule with no shims, which shares the layers and weights that it uses.

    Hooks on those layers still fire. It has one graph, for the model's present mode and attributes.

    Args:
        gm: a traced module, or a GraphModule that a pass has made of one.
        guards: whether to check at each call what the graph assumes of its arguments and modes.
            Without guards the caller vouches for both, and a saved file loads without fxhooks.

    Raises:
        HookError: a module that would be dissolved has a hook, or the root its own ``__call__``.
        GuardError: none of the module's graphs fits the model as that is now.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(f"Cannot strip a {type(gm).__name__}: it is not a GraphModule.")
    if not isinstance(guards, bool):
        raise TypeError(f"guards must be True or False, not {guards!r}.")
    refuse_own_call("strip", gm)
    model: nn.Module = gm
    if isinstance(gm, TracedModule):
        model, source = gm.viewed_model(), leaving.leaving_graph(gm, "strip")
        gm.graph_set().hooks.insert_into(source, gm)
    else:
        source = gm.graph
        leaving.require_fit(source, gm, "strip")
    _refuse_live_hooks(gm, source)
    known, graph = provenance_or_blank(source), without_shims(source)
    if guards:
        retracing.add_entry_guards(graph, known.assumptions)
    else:
        _remove_guards(graph)
    _merge_sizes(graph, model)
    for node in reversed(graph.nodes):
        if not node.users and not _has_effect(node, model):
            graph.erase_node(node)
    codegen = fx_internals.codegen_of(source)
    if provenance_of(source) is not None or type(codegen) is fx.CodeGen:
        codegen = PlainCodeGen(known.convention.keyword_only, has_untraceable_nodes(graph, gm))
    graph.set_codegen(codegen)
    result = plain_module(graph, model, type(gm).__name__, known)
    result.is_portable = not guards
    return result


def refuse_own_call(verb: str, gm: fx.GraphModule) -> None:
    """Raise if the model has a ``__call__`` of its own, which a copy of the graph would not run."""
    cls = type(gm.viewed_model()) if isinstance(gm, TracedModule) else fx.GraphModule
    is_run = isinstance(gm, cls) and not issubclass(cls, fx.GraphModule)
    is_run_by_extractor = getattr(gm, "fx_runs_code_of_root", lambda: False)()
    if is_run_by_extractor or (is_run and not nn_internals.has_usual_call(cls)):
        raise HookError(
            f"Cannot {verb} {cls.__name__}: its root module has a __call__ of its own, which is "
            "not in the graph. Wrap the model, as in nn.Sequential(model), and trace that."
        )


def runs_foreign_root_hooks(gm: fx.GraphModule) -> bool:
    """Whether ``gm`` runs hooks of its model's root that are not its own, as an extractor may."""
    if not isinstance(gm, TracedModule) or gm.graph_set().method != "forward":
        return False
    tables = nn_internals.hook_tables(gm.viewed_model())
    return any(tables.values()) and tables != nn_internals.hook_tables(gm)


def _refuse_live_hooks(gm: fx.GraphModule, graph: fx.Graph) -> None:
    """Raise if stripping would take away shims, or a root, whose hooks would have fired."""
    dissolved = list(dict.fromkeys(filter(None, nodes.entered_paths(graph))))
    hooked = [path for path in dissolved if nn_internals.has_hooks(gm.get_submodule(path))]
    if nn_internals.has_hooks(gm) or runs_foreign_root_hooks(gm):
        hooked.insert(0, "")
    if hooked:
        raise HookError(
            f"Stripping would silently drop the hooks of {', '.join(map(describe_path, hooked))}. "
            "Remove them first, or trace with the hooked modules as leaves."
        )
    if nn_internals.has_global_hooks() and dissolved:
        raise HookError(
            f"Stripping would hide {describe_path(dissolved[0])} and others from the global module "
            "hooks that are registered. Remove them first."
        )


def _remove_guards(graph: fx.Graph) -> None:
    """Erase the guards, and the lines of source that say where on this machine the model is."""
    for node in graph.nodes:
        node.meta = {k: v for k, v in node.meta.items() if k not in ("stack_trace", nodes.SOURCE)}
        if nodes.target_in(node, _GUARDS):
            graph.erase_node(node)


def _merge_sizes(graph: fx.Graph, model: nn.Module) -> None:
    """Common subexpression elimination, for the sizes of tensors and all that follows from them."""
    memory = Memory(graph, model)
    last_write: dict[object, fx.Node] = {}  # a write such as unsqueeze_ changes a size
    first: dict[str, fx.Node] = {}
    sizes: set[fx.Node] = set()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        last_write.update(dict.fromkeys(memory.written_by(node), node))
        follows_sizes = bool(inputs) and sizes.issuperset(inputs) and _is_arithmetic(node)
        if effects.reads_size(node) or follows_sizes:
            writes = [last_write.get(memory.group(each)) for each in inputs if each not in sizes]
            twin = first.setdefault(repr((node.target, node.args, node.kwargs, writes)), node)
            sizes.add(twin)
            if twin is not node:
                shim_edits.replace_by(node, twin)


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether a node that is given sizes gives an immutable value, or only checks them."""
    if any(isinstance(each, list) for each in node.args) or effects.is_augmented_assignment(node):
        return False
    is_operator = getattr(node.target, "__module__", None) == operator.add.__module__
    return is_operator or nodes.target_in(node, (guards.guard, guards.negation))


def _has_effect(node: fx.Node, model: nn.Module) -> bool:
    """Whether an unused node must stay. A layer may have hooks, and a draw moves later draws."""
    if node.op == "call_module" or node.is_impure() or isinstance(node.target, nodes.NodeHook):
        return True
    if node.meta.get(nodes.PLUMBING) and not effects.must_run(node):
        return False
    is_hidden = effects.is_opaque(node, model) or effects.is_random(node)
    return is_hidden or effects.must_run(node) or bool(effects.written_by(node, model))


class _KeywordCodeGen(PlainCodeGen):
    """What files of format 1 name in place of ``PlainCodeGen``."""

    def __setstate__(self, state: dict[str, str]) -> None:
        vars(self).update({"keyword_only": (state.get("first"),), "copies_nodes": False} | state)
