"""Selectors: the one way to say which modules an option applies to."""

import functools
import re
from collections.abc import Callable, Iterable
from types import UnionType
from typing import TypeAlias, Union, get_args, get_origin

from torch import nn

from fxhooks.compat.nn_internals import buffer_table, child_table, parameter_table
from fxhooks.errors import UnknownNameError, suggest

Predicate: TypeAlias = Callable[[str, nn.Module], bool]
Selector: TypeAlias = "str | type | UnionType | Predicate | Iterable[Selector]"


def select(root: nn.Module, selector: Selector) -> dict[str, nn.Module]:
    """The modules of ``root`` that ``selector`` matches, by path, in ``named_modules`` order.

    A selector is a path or glob, a class, a predicate of ``(path, module)``, or a list of these.
    ``*`` stays within one name, ``**`` crosses dots, and ``""`` is the root. A module that has
    two names appears under each one that matches.
    """
    parts = flatten(selector)
    if not parts:
        return {}
    modules = dict(root.named_modules(remove_duplicate=False))
    chosen = {path for part in parts for path in _matches(part, modules)}
    return {path: module for path, module in modules.items() if path in chosen}


@functools.lru_cache(maxsize=1024)
def glob(text: str) -> re.Pattern[str]:
    """A glob as a regular expression. Use ``fullmatch`` on the result."""
    wildcards = {"**": ".*", "*": "[^.]*"}
    pieces = re.split(r"(\*\*|\*)", text)
    return re.compile("".join(wildcards.get(piece, re.escape(piece)) for piece in pieces))


def from_the_end(root: nn.Module, name: str) -> str:
    """The name with each negative index made positive: ``blocks.-1.add`` is ``blocks.11.add``."""
    parts, module = name.split("."), root
    for index, part in enumerate(parts if "-" in name else ()):
        children = list(child_table(module).keys())
        if (
            part not in children
            and re.fullmatch(r"-[0-9]+", part)
            and 0 < -int(part) <= len(children)
        ):
            parts[index] = part = children[int(part)]
        child = getattr(module, part, None)  # a wrapper may pass on the names of what it holds
        if not isinstance(child, nn.Module):
            break
        module = child
    return ".".join(parts)


def join(path: str, name: str) -> str:
    return ".".join((path, name)) if path else name  # an f-string would spell out an enum's class


def first_lazy_path(root: nn.Module) -> str | None:
    """The path of a lazy module that has not run, and so has no weights yet."""
    for path, module in root.named_modules():
        own = (*parameter_table(module).values(), *buffer_table(module).values())
        if any(map(nn.parameter.is_lazy, own)):
            return path
    return None


def flatten(selector: Selector) -> list[str | type | Predicate]:
    """The paths, globs, classes and predicates in a selector."""
    if get_origin(selector) in (Union, UnionType):
        return flatten(get_args(selector))
    if isinstance(selector, str) or (callable(selector) and not isinstance(selector, nn.Module)):
        return [selector]
    if isinstance(selector, Iterable) and not isinstance(selector, nn.Module):
        return [part for each in selector for part in flatten(each)]
    raise TypeError(
        f"A {type(selector).__name__} cannot select modules. Give a path or glob, a class, "
        "a predicate of (path, module), or a list of these."
    )


def _matches(part: str | type | Predicate, modules: dict[str, nn.Module]) -> list[str]:
    if isinstance(part, type):
        return [path for path, module in modules.items() if isinstance(module, part)]
    if not isinstance(part, str):
        return [path for path, module in modules.items() if part(path, module)]
    part = from_the_end(modules[""], part)
    if part in modules:
        return [part]
    found = list(filter(glob(part).fullmatch, filter(None, modules)))
    if not found:
        owner = type(modules[""]).__name__
        raise UnknownNameError(f"No module of {owner} matches {part!r}. {suggest(part, modules)}")
    return found
