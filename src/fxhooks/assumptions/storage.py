"""The saved form of assumptions: tuples that start with a tag, so that no class is named."""

from types import ModuleType
from typing import Any

from fxhooks.assumptions import facts
from fxhooks.assumptions.facts import AmbientFact, Assumptions, Fact
from fxhooks.objects import patterns
from fxhooks.objects.patterns import Pattern

Saved = tuple[Any, ...]

_CLASSES: dict[str, type[Pattern]] = {
    "anything": patterns.Anything,
    "present": patterns.Present,
    "absent": patterns.Absent,
    "tensor": patterns.AnyTensor,
    "module": patterns.ModuleAt,
    "module at": patterns.ModuleAt,
    "equal": patterns.Equal,
    "identical": patterns.Identical,
    "declared": patterns.Declared,
    "type": patterns.OfType,
    "instance": patterns.InstanceOf,
    "array": patterns.Array,
    "members": patterns.Members,
    "names": patterns.Names,
    "parts": patterns.Parts,
    "entries": patterns.Entries,
    "unhooked": facts.Unhooked,
    "without shims": facts.WithoutShims,
    "call": facts.CalledAs,
    "tied": facts.Tied,
}
_TAGS = {cls: tag for tag, cls in _CLASSES.items()}


def encode(known: Assumptions) -> dict[str, object]:
    """The saved form, without the variables outside the model: no other process has those."""
    return {
        "arguments": {name: _encode(pattern) for name, pattern in known.arguments.items()},
        "facts": [(fact.path, fact.name, _encode(fact.pattern)) for fact in known.facts],
        "ambient": [tuple(fact) for fact in known.ambient],
    }


def decode(saved: dict[str, Any]) -> Assumptions:
    return Assumptions(
        {name: _decode(pattern, name) for name, pattern in saved["arguments"].items()},
        tuple(Fact(path, name, _decode(pattern, name)) for path, name, pattern in saved["facts"]),
        tuple(AmbientFact(*each) for each in saved["ambient"]),
    )


def _encode(pattern: Pattern) -> Saved:
    tag, fields = _TAGS[type(pattern)], list(vars(pattern).values())
    if tag == "declared":  # looked up again on loading: properties and wrappers do not pickle
        return tag, fields[0]
    if tag == "identical" and not (callable(fields[0]) or isinstance(fields[0], ModuleType)):
        tag, fields = "type", [type(fields[0])]  # such as a lock, which its owner saves no copy of
    if tag == "entries":
        return tag, tuple((key, _encode(each)) for key, each in fields[0])
    if tag in ("identical", "type", "parts"):
        name = str(getattr(fields[0], "__qualname__", ""))
        groups = (tuple((key, _encode(each)) for key, each in group) for group in fields[1:])
        return tag, name if "<" in name else fields[0], *groups
    return tag, *fields


def _decode(saved: Saved, name: str) -> Pattern:
    tag, *fields = saved
    if tag == "declared":
        fields.append(getattr(fields[0], name, None))
    if tag == "entries":
        fields = [tuple((key, _decode(each, name)) for key, each in fields[0])]
    if tag == "parts":
        fields[1:] = [tuple((k, _decode(each, name)) for k, each in group) for group in fields[1:]]
    return _CLASSES[tag](*fields)
