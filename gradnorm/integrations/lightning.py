"""A Clipper in Lightning: `Trainer(callbacks=[ClipperCallback()])`."""

from __future__ import annotations

import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from ..arguments import Threshold
from ..clipper import Clipper, Report
from ..clipper.clipper import has_other_ranks
from ..policies import Policy
from ..tensors import stepped_parameters
from .adapter import Adapter, check_settings, is_deepspeed_engine, trainers_threshold
from .safeguards import Duty, Gate, require_attributes

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


def _packages() -> list[ModuleType]:
    """Lightning comes under two names, each with classes of its own. Return those in use."""
    imported = [sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning")]
    default = "lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"
    return [package for package in imported if package] or [import_module(default)]


def _callbacks_of(trainer: Any) -> list[Any]:
    return trainer.callbacks


def _step_of(trainer: Trainer) -> int:
    """Return the step that Lightning logs under. Its `global_step` counts each optimizer's."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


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
        self._searching: dict[Optimizer, Adapter] = {}
        self._gates: dict[int, Gate] = {}  # by the optimizer's id, until its first clip in a batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_gates": {}, "_searching": {}}  # these belong to a running Trainer

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_gates": {}, "_searching": {}}

    @property
    def clippers(self) -> list[Clipper]:
        return [adapter.clipper for adapter in self._adapters]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.gradient_clip_val:
            raise ValueError("give the threshold to ClipperCallback, and no gradient_clip_val too")
        if sum(isinstance(each, ClipperCallback) for each in _callbacks_of(trainer)) > 1:
            raise ValueError("this Trainer has two ClipperCallbacks")
        if stage == "fit":
            # Lightning clips at the end of this method, after all hooks have seen the gradients.
            require_attributes(plugin := trainer.precision_plugin, "_after_closure")
            vars(plugin)["_after_closure"] = self._after_closure

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            vars(trainer.precision_plugin).pop("_after_closure", None)

    def _new_adapter(self, trainer: Trainer, optimizer: Optimizer, **changes: Any) -> Adapter:
        module = trainer.lightning_module
        wrapper = module if trainer.model is None else trainer.model
        return Adapter.of(module, optimizer, wrapper=wrapper, settings=self._settings | changes)

    def _add_adapters(self, trainer: Trainer) -> None:
        folder, optimizers = self._settings.get("history_dir"), trainer.optimizers
        for at in range(len(self._adapters), len(optimizers)):
            own = Path(folder, f"optimizer-{at}") if folder and len(optimizers) > 1 else folder
            self._adapters.append(self._new_adapter(trainer, optimizers[at], history_dir=own))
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

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adapters = []
        if is_deepspeed_engine(trainer.model):
            from .deepspeed.clipping import clipper_in

            self._adapters = [clipper_in(trainer.model, self._settings).adapter]
        self._add_adapters(trainer)

    def on_train_batch_start(self, trainer: Trainer | None = None, *_: Any) -> None:
        self._open_gates()
        if trainer and not is_deepspeed_engine(trainer.model):
            remedy = "Step the optimizer that self.optimizers() returns, and not the one inside it"
            for optimizer in trainer.optimizers:
                duty = Duty("Lightning", "its clipping hook", remedy)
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
            if pl_module.automatic_optimization:  # and divided it by this
                loss = loss * trainer.accumulate_grad_batches
            self.clippers[0].note(loss, f"batch {trainer.fit_loop.epoch_loop.batch_idx}")

    def _after_closure(self, pl_module: LightningModule, optimizer: Optimizer) -> None:
        trainer = pl_module.trainer
        plugin: Any = trainer.precision_plugin
        type(plugin)._after_closure(plugin, pl_module, optimizer)
        if is_deepspeed_engine(trainer.model):
            return  # the engine calls the Clipper
        if gate := self._gates.pop(id(optimizer), None):
            gate.open()
        at, step = trainer.optimizers.index(optimizer), _step_of(trainer)
        # The searches for a learning rate and a batch size take the callbacks away. Their steps are
        # clipped too, but are no part of the run.
        if is_search := self not in _callbacks_of(trainer):
            if optimizer not in self._searching:
                self._searching = {
                    optimizer: self._new_adapter(trainer, optimizer, history_dir=None)
                }
            adapter = self._searching[optimizer]
        else:
            self._add_adapters(trainer)  # a callback may have added an optimizer
            adapter, self._searching = self._adapters[at], {}
        scaler = getattr(plugin, "scaler", None)
        if all(p.grad is None for p in stepped_parameters([optimizer])):
            # After a training_step that returns None, Lightning does not update the scaler.
            is_idle = scaler is not None and pl_module.automatic_optimization
            if is_idle or not has_other_ranks(adapter.clipper):
                return
        report = adapter.before_step(optimizer, scaler=scaler, step=step)
        if not is_search:
            self.report = report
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
        if trainer.loggers and every and (step + 1) % every == 0:
            metrics = self._adapters[at].take_metrics(f"grad{at or ''}/")
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step)

    def state_dict(self) -> dict[str, Any]:
        return {"clippers": self._saved or [clipper.state_dict() for clipper in self.clippers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["clippers"]
