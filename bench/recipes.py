"""Small real models with ordinary recipes, for the study of natural faults.

The text is Python's manual, byte by byte and with its tables left in. The images are the
handwritten digits that come with scikit-learn.
"""

import gzip
import math
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import distribution
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Batch = tuple[Tensor, Tensor]
IGNORED = -100  # a label that the loss leaves out
_LENGTH, _MASK = 24, 0


@cache
def _text() -> Tensor:
    return torch.tensor(list("".join(topics.values()).encode())).unfold(0, _LENGTH + 1, 1)


@cache
def _digits() -> Tensor:
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    with gzip.open(str(path), "rt") as lines:
        return torch.tensor([list(map(int, line.split(","))) for line in lines])


def _passages(junk: bool) -> Tensor:
    passages = _text()[torch.randint(len(_text()), (4,))]
    return torch.randint_like(passages, 256) if junk else passages


def next_bytes(junk: bool = False) -> Batch:
    """Junk is random bytes, as from a compressed file."""
    passages = _passages(junk)
    return passages[:, :-1], passages[:, 1:]


def masked_bytes(junk: bool = False) -> Batch:
    passages = _passages(junk)[:, 1:]
    hidden = torch.rand(passages.shape) < 0.25
    return passages.masked_fill(hidden, _MASK), passages.masked_fill(~hidden, IGNORED)


def digits(junk: bool = False) -> Batch:
    """Junk is noise from 0 to 255, as from a decoder that failed."""
    rows = _digits()[torch.randint(len(_digits()), (8,))]
    images = rows[:, :64].view(-1, 1, 8, 8) / 8 - 0.6
    return torch.rand_like(images) * 255 if junk else images, rows[:, 64]


class Attention(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.causal = causal

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (f(x).unflatten(2, (4, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _mlp(width: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), activation(), nn.Linear(2 * width, width))


class Gated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Each token goes to its best `chosen` experts, and a bias keeps their loads even."""

    balance: Tensor

    def __init__(self, width: int, chosen: int) -> None:
        super().__init__()
        self.router, self.chosen = nn.Linear(width, 3, bias=False), chosen
        self.experts = nn.ModuleList(_mlp(width, nn.GELU) for _ in range(3))
        self.register_buffer("balance", torch.zeros(3))

    def outputs(self, x: Tensor) -> Tensor:
        return torch.stack([expert(x) for expert in self.experts])

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).softmax(-1)
        best = (scores + self.balance).topk(self.chosen).indices
        taken = torch.zeros_like(scores).scatter(-1, best, 1)
        self.balance -= 0.01 * (taken.mean((0, 1)) - self.chosen / 3).sign()
        return ((scores * taken).movedim(-1, 0)[..., None] * self.outputs(x)).sum(0)


class StackedExperts(Experts):
    """The same, with the experts' matrices in one weight, as transformers has them."""

    def __init__(self, width: int, chosen: int) -> None:
        super().__init__(width, chosen)
        del self.experts
        self.up, self.down = (nn.Parameter(0.02 * torch.randn(3, width, width)) for _ in range(2))

    def outputs(self, x: Tensor) -> Tensor:
        return functional.gelu(x @ self.up[:, None]) @ self.down[:, None]


class Block(nn.Module):
    def __init__(self, width: int, mlp: Any, norm: Any, causal: bool, post: bool, p: float) -> None:
        super().__init__()
        self.norm1, self.attention = norm(width), Attention(width, causal)
        self.norm2, self.mlp, self.drop, self.post = norm(width), mlp(width), nn.Dropout(p), post

    def forward(self, x: Tensor) -> Tensor:
        for norm, part in ((self.norm1, self.attention), (self.norm2, self.mlp)):
            x = norm(x + self.drop(part(x))) if self.post else x + self.drop(part(norm(x.float())))
        return x


class Transformer(nn.Module):
    def __init__(
        self,
        width: int,
        depth: int,
        mlp: Any = _mlp,
        norm: Any = nn.LayerNorm,
        *,
        causal: bool = True,
        post_norm: bool = False,
        dropout: float = 0.0,
        tied: bool = False,
        patches: bool = False,
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(16 if patches else _LENGTH, width))
        self.embed = nn.Conv2d(1, width, 2, 2) if patches else nn.Embedding(256, width)
        blocks = (Block(width, mlp, norm, causal, post_norm, dropout) for _ in range(depth))
        self.layers, self.norm = nn.Sequential(*blocks), norm(width)
        self.head = nn.Linear(width, 10 if patches else 256, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.embed(inputs) if inputs.ndim == 2 else self.embed(inputs).flatten(2).mT
        x = self.norm(self.layers(x + self.positions).float())
        return self.head(x if inputs.ndim == 2 else x.mean(1))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Stack(nn.Sequential):
    def __init__(self, stem: nn.Module, layers: list[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.stem, self.layers, self.head = stem, nn.Sequential(*layers), head


def _conv(inputs: int, outputs: int, norm: Any) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), norm(outputs), nn.ReLU()]


def _resnet() -> nn.Module:
    conv = partial(_conv, norm=nn.BatchNorm2d)
    blocks: list[nn.Module] = [Residual(*conv(12, 12), *conv(12, 12)[:2]) for _ in range(3)]
    head = nn.Sequential(nn.ReLU(), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, 10))
    return Stack(nn.Sequential(*conv(1, 12)), blocks, head)


def _vgg() -> nn.Module:
    norm = partial(nn.GroupNorm, 4)
    layers: list[nn.Module] = [nn.Sequential(*_conv(16, 16, norm)) for _ in range(3)]
    head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10))
    return Stack(nn.Sequential(*_conv(1, 16, norm)), layers, head)


def _perceptron() -> nn.Module:
    layers: list[nn.Module] = [nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(4)]
    return Stack(nn.Sequential(nn.Flatten(), nn.Linear(64, 64)), layers, nn.Linear(64, 10))


class Recipe(NamedTuple):
    model: Callable[[], nn.Module]  # whose blocks are its `layers`
    batch: Callable[..., Batch]
    rates: tuple[float, float]  # each run draws its peak rate between these
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.AdamW, fused=True)


