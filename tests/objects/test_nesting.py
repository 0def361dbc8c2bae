"""The walker of nested values, and the test of equality."""

import dataclasses

import pytest
import torch

from fxhooks.objects import nesting
from fxhooks.objects.equality import identical

X = torch.ones(2)


@dataclasses.dataclass(eq=False)
class Tree:
    value: torch.Tensor
    parent: "Tree | None" = None
    children: list = dataclasses.field(default_factory=list)


def wrapped(depth, wrap):
    nest = X
    for _ in range(depth):
        nest = wrap(nest)
    return nest


def test_a_link_to_a_parent_is_kept_and_not_followed():
    root = Tree(X)
    root.children.append(Tree(X * 2, root))
    assert list(nesting.tensors_by_place(root)) == [("value",), ("children", 0, "value")]
    copied = nesting.map_tensors(torch.neg, root)
    assert copied.children[0].parent is copied
    assert copied.children[0].value.tolist() == [-2, -2]
    assert root.value is X


@pytest.mark.parametrize("pair", [lambda x: (x, x), lambda x: [x, x]], ids=["tuples", "lists"])
def test_a_shared_part_is_visited_once(pair):
    nest = wrapped(50, pair)
    found = nesting.tensors_in(nest)
    assert len(found) == 4
    numbered = nesting.with_tensors(nest, torch.arange(4))
    assert [each.item() for each in nesting.tensors_in(numbered)] == [0, 1, 2, 3]


@pytest.mark.parametrize("job", [nesting.tensors_in, lambda x: nesting.map_tensors(torch.neg, x)])
def test_a_nest_past_the_limit_is_refused(job):
    assert job(wrapped(nesting.MAX_DEPTH, lambda x: [x]))
    with pytest.raises(ValueError, match="more than 64 containers deep"):
        job(wrapped(nesting.MAX_DEPTH + 1, lambda x: [x]))


@pytest.mark.parametrize("make", [torch.clone, torch.Tensor.to_sparse, torch.Tensor.bfloat16])
def test_equal_values_are_identical_even_if_they_are_nan(make):
    values = torch.tensor([1.0, torch.nan])
    assert identical(make(values), make(values))
    assert not identical(make(values), make(values + 1))
    assert not identical(make(values), make(values[:1]))
