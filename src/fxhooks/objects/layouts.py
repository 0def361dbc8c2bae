"""What a graph takes as fixed about the values that cross a module's edge.

A layout is ``LIVE`` for a value that the graph reads at each call, ``FIXED`` for one that it holds
as a constant, or a pair of tuples: the layouts of a container's items and of its attributes.
"""

from typing import Any

from fxhooks.objects.structures import is_same_constant, parts

Layout = Any

LIVE = "*"
FIXED = "="


def outline(value: Any, layout: Layout) -> Any:
    """A snapshot of the fixed parts of ``value``, for ``change`` to compare after a hook."""
    if layout == LIVE:
        return LIVE, value is None
    if layout == FIXED:
        return FIXED, value
    items, attributes = parts(value)
    return type(value), outline_each(items, layout[0]), outline_each(attributes, layout[1])


def outline_each(values: dict[Any, Any], layouts: Layout) -> dict[Any, Any]:
    """The outline of each value; with no layouts, all are live."""
    if layouts is None:
        layouts = (LIVE,) * len(values)
    pairs = zip(values.items(), layouts, strict=False)
    return {key: outline(value, layout) for (key, value), layout in pairs}


def change(before: Any, value: Any, where: str) -> str | None:
    """How ``value`` departs from an outline, in words; ``None`` if it does not."""
    kind = before[0]
    if kind == LIVE:
        return f"set {where} to None" if value is None and not before[1] else None
    if kind == FIXED:
        if is_same_constant(before[1], value):
            return None
        return f"changed {where}, which was the constant {before[1]!r}"
    if type(value) is not kind:
        return f"changed {where} from a {kind.__name__} to a {type(value).__name__}"
    items, attributes = parts(value)
    if list(items) != list(before[1]):
        return f"changed the {'keys' if isinstance(value, dict) else 'length'} of {where}"
    return change_in_any(before[1], items, where) or change_in_any(before[2], attributes, where)


def change_in_any(before: dict[Any, Any], values: dict[Any, Any], where: str) -> str | None:
    if len(values) != len(before) or any(key not in values for key in before):
        return f"changed what {where} holds, from {list(before)} to {list(values)}"
    for key, each in before.items():
        found = change(each, values[key], f"{where}[{key!r}]")
        if found:
            return found
    return None


def outline_arguments(args: Any, kwargs: dict[str, Any], layout: Layout) -> Any:
    """The outline of a call's arguments. Their layout, if any, is a pair too."""
    positional, keywords = layout or (None, None)
    return outline_each(dict(enumerate(args)), positional), outline_each(kwargs, keywords)


def change_in_arguments(before: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    positional = change_in_any(before[0], dict(enumerate(args)), "args")
    return positional or change_in_any(before[1], kwargs, "kwargs")
