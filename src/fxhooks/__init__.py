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

_LAZY = {
    "validate": "analysis.validation",
    "assert_parity": "analysis.validation",
    "summary": "analysis.summaries",
    "draw": "analysis.drawing",
    "ForwardHookManager": "recording.manager",
    "register_forward_hook_with_dict": "recording.manager",
    "get_device_index": "recording.manager",
    "capture": "recording.capturing",
    "export": "deploy.export",
    "include_dir": "deploy.locations",
    "symbolic_trace": "tracing.api",
    "HookTracer": "tracing.tracer",
    "explain": "tracing.explanation",
    "attach": "editing.attaching",
    "strip": "editing.stripping",
    "register_node_hook": "editing.node_hooks",
    "register_node_pre_hook": "editing.node_hooks",
    "create_feature_extractor": "features.extraction",
    "get_graph_node_names": "features.extraction",
}


def __getattr__(name: str) -> object:
    import importlib

    if name not in _LAZY:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"fxhooks.{_LAZY[name]}"), name)
