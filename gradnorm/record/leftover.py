"""Notices a forgotten `zero_grad`, by looking at one gradient just before backward adds to it."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from ..diagnose.order import remove_hook
from ..diagnose.stalls import LEFTOVER_STEPS
from ..tensors import is_capturing

_PERIOD = 32  # steps from one run of looks to the next, in a loop that zeroes in place


class LeftoverProbe:
    """Only a gradient that is kept has a version that keeps rising, so most loops get no hook.

    Attributes:
        norm: what the hook has found, until the step takes it.
    """

    def __init__(self) -> None:
        self._version = -1  # of the last step's gradient
        self.norm: Tensor | None = None
        self._reuses = 0  # steps in a row with the same tensor
        self._has_looked = False
        self._hooked: tuple[Tensor, Any] | None = None

    def after_step(self, parameter: Any, version: int, *, may_look: bool) -> None:
        """Look in the next pass, if the gradient is the last step's and a look is due."""
        earlier, self._version = self._version, version
        if not 0 <= earlier < version:
            if self._reuses:
                self._reuses = 0
                self.stop()
            return
        if not may_look:
            return
        self._reuses += 1
        if (self._reuses - 1) % _PERIOD >= LEFTOVER_STEPS:
            if self._hooked and self._has_looked:
                self.stop()
        elif not self._hooked and type(parameter) is nn.Parameter and parameter.requires_grad:
            self._has_looked = False
            probe = weakref.ref(self)

            def look(_: Tensor) -> None:
                if alive := probe():
                    alive._look()

            self._hooked = parameter, parameter.register_hook(unserializable_hook(look))

    def _look(self) -> None:
        """The smallest of a step counts, since an attack or a GAN zeroes after an earlier pass."""
        if self._hooked and not is_capturing():
            left, self._has_looked = self._hooked[0].grad, True
            if left is not None and left.layout is torch.strided and left.numel():
                norm = torch.linalg.vector_norm(left.detach(), torch.inf)
                self.norm = norm if self.norm is None else norm.minimum(self.norm)
            elif self.norm is not None:
                self.norm = torch.zeros_like(self.norm)

    def stop(self) -> None:
        if hooked := self._hooked:
            self._hooked = None
            remove_hook(*hooked)

    __del__ = stop
