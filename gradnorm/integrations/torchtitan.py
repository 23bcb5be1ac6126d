"""gradnorm in a torchtitan recipe: `attach(config)` for a Clipper, and configurable components."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor, nn
from torch.optim import AdamW as TorchAdamW
from torchtitan.components import optim
from torchtitan.components.checkpointer.utils import canonical_fqn

from ..arguments import Threshold
from ..clipper import Clipper, Report
from ..functional import clip_grad_norm_
from ..optim import adamw
from ..policies import Policy
from ..tensors import unwrapped
from .adapter import (
    Adapter,
    Held,
    check_settings,
    load_packed_state,
    pack_state,
    trainers_threshold,
)
from .safeguards import Duty, require_attributes, require_hook

__all__ = ["AdamW", "GradientClipper", "attach"]

_KEY = "clipper"  # among the checkpointer's states


class GradientClipper(optim.GradientClipper):
    """torchtitan's own clip on gradnorm's kernels, for `config.optim.gradient_clipper`."""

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


class AdamW(adamw.AdamW, optim.BaseOptimizer, TorchAdamW):
    """gradnorm's AdamW with torchtitan's defaults, for `config.optim.optimizer.optimizers`.

    torchtitan creates the state with a dummy step, which it undoes only for torch's classes. So
    this is one of them too.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(optim.BaseOptimizer.Config):
        lr: float = 8e-4
        betas: tuple[float, float] = (0.9, 0.95)
        eps: float = 1e-8
        weight_decay: float = 0.1

    def __init__(self, config: Config, *, params: Iterable[Any]) -> None:
        super().__init__(params, config.lr, config.betas, config.eps, config.weight_decay)


class Attached:
    """A Clipper that decides a torchtitan trainer's steps, as the trainer's `gradnorm`.

    Attributes:
        clipper: the Clipper, whose `max_norm` can be set between steps.
        report: the report of the latest step, or None before the first.
    """

    def __init__(self, trainer: Any, settings: dict[str, Any]) -> None:
        require_attributes(trainer, "engine", "metrics_processor")
        self._engine = engine = trainer.engine
        require_attributes(engine, "optim", "optim_step", "model_parts", "num_completed_steps")
        require_attributes(engine.optim, "_run_update", "gradient_clipper", "optimizers")
        if engine.optim.config.enable_cuda_graph:
            raise ValueError(
                "the host must see a Clipper's decision to leave out torchtitan's update, so turn "
                "off optim.enable_cuda_graph. Forward and backward can stay in their graphs"
            )
        named = [
            (canonical_fqn(name), parameter)
            for part in engine.model_parts
            for name, parameter in part.named_parameters()
            if parameter.requires_grad
        ]
        stages = engine.parallelism_context.get_optional_mesh("pp")
        self.clipper = Clipper(Held(engine.model_parts, named), group=stages, **settings)
        self._adapter = Adapter(self.clipper)
        self._updating = Duty("torchtitan", "Optim._run_update", "Keep its own Optim.step")

        self._own_step, engine.optim_step = engine.optim_step, self._step
        self._own_update, engine.optim._run_update = engine.optim._run_update, self._update
        engine.optim.gradient_clipper = self
        metrics = trainer.metrics_processor
        self._own_log, metrics.log = metrics.log, self._log
        if hasattr(engine, "checkpointer"):
            engine.checkpointer.states[_KEY] = self

    @property
    def report(self) -> Report | None:
        return self._adapter.report

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        norm = self._own_step(*args, **kwargs)
        self._updating.require_and_renew()
        return norm

    def _update(self, loss: Tensor) -> Tensor:
        """torchtitan's update would stop the run at a NaN, so a skipped step leaves it out."""
        report = self._adapter.before_step(
            list(self._engine.optim.optimizers),
            scaler=None,
            step=self._engine.num_completed_steps + 1,
        )
        self._updating.is_done = True
        if not report.skipped:
            return self._own_update(loss)
        # Without gradients this changes no weight. Its hooks reset the experts' token counts.
        self._engine.optim.optimizers.step()
        return report.total_norm

    def clip_grad_norm_(self, *_: Any, **__: Any) -> Tensor:
        """Stand in for the gradient clipper, which the update calls after the Clipper has run."""
        self._updating.require()
        assert self.report is not None
        return self.report.total_norm

    def _log(self, *args: Any, extra_metrics: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        metrics = (extra_metrics or {}) | self._adapter.take_metrics()
        return self._own_log(*args, extra_metrics=metrics, **kwargs)

    def state_dict(self) -> dict[str, str]:
        # One text, since a distributed checkpoint could not load another policy's keys or shapes.
        return {"state": pack_state(self.clipper)}

    def load_state_dict(self, state_dict: dict[str, str]) -> None:
        load_packed_state(self.clipper, state_dict["state"])


def attach(config: Any, max_norm: Threshold | Policy | None = None, **settings: Any) -> Any:
    """Give the trainer that a recipe describes a Clipper.

    Args:
        config: the `Trainer.Config` that the recipe would return.
        max_norm: a number, a 0-d tensor, a function of the step, or a policy. It replaces
            `config.optim.max_norm`, which is also its default.
        settings: other arguments of `gradnorm.Clipper`, but not `group`.

    Returns:
        The config for the recipe to return instead. Its trainer has a `gradnorm` attribute with the
        `clipper` and the latest step's `report`.
    """
    if not hasattr(config, "optim") or not hasattr(config, "metrics"):
        raise TypeError(f"expected the config of torchtitan's Trainer, not {type(config).__name__}")
    if hasattr(config._owner, "gradnorm"):
        raise ValueError("this config already has a Clipper")
    if settings.pop("group", None) is not None:
        raise ValueError("leave out group: torchtitan's layout is read from the trainer")
    check_settings(
        settings | {"max_norm": 1.0 if max_norm is None else trainers_threshold(max_norm)}
    )

    # torchtitan builds a component from the class around its config.
    class Trainer(config._owner):
        gradnorm: Attached | None = None

        @dataclass(kw_only=True, slots=True)
        class Config(type(config)):  # type: ignore[misc]
            pass

        def __init__(self, config: Config) -> None:
            super().__init__(config)
            threshold = config.optim.max_norm if max_norm is None else max_norm
            self.gradnorm = Attached(self, settings | {"max_norm": trainers_threshold(threshold)})

    return Trainer.Config(**{f.name: getattr(config, f.name) for f in fields(config) if f.init})
