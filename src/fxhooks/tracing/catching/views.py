"""What the model's code finds under a global name, in place of a Python module or a service.

Other threads find these too, and for them each is the thing that it stands for.
"""

import types
from collections.abc import Callable
from typing import Any

from fxhooks.assumptions.facts import ORIGINAL
from fxhooks.tracing.cpython.frames import running_frame
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.session import Session

Reader = Callable[[types.ModuleType, str, types.FrameType, Phase], object]
Writer = Callable[[types.ModuleType, str], None]


def module_view(
    module: types.ModuleType, session: Session, read: Reader, before_write: Writer
) -> types.ModuleType:
    """Reports each attribute that the model reads or writes. The module itself stays as it is."""

    class View(types.ModuleType):
        def __getattribute__(self, name: str) -> object:
            if name == ORIGINAL:
                return module
            phase = session.current_phase()
            if phase is Phase.PAUSED or name.startswith("__"):
                return getattr(module, name)
            return session.quietly(read, module, name, running_frame(), phase)

        def __setattr__(self, name: str, value: object) -> None:
            if session.current_phase() is not Phase.PAUSED:
                session.quietly(before_write, module, name)
            setattr(module, name, value)

        def __repr__(self) -> str:
            return repr(module)

    return View(module.__name__)


def service_view(
    service: Any, session: Session, record: Callable[..., object], is_silenced: bool
) -> object:
    """Makes each use of an object a node: ``record(op, target, *args, **kwargs)``.

    The methods of one that is silenced do nothing while a leaf runs on example values.
    """

    def use(op: str, target: Any, /, *args: object, **kwargs: object) -> object:
        phase = session.current_phase()
        if phase is Phase.TRACING:
            return session.run(Phase.PAUSED, record, op, target, service, *args, **kwargs)
        if op == "call_function":
            return target(service, *args)
        if is_silenced and phase is Phase.EVALUATING and not is_a_question(target):
            return None
        callee = service if target == "__call__" else getattr(service, target)
        if phase is Phase.EVALUATING:
            session.report_call(callee)
        return callee(*args, **kwargs)

    class View:
        def __getattribute__(self, name: str) -> object:
            if name == ORIGINAL:
                return service
            if session.current_phase() is Phase.PAUSED or name.startswith("__"):
                return getattr(service, name)
            if not hasattr(type(service), name) and not use("call_function", hasattr, name):
                raise AttributeError(name)
            if callable(session.quietly(getattr, service, name, None)):
                return lambda *args, **kwargs: use("call_method", name, *args, **kwargs)
            return use("call_function", getattr, name)

        def __setattr__(self, name: str, value: object) -> None:
            use("call_function", setattr, name, value)

        def __call__(self, *args: object, **kwargs: object) -> object:
            return use("call_method", "__call__", *args, **kwargs)

        def __enter__(self) -> object:
            return use("call_method", "__enter__")

        def __exit__(self, *error: object) -> Any:
            return use("call_method", "__exit__", *error)

        def __next__(self) -> object:
            return use("call_function", next)

        def __len__(self) -> Any:
            return use("call_function", len)

        def __bool__(self) -> bool:
            return bool(use("call_function", bool))

        def __getitem__(self, key: object) -> object:
            return use("call_method", "__getitem__", key)

        def __setitem__(self, key: object, value: object) -> None:
            use("call_method", "__setitem__", key, value)

    return View()


def is_a_question(method: str) -> bool:
    """Whether a method of a logger only asks something, so that its answer matters."""
    return method.startswith(("is", "get", "has"))
