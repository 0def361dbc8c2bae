"""Handing a graph to stock FX, which knows nothing of the entry check, shims or regions.

Passes such as ``fuse`` and ``prepare_fx`` trace their input again. If that trace ran our generated
code, it would go into the leaves, which it cannot trace, and would run ``no_grad`` once instead of
recording it. So the code first looks for proxies, and then *replays* its graph: it copies the nodes
into the running trace. The new graph gets a ``FurnishingCodeGen``, so that its code does the same.
This has nothing to do with the tracer's replay of its log after a guard has missed.
"""

import copy
import dataclasses
import functools
import inspect
import itertools
import keyword
import operator
import re
import traceback
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import AmbientFact, Assumptions, Fact, describe_argument
from fxhooks.codegen.exporting import in_order_of_placeholders
from fxhooks.codegen.plain_saving import make_savable
from fxhooks.compat import codegen as stock
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import HookError
from fxhooks.ir import guards, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.objects import patterns, stand_ins
from fxhooks.objects.copies import shallow_copy, with_own_containers
from fxhooks.objects.nesting import leaves
from fxhooks.objects.selection import join
from fxhooks.objects.structures import LITERALS

# Set on the copy that `_shield_leaf` makes of a leaf. True if quantization must leave it alone.
_SHIELDED = "_fxhooks_shielded"


def add_entry_guards(graph: fx.Graph, assumptions: Assumptions) -> None:
    """Turn the assumptions on arguments, modes and PyTorch's settings into guard nodes."""
    check = functools.partial(nodes.add_plumbing, graph)

    def require(condition: fx.Node, assumption: object) -> None:
        message = f"This graph was traced on the assumption that {assumption}. Trace again."
        graph.call_function(guards.guard, (condition, message))

    def require_match(node: fx.Node, pattern: patterns.Pattern, assumption: object) -> None:
        """The usual patterns become nodes that TorchScript can compile."""
        match pattern:
            case patterns.Anything():
                return
            case patterns.Present():
                condition = check(guards.negation, check(guards.is_none, node))
            case patterns.AnyTensor():
                condition = check(guards.has_type, node, "Tensor")
            case patterns.Equal(None):
                condition = check(guards.is_none, node)
            case patterns.Equal(value) if type(value) in LITERALS and value == value:
                condition = check(operator.eq, node, value)
            case patterns.OfType(type() as cls):
                condition = check(guards.has_exact_type, node, cls.__name__)
            case patterns.Parts(cls, items) if cls in (tuple, list, dict):
                if not str(node.target).startswith("*"):  # an Interpreter makes a list of those
                    require_match(node, patterns.OfType(cls), assumption)
                require(check(operator.eq, check(len, node), len(items)), assumption)
                for key, item in items:
                    if cls is dict:
                        require(check(operator.contains, node, key), assumption)
                    require_match(check(operator.getitem, node, key), item, assumption)
                return
            case _:
                condition = check(matches, node, check(nodes.Constant(pattern)))
        require(condition, assumption)

    inputs = {node.target: node for node in graph.find_nodes(op="placeholder")}
    with graph.inserting_before(nodes.first_of_body(graph)):
        for name, pattern in assumptions.arguments.items():
            if name in inputs:
                require_match(inputs[name], pattern, describe_argument(name, pattern))
        for fact in filter(is_mode_fact, assumptions.facts):
            mode = graph.create_node("get_attr", join(fact.path, "training"))
            require_match(mode, fact.pattern, fact)
        for setting in assumptions.ambient:
            if hasattr(torch, setting.query):
                require(check(has_setting, *setting), setting)


def matches(value: object, pattern: patterns.Pattern) -> bool:
    """The node for an assumption on an argument that no simpler node can check."""
    return pattern.matches(value, None)


def has_setting(query: str, args: Any, answer: Any) -> bool:
    """Whether ``torch.<query>(*args)`` gives ``answer``. TorchScript cannot ask."""
    if torch.jit.is_scripting():
        return True
    else:
        return AmbientFact(query, args, answer).holds()


def is_mode_fact(fact: Fact) -> bool:
    """Whether this assumes one value of a module's ``training``."""
    return fact.name == "training" and isinstance(fact.pattern, patterns.Equal)


def is_mode(node: fx.Node) -> bool:
    """Whether this node reads a module's ``training``."""
    return node.op == "get_attr" and str(node.target).rpartition(".")[2] == "training"


