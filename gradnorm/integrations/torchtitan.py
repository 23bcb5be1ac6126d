"""For torchtitan's config: `config.optim.gradient_clipper = GradientClipper.Config()`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchtitan.components import optim

from ..functional import clip_grad_norm_
from ..tensors import unwrapped
from .patching import require_hook


class GradientClipper(optim.GradientClipper):
    @dataclass(kw_only=True, slots=True)
    class Config(optim.GradientClipper.Config):
        backend: str | None = None

    def clip_grad_norm_(
        self, parameters: list[nn.Parameter], max_norm: float, *, parallelism_context: Any
    ) -> Tensor:
        stages = parallelism_context.get_optional_mesh("pp")
        norm = clip_grad_norm_(parameters, max_norm, group=stages, backend=self.config.backend)
        return unwrapped([norm])[0]


require_hook(optim.GradientClipper, "clip_grad_norm_", GradientClipper.clip_grad_norm_)
