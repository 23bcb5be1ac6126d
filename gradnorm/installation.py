"""Routes torch's clipping functions, and those of the trainers in use, to gradnorm."""

import sys
import warnings
from collections import Counter
from importlib import import_module

import torch.distributed as dist

from . import integrations
from .integrations import patching, torch_utils
from .integrations.silence import TRAINERS

_torch = patching.Integration("torch")


def install() -> Counter[str]:
    """Make torch, and each supported trainer that has been imported, clip with gradnorm.

    It covers the four functions of torch.nn.utils, also where they are already imported, and
    FSDP1's `clip_grad_norm_`. A call that gradnorm cannot do as well stays with torch. A trainer
    whose version does not fit is left as it is, with a warning. Call it again after importing
    another trainer.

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
    _torch.install(torch_utils.plan)
    names = ["fsdp"] if dist.is_available() else []
    names += [name for name, module in TRAINERS.items() if sys.modules.get(module)]
    for name in names:
        try:
            import_module(f"{integrations.__name__}.{name}").install()
        except (ImportError, RuntimeError) as misfit:
            warnings.warn(f"gradnorm leaves {name} as it is: {misfit}", stacklevel=2)
    return patching.all_calls


def uninstall() -> None:
    """Undo every `install()`, those of `gradnorm.integrations` too."""
    for integration in list(patching.installed.values()):
        integration.uninstall()
