"""The resolver: from a name or a glob to the values that it stands for.

``resolve`` is the way in. It returns a ``Site`` for each value, and knows these kinds of name::

    layer1.0                   a module's output; `layer1.0()` rules out any other reading
    layer1.0.add_1             an operation, by torchvision's name
    attn.attention_weights     a part of an attention
    layer1.-1                  a container's item, counted from its end
    layer1.*.add, **.add       globs
    add_3                      a node, by the name that FX gave it

``named_sites`` is the table of one graph's names. Code that no graph shows is left to
``unseen.py``. Sites that are *unseen* lie in such code.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import fx, nn

from fxhooks import shims
from fxhooks.compat import fx_internals
from fxhooks.errors import HookError, UnknownNameError, callers_level, suggest
from fxhooks.ir import attention, nodes, unseen
from fxhooks.ir.attention import Weights
from fxhooks.ir.sites import Site, leaf_round, site_of
from fxhooks.ir.torchvision_names import CALL, has_two_readings, without_number
from fxhooks.ir.traced_graph import TracedGraph, module_ended_by, modules_round
from fxhooks.objects import structures
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import from_the_end, glob, join


def resolve(
    graphs: Sequence[fx.Graph],
    query: str,
    root: nn.Module,
    with_unseen: bool = False,
    like_torchvision: bool = False,
) -> list[Site]:
    """The sites that a name or a glob stands for, in order. The first graph to know it decides.

    A module's path wins over torchvision's name for a node, and that over FX's name. A glob matches
    the modules that are called, or failing that the nodes, in this graph and in later ones.

    Args:
        graphs: the model's, oldest first. An eager model has none.
        with_unseen: whether to look inside the code that the graphs keep whole, too.
        like_torchvision: whether torchvision's reading of the name comes before all others.

    Raises:
        UnknownNameError: nothing matches.
        HookError: it is a module, and the graph does not show which value that module returns.
    """
    if not isinstance(query, str):
        raise TypeError(f"A node is named by a string, not by a {type(query).__name__}.")
    path = from_the_end(root, query.removesuffix(CALL))
    is_call = query.endswith(CALL) and find_module(root, path) is not None
    query = path if is_call else from_the_end(root, query)
    refuse_lost(root, query)
    if graphs and like_torchvision:
        traced = TracedGraph.of(graphs[0])
        if (node := _as_torchvision(traced, query, is_call, root)) is not None:
            return [site_of(traced, node, query)]
    elif graphs and not is_call:
        warn_of_other_reading(graphs[0], query)
    found = _in_graphs(graphs, query, root)
    if (with_unseen or not graphs) and (not found or is_glob(graphs[0], query, root)):
        inside = unseen_sites(graphs, query, root)
        are_modules = [each for each in (*found, *inside) if is_path(each)]
        found = are_modules or found + inside
    if found:
        return found
    if not graphs:
        raise unseen.unknown_name(root, query)
    raise _no_such_node(graphs[0], query, root)


def _as_torchvision(
    traced: TracedGraph, name: str, is_call: bool, root: nn.Module
) -> fx.Node | None:
    """To torchvision a name means the last node whose own name starts with it.

    Raises:
        ValueError: it has no brackets, and is both a module's path and the name of another layer.
    """
    calls, node = traced.calls.get(name, []), None if is_call else traced.last_within.get(name)
    if is_call:  # of several calls, take the one that is listed with brackets
        calls = [n for n in calls if has_two_readings(n, traced.names.get(n, ""), root)] or calls
    elif node is not None and traced.names.get(node) == name and has_two_readings(node, name, root):
        raise ValueError(
            f"{name!r} has two readings: it is the path of a module, and torchvision's name for "
            f"the layer {node.target!r}. Write '{name}{CALL}' for the first, or "
            f"'{node.target}{CALL}' for the second."
        )
    return node or (calls[-1] if calls else None)


def _in_graphs(graphs: Sequence[fx.Graph], query: str, root: nn.Module) -> list[Site]:
    for count, graph in enumerate(graphs, 1):
        found = _in_graph(graph, query, root)
        if found and is_glob(graph, query, root):
            return found + _later_matches(graphs, count, query, root, is_path(found[0]))
        if found:
            return found
        if count > 1 and (site := added_sites(graphs[:count], root).get(query)) is not None:
            return [site]
    for traced in map(TracedGraph.of, graphs):
        if (site := _under_second_path(traced, query, root)) is not None:
            return [site]
        if (node := traced.named(query)) is not None:
            return [site_of(traced, node, query)]
    return []


def _under_second_path(traced: TracedGraph, query: str, root: nn.Module) -> Site | None:
    """A value in a shared block, named through a parent other than the block's first.

    If ``0.block`` is ``1.block``, the graph calls the two sums ``0.block.add`` and
    ``0.block.add_1``. The second is also ``1.block.add``.
    """
    path, _, ending = query.rpartition(".")
    module, parent = find_module(root, path), unseen.caller_of(root, path)
    first = next((each for each in traced.calls if find_module(root, each) is module), path)
    stem = without_number(ending)
    found = [
        site
        for site in (sites(traced.graph, root) if first != path else ())
        if without_number(site.name) == join(first, stem)
        and parent in ["", *modules_round(site.locate(traced.graph) or traced.graph.output_node())]
    ]
    number = int(ending[len(stem) + 1 :] or 0)
    return replace(found[number], name=query) if number < len(found) else None


def unseen_sites(graphs: Sequence[fx.Graph], query: str, root: nn.Module) -> list[Site]:
    """The sites of a name or a glob that have no node, and that the graphs may compute."""
    if all(graph.find_nodes(op="call_function", target=structures.throw) for graph in graphs):
        # Each trace has ended early, so a continuation may have any name.
        found = unseen.possible_sites(root, query)
        return [site for site in found if not any(nodes_for(site, each, root) for each in graphs)]
    if not any(TracedGraph.of(graph).has_unseen_code(root) for graph in graphs):
        return []
    return only_unseen(graphs, unseen.possible_sites(root, query), root)


def only_unseen(graphs: Sequence[fx.Graph], found: list[Site], root: nn.Module) -> list[Site]:
    """Those of ``found`` that have no node, and that a leaf or a whole function may compute."""

    def is_unseen(site: Site) -> bool:
        is_held = any(holders(graph, site.owner) for graph in graphs)  # the cheaper test
        return is_held and not any(nodes_for(site, graph, root) for graph in graphs)

    return list(filter(is_unseen, found)) if graphs else found


def holders(graph: fx.Graph, path: str) -> list[fx.Node]:
    """See ``TracedGraph.holders``."""
    return TracedGraph.of(graph).holders(path)


def nodes_for(site: Site, graph: fx.Graph, root: nn.Module) -> list[tuple[Site, fx.Node]]:
    """The nodes that a site has in a graph. A bare one is looked up by its name, or its glob."""
    found = [site]
    if site.is_bare:
        table = named_sites(graph, root)
        names = filter(glob(site.name).fullmatch, table) if "*" in site.name else [site.name]
        found = [table[name] for name in names if name in table and not is_path(table[name])]
    return [(each, node) for each in found if (node := each.locate(graph)) is not None]


def refuse_lost(root: nn.Module, path: str) -> None:
    """Raise if ``root`` comes from ``transform``, and its pass has left no output at ``path``."""
    if path in _lost_modules(root):
        raise HookError(
            f"Module {path!r} has no output in this graph: a pass has fused or replaced it. Name "
            "a module round it, or one of the nodes."
        )


def _lost_modules(root: nn.Module) -> frozenset[str]:
    return getattr(root, "lost_modules", frozenset())  # which ``transform`` sets


def sites(graph: fx.Graph, root: nn.Module) -> list[Site]:
    """Every value of the graph that has a name, in order, under the name that resolves to it."""
    return list(named_sites(graph, root).values())


def named_sites(graph: fx.Graph, root: nn.Module) -> dict[str, Site]:
    """The same by name. The table is cached, so do not change it."""
    traced = TracedGraph.of(graph)
    if traced.sites is None:
        traced.sites = _name_sites(graph, traced, root)
    return traced.sites


def added_sites(graphs: Sequence[fx.Graph], root: nn.Module) -> dict[str, Site]:
    """The values that only the last of these graphs has, under the names that resolve to them.

    Each graph counts its names from the start. If the first has one ``add``, and the second has
    another sum in its place, then that sum is added as ``add_1``.
    """
    *earlier, graph = graphs
    table, traced = named_sites(graph, root), TracedGraph.of(graph)
    key = tuple(map(TracedGraph.of, earlier))
    if not earlier or key in traced.added:
        return traced.added.get(key, table)
    known: dict[str, Site] = {}
    for count, each in enumerate(earlier, 1):
        known = added_sites(graphs[:count], root) | named_sites(each, root) | known
    if not traced.by_place:  # in the graphs of another tracer, a name is all that tells nodes apart
        return {name: site for name, site in table.items() if name not in known}

    def identify(site: Site) -> object:
        return site.locate(graph) or site.place, site.inner, site.module

    seen, taken, added = set(map(identify, known.values())), {*known, *table}, {}
    for name, site in table.items():
        if identify(site) in seen or (name in known and is_path(site)):
            continue
        name = free_name(without_number(name), taken) if name in known else name
        added[name] = replace(site, name=name)
    traced.added[key] = added
    return added


def _no_such_node(graph: fx.Graph, query: str, root: nn.Module) -> UnknownNameError:
    """The error for a name that matches nothing, with similar names and the leaf round it."""
    nearest = suggest(query, nodes.prefixes(named_sites(graph, root)))
    leaf = leaf_round(graph, query.rpartition(".")[0])
    hint = f" It would lie where {leaf}." if leaf else ""
    return UnknownNameError(f"{type(root).__name__} has no node {query!r}. {nearest}{hint}")


def is_glob(graph: fx.Graph, query: str, root: nn.Module) -> bool:
    return "*" in query and query not in named_sites(graph, root)


def is_path(site: Site) -> bool:
    """Whether a site is named as a module. A shared module's ``module`` is its first path."""
    return (
        site.module == site.name or site.is_by_alias or (site.is_call and site.within is not None)
    )


