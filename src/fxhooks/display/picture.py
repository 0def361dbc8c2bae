"""A traced module as a Graphviz picture."""

import inspect
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import fx

from fxhooks.display.diagram import Diagram, Part, Shapes, lay_out
from fxhooks.display.profiler import CallProfiler, shapes_in
from fxhooks.errors import FxHooksError, UnknownNameError
from fxhooks.objects.selection import Selector, select
from fxhooks.objects.state import collector_paused
from fxhooks.runtime.module import TracedModule
from fxhooks.tables import describe_shapes
from fxhooks.validation.inputs import as_inputs
from fxhooks.validation.isolation import require_runnable

_FORMATS = ("svg", "png", "dot")
_LONGEST_TOOLTIP = 1500  # escaped, it stays below the 16,384 bytes that dot allows in one string
_NODE_STYLES = {
    "module": {"shape": "box", "style": "rounded,filled", "fillcolor": "#dbeafe"},
    "function": {"shape": "box", "style": "rounded,filled", "fillcolor": "white"},
    "tensor": {"shape": "note", "style": "filled", "fillcolor": "#f3f4f6"},
    "input": {"shape": "box", "style": "filled", "fillcolor": "#dcfce7"},
    "output": {"shape": "box", "style": "filled", "fillcolor": "#dcfce7"},
}
_BOX_STYLE = {"style": "rounded,filled", "fillcolor": "#64748b14", "color": "#94a3b8"}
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
        path: A file whose suffix is ``.svg``, ``.png`` or ``.dot``. The first two need the
            ``graphviz`` package and Graphviz's ``dot`` program.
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
    graph, shapes = (None, None) if args is None and kwargs is None else _call(gm, args, kwargs)
    serving = gm.graph_set().descriptions() if isinstance(gm, TracedModule) else []
    diagram = lay_out(gm, graph or (serving[0][0] if serving else gm.graph), depth, paths, shapes)
    if len(diagram.parts) == 1:  # only the output
        raise UnknownNameError(f"where={where!r} selects nothing that the graph itself calls.")
    content = "\n".join(_dot_lines(diagram)).encode()
    if kind != "dot":
        import graphviz

        content = graphviz.pipe("dot", kind, content)
    _replace_file(Path(path), content)
    return Path(path)


def _call(
    gm: fx.GraphModule, args: object, kwargs: Mapping[str, object] | None
) -> tuple[fx.Graph | None, dict[str, Shapes]]:
    """The graph that serves a call, and by name the shapes of its inputs and its values."""
    require_runnable(gm, "gm")
    inputs = as_inputs(() if args is None else args, kwargs)
    profiler = CallProfiler(gm, *inputs)
    given = inspect.signature(gm.forward).bind(*inputs[0], **inputs[1]).arguments
    shapes = {name: shapes_in(value) for name, value in given.items()}
    return profiler.graphs.get(gm), shapes | {row.name: row.outputs for row in profiler.rows}


def _replace_file(path: Path, content: bytes) -> None:
    """Write beside the file and then rename, so that a failure leaves the earlier file whole."""
    path = path.resolve()  # a link stays a link
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def picture_format(path: str | os.PathLike[str]) -> str:
    """The format that ``path`` asks for, provided that it can be made here."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not a {type(path).__name__}.")
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise ValueError(f"Cannot draw to {os.fspath(path)!r}: it must end in .svg, .png or .dot.")
    if kind == "dot":
        return kind
    try:
        import graphviz  # noqa: F401
    except ImportError as error:
        raise FxHooksError(
            f"A .{kind} picture needs the graphviz package: pip install graphviz. "
            "A .dot file needs nothing."
        ) from error
    if shutil.which("dot") is None:
        raise FxHooksError(
            f"A .{kind} picture needs the program dot, which is not on PATH. Install Graphviz "
            "(apt install graphviz, or brew install graphviz). A .dot file needs nothing."
        )
    return kind


def _dot_lines(diagram: Diagram) -> Iterator[str]:
    names: dict[Part, str] = {}

    def lines(part: Part, box: str, indent: str) -> Iterator[str]:
        # An SVG shows a node's identifier when the pointer rests on it.
        names[part] = _quoted(f"{part.name} ({len(names)})")
        if not part.parts:
            yield f"{indent}{names[part]} {_attributes(_style(part, box))};"
            return
        yield f"{indent}subgraph cluster_{len(names)} {{"
        yield f"{indent}  graph {_attributes(_style(part, box))};"
        for inner in part.parts:
            yield from lines(inner, part.name, indent + "  ")
        yield f"{indent}}}"

    yield "digraph model {"
    yield '  graph [fontname="Helvetica", fontsize=10, labeljust="l", ranksep=0.18, nodesep=0.2];'
    yield '  node [fontname="Helvetica", fontsize=10, height=0.25, margin="0.1,0.03"];'
    yield '  node [color="#475569"];'
    yield '  edge [arrowsize=0.5, color="#475569"];'
    for part in diagram.parts:
        yield from lines(part, "", "  ")
    for source, target in diagram.edges:
        yield f"  {names[source]} -> {names[target]};"
    yield "}\n"


def _style(part: Part, box: str) -> dict[str, str]:
    """Graphviz's attributes for a part. Its label leaves out the path of the ``box`` round it."""
    name = part.name.removeprefix(f"{box}.")
    title = f"{name}: {part.type}" if name and part.type else name or part.type
    marks = [*part.hooks, *part.modes]
    if part.leaf_reason:
        marks.insert(0, "leaf" if part.role == "module" else "kept whole")
    # A box states its whole style, or it would inherit that of a hooked box around it.
    style = dict(_BOX_STYLE, penwidth="1") if part.parts else dict(_NODE_STYLES[part.role])
    # A box's label is narrow, to stay clear of the edges that enter it.
    if part.parts:
        lines = [name, part.type, *marks]
    else:
        lines = [f"{title}  {describe_shapes(part.shapes)}".strip(), ", ".join(marks)]
    style["label"] = "\n".join(filter(None, lines))
    if part.leaf_reason:
        style |= {"peripheries": "2", "tooltip": _tooltip(part.leaf_reason)}
    return style | _HOOKED_STYLE if part.hooks else style


def _tooltip(text: str) -> str:
    """Graphviz reads the escapes of a tooltip twice, so that ``\\N`` would be the node's name."""
    if len(text) > _LONGEST_TOOLTIP:
        text = text[:_LONGEST_TOOLTIP] + "..."
    return text.replace("\\", "\\\\")


def _attributes(attributes: dict[str, str]) -> str:
    return f"[{', '.join(f'{name}={_quoted(value)}' for name, value in attributes.items())}]"


def _quoted(text: str) -> str:
    """Text that Graphviz shows as it is. Inside quotes it reads escapes and HTML entities."""
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"}
    return (
        '"' + "".join(escapes.get(each, each if each.isprintable() else "?") for each in text) + '"'
    )
