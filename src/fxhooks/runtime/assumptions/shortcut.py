"""A quick proof that the arguments of a call fit their patterns, as one generated function."""

from collections.abc import Callable, Sequence

import torch

from fxhooks.runtime.assumptions.patterns import MISSING, AnyTensor, Equal, Parts, Pattern
from fxhooks.runtime.structures import contents, slots, storage_of


def size_of(pattern: Pattern) -> int:
    """How many patterns lie inside this one."""
    inside = (*pattern.items, *pattern.attributes) if isinstance(pattern, Parts) else ()
    return sum(1 + size_of(each) for _, each in inside)


def shortcut_for(
    patterns: Sequence[Pattern], values: Sequence[object]
) -> Callable[[Sequence[object]], bool]:
    """A function that is true only for values that fit, as ``values`` do. False proves nothing."""
    namespace: dict[str, object] = {"Tensor": torch.Tensor, "MISSING": MISSING}
    lines: list[str] = []

    def name(value: object) -> str:
        namespace[f"c{len(namespace)}"] = value
        return f"c{len(namespace) - 1}"

    def require(condition: str) -> None:
        lines.append(f"if not ({condition}): return False")

    def visit(pattern: Pattern, expression: str, example: object) -> None:
        variable = f"v{len(lines)}"
        lines.append(f"{variable} = {expression}")
        if isinstance(pattern, Parts) and _is_simple(pattern, example):
            items, attributes = contents(example) or ({}, {})
            require(f"type({variable}) is {name(type(example))}")
            if type(example) in (list, tuple):
                require(f"len({variable}) == {len(items)}")
                for index, (_, inner) in enumerate(pattern.items):
                    visit(inner, f"{variable}[{index}]", items[index])
                return
            if type(example) is dict:
                require(f"list({variable}) == {name(list(items))}")
            else:
                require(f"len({variable} := {variable}.__dict__) == {len(attributes)}")
            for key, inner in (*pattern.items, *pattern.attributes):
                visit(inner, f"{variable}.get({key!r}, MISSING)", (items | attributes)[key])
        elif type(pattern) is AnyTensor:
            require(f"isinstance({variable}, Tensor)")
        elif type(pattern) is Equal:
            require(
                f"{variable} is {name(pattern.value)} or {name(pattern.matches)}({variable}, None)"
            )
        else:
            require(f"{name(pattern.matches)}({variable}, None)")

    for index, pattern in enumerate(patterns):
        visit(pattern, f"values[{index}]", values[index])
    exec("\n    ".join(["def fits(values):", *lines, "return True"]), namespace)
    return namespace["fits"]  # type: ignore[return-value]


def _is_simple(pattern: Parts, example: object) -> bool:
    """Whether it is a list, a tuple, a dict of strings, or an object with only a ``__dict__``."""
    if type(example) in (list, tuple, dict):
        return type(example) is not dict or all(type(key) is str for key, _ in pattern.items)
    return (
        storage_of(example) is object and hasattr(example, "__dict__") and not slots(type(example))
    )