def mode_fact(mode: fx.Node, root: nn.Module) -> Fact:
    """The assumption that a node which reads a mode gives what it gives now."""
    path = str(mode.target).rpartition(".")[0]
    return Fact(path, "training", patterns.Equal(nodes.fetch(root, str(mode.target))))


def mark_wrapped(node: fx.Node) -> None:
    """Have stock code generation declare a function opaque, so that it survives a retrace."""
    module = str(getattr(node.target, "__module__", ""))
    is_traceable = module.partition(".")[0] in ("torch", "_operator", "None")
    if node.op == "call_function" and not is_traceable and node.target not in (getattr, list, dict):
        node.meta["is_wrapped"] = True


def has_proxies(values: tuple[object, ...]) -> bool:
    if torch.compiler.is_dynamo_compiling():  # older releases of Dynamo cannot follow `leaves`
        return False
    return any(isinstance(each, fx.Proxy) for _, each in leaves(values))


class FurnishingCodeGen(stock.ExtensibleCodeGen):
    """Stock code that ends its open calls and regions after an error, and can be traced again.

    A code generator is all of ours that a stock pass carries over to the GraphModule that it
    builds. So writing the code also *furnishes* that module: it then takes hooks at the usual
    paths, is saved as its nodes, and has its own copy of each leaf in ``shielded``.

    Attributes:
        keyword_only: the parameters that come after a ``*``.
        copies_nodes: whether the code replays the graph for proxies, and is not simply traced.
        shielded: the paths of leaves that stock FX would have traced through, and in which a pass
            may therefore replace layers. For each, whether that pass is FX quantization.
    """

    keyword_only: Sequence[str] = ()
    copies_nodes = True
    shielded: Mapping[str, bool] = {}

    def before_writing(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            _refuse_unwritable(node)
            if node.name == "self":  # as for a layer of that name
                node.name = "self_"
        gm = graph.owning_module
        if gm is not None:
            refuse_bypassed_hooks(graph)
            stand_ins.furnish(gm)
            make_savable(gm)
            for path, in_floats in self.shielded.items():
                _shield_leaf(gm, path, in_floats)

    def gen_fn_def(self, free_vars: list[str], *args: Any, **kwargs: Any) -> str:
        names = [each.replace(":", " ").split()[0] for each in free_vars]
        starts = [index for index, name in enumerate(names) if name in self.keyword_only]
        if starts and not any(name.count("*") == 1 for name in names):
            free_vars.insert(starts[0], "*")
        header = super().gen_fn_def(free_vars, *args, **kwargs)
        inputs = [name.lstrip("*") for name in names if name != "self"]
        if not (self.copies_nodes and inputs):
            return header
        # TorchScript skips these lines. So does the module of to_folder, which has no graph.
        has_proxy = " or ".join(f"isinstance({name}, torch.fx.Proxy)" for name in inputs)
        return (
            f"{header}\n"
            "    if not torch.jit.is_scripting():\n"
            f"        if {stock.IS_TRACING} and ({has_proxy}) and hasattr(self, 'graph'):\n"
            f"            return {stock.OWN_CODEGEN}.copy_into_trace(self, [{', '.join(inputs)}])"
        )

    def rewrite_body(self, graph: fx.Graph, lines: list[str]) -> list[str]:
        """Put one ``try`` round the lines from the first opener to the last closer.

        Stock code sets a variable to ``None`` after its last use, which for an opener is its
        closer. So the variables that are not ``None`` in the handler are those still open.
        """
        opened = [node.name for node in graph.nodes if nodes.target_in(node, nodes.OPENERS)]
        names = set(opened)
        uses = [i for i, line in enumerate(lines) if names.intersection(re.findall(r"\w+", line))]
        if not uses:
            return lines
        start, end = uses[0], uses[-1] + 1
        return [
            *lines[:start],
            f"{' = '.join(opened)} = None\n",
            "try:\n",
            *(f"    {line}" for line in lines[start:end]),
            "except BaseException as _error:\n",
            *(f"    if {name} is not None: {name}.unwind(_error)\n" for name in reversed(opened)),
            "    raise\n",
            *lines[end:],
        ]

    def process_inputs(self, *args: object) -> tuple[object, ...]:
        args = in_order_of_placeholders(args, inspect.currentframe())
        unwind_interpreter_on_error()
        return args

    def copy_into_trace(self, gm: fx.GraphModule, inputs: list[object]) -> object:
        """Add the nodes of ``gm`` to the trace that has called it, and return its result."""
        return replay(gm, gm.graph, Assumptions(), tuple(inputs))

    def simplify(self, graph: fx.Graph, gm: nn.Module) -> dict[str, object]:
        """Edit the copy that is to be replayed. Returns values for nodes to leave out, by name."""
        return {}


def _refuse_unwritable(node: fx.Node) -> None:
    """Raise on a name that stock FX would paste into its code as invalid or different Python."""
    attributes = str(node.target).split(".") if node.op.endswith(("attr", "module")) else []
    if node.op == "call_method" or (node.target is getattr and isinstance(node.args[1], str)):
        attributes = [str(node.target if node.op == "call_method" else node.args[1])]
    for name in (*attributes, *node.kwargs):
        if name.isidentifier():
            is_safe = not keyword.iskeyword(name) and unicodedata.is_normalized("NFKC", name)
        else:  # it is written as getattr(module, "0"), with nothing escaped
            is_safe = name not in node.kwargs and repr(name)[1:-1] == name and '"' not in name
        if not is_safe:
            raise HookError(
                f"Stock FX cannot write code for the name {name!r}, in node {node.name!r}. Rename "
                "it, or keep the module that uses it whole, with leaf_modules=."
            )


def _shield_leaf(gm: nn.Module, path: str, in_floats: bool) -> None:
    """Give ``gm`` a copy of a leaf, so that a pass which replaces layers in it spares the model.

    With ``in_floats``, the copy is also one that FX quantization leaves alone.
    """
    above, _, name = path.rpartition(".")
    owner, leaf = patterns.find_module(gm, above), patterns.find_module(gm, path)
    is_made_by_fx = owner is gm or type(owner) in (nn.Module, stand_ins.StandIn)
    if not is_made_by_fx or leaf is None or isinstance(leaf, fx.GraphModule):
        return
    if nn_internals.child_table(leaf) and vars(leaf).get(_SHIELDED) not in (True, in_floats):
        own = _kept_in_floats(leaf) if in_floats else with_own_containers(leaf)
        vars(own)[_SHIELDED] = in_floats
        nn_internals.child_table(owner)[name] = own


def _kept_in_floats(module: nn.Module) -> nn.Module:
    """A shallow copy that FX quantization leaves alone, as it does a non-traceable module.

    Otherwise it gives the layers in there fake quantizers for training, and never converts them.
    """
    result = shallow_copy(module)
    vars(result)["qconfig"] = None
    children = nn_internals.child_table(result)
    children.update({k: _kept_in_floats(v) for k, v in children.items() if v is not None})
    return result


def replay(
    gm: nn.Module, graph: fx.Graph, assumptions: Assumptions, values: tuple[object, ...]
) -> object:
    """Copy a graph, shims included, into the trace that has called it with these proxies."""
    tracer: Any = next(each.tracer for _, each in leaves(values) if isinstance(each, fx.Proxy))
    is_root = gm is tracer.root
    if is_root:
        refuse_root_hooks(gm, "stock FX's trace of it")
    prefix = "" if is_root else f"{tracer.path_of_module(gm)}."
    _pass_on_codegen(gm, graph, tracer, prefix)
    own, graph = fx_internals.codegen_of(graph), nodes.copy_graph(graph)
    nodes.shield_from_node_hooks(graph)
    known: dict[str, Any] = own.simplify(graph, gm) if isinstance(own, FurnishingCodeGen) else {}
    # Stock FX takes a mode as a constant, and quantization would observe one that is a node.
    modes = {node: mode_fact(node, gm) for node in graph.nodes if is_mode(node)}
    known |= {node.name: nodes.fetch(gm, node.target) for node in modes}
    facts = dict.fromkeys([*modes.values(), *filter(is_mode_fact, assumptions.facts)])
    add_entry_guards(graph, dataclasses.replace(assumptions, facts=tuple(facts)))
    known.update(zip((n.name for n in graph.find_nodes(op="placeholder")), values, strict=False))
    for node in graph.nodes:
        if node.name in known or node.op == "output":
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: known[each.name])
        target = prefix + node.target if node.op in ("get_attr", "call_module") else node.target
        known[node.name] = tracer.create_proxy(node.op, target, args, kwargs, node.name)
        new = known[node.name].node
        mark_wrapped(new)
        if is_root:
            new.meta.update(node.meta)
            # Quantization finds a node's settings by the path and the class of its module.
            for scope in node.meta.get("nn_module_stack", {}).values():
                tracer.node_name_to_scope[new.name] = scope
    return fx.map_arg(graph.output_node().args[0], lambda each: known[each.name])


