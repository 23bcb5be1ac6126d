"""The kernel of the built-in rules against the same policies in plain torch, in float64."""

import math
import random

import oracle
import pytest
import torch
from oracle import holding

from gradnorm import Clipper
from gradnorm.policies import AdaGC, AutoClip, ClipMeter, PerGroup, PerTensor, SkipSpikes, ZClip


def policies(of):
    """`of` turns a built-in class into the one to construct."""

    def spikes(inner):
        return of(SkipSpikes)(inner, sigmas=2, window=6, warmup_steps=3)

    simple = {
        "meter": of(ClipMeter)(mom=0.3, min_max=True, mean=True),
        "zclip": of(ZClip)(warmup_steps=3, z_thresh=1, max_norm=lambda step: 9 + step),
        "median": of(AutoClip)(50, 7),
        "highest": of(AutoClip)(100, 300),
        "adagc": of(AdaGC)(warmup_steps=3, max_norm=2),
    }
    groups = {"0": simple["zclip"], "1": spikes(of(ClipMeter)()), "2": 0.5, "3": of(ZClip)()}
    by_name = {"[01]": spikes(simple["adagc"]), "[23]": of(PerTensor)(1)}
    return simple | {
        "groups": spikes(PerGroup(groups, simple["median"])),
        "by name": spikes(PerGroup(by_name, simple["zclip"])),
    }


def in_plain_torch(kind):
    return type(kind.__name__, (kind,), {})


@pytest.mark.parametrize("name", policies(in_plain_torch))
def test_the_same_decisions_and_states(device, name):
    places = {"cpu": in_plain_torch}, {device: lambda kind: kind}
    runs = []
    for place, of in (pair for each in places for pair in each.items()):
        model = holding(*(torch.zeros(1, dtype=torch.float64, device=place) for _ in range(6)))
        clipper = Clipper(model, policies(of)[name], backend="torch" if not runs else None)
        draw, seen = random.Random(0), []
        for step in range(16):
            size = {5: math.nan, 7: 0, 9: 30, 10: 1e-3}.get(step, 1)
            for parameter in model:
                norm = draw.choice([0, 1, 1, 1, 2 * draw.random(), 3 * draw.random()])
                parameter.grad.fill_(size * norm)
            report = clipper.clip_()
            written = torch.cat([parameter.grad for parameter in model])
            figures = report.max_norm, report.coefficient, report.skipped, written
            seen.append([each.cpu() for each in figures][step == 5 :])
        runs.append((seen, dict(clipper._stepper.state.policy_state.tensors)))
    torch.testing.assert_close(*runs, rtol=1e-12, atol=1e-15, equal_nan=True, check_device=False)


def test_a_setting_that_changes_applies_from_the_next_step(device):
    model = holding(*oracle.worked_example(device))
    clipper = Clipper(model, policy := ClipMeter(mom=1, thresh=1))
    first = clipper.clip_().max_norm.item()
    policy.thresh = 3
    assert clipper.clip_().max_norm.item() == 2 * first
