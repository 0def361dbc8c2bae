"""The traced module: a GraphModule that is a second view of its model."""

import contextlib
import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling
from torch.fx.graph import PythonCode
from torch.utils.hooks import RemovableHandle

from fxhooks import shims
from fxhooks.assumptions.facts import MODEL, Fact
from fxhooks.codegen.exporting import graph_that_calls
from fxhooks.codegen.generator import HookCodeGen, load_graph, save_graph
from fxhooks.codegen.retracing import FurnishingCodeGen
from fxhooks.compat import fx_internals, module_view, nn_internals
from fxhooks.compat.fx_internals import CODE, GRAPH
from fxhooks.compat.nn_internals import CALL_HOOK_STATE, child_table
from fxhooks.eager.hook import Hook, HookRequest
from fxhooks.errors import HookError, TraceError
from fxhooks.ir import encoding, nodes
from fxhooks.ir.provenance import GraphSource, Provenance, provenance_of
from fxhooks.objects import stand_ins
from fxhooks.objects.copies import shallow_copy
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.parametrizing import follow_class_change
from fxhooks.objects.patterns import MODULE, Absent, ModuleAt, Names, Parts, find_module
from fxhooks.objects.selection import join
from fxhooks.runtime import classes, insertion, listing
from fxhooks.runtime.fallbacks import FALLBACKS, Fallbacks
from fxhooks.runtime.graphs import GRAPHS, GraphSet

# Keys in a traced module's __dict__
_UNTRACED = "_fxhooks_untraced"  # why it has no graph yet
_OWN_HOOKS = "_fxhooks_own_hooks"  # the keys of the hooks that were registered on it, not the model
_WRAPPERS = "_fxhooks_wrappers"  # the model's methods as they run while there are node hooks

_CONTAINER_METHODS = ("__getitem__", "__iter__", "__len__", "__contains__")
_SPLITTERS = ("torch.fx.passes.split_module", "torch.fx.passes.split_utils")


