"""The Clipper, its report, and how it steps optimizers."""

from .clipper import Clipper
from .report import Report

__all__ = ["Clipper", "Report"]