def _later_matches(
    graphs: Sequence[fx.Graph], start: int, query: str, root: nn.Module, of_modules: bool
) -> list[Site]:
    """What a glob matches among the sites that the graphs from index ``start`` on add."""
    pattern, later = glob(query), range(start + 1, len(graphs) + 1)
    added = (site for count in later for site in added_sites(graphs[:count], root).values())
    return [site for site in added if is_path(site) == of_modules and pattern.fullmatch(site.name)]


def _in_graph(graph: fx.Graph, query: str, root: nn.Module) -> list[Site]:
    traced, table = TracedGraph.of(graph), named_sites(graph, root)
    if query in table and is_path(table[query]):
        return [table[query]]
    if is_glob(graph, query, root):
        if query not in traced.matches:
            traced.matches[query] = _matching(graph, query, root)
        return list(traced.matches[query])
    if query in traced.dissolved and (end := _inferred_end(graph, query)) is not None:
        return [site_of(traced, end, query)]
    return [table[query]] if query in table else []


def _matching(graph: fx.Graph, query: str, root: nn.Module) -> list[Site]:
    """What a glob matches in one graph, in order: modules, or failing that other values."""
    traced, pattern = TracedGraph.of(graph), glob(query)
    found = [site for name, site in named_sites(graph, root).items() if pattern.fullmatch(name)]
    modules = {site.name: site for site in found if is_path(site)}
    # A container is left out, since it has no output of its own.
    dissolved = traced.dissolved & {path for node in traced.names for path in modules_round(node)}
    for path in filter(pattern.fullmatch, dissolved - _lost_modules(root)):
        if (end := _inferred_end(graph, path)) is not None:
            modules[path] = site_of(traced, end, path)
    if dissolved.isdisjoint(modules):
        return list(modules.values()) or found
    position = {site: site.locate(graph) or graph.output_node() for site in modules.values()}
    return sorted(sorted(position, key=lambda site: -len(site.name)), key=position.__getitem__)


