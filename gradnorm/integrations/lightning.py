"""A Clipper in Lightning: `Trainer(callbacks=[ClipperCallback()])`."""

import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.optim import Optimizer

from ..arguments import Threshold
from ..clipper import Clipper, Report
from ..policies import Policy
from ..tensors import stepped_parameters
from .adapter import Adapter, check_settings, overrides


class ClipperCallback(Callback):
    """Clips with a Clipper for each optimizer, in place of `gradient_clip_val`.

    Args:
        max_norm: a number, a 0-d tensor, a function of the step, or one of `gradnorm.policies`.
        settings: any other arguments of `gradnorm.Clipper`.

    Attributes:
        clippers: one for each optimizer, once training runs.
        report: the report of the latest step.
    """

    def __init__(self, max_norm: Threshold | Policy = 1.0, **settings: Any) -> None:
        self._settings = settings | {"max_norm": max_norm}
        check_settings(self._settings)
        self._adapters: list[Adapter] = []
        self.report: Report | None = None
        self._saved: list[Any] = []
        self._ran_backward = False  # in this batch

    @property
    def clippers(self) -> list[Clipper]:
        return [adapter.clipper for adapter in self._adapters]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.gradient_clip_val:
            raise ValueError("give the threshold to ClipperCallback, and no gradient_clip_val too")

    def _add_adapters(self, trainer: Trainer, pl_module: LightningModule) -> None:
        wrapper = pl_module if trainer.model is None else trainer.model
        self._adapters += [
            Adapter.of(pl_module, optimizer, wrapper=wrapper, settings=self._settings)
            for optimizer in trainer.optimizers[len(self._adapters) :]
        ]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adapters = []
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            from .deepspeed.clipping import clipper_in

            self._adapters = [clipper_in(trainer.model, self._settings).adapter]
        self._add_adapters(trainer, pl_module)
        if self._saved and len(self._saved) != len(self._adapters):
            warnings.warn(
                f"the checkpoint has {len(self._saved)} Clippers, not {len(self._adapters)}, so "
                "all start afresh",
                stacklevel=2,
            )
        elif self._saved:
            for clipper, state in zip(self.clippers, self._saved):
                clipper.load_state_dict(state, strict=False)
        self._saved = []

    def on_train_batch_start(self, *_: Any) -> None:
        self._ran_backward = False

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ran_backward = True

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            return  # the engine calls the Clipper
        self._add_adapters(trainer, pl_module)  # a callback may have added an optimizer
        at = trainer.optimizers.index(optimizer)
        sharded = isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy)
        alone = (
            not sharded and self._settings.get("group") is self._settings.get("replicas") is None
        )
        if alone and all(parameter.grad is None for parameter in stepped_parameters([optimizer])):
            return
        scaler, step = getattr(trainer.precision_plugin, "scaler", None), trainer.global_step
        if scaler is not None and pl_module.automatic_optimization and not self._ran_backward:
            return  # training_step returned None, so Lightning neither steps nor updates the scaler
        others = (each for each in trainer.callbacks if each is not self)  # type: ignore[attr-defined]
        hooks_follow = any(
            overrides(each, Callback, "on_before_optimizer_step") for each in others
        ) or any(
            overrides(pl_module, LightningModule, hook)
            for hook in ("on_before_optimizer_step", "configure_gradient_clipping")
        )
        self.report = self._adapters[at].before_step(
            optimizer, scaler=scaler, step=step, hooks_follow=hooks_follow
        )
        self._log(trainer, at, step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_engine = isinstance(trainer.strategy, DeepSpeedStrategy)
        if is_engine and (report := self._adapters[0].report) is not self.report:
            self.report = report
            engine: Any = trainer.model
            self._log(trainer, 0, engine.global_steps - 1)

    def _log(self, trainer: Trainer, at: int, step: int) -> None:
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if trainer.loggers and every and (step // len(self._adapters) + 1) % every == 0:
            metrics = self._adapters[at].take_metrics(f"grad{at or ''}/")
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step)

    def state_dict(self) -> dict[str, Any]:
        return {"clippers": self._saved or [clipper.state_dict() for clipper in self.clippers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["clippers"]
