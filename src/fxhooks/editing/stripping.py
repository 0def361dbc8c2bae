"""``strip``: a plain GraphModule, for tools that cannot take shims."""

import keyword
import operator
from collections.abc import Callable, Iterator

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.editing import module_values
from fxhooks.editing.plain_code import PlainCodeGen, has_untraceable_nodes
from fxhooks.errors import GuardError, HookError, describe_path
from fxhooks.graph import effects
from fxhooks.graph.folding import Folding
from fxhooks.runtime import guards, nodes, retracing, structures
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.code.generator import make_savable, provenance_of, provenance_or_blank
from fxhooks.runtime.entry import EntryCheck
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.nodes import Constant


def strip(gm: fx.GraphModule) -> fx.GraphModule:
    """A new, plain GraphModule with no shims, which shares the layers and weights that it uses.

    Hooks on those layers still fire. Assumptions on arguments and modes become guard nodes. Of
    several graphs, it has the first that fits the model's present mode and attributes.

    Raises:
        HookError: a module that would be dissolved has a hook, or the root its own ``__call__``.
        GuardError: none of the module's graphs fits the model as that is now.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(f"Cannot strip a {type(gm).__name__}: it is not a GraphModule.")
    refuse_own_call("strip", gm)
    source = _fitting_graph(gm)
    _refuse_live_hooks(gm, source)
    known = provenance_of(source)
    graph = without_shims(source)
    if known is not None:
        retracing.add_entry_guards(graph, known.assumptions)
        keyword_only, needs_copy = known.convention.keyword_only, _has_unseen_code(graph, gm)
        is_stock = not (keyword_only or needs_copy)
        graph.set_codegen(fx.CodeGen() if is_stock else PlainCodeGen(keyword_only, needs_copy))
    else:
        graph.set_codegen(torch_private.codegen_of(source))
    model = gm.viewed_model() if isinstance(gm, TracedModule) else gm
    return plain_module(graph, model, type(gm).__name__)


def refuse_own_call(verb: str, gm: fx.GraphModule) -> None:
    """A traced module runs its model's own ``__call__`` round the graph, and a copy would not."""
    cls = type(gm.viewed_model()) if isinstance(gm, TracedModule) else fx.GraphModule
    is_run = isinstance(gm, cls) and not issubclass(cls, fx.GraphModule)
    if is_run and not torch_private.has_usual_call(cls):
        raise HookError(
            f"Cannot {verb} {cls.__name__}: its root module has a __call__ of its own, which is "
            "not in the graph. Wrap the model, as in nn.Sequential(model), and trace that."
        )


def whole_graphs(gm: TracedModule, with_hooks: bool) -> Iterator[fx.Graph]:
    """A copy of each graph that a call can start in, ``gm.graph`` first."""
    shown, graph_set = gm.graph, gm.graph_set()
    whole = [each for each in (*graph_set.first, *graph_set.later) if each.resumption is None]
    for each in sorted(whole, key=lambda each: each.graph is not shown):
        if with_hooks:
            each.show_hooks()
        else:
            each.hide_hooks()
        graph = nodes.copy_graph(each.graph)
        each.hide_hooks()
        yield graph


def _fitting_graph(gm: fx.GraphModule) -> fx.Graph:
    causes = []
    for graph in whole_graphs(gm, with_hooks=True) if isinstance(gm, TracedModule) else [gm.graph]:
        cause = EntryCheck(provenance_or_blank(graph).assumptions, []).broken_fact(gm)
        if cause is None:
            return graph
        causes.append(cause)
    raise no_graph_fits("strip", gm, causes[0])


def no_graph_fits(verb: str, gm: fx.GraphModule, cause: str) -> GuardError:
    advice = "Put that back, or trace the model again as it is now"
    if isinstance(gm, TracedModule) and not gm.graph_set().is_edited():
        advice = "Call it once as it is now, which traces a graph for that"
    return GuardError(
        f"Cannot {verb} {type(gm).__name__}: its graph assumes that {cause}, which no longer "
        f"holds. {advice}."
    )


