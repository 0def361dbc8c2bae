"""The part of a traced module that FX and its passes use: the graph, its code, and surgery."""

import sys
from itertools import chain, repeat
from typing import Any, cast

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import Fact
from fxhooks.codegen.exporting import graph_that_calls
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.compat.nn_internals import child_table
from fxhooks.errors import TraceError
from fxhooks.ir import nodes
from fxhooks.objects import stand_ins
from fxhooks.objects.copies import shallow_copy
from fxhooks.objects.patterns import MODULE, Absent, ModuleAt, Names, Parts, find_module
from fxhooks.objects.selection import join
from fxhooks.runtime import insertion, listing
from fxhooks.runtime.classes import is_asked_by_model
from fxhooks.runtime.view import SharingModule, bind

UNTRACED = "_fxhooks_untraced"  # in a traced module's __dict__: why it has no graph yet

_SPLITTERS = ("torch.fx.passes.split_module", "torch.fx.passes.split_utils")


class EditableModule(SharingModule):
    """Shows the first of its graphs as a GraphModule does, and takes edits to it.

    No edit reaches the model. If the model has a ``graph``, ``code`` or ``meta`` of its own, its
    methods get that one, and all other callers get the GraphModule's.
    """

    def fx_graphs(self) -> list[fx.Graph]:
        """The graphs that the module was made with."""
        if not self.graph_set().first:
            raise TraceError(vars(self)[UNTRACED])
        return self.graph_set().graphs()

    def fx_shown(self) -> int:
        """The index in ``fx_graphs()`` of the graph that ``graph`` and ``code`` refer to."""
        return 0

    @property
    def graph(self) -> Any:
        if hasattr(self.viewed_model(), "graph") and is_asked_by_model(self):
            return self.viewed_model().graph
        # torch.export interprets this graph, so it would skip the root's hooks and other graphs.
        has_hooks = nn_internals.has_hooks(self) or nn_internals.has_hooks(self.viewed_model())
        if torch.compiler.is_exporting() and (has_hooks or not self._is_one_graph()):
            return graph_that_calls(self)
        graph = self.fx_graphs()[self.fx_shown()]
        # FX's splitters build their graphs from nothing, so no code generator of ours sees those.
        if has_hooks and sys._getframe(1).f_globals.get("__name__") in _SPLITTERS:
            codegen = cast(HookCodeGen, fx_internals.codegen_of(graph))
            codegen.require_unhooked_root("the parts that FX splits it into")
        return graph

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        graphs = self.fx_graphs()
        # A graph that a pass has built from the old one holds the node hooks as nodes already.
        for node in list(graph.nodes) if graph not in graphs else ():
            is_hook = isinstance(node.target, nodes.NodeHook)
            if is_hook and any(h.function is node.target.hook for h in self.graph_set().hooks):
                insertion.take_out(node)
        graphs[self.fx_shown()] = graph
        self._compile(graphs)

    @property
    def code(self) -> Any:
        if hasattr(self.viewed_model(), "code") and is_asked_by_model(self):
            return self.viewed_model().code
        self.fx_graphs()
        return self.graph_set().code[self.fx_shown()].src

    @property
    def meta(self) -> Any:
        if hasattr(self.viewed_model(), "meta") and is_asked_by_model(self):
            return self.viewed_model().meta
        return vars(self)["meta"]

    @meta.setter
    def meta(self, meta: dict[str, object]) -> None:
        vars(self)["meta"] = meta

    def _is_one_graph(self) -> bool:
        """Whether running the nodes of ``graph`` is all that a call is known to need now."""
        cls, first = type(self.viewed_model()), self.graph_set().first
        has_models_call = isinstance(self, cls) and not issubclass(cls, fx.GraphModule)
        if not first or (has_models_call and not nn_internals.has_usual_call(cls)):
            return False
        shown = first[self.fx_shown()]
        needs_more = shown.continuations or shown.hooks.elsewhere or shown.takes_shortcuts
        return not (needs_more or shown.check.broken_fact(self))

    def recompile(self) -> fx.graph.PythonCode:
        self._compile(self.fx_graphs())
        return self.graph_set().code[self.fx_shown()]

    def _compile(self, graphs: list[fx.Graph]) -> None:
        # A graph that a pass builds from scratch still rests on the old one's assumptions.
        old = [each.provenance for each in self.graph_set().first]
        self.graph_set().compile(self, list(map(self.fx_adopt, graphs, chain(old, repeat(None)))))
        code = self.graph_set().code[0]
        vars(self).update({fx_internals.GRAPH: graphs[0], fx_internals.CODE: code.src})
        type(self).forward = code.globals["forward"]

    def __str__(self) -> str:
        return f"{self!r}\n{listing.overview(self.graph_set().descriptions())}"

    def print_readable(self, print_output: bool = True, *_: object, **__: object) -> str:
        """A line for each operation, with its name, shape and source. FX's options are ignored."""
        text = listing.listing(self.graph_set().descriptions(), self)
        if print_output:
            print(text)
        return text

    def add_submodule(self, target: str, m: nn.Module) -> bool:
        _detach(self, target)
        return super().add_submodule(target, m)

    def delete_submodule(self, target: str) -> bool:
        if not target or find_module(self, target) is None:
            return False
        _detach(self, target)
        return super().delete_submodule(target)

    def delete_all_unused_submodules(self) -> None:
        whole = nodes.whole_modules(self.graph)
        whole |= {join(path.rpartition(".")[0], "parametrizations") for path in whole}
        named = (node for node in self.graph.nodes if node.op in ("get_attr", "call_module"))
        above = nodes.prefixes({stand_ins.path_of(str(node.target)) for node in named} | whole)
        for path, _ in list(self.named_modules(remove_duplicate=False)):
            if path not in above and not any(nodes.is_within(path, each) for each in whole):
                self.delete_submodule(path)


def _detach(gm: EditableModule, target: str) -> None:
    """Prepare to add or delete the submodule ``target`` without changing the user's model.

    ``gm`` becomes a view of shallow copies of the root and the modules above ``target``. Its graphs
    drop their facts about ``target``, and count as edited.
    """
    module = shallow_copy(gm.viewed_model())
    bind(gm, module)
    for name in target.split(".")[:-1]:
        children = child_table(module)
        if children.get(name) is None:
            break
        module = children[name] = shallow_copy(children[name])

    def is_unaffected(fact: Fact) -> bool:
        is_on_members = isinstance(fact.pattern, Names | ModuleAt | Parts | Absent)
        is_above = is_on_members and fact.pattern != MODULE and nodes.is_within(target, fact.path)
        return not (is_above or nodes.is_within(join(fact.path, fact.name), target))

    for each in gm.graph_set().first:
        known = each.provenance.keeping(is_unaffected)
        fx_internals.replace_codegen(each.graph, HookCodeGen(known))
    gm.graph_set().baseline.mark_changed()
    gm.recompile()
