"""No result depends on torch's default dtype, or on a view being lazily negated or conjugated."""

import pytest
import torch
from oracle import holding

from gradnorm import Clipper, clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, policies

POLICIES = [
    1.0,
    1e-35,
    policies.ClipMeter(),
    policies.ZClip(warmup_steps=3, max_norm=1e6),
    policies.AutoClip(37, 7),
    policies.AdaGC(warmup_steps=3, max_norm=0.123456789),
    policies.SkipSpikes(1e5, window=4, warmup_steps=3),
]


def results(policy):
    generator, found = torch.Generator().manual_seed(0), []
    values = torch.zeros(3, 8, dtype=torch.float32)
    parameters = holding(values[0], values[1, ::2], values[2].double()[::2])
    clipper = Clipper(parameters, policy, per_parameter=True)
    for step in range(8):
        for parameter in parameters:
            parameter.grad.normal_(0, 1e5 * (1 + step), generator=generator)
        report = clipper.clip_(3.0)
        found += [report.metrics(), report.norms(), [p.grad.tolist() for p in parameters]]
    return found


@pytest.mark.parametrize("target", ["torch-cpu", "cpu-portable"])
@pytest.mark.parametrize("default", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
@pytest.mark.filterwarnings("ignore")
def test_the_default_dtype_changes_nothing(device, default, policy):
    expected = results(policy)
    torch.set_default_dtype(default)
    try:
        assert results(policy) == expected
    finally:
        torch.set_default_dtype(torch.float32)


VIEWS = {
    "negated": lambda t: t._neg_view(),
    "negated and strided": lambda t: t._neg_view()[::2],
    "conjugated": lambda t: torch.complex(t.float(), t.float().flip(0)).conj(),
    "both": lambda t: torch.complex(t.float(), t.float().flip(0)).conj()._neg_view(),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("view", VIEWS)
def test_a_lazy_view_is_clipped_like_its_values(device, dtype, view):
    def negated(number):
        return torch.tensor(-number, device=device)._neg_view()

    clips = [
        lambda parameters: clip_grad_norm_(parameters, negated(0.5)),
        lambda parameters: clip_grads_with_norm_(parameters, 0.5, negated(4.0)),
        lambda parameters: Clipper(parameters, negated(0.5)).clip_(negated(2.0), unscale=False),
    ]
    if view.startswith("negated"):
        clips.append(lambda parameters: clip_grad_value_(parameters, negated(1.5)))
    for clip in clips:
        lazy = VIEWS[view](torch.tensor([1, -2, -3, 4], dtype=dtype, device=device))
        before, plain = lazy.clone(), lazy.clone()
        clip(holding(lazy)), clip(holding(plain))
        assert torch.equal(lazy.clone(), plain) and not torch.equal(plain, before)
        assert torch.equal(plain.real.sign(), before.real.sign())
