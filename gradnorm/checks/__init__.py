"""Checks of a training loop's invariants, cheap enough to leave on."""

from .asserts import (
    assert_all_have_grads,
    assert_finite,
    assert_lr_synced,
    assert_optimizer_synced,
    assert_synced,
    assert_zeroed,
)
from .failure import CheckFailed
from .sanity import SanityChecks

__all__ = [
    "CheckFailed",
    "SanityChecks",
    "assert_all_have_grads",
    "assert_finite",
    "assert_lr_synced",
    "assert_optimizer_synced",
    "assert_synced",
    "assert_zeroed",
]
