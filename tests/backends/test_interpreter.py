"""With TRITON_INTERPRET=1, the Triton backend takes CPU tensors."""

import programs
import pytest

PROGRAM = """
import gradnorm, torch
weight = torch.nn.Parameter(torch.zeros(2))
weight.grad = torch.tensor([3.0, 4.0])
norm = gradnorm.clip_grad_norm_(weight, 2.5, backend="triton")
report = gradnorm.Clipper([weight], 1.0, backend="triton").clip_()
gradnorm.Clipper([weight], 2.0).step(gradnorm.optim.AdamW([weight], lr=0.5))
print(norm.item(), report.total_norm.item(), *weight.grad.tolist(), *weight.tolist())
"""


def test_a_drop_in_a_clipper_and_adamw(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("GRADNORM_BACKEND", "triton")
    shown = list(map(float, programs.run("-c", PROGRAM, cwd=tmp_path).split()))
    assert shown == pytest.approx([5, 2.5, 0.6, 0.8, -0.5, -0.5], rel=1e-6)