def warn_of_other_reading(graph: fx.Graph, path: str) -> None:
    """Warn if the path of a module, such as ``ln_1``, is also the name of another node."""
    traced = TracedGraph.of(graph)
    other = traced.by_name.get(path)
    is_other = other is not None and path in traced.calls and module_ended_by(other) != path
    if other is not None and is_other:
        meaning = f"the layer {other.target!r}" if other.op == "call_module" else "another node"
        warnings.warn(
            f"{path!r} is the path of a module, and that is the one used. To torchvision it is "
            f"the name of {meaning}. Write {path + '()'!r} to say that you mean the module.",
            stacklevel=callers_level(),
        )


# The names of a graph


def _name_sites(graph: fx.Graph, traced: TracedGraph, root: nn.Module) -> dict[str, Site]:
    """Give each value of a graph one name. A module's output goes by the module's path."""
    aliases: dict[nn.Module, list[str]] = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        if not unseen.is_hook_point(module):
            aliases[module].append(path)
    paths: dict[fx.Node, str] = {}
    for path, calls in traced.calls.items():
        chosen = calls[0] if calls[0].op == "call_module" else calls[-1]  # a block's last call
        paths |= _by_parent(root, aliases.get(find_module(root, path), []), calls) or {chosen: path}
    # A module that is never called has a path all the same, and capture takes that for the module.
    modules = {*traced.calls, *itertools.chain(*aliases.values())}
    taken = {*modules, *traced.names.values()}
    table: dict[str, Site] = {}
    for node in graph.nodes:
        name = paths.get(node, traced.names.get(node))
        if name is None:
            continue
        if node not in paths and name in modules:  # a module's path hides torchvision's name
            name = free_name(name, taken)
        site = site_of(traced, node, name)
        if node in paths and name != site.module:
            site = replace(site, is_by_alias=True)
        for owner, inner in _attention_in(node, traced, root):
            part = free_name(join(owner, inner.part), taken)
            is_only = traced.only_attention(site.place) is node
            table[part] = replace(site, name=part, module=None, inner=inner, is_only=is_only)
        table[name] = site
    return table