def plain_module(
    graph: fx.Graph,
    model: nn.Module,
    name: str,
    copy_members: Callable[[dict[str, object]], dict[str, object]] = dict,
) -> fx.GraphModule:
    """A GraphModule for a graph that has no shims, with the members of ``model`` that it names."""
    own = module_values.give_own_modules(graph, model)
    constants = _store_constants(graph, model)
    _suit_stock_code(graph)
    nodes.relink_node_hooks(graph)
    members = copy_members(_attributes(model, graph, own, constants))
    result = fx.GraphModule(members | constants, graph, name)
    for path, module in result.named_modules():
        if type(module) is nn.Module or module is result:
            module.training = getattr(patterns.find_module(model, path), "training", model.training)
    for key, value in vars(model).items():  # such as the `out_channels` that a detector reads
        if isinstance(value, int | float | str) and not hasattr(result, key):
            setattr(result, key, value)
    if nodes.ROOT_METHOD in members:  # the graph writes to the root's attributes
        delattr(result, nodes.ROOT_METHOD)
        for key in members.keys() & _root_state(graph):
            if key in torch_private.buffer_table(model):
                result.register_buffer(key, None)
            setattr(result, key, members[key])
    for path in [*constants, *dict(result.named_buffers())]:
        _match_persistence(model, result, path)
    if any(isinstance(node.target, nodes.NodeHook | Constant) for node in graph.nodes):
        make_savable(result)
    return result


def _root_state(graph: fx.Graph) -> set[str]:
    """The names of the root's attributes that the graph reads or writes through the root itself."""
    methods = graph.find_nodes(op="get_attr", target=nodes.ROOT_METHOD)
    roots = [root for method in methods for root in method.users]
    return {str(user.args[1]) for root in roots for user in root.users}


def _has_unseen_code(graph: fx.Graph, gm: nn.Module) -> bool:
    """Whether another tracer would go into a leaf or a function, or would lose a node."""
    tracer, paths = fx.Tracer(), [node.target for node in graph.find_nodes(op="call_module")]
    has_leaves = not all(tracer.is_leaf_module(gm.get_submodule(path), path) for path in paths)
    return has_leaves or has_untraceable_nodes(graph, gm)


def _refuse_live_hooks(gm: fx.GraphModule, graph: fx.Graph) -> None:
    entered = filter(None, map(nodes.entered_path, graph.nodes))
    dissolved = ["", *dict.fromkeys(entered)]
    hooked = [path for path in dissolved if torch_private.has_hooks(gm.get_submodule(path))]
    if hooked:
        raise HookError(
            f"Stripping would silently drop the hooks of {', '.join(map(describe_path, hooked))}. "
            "Remove them first, or trace with the hooked modules as leaves."
        )
    if torch_private.has_global_hooks() and len(dissolved) > 1:
        raise HookError(
            f"Stripping would hide {describe_path(dissolved[1])} and others from the global module "
            "hooks that are registered. Remove them first."
        )


