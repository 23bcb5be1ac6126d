"""A norm for each expert in a weight that stacks them, from the read that measures the step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from .._C import CHUNK_BYTES
from ..model.parameters import Parameters
from ..stages.measure import ChunkNorms
from ..tensors import is_stacked, move, unwrapped, upload_ints, upload_words

_CONVOLUTIONS = nn.Conv1d, nn.ConvTranspose1d  # whose weights have three dimensions too
_FEWEST_CHUNKS = 16  # in a slice whose ends may be left out; a smaller one is read again


def _first_slice(weight: Any) -> int | None:
    """Return the number of this rank's first expert, or None if its shard is strided."""
    first, length = 0, weight.shape[0]
    for dim, placement in enumerate(getattr(weight, "placements", ())):
        if hasattr(placement, "split_factor") and placement.dim == 0:
            return None
        if placement.is_shard(0):
            mesh = weight.device_mesh
            each = math.ceil(length / mesh.size(dim))
            before = min(length, each * mesh.get_coordinate()[dim])
            first, length = first + before, min(each, length - before)
    return first


def _from_chunks(norms: Tensor, firsts: list[int], count: int, size: int) -> Tensor:
    """Return [weights, count]: the sums of squares of slices of `size` bytes.

    A chunk that holds parts of two slices is left out, and the others stand in for it.
    """
    inside = size // CHUNK_BYTES - bool(size % CHUNK_BYTES)
    starts = [first + math.ceil(at * size / CHUNK_BYTES) for first in firsts for at in range(count)]
    own = norms.unfold(0, inside, 1).index_select(0, upload_ints(starts, norms.device))
    return (own.square().sum(1) * (size / (inside * CHUNK_BYTES))).view(len(firsts), count)


class Slices:
    """The experts of one reading of the model.

    Attributes:
        names: of all slices. Those of DTensors come first, and are the same on every rank.
        shared: how many those are. Each rank adds its part of them to the step's all-reduce.
    """

    def __init__(self, parameters: Parameters, roots: Sequence[nn.Module]) -> None:
        self.parameters, stacks = parameters, parameters.agreed.stacks
        self.names = [f"{name}[{at}]" for name, count in stacks for at in range(count)]
        self.shared = len(self.names)
        offsets = dict(zip(dict(stacks), accumulate((count for _, count in stacks), initial=0)))
        modules = [module for root in roots for module in root.modules()]
        filters = {id(p) for m in modules if isinstance(m, _CONVOLUTIONS) for p in m.parameters()}
        self._places: dict[int, range] = {}  # by slot, the positions of this rank's slices
        for slot, (name, weight) in enumerate(parameters.weights_in_model().items()):
            if not is_stacked(weight) or id(weight) in filters or not (modules or "expert" in name):
                continue
            first, count = _first_slice(weight), len(unwrapped([weight])[0])
            if name not in offsets:
                offsets[name] = len(self.names)
                self.names += [f"{name}[{at}]" for at in range(count)]
            if first is not None and count:
                self._places[slot] = range(offsets[name] + first, offsets[name] + first + count)

    def squares(
        self,
        gradients: Sequence[Any],
        chunks: ChunkNorms,
        counted: bytes | None,
        device: torch.device,
    ) -> Tensor:
        """Return this rank's part of each slice's sum of squares. `chunks` are 2-norms."""
        alike: dict[tuple[int, int, int], list[tuple[int, range]]] = defaultdict(list)
        first_chunks = chunks.first_by_address()
        found: list[tuple[Sequence[int], Tensor]] = []
        for slot, places in self._places.items():
            (gradient,) = unwrapped([gradients[slot]])
            is_copy = counted is not None and not counted[slot] and places[0] < self.shared
            if gradient is None or is_copy or gradient.layout is not torch.strided:
                continue
            if gradient.ndim != 3 or len(gradient) != len(places) or not gradient.numel():
                continue
            size = gradient.nbytes // len(places)
            has_chunks = not size % CHUNK_BYTES or size > _FEWEST_CHUNKS * CHUNK_BYTES
            where = first_chunks.get((gradient.data_ptr(), gradient.nbytes))
            if where and has_chunks and gradient.is_contiguous():
                alike[where[0], len(places), size].append((where[1], places))
            else:
                wide = torch.promote_types(gradient.dtype, torch.float32)
                norms = torch.linalg.vector_norm(gradient.detach(), dim=(1, 2), dtype=wide)
                found.append((places, norms.double().square()))
        for (table, count, size), weights in alike.items():
            sums = _from_chunks(chunks[table][1], [first for first, _ in weights], count, size)
            found.append(([at for _, places in weights for at in places], sums.flatten()))
        out = torch.zeros(len(self.names), dtype=torch.float64, device=device)
        if found:
            index = upload_words([at for places, _ in found for at in places], device)
            out.index_copy_(0, index, torch.cat([move(sums, device) for _, sums in found]))
        return out
