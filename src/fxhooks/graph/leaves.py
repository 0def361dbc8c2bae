"""Names that a graph lacks because they lie in a leaf, or in a function that is kept whole."""

import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator

from torch import fx, nn

from fxhooks.errors import UnreachableHookWarning
from fxhooks.graph.sites import Site, index_of, leaf_round
from fxhooks.graph.torchvision_names import without_number
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.code.generator import provenance_or_blank
from fxhooks.selection import glob, join


def names_like(sites: list[Site], graph: fx.Graph, root: nn.Module) -> Iterator[str]:
    """The names that these values would have in the modules of the same class inside leaves."""
    endings: dict[type, dict[str, None]] = defaultdict(dict)
    for site in sites:
        owner, _, ending = site.name.rpartition(".")
        if site.module == site.name:
            owner, ending = site.name, ""
        if site.module in (None, site.name):  # a layer's second call lies in the layer's parent
            endings[type(find_module(root, owner))][ending] = None
    for path, module in _inside_leaves(graph, root):
        for ending in endings.get(type(module), ()):
            yield join(path, ending) if ending else path


def _inside_leaves(graph: fx.Graph, root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, calls in index_of(graph).calls.items():
        leaf = find_module(root, path) if calls[0].op == "call_module" else None
        if leaf is not None:
            yield from leaf.named_modules(prefix=path)


def warn_of_passing_over(graph: fx.Graph, query: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(
            f"{query!r} leaves out {names[0]!r}{more}: {leaf_round(graph, names[0])}. A forward "
            "hook on a module inside a leaf still fires.",
            UnreachableHookWarning,
            stacklevel=users_level(),
        )


def may_hide(graph: fx.Graph, query: str, root: nn.Module) -> str | None:
    """In words, a leaf or a whole function in which a name or a glob might have matched."""
    known, pattern, owner = provenance_or_blank(graph), glob(query), glob(query.rpartition(".")[0])
    inside = [path for path, _ in _inside_leaves(graph, root)]
    # The code of a standard layer such as Linear is no place where anyone looks for a value.
    holders = (p for leaf in known.leaves for p in inside if f"{p}.".startswith(f"{leaf}."))
    for path in (*filter(pattern.fullmatch, inside), *filter(owner.fullmatch, holders)):
        return leaf_round(graph, path)
    functions = {name.rpartition(".")[2]: name for name in known.functions}
    for name in index_of(graph).by_name if functions else ():
        path, _, called = without_number(name).rpartition(".")
        if called in functions and owner.fullmatch(path):
            function = functions[called]
            return f"`{function}` is kept whole, because {known.functions[function]}"
    return None


def users_level() -> int:
    """The ``stacklevel`` at which a warning of the caller's shows the line that called fxhooks."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    return next((level for level, name in enumerate(packages, 1) if name != "fxhooks"), 1)
