"""The Triton kernels, installed as gradnorm.triton_kernels. They mirror csrc/cuda."""

from .apply import apply_kernel
from .fingerprint import fingerprint_kernel
from .measure import finish_kernel, measure_kernel, order_of
from .statistics import statistics_kernel
from .table import OPTIONS
from .update import ADVANCED_ROWS, ADVANCED_WORDS, advance_kernel, update_kernel

__all__ = [
    "ADVANCED_ROWS",
    "ADVANCED_WORDS",
    "OPTIONS",
    "advance_kernel",
    "apply_kernel",
    "fingerprint_kernel",
    "finish_kernel",
    "measure_kernel",
    "order_of",
    "statistics_kernel",
    "update_kernel",
]
