"""fp32 gradients and weights for a half-precision model."""

from .grads import MasterGrads, masters_of

__all__ = ["MasterGrads", "masters_of"]
