"""Pytrees, in which ``torch.export`` describes how a graph's arguments and results are nested."""

from typing import Any

from torch import fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxhooks.compat.lookup import private

TreeSpec = Any
_pytree = private("torch.utils:_pytree")
unflatten = private("torch.utils._pytree:tree_unflatten")


def flatten_with_keys(value: object) -> tuple[list[tuple[Any, Any]], TreeSpec]:
    """The leaves of a nest, each with its path, and the nest's spec.

    A path has an ``(is_attribute, key)`` for each step: ``x[0].mask`` has ``(False, 0), (True,
    "mask")``.
    """

    def step(key: Any) -> tuple[bool, object]:
        if isinstance(key, _pytree.GetAttrKey):
            return True, key.name
        return False, key.idx if isinstance(key, _pytree.SequenceKey) else key.key

    found, spec = _pytree.tree_flatten_with_path(value)
    return [(tuple(map(step, keys)), leaf) for keys, leaf in found], spec


def flattening_of(graph: fx.Graph) -> tuple[list[str], TreeSpec, TreeSpec] | None:
    """For an exported graph: its parameters' names, and how its arguments and result are nested."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is None or info.out_spec is None or info.in_spec.type is not tuple:
        return None
    is_exported = [child.type for child in _children(info.in_spec)] == [tuple, dict]
    return (info.orig_args, info.in_spec, info.out_spec) if is_exported else None


def has_only_builtin_containers(spec: TreeSpec) -> bool:
    is_builtin = spec.is_leaf() or spec.type in (tuple, list, dict, immutable_list, immutable_dict)
    return is_builtin and all(map(has_only_builtin_containers, _children(spec)))


def _children(spec: TreeSpec) -> list[TreeSpec]:
    return spec.children() if hasattr(spec, "children") else spec.children_specs  # PyTorch 2.9
