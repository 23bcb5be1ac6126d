"""A Clipper in Lightning: `Trainer(callbacks=[ClipperCallback()])`."""

from __future__ import annotations

import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from ..arguments import Threshold
from ..clipper import Clipper, Report
from ..policies import Policy
from ..tensors import dtensor_type, stepped_parameters
from .adapter import Adapter, check_settings, is_deepspeed_engine, trainers_threshold
from .safeguards import Duty, Gate

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


def _packages() -> list[ModuleType]:
    """Lightning comes under two names, each with classes of its own. Return those in use."""
    imported = [sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning")]
    default = "lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"
    return [package for package in imported if package] or [import_module(default)]


def _is_sharded(parameter: Any) -> bool:
    return type(parameter) is dtensor_type() or getattr(parameter, "_fsdp_flattened", False)


class ClipperCallback(*(package.Callback for package in _packages())):  # type: ignore[misc]
    """Clips with a Clipper for each optimizer, in place of `gradient_clip_val`.

    Args:
        max_norm: a number, a 0-d tensor, a function of the step, or one of `gradnorm.policies`.
            0 means no clipping, as in Lightning.
        settings: any other arguments of `gradnorm.Clipper`.

    Attributes:
        clippers: one for each optimizer, once training runs.
        report: the report of the latest step.
    """

    def __init__(self, max_norm: Threshold | Policy = 1.0, **settings: Any) -> None:
        self._settings = settings | {"max_norm": trainers_threshold(max_norm)}
        check_settings(self._settings)
        self._adapters: list[Adapter] = []
        self.report: Report | None = None
        self._saved: list[Any] = []
        self._ran_backward = False  # in this batch
        self._gates: dict[int, Gate] = {}  # by the optimizer's id, until its first clip in a batch

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_gates": {}}  # optimizers are pickled without their hooks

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
        if is_deepspeed_engine(trainer.model):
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

    def on_train_batch_start(self, trainer: Trainer | None = None, *_: Any) -> None:
        self._ran_backward = False
        self._open_gates()
        if trainer and not is_deepspeed_engine(trainer.model):
            remedy = "Step the optimizer that self.optimizers() returns, and not the one inside it"
            for optimizer in trainer.optimizers:
                duty = Duty("Lightning", "on_before_optimizer_step", remedy)
                self._gates[id(optimizer)] = Gate(optimizer, duty)

    def _open_gates(self) -> None:
        while self._gates:
            self._gates.popitem()[1].open()

    def on_exception(self, *_: Any) -> None:
        self._open_gates()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._open_gates()  # a batch that the module turns down has no end

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if len(self._adapters) == 1:  # with several optimizers, nothing says whose loss it is
            scaler, loss = getattr(trainer.precision_plugin, "scaler", None), loss.detach()
            if scaler is not None:  # Lightning has scaled the loss by now
                loss = loss.float() / scaler.scale(loss.new_ones(()).float())
            self.clippers[0].note(loss, f"batch {trainer.fit_loop.epoch_loop.batch_idx}")

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ran_backward = True

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if is_deepspeed_engine(trainer.model):
            return  # the engine calls the Clipper
        if gate := self._gates.pop(id(optimizer), None):
            gate.open()
        self._add_adapters(trainer, pl_module)  # a callback may have added an optimizer
        at = trainer.optimizers.index(optimizer)
        parameters = list(stepped_parameters([optimizer]))
        is_alone = self._settings.get("group") is self._settings.get("replicas") is None
        if is_alone and all(p.grad is None and not _is_sharded(p) for p in parameters):
            return
        scaler, step = getattr(trainer.precision_plugin, "scaler", None), trainer.global_step
        if scaler is not None and pl_module.automatic_optimization and not self._ran_backward:
            return  # training_step returned None, so Lightning neither steps nor updates the scaler
        self.report = self._adapters[at].before_step(optimizer, scaler=scaler, step=step)
        self._log(trainer, at, step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._open_gates()
        is_engine = is_deepspeed_engine(trainer.model)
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