def _pass_on_codegen(gm: nn.Module, graph: fx.Graph, tracer: fx.Tracer, prefix: str) -> None:
    """Give the graph that is being traced a generator for our nodes, unless it has its own."""
    if type(fx_internals.codegen_of(tracer.graph)) is fx.CodeGen:
        own = fx_internals.codegen_of(graph)
        is_inherited = isinstance(own, FurnishingCodeGen) and not prefix
        tracer.graph.set_codegen(copy.copy(own) if is_inherited else FurnishingCodeGen())
    codegen = fx_internals.codegen_of(tracer.graph)
    if isinstance(codegen, FurnishingCodeGen):
        is_quantization = hasattr(tracer, "skipped_module_classes")
        # The tracer's own leaves, such as the quantizer's custom modules, keep their settings.
        opened = [
            prefix + node.target
            for node in graph.find_nodes(op="call_module")
            if not tracer.is_leaf_module(gm.get_submodule(node.target), prefix + node.target)
        ]
        codegen.shielded = {**codegen.shielded, **dict.fromkeys(opened, is_quantization)}


# Stock passes and interpreters call a graph's code generator. That is the only chance to refuse,
# or to repair, what they would silently get wrong.


def refuse_root_hooks(root: nn.Module, runner: str) -> None:
    """Raise if ``root`` has hooks. They run round its graph, and ``runner`` only has the graph."""
    if nn_internals.has_hooks(root):
        raise HookError(
            f"The hooks on the root of {type(root).__name__} would not fire in {runner}. Remove "
            "them and register them on the result, or trace nn.Sequential(model) instead."
        )


