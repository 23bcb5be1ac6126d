"""Follows a model, whose parameters and buffers may be added or replaced between steps."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .. import _C
from .buffers import Buffers
from .forwards import Listener
from .parameters import Parameters, read_again
from .sources import Source


class FollowedModel(Listener):
    """The model as it is now. Telling that nothing has changed costs nanoseconds a parameter.

    Attributes:
        is_watched: whether `end_step` has anything to do.
    """

    def __init__(self, source: Source, parameters: Parameters) -> None:
        self.source, self.parameters, self.buffers = source, parameters, Buffers()
        self._steps, self._is_outdated = 0, False
        # For each module that has been called, which of the modules with buffers are inside it.
        self._inside: WeakKeyDictionary[nn.Module, frozenset[int]] = WeakKeyDictionary()
        self._note_structure()

    def follow(self, *, force: bool = False) -> None:
        """Read the model again, unless it is known to be unchanged."""
        source = self.source
        if (
            force
            or self._is_outdated
            or not _C.has_contents(self._containers, self._contents)
            or (self._group_policies and self._group_policies != source.group_policies())
        ):
            self.parameters = read_again(source, self.parameters)
            self._note_structure()
        if self.parameters.local.unplaced and self.parameters.settings.group is None:
            raise ValueError(
                "FSDP1 shards these parameters, and the Clipper has not seen their module run; "
                "construct it from the FSDP module, or before the first forward pass"
            )

    def _note_structure(self) -> None:
        source, local = self.source, self.parameters.local
        known = len(source.owners.modules)
        source.owners.look_for(local.unplaced if source.module else source.read().values())
        self._is_outdated = len(source.owners.modules) > known
        self._containers: list[Any] = source.containers()
        self._contents = _C.contents_of(self._containers)
        self._group_policies = source.group_policies()
        self._read_buffers()
        self._listen_if_needed()

    def _read_buffers(self) -> None:
        self.buffers.read(self.source.modules())
        self._inside.clear()

    def _listen_if_needed(self) -> None:
        missing = self.source.owners.missing
        self.is_watched = bool(missing or self.buffers.all)
        self.listen(bool(missing or self.buffers.saved))

    def adopt(self, modules: list[nn.Module]) -> bool:
        """Take those of these modules as owners that hold parameters without one."""
        if claimed := [module for module in modules if self.source.owners.claim(module)]:
            self._is_outdated = self.is_watched = True
            self._read_buffers()
        return bool(claimed)

    def before_forward(self, module: nn.Module, *, is_eager: bool) -> bool:
        is_new = module not in self._inside
        is_claimed = is_new and self.adopt([module])
        if is_new:
            self._inside[module] = self.buffers.held_by(module)
        # Evaluation is no part of a step, and what is written after it must still be saved.
        is_training = module.training or torch.is_grad_enabled()
        if not (is_eager and is_training and (self._inside[module] or is_claimed)):
            return False
        if not _C.has_contents(self._containers, self._contents):
            self.buffers.read(self.source.modules())
        self.buffers.before_forward(self._inside[module])
        return True

    def after_forward(self) -> None:
        self.buffers.after_forward()

    def end_step(self, skipped: torch.Tensor) -> None:
        """Restore the buffers if the step was skipped, and get ready for the next forward pass."""
        if self.buffers.all:
            self.buffers.end_step(skipped)
        if self._steps:  # the first step's passes may have run before the Clipper was there
            self.source.owners.give_up_on_used()
        self._steps += 1
        self._listen_if_needed()
