"""The fingerprint kernels, against the definition in plain integers."""

import os

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradnorm.stages.fingerprint import fingerprints


def defined(tensor):
    # Cloned first, so that a lazily negated view is resolved on its own device.
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.clone().reshape(-1))
    data = dense.view(torch.uint8).numpy().tobytes()
    words = np.frombuffer(data + bytes(-len(data) % 8), "<u8")
    positions = np.arange(1, len(words) + 1, dtype=np.uint64)
    return int(mix(words + positions * np.uint64(0x9E3779B97F4A7C15)).sum().astype(np.int64))


def mix(x):
    for multiplier in (0x85EBCA6A, 0xC2B2AE36, 0x9E3779B2, 0xA7D4EB2E):
        x = x ^ x.astype(np.uint32).astype(np.uint64) * np.uint64(multiplier)
        x = x << np.uint64(32) | x >> np.uint64(32)
    return x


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


@pytest.mark.slow
def test_any_flipped_bit_changes_the_sum_by_an_unforeseeable_amount():
    """Two faults hide each other only if their amounts cancel."""
    words = np.random.default_rng(0).integers(2**64, size=200_000, dtype=np.uint64)
    for bit in range(64):
        amounts = mix(words ^ np.uint64(1 << bit)) - mix(words)
        assert len(np.unique(np.concatenate([amounts, -amounts]))) == 2 * len(words)


@pytest.mark.parametrize("target", ["torch-cpu"])
def test_a_tensor_that_plain_torch_takes_in_pieces(device):
    tensor = torch.randn(150_001)
    assert computed(tensor) == [defined(tensor)]
