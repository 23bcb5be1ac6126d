"""The statistics kernels on every backend, against float64 and against the norm's own kernels."""

import math

import numpy as np
import oracle
import pytest
import torch
from oracle import DTYPES, ORDERS, randn

from gradnorm.stages.gather import gather
from gradnorm.stages.measure import measure
from gradnorm.stages.statistics import count_zeros, measure_with_statistics


def expected(tensor):
    values = oracle.dense(tensor).reshape(-1).numpy()
    peak = float(np.abs(values).max(initial=0))
    return peak, int((values == 0).sum()), int((~np.isfinite(values)).sum()), values.size


def check(tensors, p=2):
    measured, tallies = measure_with_statistics(gather(tensors, None), p)
    wanted = [(0, 0, 0, 0) if tensor is None else expected(tensor) for tensor in tensors]
    np.testing.assert_equal(list(zip(*(each.tolist() for each in tallies))), wanted)
    return measured


def with_zeros(size, dtype, device, offset=0):
    tensor = randn(size, dtype, device, offset)
    return tensor.mul_((torch.rand(size) < 0.7).to(device))  # half of the zeros are negative


def test_worked_example(device):
    tensors = [torch.tensor(v, device=device) for v in ([3.0, -4, 0, -0.0], [math.inf, 0, -1])]
    measured, tallies = measure_with_statistics(gather(tensors, None), 2)
    assert measured.norms.tolist() == [5, math.inf]
    assert [each.tolist() for each in tallies] == [[4, math.inf], [2, 1], [0, 1], [4, 3]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_around_every_edge(device, dtype):
    tensors = []
    for at, size in enumerate(oracle.edge_sizes(dtype)):
        padded = torch.full((size + 64,), math.nan, dtype=dtype, device=device)
        tensors.append(padded[32 - at % 2 :][:size].copy_(with_zeros(size, dtype, device)))
        tensors[-1][-(at % 3)] = -50  # the peak is first, last or next to last
    oracle.assert_norm(check(tensors).total, oracle.norm(tensors))


@pytest.mark.parametrize("p", ORDERS)
def test_norms_have_the_bits_of_the_plain_kernels(device, p):
    tensors = [with_zeros(n, dtype, device) for dtype in DTYPES for n in (77, 17_000)]
    tensors += [torch.full((9,), value, device=device) for value in (0.0, 1e-30, 1e30)]
    measured, plain = check(tensors, p), measure(gather(tensors, None), p, per_tensor=True)
    assert all(map(oracle.same_bits, measured[:3], plain[:3]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_nonfinite_and_subnormal_elements(device, dtype):
    info, size = torch.finfo(dtype), oracle.CHUNK_BYTES // dtype.itemsize + 37
    tensors = [with_zeros(size, dtype, device) for _ in range(3)]
    tensors[0][[0, 5, size - 1]] = -math.inf
    tensors[1][[1, size - 38]], tensors[1][size - 2] = math.inf, -math.nan
    tensors[2][7] = -info.max
    tensors.append(torch.full((size,), -info.tiny * info.eps, dtype=dtype, device=device))
    tensors.append(torch.full((size,), math.nan, dtype=dtype, device=device))
    assert check(tensors).total.isnan()


def test_tensors_that_no_kernel_takes(device):
    dense = with_zeros(60, torch.float32, device).view(6, 10)
    repeated = torch.sparse_coo_tensor(
        [[1, 1, 2]], [2.0, -2, math.inf], (5,), device=device, check_invariants=True
    )
    complex_ = torch.tensor([3 + 4j, 0, 1j], device=device)
    check([dense[:, ::2], None, repeated, dense, complex_, dense[:0], dense[0].expand(3, 10)])


def test_more_tensors_than_one_launch_takes(device, target):
    rows = 1400 if target == "cuda-gpu" else 70
    check(list(with_zeros(3 * rows, torch.float32, device).view(rows, 3)))


def test_counts_beyond_32_bits():
    tensor = torch.zeros(2**26, dtype=torch.bfloat16)
    tensor[-1] = 1
    assert count_zeros([tensor, None] * 65) == 65 * (2**26 - 1)
    assert count_zeros([]) == 0
