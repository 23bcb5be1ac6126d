"""Runs every kernel on every path, for a sanitizer to watch: `python exercise.py DEVICE BACKEND`.

Each tensor has an allocation of its own and ends where that does, so an overrun is seen.
"""

import math
import sys

import oracle
import torch

import gradnorm
from gradnorm.backends import BACKENDS
from gradnorm.backends.base import Action, Write
from gradnorm.checks.fingerprint import fingerprints
from gradnorm.stages.apply import apply
from gradnorm.stages.gather import gather
from gradnorm.stages.measure import measure

device, backend = sys.argv[1:]
if (device, backend) == ("cpu", "cuda"):
    import shim

    BACKENDS["cuda"] = shim.kernels()
torch.set_num_threads(1)  # OpenMP's own synchronisation is hidden from ThreadSanitizer
torch.manual_seed(0)

edges = [
    oracle.randn(size, dtype, device, offset)
    for dtype in oracle.DTYPES
    for size, offset in ((1, 0), (37, 1), (oracle.CHUNK_BYTES // dtype.itemsize + 3, 0), (5000, 3))
]
edges += [torch.zeros(9, device=device), torch.full((9,), 1e-30, device=device)]
many = [oracle.randn(3, device=device) for _ in range(170 if device == "cpu" else 1400)]
for tensors, orders in ((edges, (1, 2, 3, math.inf)), (many, (2,))):
    for p in orders:
        total, _, norms = measure(gather(tensors, backend), p, per_tensor=True)
        oracle.assert_norm(total, oracle.norm(tensors, p), p)
        oracle.assert_norm(norms[2], oracle.norm(tensors[2:3], p), p)
    halves = torch.full((len(tensors),), 0.5, dtype=torch.float64, device=device)
    apply(gather(tensors, backend, write=True), Write(Action.SCALE_EACH, halves))
    gradnorm.clip_grad_norm_(oracle.holding(*tensors), 10, backend=backend)
    gradnorm.clip_grad_value_(oracle.holding(*tensors), 0.01, backend=backend)
    raw = [*tensors, torch.arange(14, dtype=torch.uint8, device=device)[1:]]
    assert torch.equal(fingerprints(raw, backend), fingerprints(raw, "torch"))
print("exercised")
