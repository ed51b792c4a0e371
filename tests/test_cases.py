"""Every case of the table, on every backend."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import cases
from backends import to_cpu
from measures import VIEWS, same_bits


@pytest.mark.parametrize("case", cases.parameters())
def test_case(case, backend):
    arguments = case.arguments()
    original = tree_map_only(torch.Tensor, torch.clone, arguments)
    placed = backend.place(arguments)
    with backend.running():
        result = case.function(**placed)
    case.verify(to_cpu(result), **original)
    for name, value in to_cpu(placed).items():
        if isinstance(value, torch.Tensor) and name not in case.writes:
            assert same_bits(value, original[name]), f"{name} was overwritten"


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("case", cases.parameters(lambda case: case.contract))
def test_views_give_the_same_bits(case, view, backend):
    arguments = case.arguments()
    viewed = tree_map_only(torch.Tensor, lambda tensor: VIEWS[view](tensor.clone()), arguments)
    expected = backend.run(case.function, **arguments)
    actual = backend.run(case.function, **viewed)
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert same_bits(a, b)
