"""The private parts of FX: its tracer's state, its graphs, and their code generators."""

import operator
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch import fx, nn
from torch.fx.graph import CodeGen, PythonCode

from fxhooks.compat.lookup import private
from fxhooks.compat.nn_internals import COMPILED_CALL, MODULE_STATE

GRAPH = "_graph"
CODE = "_code"
GRAPH_MODULE_STATE = frozenset(
    {*vars(fx.GraphModule(nn.Module(), fx.Graph())), COMPILED_CALL, "_in_spec", "_out_spec"}
) - frozenset(MODULE_STATE)

_symbolic_trace = private("torch.fx:_symbolic_trace")
_WRAPPED_FUNCTIONS = private("torch.fx._symbolic_trace:_wrapped_fns_to_patch")
_wrap = private("torch.fx._symbolic_trace:_create_wrapped_func")
_FX_WRAPPER = _wrap(len).__code__ if _wrap else None
is_fx_tracing = private("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
# The code of the functions with which a model asks whether FX is tracing it
ASKS_FOR_FX = (
    private("torch.fx._symbolic_trace:is_fx_symbolic_tracing.__code__"),
    private("torch.fx._symbolic_trace:is_fx_tracing.__code__"),
)


# The stock tracer


def fx_wrapped_names() -> list[tuple[dict[str, Any], str]]:
    """Each namespace and name that was given to ``torch.fx.wrap``."""
    wrapped = _WRAPPED_FUNCTIONS.copy()
    return [(namespace, name) for (_, name), namespace in wrapped.items()]


def without_fx_wrapper(value: Any) -> Any:
    """While stock FX or ``torch.export`` traces, wrappers stand in for some functions."""
    while getattr(value, "__code__", False) is _FX_WRAPPER:
        value = value.__wrapped__
    return value


def set_fx_tracing(active: bool) -> bool:
    """Set what ``is_fx_symbolic_tracing`` answers in this thread, and return the old answer."""
    if not hasattr(_symbolic_trace, "_get_is_fx_tracing"):  # before 2.14 it is one for all threads
        previous = vars(_symbolic_trace)["_is_fx_tracing_flag"]
        vars(_symbolic_trace)["_is_fx_tracing_flag"] = active
        return bool(previous)
    previous = _symbolic_trace._get_is_fx_tracing()
    _symbolic_trace._set_is_fx_tracing(active)
    return previous


# Graphs


def graph_version(graph: fx.Graph) -> tuple[int, int]:
    """A value that changes whenever a node is added to the graph, or erased from it."""
    return len(graph.nodes), len(graph._graph_namespace._used_names)


def is_made_by_stock_tracer(graph: fx.Graph) -> bool:
    """False also for a graph that a pass has built anew."""
    return graph._tracer_cls is not None


def any_erased(nodes: Iterable[fx.Node]) -> bool:
    return any(map(operator.attrgetter("_erased"), nodes))


def is_erased(node: fx.Node) -> bool:
    return node._erased


# Code generators


def codegen_of(graph: fx.Graph) -> CodeGen:
    return graph._codegen


def body_transformer(graph: fx.Graph) -> Callable[[list[str]], list[str]] | None:
    return graph._codegen._body_transformer


def replace_codegen(graph: fx.Graph, codegen: CodeGen) -> None:
    """Set a graph's code generator, and keep what ``on_generate_code`` has registered."""
    codegen._body_transformer = body_transformer(graph)
    graph.set_codegen(codegen)


class CustomCodeGen(CodeGen):
    """A code generator that writes the whole function itself."""

    def write(self, graph: fx.Graph) -> tuple[str, dict[str, Any]]:
        """The source of ``forward`` and its globals."""
        raise NotImplementedError

    def _gen_python_code(
        self, nodes: Any, root_module: str, namespace: Any, **options: Any
    ) -> PythonCode:
        if options.get("verbose"):  # print_readable wants one annotated line for each node
            return super()._gen_python_code(nodes, root_module, namespace, **options)
        return PythonCode(*self.write(nodes.graph), _lineno_map=None)


def exported_call(frame: FrameType | None) -> tuple[fx.GraphModule, dict[str, object]] | None:
    """The module and its keyword inputs, if ``torch.export`` is interpreting its graph.

    Args:
        frame: that of a code generator's ``process_inputs``.
    """
    for _ in range(3):  # Graph.process_inputs, Interpreter.run and then its caller
        frame = frame and frame.f_back
        if frame and str(frame.f_globals.get("__name__")).startswith("torch.export"):
            gm, kwargs = frame.f_locals.get("mod"), frame.f_locals.get("kwargs")
            if isinstance(gm, fx.GraphModule) and kwargs:
                return gm, kwargs
    return None