_SGD = partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4, fused=True)
_ADAMW_95 = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
_TEXT_RATES = 1e-3, 4e-3

# The rules were set on these.
TUNING = {
    "llama": Recipe(partial(Transformer, 32, 3, Gated, nn.RMSNorm), next_bytes, (2e-3, 4e-3)),
    "mixture": Recipe(
        partial(Transformer, 32, 2, partial(Experts, chosen=2)), next_bytes, _TEXT_RATES, _ADAMW_95
    ),
    "resnet": Recipe(_resnet, digits, (0.03, 0.1), _SGD),
    "perceptron": Recipe(_perceptron, digits, (1e-3, 3e-3)),
}
# These are only for measuring. Never change a rule to fit them.
HELD_OUT = {
    "gpt": Recipe(partial(Transformer, 32, 3, dropout=0.1, tied=True), next_bytes, _TEXT_RATES),
    "bert": Recipe(
        partial(Transformer, 32, 3, causal=False, post_norm=True), masked_bytes, (5e-4, 2e-3)
    ),
    "switch": Recipe(
        partial(Transformer, 32, 2, partial(Experts, chosen=1), nn.RMSNorm),
        next_bytes,
        _TEXT_RATES,
        _ADAMW_95,
    ),
    "vit": Recipe(partial(Transformer, 32, 3, causal=False, patches=True), digits, (1e-3, 3e-3)),
    "vgg": Recipe(_vgg, digits, (0.01, 0.05), _SGD),
}
_STACKED = partial(Transformer, 32, 2, partial(StackedExperts, chosen=1))
RECIPES = TUNING | HELD_OUT | {"stacked": Recipe(_STACKED, next_bytes, _TEXT_RATES)}


def schedule(step: int, warm_up: int, steps: int) -> float:
    """Return the share of the peak rate: a linear warm-up, then a cosine down to a tenth."""
    return min(1, (step + 1) / warm_up) * (0.55 + 0.45 * math.cos(math.pi * step / steps))
