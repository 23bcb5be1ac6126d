"""An optimizer that clips as it steps, in one pass over memory."""

from .adamw import AdamW

__all__ = ["AdamW"]
