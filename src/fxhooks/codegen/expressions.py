"""Python expressions for the values and operations of a graph."""

import builtins
import keyword
import math
import operator
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import fx
from torch.fx.graph import magic_methods

from fxhooks.ir import guards
from fxhooks.ir.nodes import Constant

# How to write the functions that Python has a syntax for, by their id: a target may have no hash
_FORMS = {id(getattr(operator, name, None)): form for name, form in magic_methods.items()}
_FORMS |= {id(operator.is_): "{} is {}", id(guards.is_none): "{} is None"}
_FORMS[id(guards.negation)] = "not {}"


def is_name(text: str) -> bool:
    """Whether code may spell ``text`` as a name, and Python will read the same text back.

    Python normalises letters outside ASCII, so that the micro sign becomes a Greek mu, and a
    subclass of ``str``, such as an enumeration, may print as something other than its value.
    """
    is_identifier = type(text) is str and text.isascii() and text.isidentifier()
    return is_identifier and not keyword.iskeyword(text) and text != "__debug__"


class Expressions:
    """Writes expressions, and owns the names and globals that they use.

    Text from the model, such as a module's name, a keyword or a key, is data. It is written as a
    name only if ``is_name`` allows that, and otherwise as a literal or through a global.

    Attributes:
        globals: the namespace to run the code in.
        inputs: the graph's placeholders.
        variables: the local variable of each node. No variable hides a global or a builtin in use.
    """

    def __init__(self, nodes: list[fx.Node]) -> None:
        self.globals: dict[str, object] = {}
        self._taken = {"self"}
        self._global_names: dict[int, str] = {}
        self._counts: dict[str, int] = {}
        # Parameters keep their names, which callers use.
        self.inputs = tuple(node for node in nodes if node.op == "placeholder")
        self.variables = {node: str(node.target).lstrip("*") for node in self.inputs}
        self._taken.update(self.variables.values())
        for node in nodes:
            if node.op != "placeholder":
                self.variables[node] = self.fresh(node.name)

    def fresh(self, hint: str) -> str:
        """Reserve a name like ``hint`` that no variable or global has yet."""
        name = hint = hint if is_name(hint) else "_" + re.sub(r"[^0-9A-Za-z]", "_", hint)
        while name in self._taken:
            self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name

    def reference(self, value: object, hint: str | None = None) -> str:
        """The name of a global that holds ``value``."""
        if id(value) not in self._global_names:
            name = self.fresh(hint or _global_name(value))
            self._global_names[id(value)] = name
            if getattr(builtins, name, self) is not value:  # Dynamo minds a hidden builtin
                self.globals[name] = value
        return self._global_names[id(value)]

    def value(self, value: Any) -> str:
        """An expression for a node's argument: a variable, a literal, a container or a global."""
        cls = type(value)
        if cls is fx.Node:
            return self.variables[value]
        if value is None or value is ... or cls in (bool, str):
            return "..." if value is ... else repr(value)
        if cls in (int, float) and (cls is int or math.isfinite(value)):
            text = repr(value)
            return f"({text})" if text.startswith("-") else text
        if cls is tuple:
            return f"({self.value(value[0])},)" if len(value) == 1 else f"({self.listing(value)})"
        if isinstance(value, list):
            return f"[{self.listing(value)}]"
        if isinstance(value, dict):
            pairs = (f"{self.value(key)}: {self.value(each)}" for key, each in value.items())
            return "{" + ", ".join(pairs) + "}"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{self.reference(cls)}({self.listing(value)})"
        if cls is slice:
            return f"{self.reference(slice)}({self.listing((value.start, value.stop, value.step))})"
        return self.reference(value)

    def parameters(self, keyword_only: Container[str]) -> str:
        """The parameter list of a ``forward`` that takes the graph's inputs."""
        written = ["self"]
        for node in self.inputs:
            if node.target in keyword_only and not any(each[0] == "*" for each in written):
                written.append("*")
            written.append(f"{node.target}{f'={self.value(node.args[0])}' if node.args else ''}")
        return ", ".join(written)

    def listing(self, values: Iterable[object]) -> str:
        return ", ".join([self.value(each) for each in values])

    def arguments(self, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
        written = [self.value(each) for each in args]
        for name, each in kwargs.items():
            written.append(
                f"{name}={self.value(each)}" if is_name(name) else f"**{self.value({name: each})}"
            )
        return ", ".join(written)

    def attribute(self, owner: str, name: str) -> str:
        if is_name(name) and not owner.isdigit():  # `1.real` is no expression
            return f"{owner}.{name}"
        return f"{self.reference(getattr)}({owner}, {self.value(name)})"

    def function_call(self, node: fx.Node) -> str:
        target, args = node.target, node.args
        if isinstance(target, Constant):
            return self.reference(target.value, "constant_value")
        if not node.kwargs:
            if target is operator.getitem:
                return f"{self.value(args[0])}[{self._index(args[1])}]"
            if id(target) in _FORMS:
                return _FORMS[id(target)].format(*map(self.value, args))
            if target is getattr and len(args) == 2 and isinstance(args[1], str):
                return self.attribute(self.value(args[0]), args[1])
        return f"{self.reference(target)}({self.arguments(args, node.kwargs)})"

    def _index(self, index: object) -> str:
        if type(index) is tuple and len(index) > 1:
            return ", ".join(map(self._subscript, index))
        return self._subscript(index)

    def _subscript(self, index: object) -> str:
        if not isinstance(index, slice):
            return self.value(index)
        bounds = (index.start, index.stop, index.step)
        written = ["" if each is None else self.value(each) for each in bounds]
        return ":".join(written).removesuffix(":")


def _global_name(value: object) -> str:
    name = getattr(value, "__name__", None)
    if not isinstance(name, str):
        return f"{type(value).__name__}_value"
    if getattr(builtins, name, None) is value:
        return name
    return f"{str(getattr(value, '__module__', None) or 'torch').partition('.')[0]}_{name}"
