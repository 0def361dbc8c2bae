"""A traced module as a Graphviz picture."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch import fx

from fxhooks.display.diagram import Diagram, Part, lay_out
from fxhooks.errors import FxHooksError

_FORMATS = ("svg", "png", "dot")
_LONGEST_TOOLTIP = 1500  # escaped, it stays below the 16,384 bytes that dot allows in one string
_NODE_STYLES = {
    "module": {"shape": "box", "style": "rounded,filled", "fillcolor": "#dbeafe"},
    "function": {"shape": "ellipse", "style": "filled", "fillcolor": "white"},
    "tensor": {"shape": "note", "style": "filled", "fillcolor": "#f3f4f6"},
    "input": {"shape": "box", "style": "filled", "fillcolor": "#dcfce7"},
    "output": {"shape": "box", "style": "filled", "fillcolor": "#dcfce7"},
}
_BOX_STYLE = {"style": "rounded,filled", "fillcolor": "#64748b14", "color": "#94a3b8"}
_HOOKED_STYLE = {"fillcolor": "#ffedd5", "color": "#ea580c", "penwidth": "2"}


def draw(gm: fx.GraphModule, path: str | os.PathLike[str], *, depth: int | None = None) -> Path:
    """Draw ``gm``'s graph with its modules as nested boxes, and return the file's path.

    Modules and nodes that have hooks are orange, and what is kept whole has a double border.

    Args:
        gm: Any GraphModule.
        path: A file whose suffix is ``.svg``, ``.png`` or ``.dot``. The first two need the
            ``graphviz`` package and Graphviz's ``dot`` program.
        depth: Draw the modules that are this many calls below the root as single nodes.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(
            f"draw takes a GraphModule, not a {type(gm).__name__}. "
            "Trace the model first, with fxhooks.symbolic_trace."
        )
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"depth must be None or a whole number of at least 0, not {depth!r}.")
    kind = picture_format(path)
    content = "\n".join(_dot_lines(lay_out(gm, depth))).encode()
    if kind != "dot":
        import graphviz

        content = graphviz.pipe("dot", kind, content)
    _replace_file(Path(path), content)
    return Path(path)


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

    def lines(part: Part, indent: str) -> Iterator[str]:
        name = names[part] = f"n{len(names)}"
        if not part.parts:
            yield f"{indent}{name} {_attributes(_style(part))};"
            return
        yield f"{indent}subgraph cluster_{name} {{"
        yield f"{indent}  graph {_attributes(_style(part))};"
        for inner in part.parts:
            yield from lines(inner, indent + "  ")
        yield f"{indent}}}"

    yield "digraph model {"
    yield '  graph [fontname="Helvetica", fontsize=10, labeljust="l", ranksep=0.25, nodesep=0.3];'
    yield '  node [fontname="Helvetica", fontsize=10, height=0.3, width=0.4, color="#475569"];'
    yield '  edge [arrowsize=0.6, color="#475569"];'
    for part in diagram.parts:
        yield from lines(part, "  ")
    for source, target in diagram.edges:
        yield f"  {names[source]} -> {names[target]};"
    yield "}\n"


def _style(part: Part) -> dict[str, str]:
    title = f"{part.name}: {part.type}" if part.name and part.type else part.name or part.type
    marks = [*part.hooks, *part.modes]
    if part.leaf_reason:
        marks.insert(0, "leaf" if part.role == "module" else "kept whole")
    # A box states its whole style, or it would inherit that of a hooked box around it.
    style = dict(_BOX_STYLE, penwidth="1") if part.parts else dict(_NODE_STYLES[part.role])
    # A box's label is narrow, to stay clear of the edges that enter it.
    lines = [part.name, part.type, *marks] if part.parts else [title, ", ".join(marks)]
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
