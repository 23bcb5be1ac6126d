"""A Clipper in Lightning: `Trainer(callbacks=[ClipperCallback()])`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.optim import Optimizer

from ..arguments import Number
from ..clipper import Clipper, Report
from ..policies import Policy
from ..tensors import stepped_parameters
from .adapter import check_settings, clip_or_drop, clipper_for, metrics_of


class ClipperCallback(Callback):
    """Clips with a Clipper for each optimizer, in place of `gradient_clip_val`.

    Args:
        max_norm: a number, a 0-d tensor or one of `gradnorm.policies`.
        settings: any other arguments of `gradnorm.Clipper`.

    Attributes:
        clippers: one for each optimizer, once training runs.
        report: the report of the latest step.
    """

    def __init__(self, max_norm: Number | Policy = 1.0, **settings: Any) -> None:
        self._settings = settings | {"max_norm": max_norm}
        check_settings(self._settings)
        self.clippers: list[Clipper] = []
        self.report: Report | None = None  # of the latest step
        self._saved: list[Any] = []
        self._sizes: list[int] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.gradient_clip_val:
            raise ValueError("give the threshold to ClipperCallback, and no gradient_clip_val too")
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise ValueError("DeepSpeed clips inside its own engine, where a Clipper cannot reach")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.clippers = [
            clipper_for(pl_module, each, self._settings) for each in trainer.optimizers
        ]
        self._sizes = [len(stepped_parameters([each])) for each in trainer.optimizers]
        if self._saved and len(self._saved) != len(self.clippers):
            raise ValueError(
                f"the checkpoint has {len(self._saved)} Clippers, not {len(self.clippers)}"
            )
        for clipper, state in zip(self.clippers, self._saved):
            clipper.load_state_dict(state)
        self._saved = []

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        parameters, at = stepped_parameters([optimizer]), trainer.optimizers.index(optimizer)
        alone = self._settings.get("group") is self._settings.get("replicas") is None
        if alone and all(parameter.grad is None for parameter in parameters):
            return  # training_step returned None, and Lightning leaves the scaler alone
        if len(parameters) != self._sizes[at]:  # a fine-tuning schedule has added some
            state, self._sizes[at] = self.clippers[at].state_dict(), len(parameters)
            self.clippers[at] = clipper_for(pl_module, optimizer, self._settings)
            if not state["names"]:  # a state for each parameter starts afresh
                self.clippers[at].load_state_dict(state)
        scaler, step = getattr(trainer.precision_plugin, "scaler", None), trainer.global_step
        self.report = clip_or_drop(self.clippers[at], optimizer, scaler=scaler, step=step)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if trainer.loggers and every and (step // len(self.clippers) + 1) % every == 0:
            metrics = metrics_of(self.clippers[at], self.report, f"grad{at or ''}/")
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step)

    def state_dict(self) -> dict[str, Any]:
        return {"clippers": self._saved or [clipper.state_dict() for clipper in self.clippers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["clippers"]
