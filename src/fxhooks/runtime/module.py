"""The traced module: a GraphModule that is a second view of its model."""

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx, nn
from torch.fx.graph import PythonCode

from fxhooks import torch_private
from fxhooks.errors import HookError
from fxhooks.runtime import encoding, nodes
from fxhooks.runtime.assumptions.check import MODEL
from fxhooks.runtime.assumptions.facts import Fact
from fxhooks.runtime.assumptions.patterns import MODULE, Absent, ModuleAt, Names, Parts, find_module
from fxhooks.runtime.code.generator import HookCodeGen, load_graph, provenance_of, save_graph
from fxhooks.runtime.copies import shallow_copy
from fxhooks.runtime.graphs import FALLBACKS, GRAPHS, CompiledGraph, Fallbacks, GraphSet
from fxhooks.runtime.parametrizing import follow_class_change
from fxhooks.runtime.provenance import Provenance
from fxhooks.selection import join
from fxhooks.torch_private import CODE, GRAPH, child_table

_CONTAINER_METHODS = ("__getitem__", "__iter__", "__len__", "__contains__")


class TracedModule(torch_private.ModuleView):
    """Runs a graph on the children, weights, hooks and attributes of a model, which it shares.

    Its own methods have unusual names, since they would hide the model's children of those names.

    Args:
        model: the model to view.
        graph: a graph whose targets are paths in ``model``, or several to choose from.
        edited: whether the graph computes something other than the model's ``forward``, which
            then cannot stand in for it.
    """

    def __init__(
        self, model: nn.Module, graph: fx.Graph | list[fx.Graph], edited: bool = False
    ) -> None:
        super().__init__(nn.Module(), fx.Graph(), type(model).__name__)
        # FX's wrapper of __call__ costs time, and drops the traceback of a GuardError.
        del type(self).__call__
        self._bind(model)
        for name in _CONTAINER_METHODS:
            if hasattr(type(model), name):
                setattr(type(self), name, _forwarded(name))
        graphs = graph if isinstance(graph, list) else [graph]
        vars(self)[GRAPHS] = GraphSet([self._adopt(each, Provenance()) for each in graphs], edited)
        self._publish()

    def _bind(self, model: nn.Module) -> None:
        state = vars(self)
        # The properties below are what is read; these entries are for code that uses __dict__.
        state.update({k: v for k, v in vars(model).items() if k in torch_private.MODULE_STATE})
        state.update({MODEL: model, FALLBACKS: Fallbacks()})

    def viewed_model(self) -> nn.Module:
        return self.__dict__[MODEL]

    def view_of(self, model: nn.Module) -> "TracedModule":
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        view._bind(model)
        return view

    # Graphs

    def graph_set(self) -> GraphSet:
        return self.__dict__[GRAPHS]

    def is_edited(self) -> bool:
        """Whether the graph may compute something other than the model's ``forward``."""
        return self.graph_set().is_edited()

    def _shown(self) -> CompiledGraph:
        """What ``graph`` and ``code`` refer to."""
        return self.graph_set().compiled[0]

    @property
    def graph(self) -> fx.Graph:
        return self._shown().graph if GRAPHS in vars(self) else vars(self)[GRAPH]

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        if GRAPHS not in vars(self):  # GraphModule.__init__ is running
            fx.GraphModule.graph.fset(self, graph)  # type: ignore[attr-defined]
            return
        shown = self.graph
        self._compile([graph if each is shown else each for each in self.graph_set().graphs()])

    @property
    def code(self) -> str:
        return self._shown().code.src

    def recompile(self) -> PythonCode:
        if GRAPHS not in vars(self):
            return super().recompile()
        self._compile(self.graph_set().graphs())
        return self._shown().code

    def _compile(self, graphs: list[fx.Graph]) -> None:
        pairs = zip(graphs, self.graph_set().compiled, strict=True)
        self.graph_set().compile([self._adopt(graph, old.provenance) for graph, old in pairs])
        self._publish()

    def _adopt(self, graph: fx.Graph, default: Provenance) -> fx.Graph:
        # A graph that a pass builds from scratch still rests on the old one's assumptions.
        if provenance_of(graph) is None:
            graph.set_codegen(HookCodeGen(default))
        codegen = torch_private.codegen_of(graph)
        if isinstance(codegen, HookCodeGen):
            codegen.model = weakref.ref(self.viewed_model())
        graph.owning_module = self
        return graph

    def _publish(self) -> None:
        """Put the first graph where FX looks for it."""
        first = self.graph_set().compiled[0]
        vars(self).update({GRAPH: first.graph, CODE: first.code.src})
        type(self).forward = first.forward

    # Attributes are the model's

    def __getattr__(self, name: str) -> Any:
        if MODEL not in self.__dict__ or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self.__dict__[MODEL], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            follow_class_change(self.viewed_model(), type(self), value)
        if MODEL not in self.__dict__ or _is_own(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.viewed_model(), name, value)

    def __delattr__(self, name: str) -> None:
        if _is_own(name):
            object.__delattr__(self, name)
        else:
            delattr(self.viewed_model(), name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.viewed_model())})

    @property
    def extra_repr(self) -> Any:
        """The model's own method, by which a graph finds the root: see ``ROOT_METHOD``."""
        return self.viewed_model().extra_repr

    def train(self, mode: bool = True) -> "TracedModule":
        self.viewed_model().train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.viewed_model().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.viewed_model().load_state_dict(*args, **kwargs)

    # Surgery never reaches the model

    def add_submodule(self, target: str, m: nn.Module) -> bool:
        self._detach(target)
        return super().add_submodule(target, m)

    def delete_submodule(self, target: str) -> bool:
        if not target or find_module(self, target) is None:
            return False
        self._detach(target)
        return super().delete_submodule(target)

    def delete_all_unused_submodules(self) -> None:
        whole = nodes.whole_modules(self.graph)
        whole |= {join(path.rpartition(".")[0], "parametrizations") for path in whole}
        used = {str(n.target) for n in self.graph.nodes if n.op in ("get_attr", "call_module")}
        above = nodes.prefixes(used | whole)
        for path, _ in list(self.named_modules(remove_duplicate=False)):
            if path not in above and not any(nodes.is_within(path, each) for each in whole):
                self.delete_submodule(path)

    def _detach(self, target: str) -> None:
        """Copy the modules above ``target``, and forget what was assumed of it."""
        module = shallow_copy(self.viewed_model())
        self._bind(module)
        for name in target.split(".")[:-1]:
            if child_table(module).get(name) is None:
                break
            children = child_table(module)
            module = children[name] = shallow_copy(children[name])

        def is_unaffected(fact: Fact) -> bool:
            subject = join(fact.path, fact.name)
            if nodes.is_within(subject, target):
                return False
            is_about_members = fact.pattern != MODULE and isinstance(
                fact.pattern, Names | ModuleAt | Parts | Absent
            )
            return not (is_about_members and nodes.is_within(target, fact.path))

        self.graph.set_codegen(HookCodeGen(self._shown().provenance.keeping(is_unaffected)))
        self.graph_set().pristine = None
        self.recompile()

    # Copying and saving

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        TracedModule.__init__(self, model, graphs[0], extra["edited"])

    def _extra_state(self) -> dict[str, object]:
        return {"edited": self.is_edited()}

    def _saved_class(self) -> type["TracedModule"]:
        """FX gives each instance a class of its own, and wrappers such as FSDP add to it."""
        return next(cls for cls in type(self).__mro__ if "_restore" in vars(cls))

    def _copy(self, copy_part: Callable, memo: dict[int, object]) -> "TracedModule":
        result = memo[id(self)] = encoding.new_module(encoding.FORMAT_VERSION, self._saved_class())
        graphs = [nodes.copy_graph(graph) for graph in self.graph_set().graphs()]
        extra = self._extra_state()
        result._restore(copy_part(self.viewed_model()), graphs, extra)
        result.meta = copy_part(self.meta)
        return result

    def __copy__(self) -> "TracedModule":
        return self._copy(lambda part: part, {})

    def __deepcopy__(self, memo: dict[int, object]) -> "TracedModule":
        return self._copy(lambda part: copy.deepcopy(part, memo), memo)

    def __reduce__(self) -> tuple[object, ...]:
        state = {
            "model": self.viewed_model(),
            "graphs": [save_graph(graph) for graph in self.graph_set().graphs()],
            **self._extra_state(),
        }
        return encoding.new_module, (encoding.FORMAT_VERSION, self._saved_class()), state

    def __setstate__(self, state: encoding.Saved) -> None:
        model = state["model"]
        self._restore(model, [load_graph(each, model) for each in state["graphs"]], state)

    def __prepare_scriptable__(self) -> nn.Module:
        raise _needs_strip("TorchScript")

    def to_folder(self, *args: object, **kwargs: object) -> None:
        raise _needs_strip("to_folder")


def _needs_strip(tool: str) -> HookError:
    return HookError(
        f"{tool} cannot run the shims that keep hooks alive. Give it fxhooks.strip(module)."
    )


def _is_own(name: str) -> bool:
    return name in torch_private.GRAPH_MODULE_STATE or name in ("graph", "forward", "__class__")


def _forwarded(name: str) -> Callable[..., object]:
    return lambda self, *args: getattr(self.viewed_model(), name)(*args)


def _shared(name: str) -> property:
    """A part of every module's state, read from the model, which may replace it at any time."""

    def read(self: TracedModule) -> object:
        state = self.__dict__
        return getattr(state[MODEL], name) if MODEL in state else state[name]

    def write(self: TracedModule, value: object) -> None:
        self.__dict__[name] = value

    return property(read, write)


for _name in torch_private.MODULE_STATE:
    setattr(TracedModule, _name, _shared(_name))
