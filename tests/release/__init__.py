"""What each release offered and wrote, and the programs that wrote it.

`python -m release.write_COMMIT` wrote each folder, with that commit's gradnorm. Never write one
again: a later release gets a folder of its own.
"""

from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import gradnorm
from gradnorm import policies

FIRST, SECOND, THIRD = (Path(__file__).parent / name for name in ("1f2d543", "da86728", "7e7bfa5"))
PRECISIONS = "nearest", "stochastic", "fp32_weights", "fp32"
POLICIES = {
    "fixed": 1.0,
    "ClipMeter": policies.ClipMeter(),
    "ZClip": policies.ZClip(warmup_steps=3, max_norm=9),
    "AutoClip": policies.AutoClip(50, 8),
    "AdaGC": policies.AdaGC(warmup_steps=3),
    "SkipSpikes": policies.SkipSpikes(policies.AdaGC(warmup_steps=3), window=8, warmup_steps=4),
}


def network(dtype=torch.float64):
    model = nn.Linear(2, 1, dtype=dtype)
    nn.init.constant_(model.weight, 0.5), nn.init.constant_(model.bias, 0.25)
    return model


def flattened_network():
    """FSDP1 makes one flat parameter of layer 1, and another of the rest."""
    layers = [nn.Linear(2, 2, dtype=torch.float64) for _ in range(3)]
    layers[1] = FullyShardedDataParallel(layers[1], device_id=torch.device("cpu"))
    return FullyShardedDataParallel(nn.Sequential(*layers), device_id=torch.device("cpu"))


def coefficients(clipper, model, steps):
    """Clips fixed gradients, of which those of step 2 are NaN."""
    found = []
    for step in steps:
        x = torch.tensor([3.0 + step % 3, torch.nan if step == 2 else 4.0], dtype=torch.float64)
        model.zero_grad()
        model(x).sum().backward()
        found.append(clipper.clip_().coefficient.reshape(-1).tolist())
    return found


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor([3.0, 4.0]).bfloat16()).sum().backward()
        optimizer.step()


def scheduled_threshold(step):
    return 2 / (1 + step)


def only_weights(name, parameter):
    return name.endswith("weight")


class NamedClipper(gradnorm.Clipper):
    def __init__(self, model, title):
        self.title = title
        super().__init__(model, POLICIES["ClipMeter"])


def second_policies():
    by_group = policies.PerGroup({"w*": POLICIES["ZClip"], "b*": POLICIES["ZClip"]})
    return POLICIES | {
        "schedule": scheduled_threshold,
        "PerTensor": policies.PerTensor(2),
        "PerGroup": policies.SkipSpikes(by_group, window=8, warmup_steps=4),
    }


def adamw_run(kind):
    """A model, its masters or None, and gradnorm's AdamW. `kind` is fp32, bf16 or masters."""
    model = network(torch.float32 if kind == "fp32" else torch.bfloat16)
    masters = gradnorm.MasterGrads(model) if kind == "masters" else None
    return model, masters, gradnorm.optim.AdamW((masters or model).parameters(), lr=2**-6)


def clipped_steps(model, optimizer, clipper, steps):
    """Returns the weights that the optimizer holds afterwards. Step 2 has a NaN."""
    for step in steps:
        x = torch.tensor([3.0 + step % 3, torch.nan if step == 2 else 4.0])
        optimizer.zero_grad()
        model(x.to(model.weight.dtype)).sum().backward()
        clipper.step(optimizer)
    return torch.cat([p.detach().flatten() for p in optimizer.param_groups[0]["params"]]).tolist()


def normalised_network():
    model = nn.Sequential(network(torch.float32), nn.BatchNorm1d(1, affine=False), nn.Tanh())
    return model.bfloat16()


def noted_steps(model, optimizer, clipper, steps):
    """Takes steps of two labelled passes. The second pass of step 2 has a NaN."""
    for step in steps:
        optimizer.zero_grad()
        for part in range(2):
            x = torch.tensor([[3.0 + step % 3, 4.0], [part, -1.0], [0.5, step]])
            x[0, 0] *= torch.nan if (step, part) == (2, 1) else 1
            clipper.note(loss := model(x.bfloat16())[0, 0], label=f"file {2 * step + part}")
            loss.backward()
        report = clipper.step(optimizer)
    return report
