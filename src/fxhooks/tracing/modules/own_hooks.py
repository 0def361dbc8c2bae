"""Hooks that are part of the model: those that its own package installs, as to collect outputs."""

from collections.abc import Iterable

from torch import nn

from fxhooks.compat import nn_internals
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.options import AnyFunction, Args, Kwargs


class OwnHooks:
    """Tells the model's own hooks from the user's.

    A hook is the model's own if its code is in an installed package that also defines the class of
    one of the model's modules.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._packages = {type(each).__module__.partition(".")[0] for each in modules}

    def is_own(self, hook: AnyFunction) -> bool:
        code = getattr(hook, "__code__", None)
        if code is None or origin_of(code.co_filename) is not Origin.INSTALLED:
            return False
        return str(hook.__module__).partition(".")[0] in self._packages

    def has_any(self, module: nn.Module) -> bool:
        return any(map(self.is_own, getattr(module, nn_internals.HOOKS).values()))

    def has_others(self, module: nn.Module) -> bool:
        tables = nn_internals.hook_tables(module)
        after = tables.pop("forward hook").values()
        return any(tables.values()) or not all(map(self.is_own, after))

    def run(self, module: nn.Module, args: Args, kwargs: Kwargs, output: object) -> object:
        """Run a module's own forward hooks on example values, and return the output they leave."""
        with_kwargs = getattr(module, nn_internals.HOOKS_WITH_KWARGS)
        for key, hook in list(getattr(module, nn_internals.HOOKS).items()):
            if self.is_own(hook):
                result = hook(module, args, *([kwargs] if key in with_kwargs else []), output)
                output = output if result is None else result
        return output
