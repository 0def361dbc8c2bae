"""A random example as a tree of templates: making one, writing its source, and shrinking it."""

import random
import re
import textwrap
from typing import NamedTuple

from fuzzing import grammar

_HOLE = re.compile(r"( *)\$([A-Z])")
_PARAMETERS = "self, x, y=None, flag=False, k=2, options=None, batch=None, stream=None"
_TEMPLATES = {
    "T": grammar.TENSORS,
    "N": grammar.INTS,
    "F": grammar.NUMBERS,
    "C": grammar.CONDITIONS,
    "W": grammar.CONTEXTS,
    "S": grammar.STATEMENTS,
    "R": grammar.RESULTS,
    "V": ["a", "b"],
    "A": grammar.AROUND_CALLS,
}
_EXPRESSIONS = "TNFC"
# Kinds that hold any number of children, and what goes between those.
_LISTS = {"B": "\n", "K": ", ", "steps": "\n\n"}
_STEP = "@STEPS.append\ndef step(model):\n    $B\n    x = $X\n    return $A, x, dict($K)"
_RETURNS = ["a", "$T + a + b", "a + b * n"]
# Templates that only carry a value to where it is compared, and say nothing about a fault.
_SCAFFOLDING = {
    *("", "a = $T", "$V = $T", "b", _STEP, *_RETURNS, *grammar.RESULTS),
    *(each for calls in grammar.CALLS.values() for each in calls),
    *(each[0] for each in _TEMPLATES.values()),
}


class Node(NamedTuple):
    kind: str
    template: str = ""
    children: tuple["Node", ...] = ()


class Program(NamedTuple):
    """The model's four functions, the calls, and how it is traced."""

    helper: Node
    method: Node
    child: Node
    root: Node
    steps: Node
    options: Node


def generate(seed, without=None):
    """The program for a seed. Templates in which the pattern ``without`` is found are left out."""
    return _Writer(random.Random(seed), without).program()


class _Writer:
    def __init__(self, rng, without):
        self.rng = rng
        self.without = without and re.compile(without)
        self.calls = []

    def choose(self, templates):
        for _ in range(20):
            template = self.rng.choice(templates)
            if not (self.without and self.without.search(template)):
                return template
        return templates[0]

    def fill(self, kind, template, depth):
        holes = [hole for _, hole in _HOLE.findall(template)]
        return Node(kind, template, tuple(self.node(hole, depth - 1) for hole in holes))

    def node(self, kind, depth):
        if kind == "B":
            count = self.rng.choice([1, 1, 2])
            return Node("B", "", tuple(self.node("S", depth) for _ in range(count)))
        templates = _TEMPLATES[kind]
        if kind == "T" and (depth <= 0 or self.rng.random() < 0.45):
            templates = ["x", "a", "a", "b"]
        elif kind == "T" and self.calls and self.rng.random() < 0.1:
            templates = self.calls
        elif kind == "S" and depth <= 1:
            templates = [each for each in templates if "$B" not in each]
        elif kind == "S" and self.rng.random() < 0.06:
            templates = grammar.RECOVERING
        elif kind in _EXPRESSIONS and depth <= 0:
            templates = [each for each in templates if "$" not in each]
        return self.fill(kind, self.choose(templates), depth)

    def function(self, count, result, callee=None):
        """A body of ``count`` random statements, and a call of ``callee`` somewhere among them."""
        body = [self.node("S", self.rng.choice([2, 2, 3])) for _ in range(count)]
        if callee:
            call = self.fill("T", self.choose(grammar.CALLS[callee]), 1)
            body.insert(self.rng.randint(0, count), Node("S", "a = $T", (call,)))
        return Node("function", f"$B\nreturn ${result.kind}", (Node("B", "", tuple(body)), result))

    def program(self):
        rng, functions = self.rng, {}
        for name, counts in {"helper": [1, 2], "method": [1, 2], "child": [1, 1, 2, 3]}.items():
            callee = rng.choice(list(functions)) if functions and rng.random() < 0.25 else None
            result = self.fill("T", rng.choice(_RETURNS), 2)
            functions[name] = self.function(rng.choice(counts), result, callee)
            self.calls += grammar.CALLS[name]
        callee = rng.choice(["child"] * 6 + ["method", "helper", None, None])
        count = rng.choice([0, 0, 1, 2] if callee else [1, 2, 3])
        functions["root"] = self.function(count, self.node("R", 1), callee)
        code = "\n".join(_used_functions(functions).values())
        options = ["examples=True"] * (rng.random() < 0.65)
        options += ["hooked='inline'"] * (rng.random() < 0.3)
        options += ["installed=True"] * (rng.random() < 0.2)
        listed = Node("K", "", tuple(Node("option", each) for each in options))
        return Program(**functions, steps=self.steps(code), options=listed)

    def steps(self, code):
        """Calls that mostly resemble the one before, so that they reach the same graph."""
        rng, steps = self.rng, []
        general = [change for text, change in grammar.CHANGES if not text]
        specific = [change for text, change in grammar.CHANGES if text and text in code]
        owners = ["model", "model.child", "model.child"] if "self.child" in code else ["model"]
        names = [name for name in grammar.KEYWORDS if re.search(rf"\b{name}\b", code)]
        rows, keywords = 3, {}
        for index in range(rng.choice([3, 3, 4])):
            changes = ["note_calls(model)"] if index == 1 and rng.random() < 0.6 else []
            for _ in range(rng.choice([0, 1, 1, 2] if index else [0, 0, 1])):
                change = self.choose(specific if specific and rng.random() < 0.7 else general)
                if index or "hook_node" not in change:  # those are for the graph, once it is there
                    changes.append(change.replace("$M", rng.choice(owners)))
            for name in names:
                if rng.random() < (0.2 if index else 0.6):
                    keywords[name] = self.choose(grammar.KEYWORDS[name])
            if index and rng.random() < 0.35:
                rows = rng.choice([1, 2, 3, 5])
            variant = rng.choice([""] * 12 + [".t().contiguous().t()", ".double()"])
            children = (
                Node("B", "", tuple(Node("change", each) for each in changes)),
                Node("X", f"tensor({rows}, {rng.randrange(9)}){variant}"),
                self.node("A", 0),
                Node("K", "", tuple(Node("keyword", each) for each in keywords.values())),
            )
            steps.append(Node("step", _STEP, children))
        return Node("steps", "", tuple(steps))


