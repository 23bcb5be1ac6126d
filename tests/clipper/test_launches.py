"""How many kernels one step launches."""

import pytest
import torch
from syncs import count_launches, no_sync
from torch import nn

from gradnorm import Clipper
from gradnorm.optim import AdamW
from gradnorm.policies import AdaGC, AutoClip, ClipMeter, PerGroup, PerTensor, SkipSpikes, ZClip

pytestmark = pytest.mark.gpu
MIXED = SkipSpikes(PerGroup({"0.*": AdaGC(), "1.*": AutoClip(), "2.*": 0.1}, ZClip()))


def launches_of(gpu, layers=2, **settings):
    """Return the launches of forward and backward, and of `note` and `step`, in a steady step."""
    parts = [part for _ in range(layers) for part in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
    model = nn.Sequential(*parts).to(gpu)
    optimizer = AdamW([{"params": [parameter]} for parameter in model.parameters()])
    clipper, x = Clipper(model, **settings), torch.randn(8, 4, device=gpu)
    for _ in range(3):
        with count_launches() as forward:
            loss = model(x).square().mean()
        with count_launches() as note:
            clipper.note(loss)
        with count_launches() as backward:
            loss.backward()
        with count_launches() as step:
            clipper.step(optimizer, zero_grad=True)
    model(x).square().mean().backward()
    with no_sync():
        clipper.step(optimizer, zero_grad=True)
    return forward.count + backward.count, note.count + step.count


def test_with_a_noted_loss_and_batch_norm(gpu):
    assert launches_of(gpu)[1] == 7


@pytest.mark.parametrize(
    "policy", [ClipMeter(), ZClip(), AutoClip(), AdaGC(), SkipSpikes(), PerTensor(1), MIXED]
)
def test_with_a_built_in_policy(gpu, policy):
    assert launches_of(gpu, max_norm=policy)[1] == (7 if type(policy) is PerTensor else 9)


def test_micro_batches_add_one_for_each_parameter(gpu):
    def added(layers):
        return launches_of(gpu, layers, micro_batches=True)[0] - launches_of(gpu, layers)[0]

    assert added(3) - added(2) == 4
