"""Runs every kernel on every path, for a sanitizer to watch: `python exercise.py DEVICE BACKEND`.

Each tensor has an allocation of its own and ends where that does, so an overrun is seen.
"""

import math
import os
import sys

import oracle
import torch

import gradnorm
from gradnorm import _C
from gradnorm.backends import BACKENDS, structs
from gradnorm.backends.base import Action, Clip, Write
from gradnorm.distributed import wire as wires
from gradnorm.optim.groups import TORCH_OPTIONS
from gradnorm.optim.state import dtypes_of
from gradnorm.stages.apply import apply
from gradnorm.stages.fingerprint import fingerprints
from gradnorm.stages.follow import follow
from gradnorm.stages.gather import gather, place_on
from gradnorm.stages.measure import measure
from gradnorm.stages.restore import Restorer, Saved
from gradnorm.stages.statistics import measure_with_statistics
from gradnorm.stages.update import Operands, route, update

device, backend = sys.argv[1:]
if (device, backend) == ("cpu", "cuda"):
    import shim

    BACKENDS["cuda"] = shim.kernels()
torch.set_num_threads(1)  # OpenMP's own synchronisation is hidden from ThreadSanitizer
torch.manual_seed(0)


def placed(tensor, offset=0):
    return torch.cat([tensor.new_zeros(offset), tensor]).to(device)[offset:]


