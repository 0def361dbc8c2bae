"""The shape of the package: what it imports, and which way."""

import ast
import collections
import functools
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import fxhooks
from fxhooks.compat import fx_internals, nn_internals

SOURCE = Path(fxhooks.__file__).parent
LAYERS = """errors tables compat lock objects shims autowrap assumptions ir codegen tracing eager
    runtime hooks recording passes features validation display deploy cli saved __main__
    __init__""".split()  # noqa: SIM905


def _files():
    return {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}


def _imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def test_import_loads_no_heavy_or_optional_package():
    script = "import sys, fxhooks; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fxhooks.tracing.tracer" in loaded
    assert not {"torchvision", "graphviz", "timm", "transformers", "torch._dynamo"} & set(loaded)


def test_imports_point_one_way():
    for path, tree in _files().items():
        own = LAYERS.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
        for name in _imports(tree):
            layer = name.split(".")[1] if name.startswith("fxhooks.") else None
            assert layer not in LAYERS[own + 1 :], (path, name)


def test_no_two_classes_share_a_name():
    classes = (n for tree in _files().values() for n in tree.body if isinstance(n, ast.ClassDef))
    counts = collections.Counter(each.name for each in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_files_import_each_other_in_a_circle():
    trees = {
        ".".join(("fxhooks", *path.relative_to(SOURCE).with_suffix("").parts)): tree
        for path, tree in _files().items()
    }
    imported = {
        name: {found for each in _imports(tree) for found in (each, each.rpartition(".")[0])}
        for name, tree in trees.items()
    }
    assert "fxhooks.tracing.run" in imported["fxhooks.tracing.tracer"]
    graphlib.TopologicalSorter({k: v & trees.keys() for k, v in imported.items()}).prepare()


def test_only_compat_holds_the_private_names_of_pytorch():
    private = {name for name in (*dir(nn.Module()), *dir(fx.Graph())) if re.match("_[a-z]", name)}
    for path, tree in _files().items():
        if path.parent.name != "compat":
            nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
            used = {node.attr for node in nodes if ast.unparse(node.value) != "self"} & private
            names = [*_imports(tree), *map(ast.unparse, nodes)]
            used |= {name for name in names if re.match(r"torch(\.\w+)*\._[a-zA-Z]", name)}
            assert not used, path


def test_only_three_places_know_what_a_shim_node_looks_like():
    for path, tree in _files().items():
        called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
        attributes = {node for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        named = set(map(ast.unparse, attributes - called))
        if path.parent.name not in ("ir", "codegen") and path.name != "brackets.py":
            assert not named & {"shims.enter", "shims.leave", "shims.abandon"}, path


PRIVATE_CONSTANTS = vars(nn_internals) | vars(fx_internals)
PRIVATE_NAMES = {
    "torch.nn.modules.module": """_global_forward_hooks _global_forward_pre_hooks
        _global_backward_hooks _global_backward_pre_hooks _global_forward_hooks_with_kwargs
        _global_forward_hooks_always_called _WrappedHook Module._get_backward_hooks
        Module._get_backward_pre_hooks Module._maybe_warn_non_full_backward_hook Module._apply
        Module._load_from_state_dict Module._replicate_for_data_parallel Module._compiled_call_impl
        Module._wrapped_call_impl""",
    "torch": "_assert _check_with _ops.OperatorBase _ops.OpOverloadPacket Tensor._version",
    "torch._C": "_get_tracing_state",
    "torch.autograd.profiler": "_is_profiler_enabled",
    "torch.amp": "_enter_autocast _exit_autocast",
    "torch.autograd.grad_mode": "_enter_inference_mode _exit_inference_mode",
    "torch.fx": "CodeGen._gen_python_code Node._erased GraphModule._recompile_submodules",
    "torch.fx._symbolic_trace": "_wrapped_fns_to_patch",
    "torch.utils._python_dispatch": "TorchDispatchMode._should_skip_dynamo",
    "torch._inductor": "aot_compile",
    "torch._inductor.package": "package_aoti load_package",
}


@pytest.mark.parametrize(
    ("module", "name"), [(m, name) for m, names in PRIVATE_NAMES.items() for name in names.split()]
)
def test_private_name_still_exists(module, name):
    if (
        name.endswith(("_recompile_submodules", "_should_skip_dynamo"))
        and torch.__version__ < "2.14"
    ):
        pytest.skip("We only override it, so a release that lacks it needs nothing.")
    *above, last = name.split(".")
    assert hasattr(functools.reduce(getattr, above, importlib.import_module(module)), last)


@pytest.mark.parametrize(
    "constant",
    [
        name
        for name, value in PRIVATE_CONSTANTS.items()
        if name.isupper() and isinstance(value, str)
    ],
)
def test_private_attribute_still_exists(constant):
    owner = nn.modules.module if constant.startswith("GLOBAL") else fx.symbolic_trace(nn.ReLU())
    assert hasattr(owner, PRIVATE_CONSTANTS[constant])