def refuse_bypassed_hooks(graph: fx.Graph) -> None:
    """If a pass is building a GraphModule of ``graph``, raise if it has taken out a hooked layer.

    Such a layer is no longer called, though a node that used its output is still there. A BatchNorm
    has gone into the layer before it, whose hooks would now see the BatchNorm's output.
    """
    building = _caller_variables(fx.GraphModule.__init__)
    source: Any = building.get("root") if building.get("graph") is graph else None
    old = vars(source).get(fx_internals.GRAPH) if isinstance(source, fx.GraphModule) else None
    # With another generator it is a new trace of `source`, which may have run another graph.
    if old is None or len({type(fx_internals.codegen_of(each)) for each in (old, graph)}) > 1:
        return
    called, names = nodes.whole_modules(graph), {node.name for node in graph.nodes}
    for call in (each for each in old.find_nodes(op="call_module") if each.target not in called):
        is_folded = hasattr(patterns.find_module(source, call.target), "running_mean")
        before = [each for each in call.all_input_nodes if is_folded and each.op == "call_module"]
        hooked = [call] if _kinds_of_hooks(source, call) else []
        hooked += [n for n in before if _kinds_of_hooks(source, n) - {"forward pre-hook"}]
        if hooked and any(n.name in names and (is_folded or n.op != "output") for n in call.users):
            raise HookError(
                f"A pass has fused or replaced the layer {call.target!r}, so the hooks on "
                f"{hooked[0].target!r} would not see what they see in the model. Remove them, or "
                "hook a module around that layer instead."
            )


def _kinds_of_hooks(root: nn.Module, call: fx.Node) -> set[str]:
    """The kinds of hook that a layer has, other than those by which PyTorch computes a weight."""
    layer = patterns.find_module(root, str(call.target))
    tables = {} if layer is None else nn_internals.hook_tables(layer)
    return {k for k in tables if not all(map(nn_internals.is_weight_hook, tables[k].values()))}


def unwind_interpreter_on_error() -> None:
    """Have the ``Interpreter`` that is starting a run end open calls and regions after an error."""
    interpreter = _caller_variables(fx.Interpreter.run).get("self")
    if interpreter is not None:
        vars(interpreter).setdefault("run_node", functools.partial(_run_node, interpreter))


def _run_node(interpreter: fx.Interpreter, node: fx.Node) -> object:
    """Replaces ``interpreter.run_node`` for one run, and unwinds open calls if a node raises."""
    try:
        result = type(interpreter).run_node(interpreter, node)
    except BaseException as error:
        del interpreter.run_node
        for span in CallTree(node.graph).open_at(node):
            interpreter.env[span.start].unwind(error)
        raise
    if node.op == "output":
        del interpreter.run_node
    return result


def _caller_variables(function: Callable[..., object]) -> Mapping[str, Any]:
    """The variables of FX's ``function``, if that is what has called the code generator."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 12)
    return next((each.f_locals for each, _ in callers if each.f_code is function.__code__), {})
