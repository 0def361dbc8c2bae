"""The private parts of FX's code generator, and of the code that it writes."""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx.graph import CodeGen, PythonCode

# Expressions for a generated ``forward``: true while stock FX traces, and its own code generator
IS_TRACING = "torch.fx._symbolic_trace.CURRENT_PATCHER"
OWN_CODEGEN = "self.graph._codegen"


class ExtensibleCodeGen(CodeGen):
    """The stock code generator, with a step before it and a step after it."""

    def before_writing(self, graph: fx.Graph) -> None:
        raise NotImplementedError

    def rewrite_body(self, graph: fx.Graph, lines: list[str]) -> list[str]:
        """The lines of ``forward``, each with its line break. A node has one line."""
        raise NotImplementedError

    def _gen_python_code(self, nodes: Any, *args: Any, **options: Any) -> PythonCode:
        def rewrite(earlier: Callable[[list[str]], list[str]] | None, body: list[str]) -> list[str]:
            lines = "".join(earlier(body) if earlier else body).splitlines(keepends=True)
            return self.rewrite_body(nodes.graph, lines)

        self.before_writing(nodes.graph)
        with nodes.graph.on_generate_code(lambda earlier: functools.partial(rewrite, earlier)):
            return super()._gen_python_code(nodes, *args, **options)


def import_block(code: PythonCode) -> str:
    """The import statements for the globals of generated code."""
    return fx.graph_module._format_import_block(code.globals, fx.graph_module.sys_importer)


def define(source: str, namespace: dict[str, object]) -> PythonCode:
    """Run generated code, so that tracebacks show it. The result's globals hold its functions."""
    code = PythonCode(source, dict(namespace), _lineno_map=None)
    fx.graph_module._exec_with_source(source, code.globals)
    return code
