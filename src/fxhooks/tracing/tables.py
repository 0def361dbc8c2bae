"""Dicts that stand for a module's own, and notice how the model's code uses them."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from fxhooks.tracing.failures import Cause
from fxhooks.tracing.session import Session


class MemberTable(dict[str, object]):
    """A read-only copy of a module's ``_parameters``, ``_buffers`` or ``_modules``.

    A write fails the running code at once. A later comparison would miss the writes that
    ``functional_call`` makes and then undoes.
    """

    def __init__(self, table: dict[str, object], session: Session, name: str) -> None:
        super().__init__(table)
        self.session, self.name = session, name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self.session.fail(Cause.STATE, f"it changes the {self.name.strip('_')} of a module")

    __setitem__ = __delitem__ = pop = popitem = clear = update = setdefault = _refuse


class LargeTable(dict[Hashable, object]):
    """A dict too large to check at each call, so only the keys that are read are assumed.

    A lookup calls ``on_key`` with its key. A use of the whole dict, as by a loop, calls ``on_all``.
    """

    __slots__ = ("on_all", "on_key")
    on_key: Callable[[Hashable], None]
    on_all: Callable[[], None]


class AttributeTable(LargeTable):
    """A module's ``__dict__``, which may only be asked for one key at a time."""

    __slots__ = ()

    def _change(self, *_: object, **__: object) -> None:
        self.on_all()

    __setitem__ = __delitem__ = clear = update = _change


def _reading(name: str, takes_key: bool) -> Callable[..., object]:
    def method(self: LargeTable, *args: Any) -> object:
        if takes_key:
            self.on_key(args[0])
        else:
            self.on_all()
        return getattr(dict, name)(self, *args)

    return method


for _name in ("__getitem__", "__contains__", "get"):
    setattr(LargeTable, _name, _reading(_name, takes_key=True))
for _name in ("__iter__", "__reversed__", "__len__", "__eq__", "__or__", "__repr__"):
    setattr(LargeTable, _name, _reading(_name, takes_key=False))
for _name in ("keys", "values", "items", "copy", "pop", "popitem", "setdefault"):
    setattr(LargeTable, _name, _reading(_name, takes_key=False))
