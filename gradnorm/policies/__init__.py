"""Thresholds that adapt to the run, or differ between parameters.

Give one to a Clipper as its `max_norm`.
"""

from .adagc import AdaGC
from .base import Decision, PerTensor, Policy
from .groups import PerGroup
from .running import ClipMeter, ZClip
from .windowed import AutoClip, SkipSpikes

__all__ = [
    "AdaGC",
    "AutoClip",
    "ClipMeter",
    "Decision",
    "PerGroup",
    "PerTensor",
    "Policy",
    "SkipSpikes",
    "ZClip",
]
