"""What release 1f2d543 offered and wrote. `PYTHONPATH=tests python -m release` wrote the files.

Never write them again: a later release gets files of its own.
"""

import inspect
from importlib import import_module
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import gradnorm
from gradnorm import policies

FILES = Path(__file__).parent / "1f2d543"
POLICIES = {
    "fixed": 1.0,
    "ClipMeter": policies.ClipMeter(),
    "ZClip": policies.ZClip(warmup_steps=3, max_norm=9),
    "AutoClip": policies.AutoClip(50, 8),
    "AdaGC": policies.AdaGC(warmup_steps=3),
    "SkipSpikes": policies.SkipSpikes(policies.AdaGC(warmup_steps=3), window=8, warmup_steps=4),
}
MODULES = ["", ".checks", ".policies", ".policies.base", ".master"]
ADAPTERS = [
    *(f"{name}.install" for name in ("apex", "megatron", "nanotron")),
    "transformers.attach",
    "lightning.ClipperCallback",
]


def signatures():
    """For each public name, the name, kind and default of its arguments, or None."""
    found = {}
    for module in (import_module(f"gradnorm{name}") for name in MODULES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for path in ADAPTERS:
        module, name = path.split(".")
        found[f"gradnorm.integrations.{path}"] = getattr(
            getattr(gradnorm.integrations, module), name
        )
    for path, value in list(found.items()):
        if inspect.isclass(value) and value.__module__.startswith("gradnorm"):
            found |= {f"{path}.{n}": getattr(value, n) for n in vars(value) if n[0] != "_"}
    found |= {f"gradnorm.integrations.{name}": None for name in gradnorm.integrations.__all__}
    return {path: _arguments(value) for path, value in found.items()}


def _arguments(value):
    if not callable(value) or not getattr(value, "__module__", "").startswith("gradnorm"):
        return None
    return [
        [p.name, p.kind.name, "function" if inspect.isfunction(p.default) else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
        if p.name[0] != "_"
    ]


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
