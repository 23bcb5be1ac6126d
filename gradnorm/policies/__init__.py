"""Thresholds that adapt to the run. Give one to a Clipper as its `max_norm`."""

from .adagc import AdaGC
from .base import Decision, Policy
from .running import ClipMeter, ZClip
from .windowed import AutoClip, SkipSpikes

__all__ = ["AdaGC", "AutoClip", "ClipMeter", "Decision", "Policy", "SkipSpikes", "ZClip"]
