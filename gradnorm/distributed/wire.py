"""The shape of the all-reduce's float64 buffer, which csrc/join.h fills, and the codes of ranks.

Its size never depends on the number of ranks.
"""

import math
from functools import cache

import torch.distributed as dist
from torch import Tensor

from .._C import HEADER_SIZE
from ..backends.structs import Wire

_MASK_RANKS = 52  # as many as a float64 has exact bits for
_ONE_RANK = 2.0**36
# The drop-ins send this much whatever their norm_type, so that ranks that differ in it still meet.
# It holds any order up to about 100.
COMMON_SIZE = HEADER_SIZE + 132
_MOST_UNITS_A_NAME = 4  # which holds any order up to 3


@cache
def wire_for(p: float, *, names: int = 0, per_name: bool = False) -> Wire:
    """A higher order than fits travels as a maximum, and stages/join.py then adds the rest."""
    step = min(1800 / p, 900.0)  # so that a sum which overflows in one unit is normal in the next
    step = step // 2 * 2 or step  # even exponents scale without rounding
    first = -1074 + (step // 4 * 2 or step / 2)
    units = math.ceil((1023 - first) / step) + 1 if step > 1 else math.inf
    if units > (_MOST_UNITS_A_NAME if per_name else COMMON_SIZE - HEADER_SIZE):
        units, first, step = 1, 0.0, 0.0
    return Wire(p, int(units), first, exponent_step=step, names=names, per_name=per_name)


def size_of(wire: Wire) -> int:
    return HEADER_SIZE + wire.units + wire.names * (2 + wire.units if wire.per_name else 1)


def fault_codes(buffer: Tensor, wire: Wire) -> Tensor:
    """By name, the code of the ranks whose gradient held NaN or inf, or 0."""
    return buffer[HEADER_SIZE + wire.units :][: wire.names]


def rank_code() -> float:
    """This rank as a number that survives a sum: a bit, or _ONE_RANK + rank above 52 ranks."""
    rank = dist.get_rank()
    return 2.0**rank if dist.get_world_size() <= _MASK_RANKS else _ONE_RANK + rank


def ranks_in(code: float, world: int) -> list[int]:
    """The ranks that a joined code names. Among very many, it names one only if it is alone."""
    if world <= _MASK_RANKS:
        return [rank for rank in range(world) if int(code) >> rank & 1]
    return [int(code - _ONE_RANK)] if _ONE_RANK <= code < 2 * _ONE_RANK else []


def describe_ranks(ranks: list[int]) -> str:
    if not ranks:
        return "several ranks"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