class TracedModule(module_view.ModuleView):
    """Runs graphs on the children, weights, hooks and attributes of a model, which it shares.

    It is an instance of the model's class. Its own methods have unusual names, since they would
    hide the model's members of those names.

    Args:
        model: the model to view.
        graph: a graph whose targets are paths in ``model``, or several to choose from.
        edited: whether the graph computes something other than the model's ``forward``, which
            then cannot stand in for it.
        recipe: how to trace further graphs. By default the graph's own, unless it is ``edited``.
        untraced: with no graph, the error of tracing without examples. The first call is traced.
    """

    fx_is_instance = True

    def __init_subclass__(cls, **options: object) -> None:
        """Keeps that of the model's class from running for the class of each traced module."""

    def __init__(
        self,
        model: nn.Module,
        graph: fx.Graph | list[fx.Graph],
        edited: bool = False,
        *,
        recipe: GraphSource | None = None,
        untraced: TraceError | None = None,
    ) -> None:
        fx.GraphModule.__init__(self, nn.Module(), fx.Graph(), type(model).__name__)
        graphs = graph if isinstance(graph, list) else [graph]
        if recipe is None and not edited:
            recipe = (provenance_of(graphs[0]) or Provenance()).recipe
        state = {GRAPHS: GraphSet(recipe, not edited), _OWN_HOOKS: set(), _WRAPPERS: {}}
        vars(self).update(state)
        self._take_class(model)
        self._bind(model)
        if graphs:
            self._compile(graphs)
        else:
            vars(self)[_UNTRACED] = str(untraced)
            type(self).forward = _first_forward(type(model), self.graph_set().method)

    def _take_class(self, model: nn.Module) -> None:
        base, cls = self._saved_class(), type(model)
        is_method = self.graph_set().method != "forward"
        if self.fx_is_instance and not is_method:
            # A class with __slots__ has another layout, which no object can change to.
            with contextlib.suppress(TypeError):
                object.__setattr__(self, "__class__", classes.derived_class(base, model))
                return
        # Calling a method fires none of the model's hooks, so such a module has tables of its own.
        members: dict[str, object] = dict.fromkeys(CALL_HOOK_STATE if is_method else ())
        members |= {each: _forwarded(each) for each in _CONTAINER_METHODS if hasattr(cls, each)}
        object.__setattr__(self, "__class__", classes.own_class(base, cls.__name__, members))

    def _bind(self, model: nn.Module) -> None:
        # The properties below are what is read; these entries are for code that uses __dict__.
        shared = (name for name in nn_internals.MODULE_STATE if not self._has_own(name))
        vars(self).update({name: getattr(model, name) for name in shared})
        vars(self).update({MODEL: model, FALLBACKS: Fallbacks()})

    def _has_own(self, name: str) -> bool:
        """Whether an attribute belongs to the traced module, and not to the model."""
        if name in CALL_HOOK_STATE:
            return getattr(type(self), name) is None
        return name in fx_internals.GRAPH_MODULE_STATE or name in ("graph", "forward", "__class__")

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
        return self.graph_set().is_edited() or self.graph_set().hooks.change_results()

    def fx_graphs(self) -> list[fx.Graph]:
        """The graphs that the module was made with."""
        if not self.graph_set().first:
            raise TraceError(vars(self)[_UNTRACED])
        return self.graph_set().graphs()

    def fx_shown(self) -> int:
        """Which of those ``graph`` and ``code`` refer to."""
        return 0

    @property
    def graph(self) -> fx.Graph:
        if MODEL not in vars(self):  # GraphModule.__init__ is running
            return vars(self)[GRAPH]
        if self._model_has("graph") and classes.is_asked_by_model(self):
            return self.viewed_model().graph  # type: ignore[return-value]
        # torch.export interprets this graph, and so would miss the others, and all round it.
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
        if MODEL not in vars(self):
            fx.GraphModule.graph.fset(self, graph)  # type: ignore[attr-defined]
            return
        graphs = self.fx_graphs()
        # A graph that a pass has built from the old one holds the node hooks as nodes already.
        if graph not in graphs:
            for node in list(graph.nodes):
                is_hook = isinstance(node.target, nodes.NodeHook)
                if is_hook and any(h.function is node.target.hook for h in self.graph_set().hooks):
                    insertion.take_out(node)
        graphs[self.fx_shown()] = graph
        self._compile(graphs)

    @property
    def code(self) -> str:
        if self._model_has("code") and classes.is_asked_by_model(self):
            return self.viewed_model().code  # type: ignore[return-value]
        self.fx_graphs()
        return self.graph_set().code[self.fx_shown()].src

    @property
    def meta(self) -> dict[str, object]:
        if self._model_has("meta") and classes.is_asked_by_model(self):
            return self.viewed_model().meta  # type: ignore[return-value]
        return vars(self)["meta"]

    @meta.setter
    def meta(self, meta: dict[str, object]) -> None:
        vars(self)["meta"] = meta

    def __str__(self) -> str:
        return f"{self!r}\n{listing.overview(self.graph_set().descriptions())}"

    def print_readable(self, print_output: bool = True, *_: object, **__: object) -> str:
        """A line for each operation, with its name, shape and source. FX's options are ignored."""
        text = listing.listing(self.graph_set().descriptions(), self)
        if print_output:
            print(text)
        return text

    def _is_one_graph(self) -> bool:
        cls = type(self.viewed_model())
        if not isinstance(self, cls) or isinstance(self.viewed_model(), fx.GraphModule):
            first = self.graph_set().first
            has_general = bool(first) and first[0].check.is_closed_to_compilers
            return not (self.fx_is_instance or has_general) or self.graph_set().is_simple(self)
        return self.graph_set().is_simple(self) and nn_internals.has_usual_call(cls)

    def _model_has(self, name: str) -> bool:
        return MODEL in vars(self) and hasattr(self.viewed_model(), name)

    def recompile(self) -> PythonCode:
        if MODEL not in vars(self):
            return super().recompile()
        self._compile(self.fx_graphs())
        return self.graph_set().code[self.fx_shown()]

    def _compile(self, graphs: list[fx.Graph]) -> None:
        graph_set = self.graph_set()
        for graph, old in zip(graphs, graph_set.first, strict=False):
            # A graph that a pass builds from scratch still rests on the old one's assumptions.
            self.fx_adopt(graph, old.provenance)
        graph_set.compile(self, [self.fx_adopt(graph) for graph in graphs])
        code = graph_set.code[0]
        vars(self).update({GRAPH: graphs[0], CODE: code.src})
        type(self).forward = fx_internals.compile_forward(code.src, code.globals)

    def fx_adopt(self, graph: fx.Graph, default: Provenance | None = None) -> fx.Graph:
        """Make a graph one of this module's."""
        codegen = fx_internals.codegen_of(graph)
        if not isinstance(codegen, HookCodeGen):
            if type(codegen) not in (fx.CodeGen, FurnishingCodeGen):
                raise _needs_strip(f"Code from {type(codegen).__name__}")
            codegen = HookCodeGen(default or Provenance())
            fx_internals.replace_codegen(graph, codegen)
        codegen.model, codegen.owner = weakref.ref(self.viewed_model()), weakref.ref(self)
        nodes.use_stand_ins(graph)
        graph.owning_module = self
        return graph

    def fx_first_call(self, args: Args, kwargs: Kwargs) -> object:
        """Serve a call that may be the first, of a model that cannot be traced without examples."""
        graph_set = self.graph_set()
        if graph_set.first or graph_set.recipe is None:
            self.fx_graphs()
            return type(self).forward(self, *args, **kwargs)
        return graph_set.serve_first_call(self, args, kwargs, lambda new: self._compile([new]))

    def fx_has_own_code(self) -> bool:
        """Whether ``fx_own_code`` gives what a graph would, for a call that none fits."""
        return not self.graph_set().is_edited()

    def fx_own_code(self, args: Args, kwargs: Kwargs) -> object:
        graph_set = self.graph_set()
        return graph_set.run_model(self.viewed_model(), graph_set.method, args, kwargs)

    # The model's methods, and its hooks

    def fx_method(self, function: Callable[..., object]) -> Callable[..., object]:
        """One of the model's methods, bound to this module."""
        graph_set = self.graph_set()
        # Hooks may be added after the method has been read, as by `capture(fn=traced.encode)`.
        if graph_set.hooks.all or graph_set.baseline.is_changed or not is_dynamo_compiling():
            wrappers = self.__dict__[_WRAPPERS]
            if function not in wrappers:
                wrappers[function] = _firing_hooks(function)
            return types.MethodType(wrappers[function], self)
        return function.__get__(self)  # the one way to bind that Dynamo can follow

    def fx_call_with_hooks(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Call ``forward``, and give each of the root's hooks the object it was registered on."""
        model, own = self.viewed_model(), self.__dict__[_OWN_HOOKS]
        tables = nn_internals.hook_tables(self).values()
        receivers = {key: model for table in tables for key in table if key not in own}
        return shims.call_with_hooks(self, self.forward, args, kwargs, receivers)

    # Attributes are the model's

    def __getattr__(self, name: str) -> Any:
        if MODEL not in self.__dict__ or name.startswith("__"):
            return nn.Module.__getattr__(self, name)
        if name == stand_ins.HOLDER:
            return stand_ins.Holder(self.__dict__[MODEL])
        return getattr(self.__dict__[MODEL], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            follow_class_change(self.viewed_model(), type(self), value)
        if name in ("graph", "meta") and MODEL in vars(self) and classes.is_asked_by_model(self):
            setattr(self.viewed_model(), name, value)
        elif MODEL not in self.__dict__ or self._has_own(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.viewed_model(), name, value)

    def __delattr__(self, name: str) -> None:
        if self._has_own(name):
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
        named = (node for node in self.graph.nodes if node.op in ("get_attr", "call_module"))
        used = {stand_ins.path_of(str(node.target)) for node in named}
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

        for each in self.graph_set().first:
            codegen = HookCodeGen(each.provenance.keeping(is_unaffected))
            fx_internals.replace_codegen(each.graph, codegen)
        self.graph_set().baseline.mark_changed(set())
        self.recompile()

    # Copying and saving

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        """Initialize a new object from what ``_extra_state`` gave. Subclasses override both."""
        options = {"recipe": extra.get("recipe"), "untraced": extra.get("untraced")}
        TracedModule.__init__(self, model, graphs, extra["edited"], **options)

    def _extra_state(self) -> dict[str, object]:
        graph_set = self.graph_set()
        if graph_set.first:
            return {"edited": not graph_set.is_model}
        return {"edited": False, "recipe": graph_set.recipe, "untraced": vars(self)[_UNTRACED]}

    def _additions(self) -> dict[str, object]:
        """What users have added to any traced module. Format 1 has none of it."""
        graph_set = self.graph_set()
        # A request's hooks are made again from its name, and those that only record are left out.
        requests = graph_set.hooks.requests if graph_set.is_tentative() else []
        requested = {hook for request in requests for hook in request.hooks}
        hooks = [hook for hook in graph_set.hooks if not (hook.optional or hook in requested)]
        return {
            "edits": graph_set.baseline.changed_modules if graph_set.baseline.is_changed else None,
            "node hooks": [tuple(vars(hook).values()) for hook in hooks],
            "requests": [request.resolve for request in requests if not request.optional],
            "own hooks": vars(self)[_OWN_HOOKS],
            "tables": {name: vars(self)[name] for name in CALL_HOOK_STATE if self._has_own(name)},
        }

    def _rebuild(
        self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping, additions: Mapping | None
    ) -> None:
        self._restore(model, graphs, extra)
        if additions is not None:
            graph_set = self.graph_set()
            if additions["edits"] is not None:
                graph_set.mark_edited(self, additions["edits"])
            if additions["node hooks"]:
                graph_set.add_hooks(self, [Hook(*fields) for fields in additions["node hooks"]])
            for resolve in additions["requests"]:
                graph_set.hooks.add_request(self, HookRequest(resolve), graph_set.all_graphs())
            vars(self).update({_OWN_HOOKS: additions["own hooks"], **additions["tables"]})

    def _bare_graphs(self) -> list[fx.Graph]:
        self.graph_set().hide_hooks()
        return [each.graph for each in self.graph_set().first]

    def _saved_class(self) -> type["TracedModule"]:
        """FX gives each instance a class of its own, and wrappers such as FSDP add to it."""
        return next(cls for cls in type(self).__mro__ if "_restore" in vars(cls))

    def _copy(self, copy_part: Callable, memo: dict[int, object]) -> "TracedModule":
        result = memo[id(self)] = encoding.new_module(encoding.FORMAT_VERSION, self._saved_class())
        graphs = [nodes.copy_graph(graph) for graph in self._bare_graphs()]
        extra, additions = self._extra_state(), copy_part(self._additions())
        result._rebuild(_usable(copy_part(self.viewed_model())), graphs, extra, additions)
        result.meta = copy_part(self.meta)
        return result

    def __copy__(self) -> "TracedModule":
        return self._copy(lambda part: part, {})

    def __deepcopy__(self, memo: dict[int, object]) -> "TracedModule":
        return self._copy(lambda part: copy.deepcopy(part, memo), memo)

    def __reduce__(self) -> tuple[object, ...]:
        state = {
            "model": self.viewed_model(),
            "graphs": [save_graph(graph) for graph in self._bare_graphs()],
            "additions": self._additions(),
            **self._extra_state(),
        }
        return encoding.new_module, (encoding.FORMAT_VERSION, self._saved_class()), state

    def __setstate__(self, state: encoding.Saved) -> None:
        model = _usable(state["model"])
        graphs = [load_graph(each, model) for each in state["graphs"]]
        self._rebuild(model, graphs, state, state.get("additions"))
        self.graph_set().mark_loaded(self)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return self.__reduce__()

    def __reduce_package__(self, exporter: object) -> tuple[object, ...]:
        raise _needs_strip("torch.package")

    def __prepare_scriptable__(self) -> nn.Module:
        raise _needs_strip("TorchScript")

    def to_folder(self, *args: object, **kwargs: object) -> None:
        raise _needs_strip("to_folder")


def _usable(model: nn.Module) -> nn.Module:
    """A model that holds its traced module is still empty when that is copied or loaded."""
    if nn_internals.CHILDREN not in vars(model):
        vars(model).update(vars(nn.Module()))
    return model


def _needs_strip(tool: str) -> HookError:
    return HookError(
        f"{tool} cannot run the shims that keep hooks alive. Give it fxhooks.strip(module)."
    )


def _first_forward(cls: type, method: str) -> Callable[..., object]:
    def forward(self: TracedModule, /, *args: object, **kwargs: object) -> object:
        return self.fx_first_call(args, kwargs)

    # `generate` and `Trainer` read the signature.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        vars(forward)["__signature__"] = inspect.signature(getattr(cls, method))
    return forward


def _firing_hooks(method: Callable[..., object]) -> Callable[..., object]:
    def run(self: TracedModule, /, *args: object, **kwargs: object) -> object:
        graph_set = self.graph_set()
        if not (graph_set.hooks.all or graph_set.baseline.is_changed):
            return method(self, *args, **kwargs)
        return graph_set.run_method(self, method, args, kwargs)

    return functools.wraps(method)(run)


def _noting_key(name: str) -> Callable[..., RemovableHandle]:
    """A method that registers a hook, and notes that the hook is the traced module's own."""

    def register(self: TracedModule, *args: object, **kwargs: object) -> RemovableHandle:
        handle = getattr(super(TracedModule, self), name)(*args, **kwargs)
        vars(self)[_OWN_HOOKS].add(handle.id)
        return handle

    return functools.wraps(getattr(nn.Module, name))(register)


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


for _name in nn_internals.MODULE_STATE:
    setattr(TracedModule, _name, _shared(_name))
for _kind in ("forward", "forward_pre", "backward", "full_backward", "full_backward_pre"):
    setattr(TracedModule, f"register_{_kind}_hook", _noting_key(f"register_{_kind}_hook"))
