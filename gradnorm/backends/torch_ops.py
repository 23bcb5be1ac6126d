"""The same operations in plain torch, one tensor at a time: for whatever no kernel takes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..tensors import is_wrapper, plain
from ..torch_private import negated_view_of, uncoalesced_values_of
from .base import Action, Write

# The constants of the fingerprint in csrc/arithmetic.h. _STEP is the same bits, as an int64.
_STEP, _MIX = 0x9E3779B97F4A7C15 - 2**64, (0x85EBCA6A, 0xC2B2AE36, 0x9E3779B2, 0xA7D4EB2E)


def _piece_size(tensor: Tensor) -> int:
    return 1 << 15 if tensor.is_cpu else 1 << 22


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views that are small enough for their float64 copies not to matter."""
    size = _piece_size(tensor)
    if tensor.numel() <= size or tensor.is_meta or is_wrapper(tensor):
        yield tensor
        return
    dim = max(range(tensor.ndim), key=lambda d: (tensor.shape[d] > 1, tensor.stride(d)))
    for piece in tensor.split(max(1, size * tensor.shape[dim] // tensor.numel()), dim):
        yield from _pieces(piece)


def combine(values: Tensor, p: float) -> Tensor:
    """The norm of float64 values, scaled so that no power overflows or vanishes."""
    if p <= 0 or p == math.inf:
        return torch.linalg.vector_norm(values, p)
    peak = torch.linalg.vector_norm(values, math.inf)
    unit = torch.where((peak > 0) & (peak < math.inf), peak, 1.0)
    return torch.linalg.vector_norm(values / unit, p) * unit


def _piece_norm(piece: Tensor, p: float) -> Tensor:
    if piece.is_complex():
        return combine(piece.to(torch.complex128).abs(), p)
    if p in (1, 2) and piece.dtype is not torch.float64:  # these powers always fit in float64
        return torch.linalg.vector_norm(piece, p, dtype=torch.float64)
    return combine(piece.double(), p)


def norm(tensor: Tensor, p: float) -> Tensor:
    """The float64 norm of one tensor."""
    if tensor.layout is not torch.strided:
        if p < 0:
            tensor = tensor.to_dense()
        else:  # repeated indices add up before they are measured
            tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.numel() == 0:
        return torch.zeros((), dtype=torch.float64, device=tensor.device)
    norms = [plain(_piece_norm(piece, p)) for piece in _pieces(tensor)]
    return norms[0] if len(norms) == 1 else combine(torch.stack(norms), p or 1)


def coefficient(norm: Tensor, limit: Tensor | float) -> Tensor:
    """min(limit / (norm + 1e-6), 1), as Write::operand in csrc/arithmetic.h has it."""
    if not isinstance(limit, Tensor):
        limit = torch.full_like(norm, limit)
    ratio = torch.where(limit == math.inf, 1.0, (limit / (norm + 1e-6)).clamp(max=1))
    return torch.where(limit >= 0, ratio, math.nan)


def operand(write: Write, device: torch.device) -> Tensor:
    """The float64 factor, factors or bound of a write."""
    action, value, limit = write.to(device)
    number = limit if action is Action.CLAMP else value
    if not isinstance(number, Tensor):
        number = torch.full((), number, dtype=torch.float64, device=device)
    if action is Action.CLAMP:
        return torch.where(number >= 0, number.double(), math.nan)
    return coefficient(number.double(), limit) if action is Action.CLIP else number.double()


def elements(tensor: Tensor) -> Tensor:
    """The strided tensor to write to: a sparse tensor's values, and one of each stride-0 copy."""
    if tensor.layout is not torch.strided:
        tensor = uncoalesced_values_of(tensor) if tensor.is_sparse else tensor.values()
    if is_wrapper(tensor):
        return tensor
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    if tensor.is_neg():  # a factor or a bound treats both signs alike, and copy_ can lose the sign
        tensor = negated_view_of(tensor)
    if tensor.is_complex():  # a real factor treats both parts, and a conjugate, alike
        return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor


def rewrite(tensor: Tensor, action: Action, operand: Tensor) -> None:
    """Scale or clamp the result of `elements` in place, rounding as the kernels do."""
    real = torch.promote_types(tensor.dtype, torch.float32)
    if action is Action.CLAMP:
        bound = operand.to(real).to(tensor.dtype)
        tensor.clamp_(-bound, bound)
        return
    tiny = (operand < 2.0**-100) & (real is torch.float32)
    first = torch.ones_like(operand).masked_fill(tiny, 2.0**-100)
    first, second = first.to(real), (operand / first).to(real)
    for piece in _pieces(tensor):
        scaled = piece.to(real) * first * second
        # The host cannot skip a device's factor of 1, and a product would change a NaN's bits.
        piece.copy_(
            scaled if tensor.is_cpu else torch.where(operand == 1, piece, scaled.to(piece.dtype))
        )


def fingerprint(tensor: Tensor) -> Tensor:
    """The fingerprint of a contiguous tensor, as csrc/arithmetic.h defines it."""
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    size = 8 * _piece_size(data)
    for start in range(0, len(data), size):
        piece = data[start : start + size]
        words = total.new_zeros(-(-len(piece) // 8))
        words.view(torch.uint8)[: len(piece)] = piece
        positions = torch.arange(start // 8 + 1, start // 8 + 1 + len(words), device=words.device)
        words += positions * _STEP
        for multiplier in _MIX:
            words ^= (words & 0xFFFFFFFF) * multiplier
            words = words << 32 | words >> 32 & 0xFFFFFFFF
        total += words.sum()
    return total
