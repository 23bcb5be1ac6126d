"""A training loop in float64 and plain arithmetic, for the state machines to be compared with."""

import math
from dataclasses import dataclass, field

import torch

LR, MOMENTUM, BETAS, EPS, DECAY = 0.25, 0.5, (0.5, 0.75), 0.125, 0.0625
GROUP_PREFIX, GROUP_LIMIT = "b", 0.25


@dataclass
class Entry:
    weight: torch.Tensor
    trainable: bool = True
    stepped: bool = True  # whether the optimizer holds it
    gradient: torch.Tensor | None = None  # without any loss scale
    steps: int = 0
    first: torch.Tensor | float = 0.0
    second: torch.Tensor | float = 0.0

    def accumulate(self, gradient):
        self.gradient = gradient if self.gradient is None else self.gradient + gradient

    def sgd(self):
        self.first = MOMENTUM * self.first + self.gradient
        self.weight = self.weight - LR * self.first

    def adamw(self):
        self.steps += 1
        self.first = BETAS[0] * self.first + (1 - BETAS[0]) * self.gradient
        self.second = BETAS[1] * self.second + (1 - BETAS[1]) * self.gradient**2
        first, second = (m / (1 - b**self.steps) for m, b in zip((self.first, self.second), BETAS))
        self.weight = self.weight * (1 - LR * DECAY) - LR * first / (second.sqrt() + EPS)


def norm_of(entries):
    return math.sqrt(sum(entry.gradient.square().sum().item() for entry in entries))


@dataclass
class Reference:
    update: str  # "sgd" or "adamw"
    policy: str  # "fixed", "ClipMeter" or "PerGroup"
    entries: dict[str, Entry] = field(default_factory=dict)
    meter: float = 0.0
    skips: int = 0

    def with_gradients(self):
        return {name: e for name, e in self.entries.items() if e.gradient is not None}

    def step(self):
        """Returns the norm. The step is skipped unless that is finite."""
        held = self.with_gradients()
        norm = norm_of(held.values())
        if not math.isfinite(norm):
            self.skips += 1
            return norm
        groups = [(1.0, held.values())]
        if self.policy == "ClipMeter":
            if norm:
                self.meter = self.meter or norm
                self.meter = 0.9 * self.meter + 0.1 * min(norm, 1.5 * self.meter)
            groups = [(1.5 * self.meter or math.inf, held.values())]
        elif self.policy == "PerGroup":
            groups = [
                (limit, [e for name, e in held.items() if name.startswith(GROUP_PREFIX) == inside])
                for limit, inside in ((GROUP_LIMIT, True), (1.0, False))
            ]
        for limit, entries in groups:
            coefficient = min(1, limit / (norm_of(entries) + 1e-6))
            for entry in entries:
                entry.gradient = entry.gradient * coefficient
                if entry.stepped:
                    getattr(entry, self.update)()
        return norm
