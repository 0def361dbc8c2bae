"""A torch.fx tracer that keeps every hook alive.

>>> traced = fxhooks.symbolic_trace(model)
>>> traced.layer1.register_forward_hook(hook)  # fires as it does on the model
>>> fxhooks.assert_parity(model, traced, (images,))
"""

from fxhooks import saved  # noqa: F401 - it serves the names in saved files
from fxhooks.deploy.export import export
from fxhooks.deploy.locations import include_dir
from fxhooks.display.explanation import explain
from fxhooks.display.picture import draw
from fxhooks.display.summary import summary
from fxhooks.errors import (
    EagerFallbackWarning,
    FxHooksError,
    GuardError,
    HookError,
    ParityError,
    TraceError,
    UnreachableHookWarning,
)
from fxhooks.features.api import create_feature_extractor, get_graph_node_names
from fxhooks.features.stages import split
from fxhooks.hooks.hook_list import list_hooks
from fxhooks.hooks.hook_points import add_hook_points
from fxhooks.hooks.node_hooks import register_node_hook, register_node_pre_hook
from fxhooks.passes.attaching import attach
from fxhooks.passes.stripping import strip
from fxhooks.passes.transforming import transform
from fxhooks.recording.capture import capture
from fxhooks.recording.manager import (
    ForwardHookManager,
    get_device_index,
    register_forward_hook_with_dict,
)
from fxhooks.runtime.api import symbolic_trace
from fxhooks.runtime.compiling import compile
from fxhooks.tracing.tracer import HookTracer
from fxhooks.validation.comparison import compare
from fxhooks.validation.parity import assert_parity, validate

__all__ = [
    "EagerFallbackWarning",
    "ForwardHookManager",
    "FxHooksError",
    "GuardError",
    "HookError",
    "HookTracer",
    "ParityError",
    "TraceError",
    "UnreachableHookWarning",
    "add_hook_points",
    "assert_parity",
    "attach",
    "capture",
    "compare",
    "compile",
    "create_feature_extractor",
    "draw",
    "explain",
    "export",
    "get_device_index",
    "get_graph_node_names",
    "include_dir",
    "list_hooks",
    "register_forward_hook_with_dict",
    "register_node_hook",
    "register_node_pre_hook",
    "split",
    "strip",
    "summary",
    "symbolic_trace",
    "transform",
    "validate",
]
