"""The norms that the guard takes over from a script's clip are those of a read before that clip."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradnorm
from gradnorm.stages import reads
from gradnorm.stages.gather import gather

SLOTS = st.lists(st.integers(0, 5), min_size=1, max_size=6, unique=True)


@settings(max_examples=60)
@given(clipped=SLOTS, stepped=SLOTS | st.sampled_from(["same", "reversed", "fewer"]))
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_any_order_and_any_part_gives_the_norms_from_before_the_clip(
    monkeypatch, backend, clipped, stepped
):
    monkeypatch.setattr(reads, "are_kept", True), monkeypatch.setattr(reads, "known", {})
    if isinstance(stepped, str):
        stepped = {"same": clipped, "reversed": clipped[::-1], "fewer": clipped[1:]}[stepped]
    parameters = [nn.Parameter(torch.zeros(3, 4)) for _ in range(6)]
    for parameter in parameters[:4]:
        parameter.grad = torch.randn(3, 4)
    parameters[4].grad = torch.randn(3, 8)[:, ::2]  # no kernel takes it, and the last has none
    before = [0.0 if p.grad is None else p.grad.double().norm().item() for p in parameters]
    gradnorm.clip_grad_norm_([parameters[at] for at in clipped], 1e-3, backend=backend)
    gradients = [parameters[at].grad for at in stepped]
    taken = reads.take(gradients, gather(gradients, backend), 2.0)
    assert (taken is not None) == bool({*clipped} & {*stepped} - {5})
    if taken:
        expected = torch.tensor([before[at] for at in stepped], dtype=torch.float64)
        torch.testing.assert_close(taken.norms, expected, rtol=1e-6, atol=0)
        torch.testing.assert_close(taken.total, expected.norm(), rtol=1e-6, atol=0)
