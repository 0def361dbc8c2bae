"""Files of a stripped module that are loaded somewhere else, perhaps without fxhooks."""

import keyword
import operator
import os
import pkgutil
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from fxhooks.compat.codegen import import_block
from fxhooks.runtime import encoding
from fxhooks.runtime.plain_saving import state_of

_MODULE_FILE = """\
from pathlib import Path

{imports}


class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        vars(self).update(torch.load(Path(__file__).with_name("state.pt"), weights_only=False))

{forward}
"""


def write_folder(gm: fx.GraphModule, folder: str | os.PathLike[str], name: str) -> None:
    """As stock ``to_folder``, whose file lacks the imports, the constants and the root's mode."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"module_name must be a name for a Python class, not {name!r}.")
    code = gm.recompile()
    forward = textwrap.indent(code.src[code.src.index("def forward(") :], "    ")
    files = {
        "module.py": _MODULE_FILE.format(imports=import_block(code), name=name, forward=forward),
        "__init__.py": f"from .module import {name}\n",
    }
    Path(folder).mkdir(exist_ok=True)
    # A failure must not leave half a file, or destroy what an earlier call has written.
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        torch.save(state_of(gm), Path(drafts, "state.pt"))
        for filename, text in files.items():
            Path(drafts, filename).write_text(text, encoding="utf-8")
        for filename in ("state.pt", *files):
            os.replace(Path(drafts, filename), Path(folder, filename))


class _Later:
    """Is pickled as a call, and so is loaded as the result of that call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


def reduce_portably(gm: fx.GraphModule) -> tuple[object, ...]:
    """The value of ``__reduce__``: the calls of FX's public API that build this module again.

    Pickle makes each call once, so a node's arguments lead to the nodes that were made before it.
    """
    graph = _Later(fx.Graph)
    made: dict[fx.Node, Any] = {}
    for node in gm.graph.nodes:
        target = encoding.encode_target(node.target)
        if isinstance(target, encoding.ByName):
            target = _Later(pkgutil.resolve_name, f"{target.module}:{target.name}")
        args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
        fields = node.op, target, args, dict(kwargs), node.name, node.type
        made[node] = _Later(fx.Graph.create_node, graph, *fields)
    module = _Later(fx.GraphModule, nn.Module(), _Later(fx.Graph), type(gm).__name__)
    steps = [*made.values(), _Later(setattr, module, "graph", graph), module]
    return operator.getitem, (steps, -1), state_of(gm)
