"""Looking up a private name, so that a release without it breaks only the features that need it."""

import pkgutil
from typing import Any, NoReturn

import torch

from fxhooks.errors import FxHooksError


def private(path: str) -> Any:
    """The object at ``"module:attribute"``, or a stand-in for it that raises when it is used."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _Gone(path)


class _Gone:
    """Stands for a missing name. It is false, and any other use of it raises a clear error."""

    def __init__(self, path: str) -> None:
        self._path = path.replace(":", ".")

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # `inspect` and `copy` probe every object for such names
            raise AttributeError(name)
        self()

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise FxHooksError(
            f"This feature needs {self._path}, which is missing here (PyTorch {torch.__version__})."
            " Upgrade fxhooks, or install the versions that its README lists."
        )

    __instancecheck__ = __subclasscheck__ = __call__
