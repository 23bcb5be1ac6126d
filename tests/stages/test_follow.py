"""Masters take the elements of their weights that they do not round to, and keep the others."""

import math

import oracle
import pytest
import torch

from gradnorm.stages.follow import follow

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def assert_followed(masters, weights):
    expected = []
    for master, weight in zip(masters, weights):
        old, written = oracle.dense(master), oracle.dense(weight)
        expected.append(torch.where(old.to(weight.dtype).double() == written, old, written))
    follow(masters, weights)
    found = list(map(oracle.dense, masters))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@HALVES
@pytest.mark.parametrize("written", [slice(0), slice(-1, None), slice(None, None, 3)])
def test_every_length_and_alignment(device, dtype, written):
    cases = [(size, 0, 0) for size in [0, 1, *oracle.edge_sizes(dtype)]]
    masters, weights = [], []
    for size, master_offset, weight_offset in [*cases, (64, 1, 0), (64, 0, 1), (5000, 3, 2)]:
        masters.append(oracle.randn(size, device=device, offset=master_offset))
        weights.append(oracle.randn(size, dtype, device, weight_offset).copy_(masters[-1]))
        weights[-1][written] = 7
    assert_followed(masters, weights)


@HALVES
def test_ties_and_values_at_the_ends_of_the_range(device, dtype):
    half = torch.finfo(dtype).eps / 2
    values = torch.tensor([1, 1 + half, 1 + 3 * half, 1 + 4 * half, 1e-9, 0, 3.4e38, math.nan])
    master, weight = torch.cartesian_prod(values, values).T.contiguous().to(device)
    assert_followed([master], [weight.to(dtype)])


def test_pairs_that_do_not_line_up_and_more_than_one_launch_takes(device):
    square = lambda: torch.randn(6, 6, device=device)  # noqa: E731
    masters = [square().T, square().T, square(), square(), square()[:, ::2], square()]
    weights = [square().half().T, square().half(), square(), square().double()]
    weights += [square().half()[:, ::2], square().half().cpu()]
    masters += torch.randn(1100, 3, device=device)
    weights += torch.randn(1100, 3, device=device).bfloat16()
    assert_followed(masters, weights)
