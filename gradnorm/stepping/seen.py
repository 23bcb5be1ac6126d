"""Recognises gradients from an earlier call, without keeping them alive."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.torch_ops import elements
from ..tensors import unwrapped
from ..torch_private import version_of


def _storage_of(gradient: Tensor) -> Any:
    """Return the memory of a gradient, or the gradient itself in a layout that shows none."""
    if type(gradient) is not Tensor:
        (gradient,) = unwrapped([gradient])
    if gradient.layout is torch.strided:
        return gradient.untyped_storage()
    return elements(gradient).untyped_storage() if gradient.is_sparse else gradient


class SeenGradients:
    """Refers weakly to the gradients' storages.

    A weak reference to a tensor would make `module.to()` raise where it swaps tensors, as it does
    with DTensors.
    """

    def __init__(self, gradients: Sequence[Any]) -> None:
        self._seen = [
            (slot, weakref.ref(_storage_of(each)), version_of(each))
            for slot, each in enumerate(gradients)
            if each is not None and not each.is_inference()
        ]

    def unchanged_among(self, gradients: Sequence[Any]) -> list[Tensor]:
        """Return those that are in the same memory, which nothing has written to since."""
        return [
            now
            for slot, storage, version in self._seen
            if (now := gradients[slot]) is not None and _storage_of(now) is storage()
            if version_of(now) == version
        ]
