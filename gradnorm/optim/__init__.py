"""An optimizer that clips as it steps, so that no gradient is written."""

from .adamw import AdamW

__all__ = ["AdamW"]
