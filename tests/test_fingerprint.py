"""The fingerprint kernels, against the definition in plain integers."""

import os

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradnorm.checks.fingerprint import fingerprints


def defined(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    data = dense.view(torch.uint8).numpy().tobytes()
    words = np.frombuffer(data + bytes(-len(data) % 8), "<u8")
    x = words + np.arange(1, len(words) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53, 1):
        x = (x ^ x >> np.uint64(33)) * np.uint64(multiplier)
    return int(x.sum().astype(np.int64))


def computed(*tensors):
    return fingerprints(tensors, os.environ["GRADNORM_BACKEND"]).tolist()


def test_every_length_and_alignment(device):
    sizes = [0, *range(1, 10), *oracle.edge_sizes(torch.uint8)]
    memory = torch.randint(256, (sizes[-1] + 8,), dtype=torch.uint8, device=device)
    tensors = [memory[offset : offset + size] for size in sizes for offset in (0, 1, 4)]
    assert computed(*tensors) == list(map(defined, tensors))


def test_any_dtype_and_layout(device):
    dtypes = [*oracle.DTYPES, torch.bool, torch.int16, torch.int64, torch.float8_e4m3fn]
    tensors = [(9 * torch.randn(7, 5, device=device)).to(dtype) for dtype in dtypes]
    pair = torch.randn(2, 3, 4, 5, dtype=torch.complex64, device=device)
    tensors += [pair, pair.conj(), pair.conj().imag, pair.to(memory_format=torch.channels_last)]
    tensors += [tensors[0].t(), tensors[1][::2], tensors[2][0].expand(3, 5), tensors[3][0, 0]]
    assert computed(*tensors) == list(map(defined, tensors))
    assert computed(tensors[2].to_sparse()) == computed(tensors[2])


@pytest.mark.parametrize("target", ["cpu-portable"])
@given(st.integers(0, 39_999), st.integers(1, 39_999), st.integers(0, 31))
def test_small_changes_show(device, first, step, bit):
    tensor = torch.arange(1.0, 40_001)
    both = [first, (first + step) % len(tensor)]
    flipped, swapped, negated = tensor.clone(), tensor.clone(), tensor.clone()
    flipped.view(torch.int32)[first] ^= torch.tensor(1, dtype=torch.int32) << bit
    swapped[both] = tensor[both[::-1]]
    negated[both] *= -1
    assert len(set(computed(tensor, flipped, swapped, negated))) == 4
