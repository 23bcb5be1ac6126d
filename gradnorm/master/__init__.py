"""fp32 gradients and weights for a half-precision model."""

from .grads import MasterGrads, data_parallel_group, masters_of

__all__ = ["MasterGrads", "data_parallel_group", "masters_of"]
