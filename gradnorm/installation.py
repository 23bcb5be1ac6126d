"""Routes torch's clipping functions, and those of the trainers in use, to gradnorm."""

import os
import sys
import warnings
from collections import Counter
from functools import partial
from importlib import import_module
from pathlib import Path

from . import arguments, integrations
from .guard import hooks
from .guard.summary import Summary
from .guard.turn import Settings
from .integrations import patching, torch_utils
from .integrations.imports import ImportWatcher
from .integrations.silence import TRAINERS
from .startup import environment
from .startup import sitecustomize as startup

_torch = patching.Integration("torch")
_imports = ImportWatcher()
_environment: dict[str, str | None] = {}  # as it was before the guard


def _install_into(name: str) -> None:
    try:
        import_module(f"{integrations.__name__}.{name}").install()
    except (ImportError, RuntimeError) as misfit:
        warnings.warn(f"gradnorm leaves {name} as it is: {misfit}", stacklevel=3)


def install(
    *, guard: bool = False, history_dir: str | os.PathLike[str] | None = None, adamw: bool = False
) -> Counter[str]:
    """Make torch, and each supported trainer, clip with gradnorm.

    It covers the four functions of torch.nn.utils, and the clipping of FSDP1, DeepSpeed, Megatron
    Core, nanotron and apex, whether they are imported before this call or after it. A call that
    gradnorm cannot do as well stays with torch. A trainer whose version does not fit is left as it
    is, with a warning.

    `guard` and `adamw` do what `gradnorm run` does with those flags, in this process and in those
    that it starts from now on. Once on, they stay on until `uninstall()`.

    Args:
        guard: whether every optimizer skips steps with NaN or inf, and the run is recorded.
        history_dir: the folder for the guard's record. None is "gradnorm-runs".
        adamw: whether `torch.optim.AdamW` runs on gradnorm's kernel.

    Returns:
        A live count of each function's eager calls, which shows that a trainer reaches them.
        A trainer's own functions have its name in front, as in "fsdp.clip_grad_norm_".

    Example:
        >>> calls = gradnorm.install()
        >>> torch.nn.utils.get_total_norm(torch.tensor([3.0, 4.0]))
        tensor(5.)
        >>> calls["get_total_norm"]
        1
        >>> gradnorm.uninstall()
    """
    guard, adamw = arguments.flag(guard, "guard"), arguments.flag(adamw, "adamw")
    if not isinstance(history_dir, str | os.PathLike | None):
        raise TypeError(f"history_dir must be a folder's path, not {history_dir!r}")
    if history_dir is not None and not guard:
        raise ValueError("history_dir needs guard=True")
    folder = history_dir or os.environ.get("GRADNORM_DIR") or environment.DEFAULT_FOLDER
    if guard and (reason := environment.why_not_folder(folder)):
        raise ValueError(f"cannot record the run: {reason}")
    _install_clipping()
    if guard or adamw:
        if not _environment:
            _environment.update({name: os.environ.get(name) for name in environment.NAMES})
        chosen = {name for name, is_on in (("guard", guard), ("adamw", adamw)) if is_on}
        environment.reach_new_processes(startup.options() | chosen, folder if guard else None)
        if "GRADNORM_SUMMARY" not in os.environ:
            environment.collect_summaries()
            startup.print_summaries_at_exit()
        hooks.switch_on(folder=Path(os.environ["GRADNORM_DIR"]) if guard else None, adamw=adamw)
    return patching.all_calls


def install_if_run() -> None:
    """Install what `gradnorm run` has asked for, if this process is under it."""
    if waiting := sys.modules.get(startup.NAME):
        waiting.remove_triggers()
        if unknown := (asked := startup.options()) - {"clip", "guard", "adamw"}:
            raise ValueError(f"GRADNORM_RUN takes clip, guard and adamw, not {min(unknown)!r}")
        install(guard="guard" in asked, adamw="adamw" in asked)
        Settings.summary.begin()


def _install_clipping() -> None:
    _torch.install(torch_utils.plan)
    for name, trainer in TRAINERS.items():
        if sys.modules.get(trainer.package):
            _install_into(name)
        else:
            ours = f"{integrations.__name__}.{name}"
            _imports.call_after(trainer.clipping, partial(_install_into, name), needs=ours)


def uninstall() -> None:
    """Undo every `install()`, those of `gradnorm.integrations` too."""
    _imports.stop()
    hooks.switch_off()
    if _environment and not _environment["GRADNORM_SUMMARY"] and startup.is_outermost():
        Settings.summary.end()
        startup.print_summaries()
        Settings.summary = Summary()
    while _environment:
        name, value = _environment.popitem()
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    for integration in list(patching.installed.values()):
        integration.uninstall()
