"""fp32 gradients and weights for a half-precision model."""

from .grads import MasterGrads

__all__ = ["MasterGrads"]
