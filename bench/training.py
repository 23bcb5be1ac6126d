"""Whole training steps of real architectures, at sizes where the host is the limit."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import utils

import gradnorm

from .clipping import Settings
from .peers import FLOOR, OURS, TORCH
from .timing import Call, Row, Trial, race

FUSED, COMPILED = "torch, fused", "torch, compiled"
_LR, _MAX_NORM = 1e-6, 1e-4  # so that every step clips, and the weights stay where they are
Task = tuple[nn.Module, dict[str, Tensor]]


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def _sizes(width: int, layers: int) -> dict[str, Any]:
    heads = {"num_attention_heads": 4, "num_hidden_layers": layers}
    return heads | {"hidden_size": width, "intermediate_size": 4 * width}


def _text(width: int) -> dict[str, Tensor]:
    tokens = torch.randint(1024, (1, width // 2))
    return {"input_ids": tokens, "labels": tokens}


def vit(width: int) -> Task:
    from transformers import ViTConfig, ViTForImageClassification

    side = 64 if width < 192 else 224
    model = ViTForImageClassification(ViTConfig(**_sizes(width, 12), image_size=side))
    return model, {"pixel_values": torch.randn(2, 3, side, side), "labels": torch.tensor([0, 1])}


def lora(width: int) -> Task:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**_sizes(width, 8), vocab_size=1024)).requires_grad_(False)
    for module in list(model.model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, LoRA(child))
    return model, _text(width)


def experts(width: int) -> Task:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes: Any = _sizes(width, 8) | {"moe_intermediate_size": width, "vocab_size": 1024}
    config = Qwen3MoeConfig(**sizes, num_experts=8, num_experts_per_tok=2)
    return Qwen3MoeForCausalLM(config), _text(width)


# By name: the model, and whether each tensor has a group and a rate of its own.
TASKS: dict[str, tuple[Callable[[int], Task], bool]] = {
    "ViT with layer-wise decay": (vit, True),
    "LoRA on a Llama": (lora, False),
    "Qwen3 mixture of experts": (experts, False),
}


def _contender(name: str, task: Task, has_groups: bool, endings: list[float]) -> Trial:
    """Return one step of a model of its own. A scheduler runs after it, and is not timed.

    The host's seconds from the end of backward to the end of the step are added to `endings`.
    """
    model, batch = copy.deepcopy(task[0]), task[1]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = []
    for depth, parameters in enumerate([[each] for each in trained] if has_groups else [trained]):
        rate = _LR * 0.99**depth  # as a number, each new rate would be compiled again
        groups.append(
            {"params": parameters, "lr": torch.tensor(rate) if name == COMPILED else rate}
        )
    kind: Any = gradnorm.optim.AdamW if name == OURS else torch.optim.AdamW
    optimizer = kind(groups, **({"fused": True} if name == FUSED else {}))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

    def clip_and_update() -> None:
        utils.clip_grad_norm_(trained, _MAX_NORM, foreach=True if name != TORCH else None)
        optimizer.step()

    update: Call = torch.compile(clip_and_update) if name == COMPILED else clip_and_update
    if name == OURS:
        update = partial(gradnorm.Clipper(model, _MAX_NORM).step, optimizer, zero_grad=True)

    def step() -> None:
        model(**batch).loss.backward()
        start = time.perf_counter()
        if name != FLOOR:
            update()
        if name != OURS:
            for parameter in trained:
                parameter.grad = None
        endings.append(time.perf_counter() - start)

    @contextmanager
    def trial() -> Iterator[Call]:
        yield step
        if name != FLOOR:
            scheduler.step()

    return trial


def step(settings: Settings) -> Iterator[Row]:
    device = settings.device
    width = 384 if device.type == "cuda" else 64
    names = [OURS, TORCH, FUSED, FLOOR] + [COMPILED] * (not settings.quick)
    for workload, (build, has_groups) in TASKS.items():
        head = {"workload": f"{workload}, width {width}", "dtype": "fp32", "case": "training step"}
        with device:
            task = build(width)
            endings: dict[str, list[float]] = {name: [] for name in names}
            trials = {name: _contender(name, task, has_groups, endings[name]) for name in names}
        for peer, row in race(trials, device, 8 * settings.seconds, warm_up=3).items():
            ending = round(1e6 * statistics.median(endings[peer]))
            yield head | {"peer": peer, "ending_us": ending} | row