edges = [
    (oracle.randn(size, dtype), offset)
    for dtype in oracle.DTYPES
    for size, offset in ((1, 0), (37, 1), (oracle.CHUNK_BYTES // dtype.itemsize + 3, 0), (5000, 3))
]
edges += [(torch.zeros(9), 0), (torch.full((9,), 1e-30), 0)]
many = torch.randn(170 if device == "cpu" else 1400, 3)  # more than the smaller launch takes
for hosts, tensors, orders in (
    ([tensor for tensor, _ in edges], [placed(*edge) for edge in edges], (1, 2, 3, math.inf)),
    (list(many), list(many.to(device, copy=True)), (2,)),
):
    for p in orders:
        total, _, norms, _ = measure(gather(tensors, backend), p, True, keeps_chunks=True)
        oracle.assert_norm(total, oracle.norm(hosts, p), p)
        oracle.assert_norm(norms[2], oracle.norm(hosts[2:3], p), p)
    _, tallies = measure_with_statistics(gather([*tensors, placed(hosts[1] / 0, 1)], backend), 2)
    assert tallies.zeros[:-1].tolist() == [int((host == 0).sum()) for host in hosts]
    assert tallies.nonfinite.sum() == len(hosts[1])
    raw = torch.arange(13, dtype=torch.uint8)
    prints = fingerprints([*tensors, placed(raw, 1)], backend)
    assert torch.equal(prints.cpu(), fingerprints([*hosts, raw], "cpu"))
    halves = placed(torch.full((len(tensors),), 0.5, dtype=torch.float64))
    gathered = gather(tensors, backend, write=True)
    for write in (Action.SCALE_EACH, halves), (Action.CLIP, total, 1.0), (Action.CLAMP, 0.0, 2**-9):
        apply(gathered, Write(*write))
    assert gradnorm.get_total_norm(tensors, "inf", backend=backend) == 2**-9

os.environ["GRADNORM_BACKEND"] = backend
narrow = [edge for edge in edges if edge[0].itemsize == 2] + [(row.half(), 0) for row in many]
masters = [placed(torch.zeros(len(tensor)), offset) for tensor, offset in narrow]
follow(masters, [placed(*edge) for edge in narrow])
assert all(torch.equal(master.cpu(), each.float()) for master, (each, _) in zip(masters, narrow))

# Without an Optimizer, whose import of torch.compile is slow under a sanitizer.
for precision in "nearest", "stochastic", "fp32_weights", "fp32":
    cases = [edge for edge in edges if edge[0].dtype is torch.bfloat16]
    cases += [(oracle.randn(24, torch.bfloat16), 0)]  # whole packs, on a GPU
    if precision == "nearest":
        cases = [edge for edge in edges if edge[0].dtype is not torch.float16]
        cases += [(row, 0) for row in many[: len(many) // 2]]
    cases = [(tensor.abs() + 1, offset) for tensor, offset in cases]
    parameters, gradients = ([placed(*case) for case in cases] for _ in range(2))
    states = [
        {"step": placed(torch.zeros(1))}
        | {
            key: placed(torch.zeros_like(tensor, dtype=dtype), offset)
            for key, dtype in dtypes_of(tensor.dtype, precision).items()
        }
        for tensor, offset in cases
    ]
    weights = [
        placed(tensor.to(oracle.DTYPES[at % 2]), offset) if tensor.dtype is torch.float32 else None
        for at, (tensor, offset) in enumerate(cases)
    ]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    # With no averaging, the direction is 1 everywhere.
    group = {"params": parameters, "lr": 0.5, "betas": (0, 0), "eps": 0, "weight_decay": 0}
    state_of, slots = dict(zip(parameters, states)), list(range(len(cases)))
    operands = _C.operands_of((TORCH_OPTIONS | group,), state_of, precision, print)
    routes = route(Operands(*operands, weights, slots, {}))
    assert not routes.fallback
    factors = placed(torch.full((len(cases),), 0.5, dtype=torch.float64))
    for skipped in True, False:
        clip = Clip(factors, placed(torch.tensor([skipped]))[0], writes_back=True)
        update(routes, clip, routes.operands.gradients, has_copies=False)
    for (tensor, _), parameter, weight, state in zip(cases, parameters, weights, states):
        torch.testing.assert_close(parameter.cpu(), tensor - 0.5)
        assert torch.equal(parameter.grad.cpu(), tensor / 4)
        assert state["step"] == 1
        assert weight is None or torch.equal(weight, parameter.to(weight.dtype))
# Decide, with more names than a block has threads, and then pack and unpack.
memory = torch.arange(1.0, 301, device=device)
policies = gradnorm.policies
groups = {"*7": policies.AdaGC(), "*8": policies.AutoClip(50, 300), "*9": policies.ClipMeter()}
groups = policies.SkipSpikes(policies.PerGroup(groups, policies.ZClip()))
for policy in (1.0, groups):
    clipper = gradnorm.Clipper(oracle.holding(*memory), policy, history=2)
    for _ in range(3):
        expected = oracle.norm([memory]) / 2
        oracle.assert_norm(clipper.clip_(placed(torch.tensor([2.0]))).total_norm, expected)
wire, place = wires.wire_for(3.0, names=len(memory), per_name=True), place_on(memory.device)
norms, sources = memory.double(), torch.arange(1, 600, 2, dtype=torch.int32, device=device)
buffer, total = norms.new_empty(wires.size_of(wire)), memory.new_empty(1)
given = {"total": norms.data_ptr(), "norms": norms.data_ptr(), "sources": sources.data_ptr()}
pack = structs.PackArguments(wire, buffer.data_ptr(), len(buffer), **given)
place.kernels.launch("pack", pack, place.device)
unpack = structs.UnpackArguments(wire, buffer.data_ptr(), norms.data_ptr(), total.data_ptr())
place.kernels.launch("unpack", unpack, place.device)
oracle.assert_norm(total, memory[0].item())
spans = [(placed(*edge), placed(torch.zeros_like(edge[0]))) for edge in edges]
restorer = Restorer([Saved(*(x.view(torch.uint8) for x in pair), pair[0].dtype) for pair in spans])
restorer.run()
for live, _ in spans:
    live.fill_(math.nan)
restorer.run(placed(torch.tensor([False]))[0])
for live, _ in spans:
    live.zero_()
restorer.run(placed(torch.tensor([True]))[0])
assert all(torch.equal(live.cpu(), host) for (live, _), (host, _) in zip(spans, edges))
print("exercised")
