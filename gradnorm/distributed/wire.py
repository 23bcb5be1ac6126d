"""How norms and ranks are written into the float64 buffer of the all-reduce.

Its size never depends on the number of ranks.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

_MASK_RANKS = 52  # as many as a float64 has exact bits for
_ONE_RANK = 2.0**36


def by_maximum(p: float) -> bool:
    """Above 2^21 the largest rank's norm is the whole norm, to 1e-5 on a million ranks."""
    return p > 2**21


def _units(p: float, device: torch.device) -> Tensor:
    """A sum of powers can overflow or vanish, so it travels in several units, smallest first."""
    step = min(1800 / p, 900)
    first, last = -1074 + step / 2, 1023
    count = math.ceil((last - first) / step) + 1
    return torch.logspace(first, last, count, base=2, dtype=torch.float64, device=device)


def encode_norms(norms: Tensor, p: float) -> Tensor:
    if by_maximum(p):
        return norms.abs()  # clears a NaN's sign, which puts its bits above inf's
    return (norms[:, None] / _units(p, norms.device)).pow_(p).view(-1)


def decode_norms(joined: Tensor, p: float, count: int) -> Tensor:
    if by_maximum(p):
        return joined
    units = _units(p, joined.device)
    norms = joined.view(count, -1).pow(1 / p).mul_(units)
    first_that_fits = norms[:, :-1].isinf().sum(1, keepdim=True)
    return norms.gather(1, first_that_fits).view(-1)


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