def _by_parent(root: nn.Module, paths: list[str], calls: list[fx.Node]) -> dict[fx.Node, str]:
    """For a module that several parents share, the call that each of its paths stands for."""
    found: dict[fx.Node, str] = {}
    for path in paths if len(paths) > 1 else ():
        parent = unseen.caller_of(root, path)
        own = [call for call in calls if ["", *modules_round(call)][-2:-1] == [parent]]
        if own:
            found.setdefault(own[0] if own[0].op == "call_module" else own[-1], path)
    return found


def free_name(stem: str, taken: set[str]) -> str:
    """The first of ``stem``, ``stem_1``, ``stem_2``, ... that is not taken, which it then takes."""
    numbered = (f"{stem}_{number}" for number in itertools.count(1))
    name = next(each for each in itertools.chain([stem], numbered) if each not in taken)
    taken.add(name)
    return name


def _attention_in(
    node: fx.Node, traced: TracedGraph, root: nn.Module
) -> Iterator[tuple[str, Weights]]:
    """The parts of the attention that a node computes, each with the path of its module."""
    is_leaf = node.op == "call_module"
    if attention.is_function(node):
        yield from ((nodes.innermost_module(node), Weights(None, each)) for each in attention.PARTS)
    elif (layer := attention.layer_run_by(node, root)) is not None:
        yield from _attention_layers(root, layer)
    elif node.op.startswith("call"):
        function = find_module(root, str(node.target)) if is_leaf else node.target
        if attention.parts_of(function, node.args, node.kwargs) == attention.SOFTMAX_PARTS:
            around = ["", *modules_round(node)]
            owner = around[-2] if is_leaf and len(around) > 1 else around[-1]
            if not traced.has_fused_attention(owner):
                yield from ((owner, Weights(None, each)) for each in attention.SOFTMAX_PARTS)
        elif is_leaf:
            yield from _attention_layers(root, str(node.target))


def _attention_layers(root: nn.Module, path: str) -> Iterator[tuple[str, Weights]]:
    """The parts of each ``nn.MultiheadAttention`` at ``path`` or inside that module."""
    leaf = find_module(root, path)
    for inside, module in () if leaf is None else leaf.named_modules(prefix=path):
        if isinstance(module, nn.MultiheadAttention) and (
            inside == path or attention.is_layer(module)
        ):
            yield from ((inside, Weights(inside, each)) for each in attention.PARTS)


# The end of a module that has no shims


def _inferred_end(graph: fx.Graph, path: str) -> fx.Node | None:
    """The output of a module that has no shims and is no leaf, as in a graph from stock FX.

    Returns:
        Its last node, or ``None`` if the graph has no node of that module.

    Raises:
        HookError: the graph does not show that the last node is what the module returns.
    """
    traced = TracedGraph.of(graph)

    def is_inside(node: fx.Node) -> bool:
        ended = module_ended_by(node)
        around = modules_round(node) if ended is None else [*modules_round(node), ended]
        return any(nodes.is_within(each, path) for each in around)

    work = [node for node in graph.nodes if node in traced.names or node.target is shims.leave]
    inside = [node for node in work if is_inside(node)]
    if not inside:
        return None
    last = inside[-1]
    if last.target is shims.leave and path not in modules_round(last):
        return last  # a container, such as a ModuleList, ends with its last block
    # A graph that has kept no module paths only shows which layers were inside the module.
    stack = last.meta.get("nn_module_stack", {})
    calls = [key for key, (each, _) in stack.items() if nodes.is_within(each, path)]
    if last.op == "call_module":
        calls = [key for key in calls if stack[key][0] != last.target]
    if not calls or not _is_only_result(last, calls[0]):
        raise HookError(
            f"Module {path!r} has no node of its own in this graph, which does not show what it "
            "returns. Name one of its nodes, or give the graph its module boundaries with "
            "fxhooks.attach(gm, model)."
        )
    return last


def _is_only_result(last: fx.Node, call: str) -> bool:
    """Whether ``last`` is all that leaves a module's call, whose key in FX's stacks is ``call``."""
    graph = last.graph
    inside = {node for node in graph.nodes if call in node.meta.get("nn_module_stack", ())}
    for node in inside - {last}:
        users = {user for user in node.users if not nodes.is_plumbing(user)}
        if node.op != "get_attr" and not inside.issuperset(users):
            return False
    if fx_internals.is_made_by_stock_tracer(graph):
        return True
    # Quantization replaces a block's last operations by a node that does not say where it is from.
    return all(
        user.op == "output"
        or nodes.is_plumbing(user)
        or isinstance(user.target, nodes.NodeHook)
        or not user.meta.keys().isdisjoint((nodes.NAME, "nn_module_stack"))
        for user in last.users
    )
