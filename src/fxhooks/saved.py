"""The table of the classes and functions that a saved file can name, which lets code move.

Pickle refers to a class or a function by its ``__module__`` and its name, and so does the code
that stock FX generates. Each symbol in ``HOMES`` is given this module as its ``__module__``, so
a file says ``fxhooks.saved.enter`` wherever ``enter`` is defined.

| To | Do this |
|---|---|
| Move a file or a symbol | Edit ``HOMES`` |
| Rename or replace a symbol | Edit ``HOMES``, and add the old name to ``RENAMED`` |
| Save a new kind of object or node | Add its name to ``HOMES``. No two symbols may share a name |

A name is never dropped, and what it leads to must still accept the saved arguments and fields.
"""

import importlib
import sys
import types

# The names that each file defines, by its path in the package
HOMES = {
    "ir.attention_steps": "attend folded_heads normalize refold scores unfold with_kernel_strides",
    "eager.lasting": "LastingHooks Trigger",
    "passes.exported": "require_shape require_structure require_value",
    "hooks.hook_points": "HookPoint HookPoints points_for",
    "passes.module_values": "WholeModule",
    "hooks.node_hooks": "hooks_for",
    "passes.plain_code": "PlainCodeGen",
    "passes.plain_module": "PlainModule",
    "passes.stripping": "_KeywordCodeGen",
    "passes.transformed": "Container ItemContainer Transformed TransformedView",
    "features.packing": """like outline pack require_apart require_constant require_container
        require_parts tensor unpack""",
    "features.extractor": "FeatureExtractor",
    "features.pruning": "_register",
    "features.recipe": "ExtractorRecipe",
    "features.remainder": "Dropped Home ModuleOutline Remainder TensorOutline",
    "features.requests": "Request Wanted",
    "features.sequences": "run_in_turn",
    "features.taps": "Delivery Tap add_to opened",
    "ir.attention": "Weights layer_output layer_part layer_weights weights",
    "objects.safe_copies": "kept_from_hooks kept_safe",
    "ir.sites": "Site",
    "recording.manager": "ForwardHookManager ModuleRecorder",
    "runtime.placement": "refuse_outside",
    "codegen.generator": "load_plain",
    "ir.encoding": "ByName InnerFunction Memoised NodeReference new_module",
    "ir.guards": """are_distinct check guard has_attribute has_exact_type has_type is_constant
        is_none keep negation truth""",
    "ir.modes": "close_mode open_mode switch_grad",
    "runtime.module": "TracedModule",
    "ir.nodes": "Address Constant NodeHook Place",
    "codegen.retracing": "FurnishingCodeGen has_setting matches",
    "shims": "abandon enter leave",
    "objects.structures": """amend augment bind build closure context_from enum_member
        global_variable partial raw_item refill set_aside throw""",
    "runtime.switching": "SwitchingModule",
    "objects.stand_ins": "StandIn",
    "tracing.recipe": "Recipe",
    "tracing.tracer": "Function HookTracer",
}

# Today's name, by a name that older files hold
RENAMED: dict[str, str] = {
    "cloned": "kept_safe",
}

# Formats 1 and 2 name each symbol by the file that held it then. This list never changes.
_OLD_PATHS = """
    editing editing.exported editing.module_values editing.node_hooks editing.plain_code
    editing.stripping editing.transformed features features.carriers features.extractor
    features.pruning features.recipe features.remainder features.requests features.taps graph
    graph.attention graph.sites runtime runtime.code runtime.code.compiled runtime.code.generator
    runtime.encoding runtime.guards runtime.modes runtime.module runtime.nodes runtime.retracing
    runtime.saving runtime.shims runtime.structures runtime.switching runtime.view
    runtime.view.stand_ins tracing tracing.recipe tracing.tracer
"""

SYMBOLS = {
    name: vars(importlib.import_module(f"fxhooks.{home}"))[name]
    for home, names in HOMES.items()
    for name in names.split()
}


def __getattr__(name: str) -> object:
    symbol = SYMBOLS.get(RENAMED.get(name, name))
    if symbol is None:
        raise AttributeError(f"This part of fxhooks has no {name!r}.")
    return symbol


def _serve_old_path(path: str) -> None:
    """Answer for the names that a file has lost, or for the whole file if it is gone.

    Pickle imports ``fxhooks`` before any module inside it, so this has run by the time it looks.
    """
    try:
        module = importlib.import_module(path)
    except ModuleNotFoundError:
        module = sys.modules[path] = types.ModuleType(path)
    vars(module)["__getattr__"] = __getattr__


for _symbol in SYMBOLS.values():
    _symbol.__module__ = __name__
for _path in _OLD_PATHS.split():
    _serve_old_path(f"fxhooks.{_path}")