def _text(node):
    if node.kind in _LISTS:
        joined = _LISTS[node.kind].join(map(_text, node.children))
        return joined or ("pass" if node.kind == "B" else "")
    children = iter(node.children)

    def fill(hole):
        text = _text(next(children))
        return textwrap.indent(text, hole[1]) if hole[2] == "B" else hole[1] + text

    text = _HOLE.sub(fill, node.template)
    return f"({text})" if node.kind in _EXPRESSIONS else text


def _used_functions(functions):
    """The body of the root, and of each function that it leads to."""
    used = {"root": _text(functions["root"])}
    for name in ("child", "method", "helper"):
        if any(re.search(rf"\b{name}\b", body) for body in used.values()):
            used[name] = _text(functions[name])
    return used


def _mentioned(table, code):
    words = set(re.findall(r"\w+", code))
    return [line for name, line in table.items() if name in words]


def _define(name, body):
    lines = [*_mentioned({"COUNT": "global COUNT", **grammar.LOCALS}, body), body]
    return f"def {name}({_PARAMETERS}):\n" + textwrap.indent("\n".join(lines), "    ")


def _define_class(header, *parts):
    return f"class {header}:\n" + textwrap.indent("\n".join(parts), "    ")


def _define_init(lines):
    return "\n    ".join(["def __init__(self):", "super().__init__()", *lines])


def source(program):
    """A file that defines ``Root``, ``STEPS`` and ``OPTIONS``, with only what they mention."""
    bodies, steps = _used_functions(program._asdict()), _text(program.steps)
    code = "\n".join([*bodies.values(), steps])
    attributes = " ".join(re.findall(r"\.(\w+)", code))
    parts = ["from fuzzing.props import *", *_mentioned(grammar.GLOBALS, code)]
    if "helper" in bodies:
        parts.append(_define("helper", bodies["helper"]))
    base = ["rate = 2.0", _define_init(_mentioned(grammar.MEMBERS, attributes))]
    if "method" in bodies:
        base.append(_define("method", bodies["method"]))
    parts.append(_define_class("Base(Layer)", *base))
    root = [_define("forward", bodies["root"])]
    if "child" in bodies:
        parts.append(_define_class("Child(Base)", _define("forward", bodies["child"])))
        root.insert(0, _define_init(["self.child = Child()"]))
    parts.append(_define_class("Root(Base)", *root))
    return "\n\n".join([*parts, f"OPTIONS = dict({_text(program.options)})", "STEPS = []", steps])


def _descendants(node):
    for child in node.children:
        yield child
        yield from _descendants(child)


def _live_fields(program):
    return [*_used_functions(program._asdict()), "steps", "options"]


def templates(program):
    """The templates in a program's source, other than scaffolding."""
    nodes = (
        each for name in _live_fields(program) for each in _descendants(getattr(program, name))
    )
    return frozenset(each.template for each in nodes if each.kind != "X") - _SCAFFOLDING


def simpler(program):
    """Each program that is one step simpler, the boldest steps first."""
    # A keyword that only one call loses may send that call to another graph, and hide the fault.
    for spellings in grammar.KEYWORDS.values():
        if (steps := _dropping(program.steps, spellings)) != program.steps:
            yield program._replace(steps=steps)
    for name in _live_fields(program):
        for node in _simpler(getattr(program, name)):
            yield program._replace(**{name: node})


def _dropping(node, unwanted):
    kept = (_dropping(each, unwanted) for each in node.children if each.template not in unwanted)
    return node._replace(children=tuple(kept))


def _simpler(node):
    children = node.children
    if node.kind in _LISTS:
        for index in reversed(range(len(children))):
            before, after = children[:index], children[index + 1 :]
            yield node._replace(children=before + after)
            for inner in children[index].children if node.kind == "B" else ():
                if inner.kind == "B":  # the body of an `if`, a loop or a `with`, in its place
                    yield node._replace(children=before + inner.children + after)
                elif inner.kind == "T" and children[index].template != "a = $T":
                    yield node._replace(children=(*before, Node("S", "a = $T", (inner,)), *after))
    elif node.kind in _TEMPLATES and node.kind != "S":
        simplest = Node(node.kind, _TEMPLATES[node.kind][0])
        if node != simplest:
            yield simplest
        yield from (each for each in _descendants(node) if each.kind == node.kind)
    for index, child in enumerate(children):
        for other in _simpler(child):
            yield node._replace(children=(*children[:index], other, *children[index + 1 :]))
