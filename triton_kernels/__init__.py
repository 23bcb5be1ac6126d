"""The Triton kernels, installed as gradnorm.triton_kernels. They mirror csrc/cuda."""

from .apply import apply_kernel
from .decide import decide_kernel
from .fingerprint import fingerprint_kernel
from .follow import follow_kernel
from .join import JOIN_OPTIONS, pack_kernel, unpack_kernel
from .measure import finish_kernel, measure_kernel, order_of
from .restore import restore_kernel
from .rules import rules_kernel
from .statistics import statistics_kernel
from .table import OPTIONS
from .update import ADVANCED_ROWS, ADVANCED_WORDS, advance_kernel, update_kernel

__all__ = [
    "ADVANCED_ROWS",
    "ADVANCED_WORDS",
    "JOIN_OPTIONS",
    "OPTIONS",
    "advance_kernel",
    "apply_kernel",
    "decide_kernel",
    "fingerprint_kernel",
    "finish_kernel",
    "follow_kernel",
    "measure_kernel",
    "order_of",
    "pack_kernel",
    "restore_kernel",
    "rules_kernel",
    "statistics_kernel",
    "unpack_kernel",
    "update_kernel",
]
