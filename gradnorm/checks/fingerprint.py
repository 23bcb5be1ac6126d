"""A 64-bit fingerprint of each tensor's bytes in row-major order, from one read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from ..backends import kernels_for, torch_ops
from ..backends.base import device_of, move
from ..stages.topology import CPU


def row_major(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg().contiguous()


def fingerprints(tensors: Sequence[Tensor], backend: str) -> Tensor:
    """One int64 for each tensor, on an accelerator if any of them is."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU)
    # The table cannot tell that a view is lazily negated or conjugated.
    tensors = [row_major(t) if t.is_neg() or t.is_conj() else t for t in tensors]
    tables, odd, _ = _C.tabulate(tensors, None, True)
    out = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    for table in filter(len, tables):
        home = device_of(table.index)
        if kernels := kernels_for(backend, home):
            share = out if home == device else torch.zeros_like(out, device=home)
            kernels.fingerprint(table, share)
            if share is not out:
                out += move(share, device)
        else:
            odd += table.slots()
    for slot in odd:  # one copy at a time
        copy = row_major(tensors[slot])
        tables, _, _ = _C.tabulate([copy], None, True)
        if tables and kernels_for(backend, copy.device):
            out[slot] = move(fingerprints([copy], backend)[0], device)
        else:
            out[slot] = move(torch_ops.fingerprint(copy), device)
    return out
