"""Puts the guard into torch's optimizers and loss scaler, and into DeepSpeed's engine."""

import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from .. import torch_private
from ..clipper.clipper import parts_of
from ..stages import reads
from ..stepping.wrappers import unwrap
from ..torch_private import loss_scale_of, optimizer_states_of, without_dynamo
from .guard import Guard
from .summary import Tally
from .turn import Settings, guarded, thread

_undo: list[Callable[[], None]] = []


def _replace(owner: Any, name: str, wrap: Callable[..., Any]) -> None:
    """Make `wrap(original, ...)` a method in the place of the original."""
    original = vars(owner)[name]
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrap(original, *args, **kwargs)))
    _undo.append(partial(setattr, owner, name, original))


def _subclasses(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _guard_class(kind: Any) -> None:
    """Change the function that torch's wrapper calls, since schedulers keep that wrapper."""
    step, cells = torch_private.cells_of_own_step(kind)
    if cells and cells[0].cell_contents is step:
        ours = guarded(step)
        for cell in cells:
            cell.cell_contents = ours
            _undo.append(partial(setattr, cell, "cell_contents", step))


def _on_new_optimizer(original: Callable[[Any], None], optimizer: Optimizer) -> None:
    original(optimizer)
    _guard_class(type(optimizer))
    if Settings.guard:
        Settings.guard.scout.expect(optimizer)


def _on_new_group(
    original: Callable[..., None], optimizer: Optimizer, *args: Any, **kw: Any
) -> None:
    original(optimizer, *args, **kw)
    if Settings.guard:
        Settings.guard.scout.expect(optimizer)


def _step_with_scaler(
    original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    if not scaler.is_enabled() or thread.is_stepping:
        return original(scaler, optimizer, *args, **kwargs)
    thread.scaler = scaler
    try:
        result = original(scaler, optimizer, *args, **kwargs)
        if thread.scaler:
            _record_overflow(scaler, optimizer)
        return result
    finally:
        thread.scaler = None


@without_dynamo
def _record_overflow(scaler: GradScaler, optimizer: Any) -> None:
    """The scaler has left the step out. Other ranks, and the history, still have to hear of it."""
    flags = optimizer_states_of(scaler)[id(optimizer)]["found_inf_per_device"].values()
    own = (x for x in unwrap(optimizer).layers if hasattr(type(x).step, "hooked"))
    if Settings.guard and any(flags) and (inner := next(own, None)) is not None:
        scale = loss_scale_of(scaler)
        Settings.guard.decide(inner, whole_scale=scale, overflow=torch.ones_like(scale))


def _step_in_engine(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """ZeRO steps flat copies of the gradients, so the adapter decides in the optimizer's place."""
    guard, own = Settings.guard, vars(engine)
    if guard and "_gradnorm_tally" not in own:
        own["_gradnorm_tally"] = None if "_gradnorm" in own else _attach(guard, engine)
        if own["_gradnorm_tally"]:
            return engine._take_model_step(*args, **kwargs)  # which may now be the adapter's
    was_stepping, thread.is_stepping = thread.is_stepping, True
    try:
        return original(engine, *args, **kwargs)
    finally:
        thread.is_stepping = was_stepping
        if tally := own.get("_gradnorm_tally"):
            tally.after_step()


def _attach(guard: Guard, engine: Any) -> Tally | None:
    from ..integrations.deepspeed.clipping import clipper_in

    settings = {"max_norm": engine.gradient_clipping() or "inf", "history_dir": guard.folder}
    try:
        clipper = clipper_in(engine, settings).clipper
    except (ValueError, RuntimeError) as refusal:
        guard.summary.say(f"The guard leaves alone this DeepSpeed engine: {refusal}.")
        return None
    for buffers in guard.scout.buffers.values():
        parts_of(clipper)[0].model.buffers.start_from(buffers)
    guard.scout.waiting.clear()
    guard.scout.stop()
    return Tally(clipper, guard.summary, is_guarding=True)


def _reach_deepspeed() -> None:
    kind = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    if kind and not hasattr(kind._take_model_step, "__wrapped__"):
        _replace(kind, "_take_model_step", _step_in_engine)


def switch_on(*, folder: Path | None, adamw: bool) -> None:
    """Guard with a log in `folder` unless that is None. What is already on stays on."""
    if not _undo:
        _replace(Optimizer, torch_private.ON_NEW_OPTIMIZER, _on_new_optimizer)
        _replace(Optimizer, "add_param_group", _on_new_group)
        _replace(GradScaler, "step", _step_with_scaler)
        for kind in _subclasses(Optimizer):
            _guard_class(kind)
    Settings.adamw |= adamw
    if folder is not None and Settings.guard:
        Settings.guard.folder = folder
    elif folder is not None:
        Settings.guard = Guard(folder, Settings.summary, _reach_deepspeed)
        Settings.summary.is_guarding = reads.are_kept = True


def switch_off() -> None:
    while _undo:
        _undo.pop()()
    if Settings.guard:
        Settings.guard.scout.stop()
        Settings.guard.debts.close()
    Settings.guard, Settings.adamw, reads.are_kept = None, False, False
    reads.end_watch()
    reads.known.clear()
    reads.unused.clear()
