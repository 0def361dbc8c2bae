"""A traced module as a Graphviz picture."""

import inspect
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import fx

from fxhooks.display.diagram import Diagram, Part
from fxhooks.display.profiler import CallProfiler, shapes_in
from fxhooks.errors import FxHooksError, UnknownNameError
from fxhooks.objects.files import destination, replacing
from fxhooks.objects.selection import Selector, select
from fxhooks.objects.state import collector_paused
from fxhooks.runtime.module import TracedModule
from fxhooks.tables import describe_shapes
from fxhooks.validation.isolation import checked_inputs

_LONGEST_TOOLTIP = 1500  # escaped, it stays below the 16,384 bytes that dot allows in one string
_ESCAPES = {"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"}
_NODE_STYLES = {
    "module": {"shape": "box", "style": "rounded,filled", "fillcolor": "#dbeafe"},
    "function": {"shape": "box", "style": "rounded,filled", "fillcolor": "white"},
    "tensor": {"shape": "note", "style": "filled", "fillcolor": "#f3f4f6"},
    "input": {"shape": "box", "style": "filled", "fillcolor": "#dcfce7"},
    "output": {"shape": "box", "style": "filled", "fillcolor": "#dcfce7"},
}
# A box states its whole style, or it would inherit that of a hooked box around it.
_BOX_STYLE = {
    "style": "rounded,filled",
    "fillcolor": "#64748b14",
    "color": "#94a3b8",
    "penwidth": "1",
}
_HOOKED_STYLE = {"fillcolor": "#ffedd5", "color": "#ea580c", "penwidth": "2"}


@collector_paused()
def draw(
    gm: fx.GraphModule,
    path: str | os.PathLike[str],
    *,
    depth: int | None = None,
    where: "Selector | None" = None,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
) -> Path:
    """Draw the flow of tensors in ``gm`` with its modules as nested boxes, and return the path.

    Modules and nodes that have hooks are orange, and what is kept whole has a double border.

    Args:
        gm: Any GraphModule.
        path: A file whose suffix is ``.svg``, ``.png`` or ``.dot``. The first two need
            Graphviz's ``dot`` program.
        depth: Draw the modules that are this many calls below the root, or below those of
            ``where``, as single nodes.
        where: A selector of the modules to draw. The default is the whole model.
        args: With these or ``kwargs``, ``gm`` is called once, as ``summary`` does, and the picture
            has the graph and the shapes of that call. Else it has the example inputs' shapes.
        kwargs: Keyword arguments for that call.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(
            f"draw takes a GraphModule, not a {type(gm).__name__}. "
            "Trace the model first, with fxhooks.symbolic_trace."
        )
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"depth must be None or a whole number of at least 0, not {depth!r}.")
    kind = picture_format(path)
    paths = {""} if where is None else select(gm, where).keys()
    graph = shapes = None
    if args is not None or kwargs is not None:
        args, kwargs = checked_inputs(() if args is None else args, kwargs, gm=gm)
        profiler = CallProfiler(gm, (args, kwargs))
        given = inspect.signature(gm.forward).bind(*args, **kwargs).arguments
        shapes = {name: shapes_in(value) for name, value in given.items()}
        shapes |= {row.name: row.outputs for row in profiler.rows}
        graph = profiler.graphs.get(gm)
    serving = gm.graph_set().descriptions() if isinstance(gm, TracedModule) else []
    diagram = Diagram(gm, graph or (serving[0][0] if serving else gm.graph), depth, paths, shapes)
    if len(diagram.parts) == 1:  # only the output
        raise UnknownNameError(f"where={where!r} selects nothing that the graph itself calls.")
    content = "\n".join(_dot_lines(diagram.parts, diagram.edges)).encode()
    if kind != "dot":
        content = subprocess.check_output(["dot", f"-T{kind}"], input=content)
    with replacing(Path(path)) as draft:
        draft.write_bytes(content)
    return Path(path)


def picture_format(path: str | os.PathLike[str]) -> str:
    """The format that ``path`` asks for, provided that it can be made here."""
    kind = destination(path).suffix.lower().removeprefix(".")
    if kind not in ("svg", "png", "dot"):
        raise ValueError(f"Cannot draw to {os.fspath(path)!r}: it must end in .svg, .png or .dot.")
    if kind != "dot" and shutil.which("dot") is None:
        raise FxHooksError(
            f"A .{kind} picture needs the program dot, which is not on PATH. Install Graphviz "
            "(apt install graphviz, or brew install graphviz). A .dot file needs nothing."
        )
    return kind


def _dot_lines(parts: list[Part], edges: list[tuple[Part, Part]]) -> Iterator[str]:
    names: dict[Part, str] = {}

    def lines(part: Part, box: str, indent: str) -> Iterator[str]:
        # An SVG shows a node's identifier when the pointer rests on it.
        names[part] = _quoted(f"{part.name} ({len(names)})")
        if not part.parts:
            yield f"{indent}{names[part]} {_attributes(part, box)};"
            return
        yield f"{indent}subgraph cluster_{len(names)} {{"
        yield f"{indent}  graph {_attributes(part, box)};"
        for inner in part.parts:
            yield from lines(inner, part.name, indent + "  ")
        yield f"{indent}}}"

    yield "digraph model {"
    yield '  graph [fontname="Helvetica", fontsize=10, labeljust="l", ranksep=0.18, nodesep=0.2];'
    yield '  node [fontname="Helvetica", fontsize=10, height=0.25, margin="0.1,0.03"];'
    yield '  node [color="#475569"];'
    yield '  edge [arrowsize=0.5, color="#475569"];'
    for part in parts:
        yield from lines(part, "", "  ")
    for source, target in edges:
        yield f"  {names[source]} -> {names[target]};"
    yield "}\n"


def _attributes(part: Part, box: str) -> str:
    """Graphviz's attributes for a part. Its label leaves out the path of the ``box`` round it."""
    name = part.name.removeprefix(f"{box}.")
    marks = [*part.hooks, *part.modes]
    if part.leaf_reason:
        marks.insert(0, "leaf" if part.role == "module" else "kept whole")
    if part.parts:  # its label is narrow, to stay clear of the edges that enter it
        style, lines = _BOX_STYLE, [name, part.type, *marks]
    else:
        title = f"{name}: {part.type}" if name and part.type else name or part.type
        style = _NODE_STYLES[part.role]
        lines = [f"{title}  {describe_shapes(part.shapes)}".strip(), ", ".join(marks)]
    style = (
        style | (_HOOKED_STYLE if part.hooks else {}) | {"label": "\n".join(filter(None, lines))}
    )
    if reason := part.leaf_reason:
        tooltip = reason[:_LONGEST_TOOLTIP] + ("..." if len(reason) > _LONGEST_TOOLTIP else "")
        # Graphviz reads the escapes of a tooltip twice, so that \N would be the node's name.
        style |= {"peripheries": "2", "tooltip": tooltip.replace("\\", "\\\\")}
    return f"[{', '.join(f'{key}={_quoted(value)}' for key, value in style.items())}]"


def _quoted(text: str) -> str:
    """Text that Graphviz shows as it is. Inside quotes it reads escapes and HTML entities."""
    escaped = (_ESCAPES.get(each, each if each.isprintable() else "?") for each in text)
    return f'"{"".join(escaped)}"'
