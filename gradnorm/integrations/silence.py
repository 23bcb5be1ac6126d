"""Warns once if optimizers step after an `install()` and no gradient ever reaches gradnorm."""

import sys
import warnings
from collections import Counter
from collections.abc import Collection
from typing import Any

from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..backends import kernels_for

# The trainers that clip with code of their own, and the module that shows each to be in use.
TRAINERS = {
    "deepspeed": "deepspeed",
    "megatron": "megatron.core",
    "nanotron": "nanotron",
    "apex": "apex",
}
_PATIENCE = 5  # steps of one optimizer
_watches: list["_Watch"] = []


class _Watch:
    def __init__(self, installed: Collection[str]) -> None:
        self._installed = installed
        self._steps: Counter[int] = Counter()
        self._is_over = False
        # Whatever reads gradients asks for kernels: a Clipper too, and a compiled call.
        self._requests = kernels_for.cache_info()
        self.hook = register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling() or self._is_over:
            return
        self._steps[id(optimizer)] += 1
        if self._steps[id(optimizer)] == _PATIENCE:
            self._is_over = True
            if kernels_for.cache_info() == self._requests:
                warnings.warn(
                    f"gradnorm is installed, but after {_PATIENCE} optimizer steps nothing has "
                    f"reached it. {self._likely_cause()}",
                    stacklevel=3,
                )

    def _likely_cause(self) -> str:
        for name, module in TRAINERS.items():
            if module in sys.modules and name not in self._installed:
                return (
                    f"{name} clips with code of its own, which was not replaced. Call "
                    f"gradnorm.install() after importing {module}, and see if its version fits"
                )
        if "torch" not in self._installed:
            return "Clipping may be off, or use torch's functions, which gradnorm.install() routes"
        return (
            "Clipping may be off in the trainer's settings, or be done by code that does not "
            "call torch.nn.utils, or on a device that gradnorm has no kernels for"
        )


def start_watching(installed: Collection[str]) -> None:
    """`installed` is the live collection of the integrations' names."""
    if not _watches:
        _watches.append(_Watch(installed))


def stop_watching() -> None:
    while _watches:
        _watches.pop().hook.remove()