def without_shims(source: fx.Graph) -> fx.Graph:
    """A copy of a graph that computes what the graph does when no module has a hook."""
    folding, graph = Folding(source), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in source.nodes:
        args, kwargs = folding.resolve((node.args, node.kwargs))
        if folding.is_needless(node) or (node.target is guards.guard and args[0] is True):
            continue
        args, kwargs = fx.map_arg((args, kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        copies[node].meta = dict(node.meta)
    helpers = {copies[node] for node in copies if nodes.is_plumbing(node)}
    for node in reversed(graph.nodes):
        if node in helpers and not node.users and not node.is_impure() and node.op != "placeholder":
            graph.erase_node(node)
    return graph


def _store_constants(graph: fx.Graph, model: nn.Module) -> dict[str, object]:
    """Make constants attributes, as stock FX has them, so that they pickle and script."""
    constants: dict[str, object] = {}
    for node in list(graph.nodes):
        if isinstance(node.target, Constant) and not isinstance(node.target.value, nn.Module):
            name = f"_constant{len(constants)}"
            while hasattr(model, name):
                name += "_"
            constants[name] = node.target.value
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.create_node("get_attr", name), propagate_meta=True)
            graph.erase_node(node)
    return constants


def _suit_stock_code(graph: fx.Graph) -> None:
    """Rewrite what stock code generation would get wrong."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        if effects.is_augmented_assignment(node) and not node.meta.get(nodes.TENSOR):
            # Stock FX writes `a += b`. If `a` is a number, its later users then get the sum.
            left = node.args[0]
            if not isinstance(left, fx.Node) or any(order[u] > order[node] for u in left.users):
                index, args = order[node], (node.target.__name__, *node.args)
                node = nodes.retarget(node, structures.augment, args)
                order[node] = index
        elif node.target is operator.pow and not isinstance(node.args[0], fx.Node):
            # Stock FX writes (-2) ** x as -2 ** x.
            index, node = order[node], nodes.retarget(node, pow)
            order[node] = index
        elif node.op == "placeholder" and node.args == (None,) and node.type is None:
            node.type = torch.Tensor | None  # TorchScript would take it for a tensor
        retracing.mark_wrapped(node)
        if node.op in ("get_attr", "call_module"):
            _refuse_unwritable(str(node.target))


def _refuse_unwritable(path: str) -> None:
    first = path.partition(".")[0]
    if first in ("graph", "code", "meta"):
        raise HookError(
            f"Cannot make a plain GraphModule of a model that has a member named {first!r}: FX "
            "uses that name itself. Rename it, or wrap the model, as in nn.Sequential(model)."
        )
    if any(keyword.iskeyword(name) or set(name) & set('"\\') for name in path.split(".")):
        raise HookError(
            f"Cannot strip: stock FX cannot write code for the name {path!r}. Rename that module."
        )


def _attributes(
    model: nn.Module, graph: fx.Graph, own: dict[str, nn.Module], constants: dict[str, object]
) -> dict[str, object]:
    """The value at each path that the graph names, except for the constants."""
    found: dict[str, object] = {
        name: getattr(model, name) for name in _root_state(graph) if hasattr(model, name)
    }
    for node in graph.nodes:
        if node.op not in ("get_attr", "call_module") or node.target in constants:
            continue
        first, _, rest = node.target.partition(".")
        owner, _, name = node.target.rpartition(".")
        if node.target in own:
            found[node.target] = own[node.target]
        elif isinstance(own.get(first), module_values.WholeModule):
            found[node.target] = _value_now(nodes.fetch(own[first], rest.rpartition(".")[0]), name)
        elif node.target == nodes.ROOT_METHOD:
            found[node.target] = None  # the new root has a method of its own
        elif nn.utils.parametrize.is_parametrized(nodes.fetch(model, owner), name):
            raise HookError(
                f"Stripping would freeze the parametrization of {node.target!r}. Remove it first, "
                f"or trace with leaf_modules={owner!r}."
            )
        else:
            found[node.target] = _value_now(nodes.fetch(model, owner), name)
    return found


def _value_now(owner: object, name: str) -> object:
    return getattr(owner, name, None)  # the graph may be about to write it for the first time


def _match_persistence(gm: nn.Module, result: fx.GraphModule, path: str) -> None:
    """FX makes a persistent buffer of every tensor; keep those out that the model does not save."""
    owner, _, name = path.rpartition(".")
    holder, value = result.get_submodule(owner), nodes.fetch(result, path)
    is_made_by_fx = holder is result or type(holder) is nn.Module
    is_buffer = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
    original = patterns.find_module(gm, owner)
    if is_made_by_fx and is_buffer and original is not None and holder is not original:
        persistent = torch_private.is_saved_buffer(original, name)
        holder.register_buffer(name, value, persistent=persistent)


class _KeywordCodeGen(PlainCodeGen):
    """What files of format 1 name in place of ``PlainCodeGen``."""

    def __setstate__(self, state: dict[str, str]) -> None:
        vars(self).update({"keyword_only": (state.get("first"),), "copies_nodes": False} | state)
