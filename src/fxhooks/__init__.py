"""A torch.fx tracer that keeps every hook alive."""

from fxhooks.errors import (
    EagerFallbackWarning,
    FxHooksError,
    GuardError,
    HookError,
    ParityError,
    TraceError,
    UnreachableHookWarning,
)

__all__ = [
    "EagerFallbackWarning",
    "FxHooksError",
    "GuardError",
    "HookError",
    "ParityError",
    "TraceError",
    "UnreachableHookWarning",
]
