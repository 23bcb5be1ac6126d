"""DTensor layouts, against the unsplit model."""

import copy
import math
import subprocess
import sys

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, collectives, grid, on
from oracle import assert_norm, assert_scaled
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gradnorm import Clipper, clip_grad_norm_, clip_grads_with_norm_, get_total_norm

MAX_NORM = 0.05
TP_PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def network(device):
    """The last two layers give uneven and empty shards."""
    layers = [nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5), nn.LayerNorm(5), nn.Linear(5, 1)]
    return nn.Sequential(*layers).to(device, torch.float64)


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def reference_step(model, x):
    """The float64 norm, with the gradients clipped by hand."""
    model.zero_grad()
    model(x).square().mean().backward()
    total = oracle.norm(p.grad for p in model.parameters())
    assert total > MAX_NORM
    for parameter in model.parameters():
        parameter.grad *= oracle.coefficient(total, MAX_NORM)
    return total


def descend(*models):
    with torch.no_grad():
        for parameter in (p for model in models for p in model.parameters()):
            parameter -= parameter.grad


def fsdp2(ranks, model):
    return fully_shard(model, mesh=grid(ranks, "dp"))


def hsdp(ranks, model):
    return fully_shard(model, mesh=grid(ranks, "replicate", "shard"))


def tp_beside_plain(ranks, model):
    return parallelize_module(model, grid(ranks, "tp"), TP_PLAN)


def fsdp2_by_tp(ranks, model):
    """Strided shards on a 2-D mesh, beside shards on one of its dimensions."""
    mesh = grid(ranks, "dp", "tp")
    return fully_shard(parallelize_module(model, mesh["tp"], TP_PLAN), mesh=mesh["dp"])


@on(2, 4)
@pytest.mark.parametrize("layout", [fsdp2, hsdp, tp_beside_plain, fsdp2_by_tp])
def test_trains_as_the_unsplit_model(ranks, layout):
    single = network(ranks.device)
    model = layout(ranks, copy.deepcopy(single))
    clipper = Clipper(model, MAX_NORM, per_parameter=True)
    for step in range(4):
        x = torch.randn(8, 6, dtype=torch.float64).to(ranks.device)
        total = reference_step(single, x)
        model.zero_grad()
        model(x).square().mean().backward()
        with collectives() as seen:
            result = clipper.clip_() if step % 2 else clip_grad_norm_(model.parameters(), MAX_NORM)
        assert len(seen) == (ranks.world > 1)
        if step % 2:
            factor = oracle.coefficient(total, MAX_NORM)
            expected = {n: oracle.norm([p.grad]) / factor for n, p in single.named_parameters()}
            assert result.norms() == pytest.approx(expected, 1e-6)
            result = result.total_norm
        assert isinstance(result, DTensor) == (layout in (fsdp2, hsdp) and not step % 2)
        assert_norm(full(result), total)
        assert_same_everywhere(full(result).item())
        for ours, theirs in zip(model.parameters(), single.parameters()):
            torch.testing.assert_close(full(ours.grad), theirs.grad, rtol=1e-6, atol=1e-12)
        descend(single, model)


@on(2, 4)
@pytest.mark.parametrize("with_group", ["pp", "world"])
def test_pipeline_stages_over_fsdp2(ranks, with_group):
    mesh = grid(ranks, "dp", "pp")
    stages, index = mesh["pp"].size(), mesh["pp"].get_local_rank()
    single = network(ranks.device)
    model = copy.deepcopy(single)[slice(None) if stages == 1 else [slice(2), slice(2, 5)][index]]
    fully_shard(model, mesh=mesh["dp"])
    stage = PipelineStage(
        model, index, stages, torch.device(ranks.device), group=mesh.get_group("pp")
    )
    schedule = ScheduleGPipe(stage, 2, lambda output, _: output.square().mean())
    group = mesh.get_group("pp") if with_group == "pp" else dist.group.WORLD
    clipper = Clipper(model, MAX_NORM, group=group, per_parameter=True)
    for step in range(3):
        x = torch.randn(8, 6, dtype=torch.float64).to(ranks.device)
        total = reference_step(single, x)
        model.zero_grad()
        schedule.step(*[x] * (index == 0), **({"target": x} if index == stages - 1 else {}))
        with collectives() as seen:
            report = clipper.clip_() if step else None
            norm = (
                report.total_norm
                if step
                else clip_grad_norm_(model.parameters(), MAX_NORM, group=group)
            )
        assert len(seen) == (2 if with_group == "pp" and mesh["dp"].size() > 1 else 1)
        assert_norm(full(norm), total)
        assert_same_everywhere(full(norm).item())
        for name, ours in model.named_parameters():
            torch.testing.assert_close(
                full(ours.grad), single.get_parameter(name).grad, rtol=1e-6, atol=1e-12
            )
        descend(single, model)
    assert list(report.norms()) == [name for name, _ in single.named_parameters()]


@on(2, 4)
def test_fsdp1_through_group(ranks):
    single = network(ranks.device)
    place = torch.empty(0, device=ranks.device).device
    model = FullyShardedDataParallel(copy.deepcopy(single), device_id=place, use_orig_params=True)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    for _ in range(3):
        x = torch.randn(8, 6, dtype=torch.float64).to(ranks.device)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        norm = clip_grad_norm_(model.parameters(), MAX_NORM, group=dist.group.WORLD)
        assert_norm(norm, reference_step(single, x))
        optimizer.step()
        descend(single)


def with_gradients(gradients):
    parameters = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    return parameters


@on(2, 4)
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_every_placement_and_several_meshes(ranks, p):
    mesh = grid(ranks, "tp_a", "tp_b")  # along which a tensor of a smaller mesh has copies
    layouts = [
        (mesh, [Shard(0), Shard(1)]),
        (mesh, [Shard(0), Shard(0)]),
        (mesh, [Replicate(), Shard(1)]),
        (mesh, [Replicate(), Replicate()]),
        (mesh["tp_a"], [Shard(0)]),
        (mesh["tp_b"], [Shard(1)]),
        (grid(ranks, "all"), [Shard(0)]),
    ]
    for chosen in (layouts, layouts[2:4], layouts[4:6], layouts[5:6]):
        whole = [torch.randn(3, 5).to(ranks.device) for _ in range(len(chosen) + 1)]
        gradients = [distribute_tensor(t.clone(), *layout) for t, layout in zip(whole, chosen)]
        gradients.append(whole[-1].clone())
        total = oracle.norm(whole, p)
        norm = clip_grad_norm_(with_gradients(gradients), 1, p)
        assert_norm(norm, total, p)
        assert_scaled(list(map(full, gradients)), whole, oracle.coefficient(total, 1), p)
        assert_same_everywhere(norm.item())


@on(2, 4)
@pytest.mark.parametrize("operation", ["sum", "avg"])
def test_partial_is_summed_first(ranks, operation):
    mesh = grid(ranks, "a", "b")
    parts = torch.randn(ranks.world, 2, 7).to(ranks.device)[ranks.rank]
    gradients = [
        DTensor.from_local(part.clone(), mesh, [other, Partial(operation)])
        for part, other in zip(parts, (Shard(0), Partial(operation)))
    ]
    whole = oracle.copies(map(full, gradients))
    total = oracle.norm(whole)
    assert_norm(full(clip_grad_norm_(with_gradients(gradients), 1)), total)
    assert_scaled([g.to_local() for g in gradients], parts, oracle.coefficient(total, 1))


@on(2)
def test_the_two_step_form_and_versions(ranks):
    whole = oracle.worked_example(ranks.device)
    gradients = [distribute_tensor(t.clone(), grid(ranks, "dp"), [Shard(0)]) for t in whole]
    versions = [gradient._version for gradient in gradients]
    clip_grads_with_norm_(with_gradients(gradients), 6.5, get_total_norm(gradients))
    assert all(gradient._version > version for gradient, version in zip(gradients, versions))
    assert_scaled(list(map(full, gradients)), whole, 0.5)


@on(4)
def test_a_nan_in_one_hsdp_replica_reaches_all(ranks):
    model = hsdp(ranks, network(ranks.device))
    model(torch.randn(8, 6, dtype=torch.float64).to(ranks.device)).sum().backward()
    if ranks.rank == ranks.world - 1:
        model[0].bias.grad.to_local()[0] = math.nan
    assert Clipper(model).clip_().nonfinite(ranks=True) == {"0.bias": [ranks.world - 1]}


@on(2, 4, nccl=False)
@pytest.mark.parametrize("p", [2, math.inf])
def test_a_shard_missing_on_one_rank_is_an_error_on_all(ranks, p):
    mesh = grid(ranks, "dp")
    parameters = with_gradients([distribute_tensor(torch.ones(8), mesh, [Shard(0)]) for _ in "ab"])
    parameters[0].grad = None
    assert_norm(full(clip_grad_norm_(parameters, 9, p)), 8 ** (1 / p))  # missing everywhere is fine
    with pytest.raises(Exception, match="item 2" if ranks.rank == 1 else "rank 1"):
        clip_grad_norm_(parameters + ["x"] * (ranks.rank == 1), 1, p)
    if ranks.rank == 1:
        parameters[1].grad = None
    with pytest.raises(RuntimeError, match="on some ranks and none on others"):
        clip_grad_norm_(parameters, 1, p)


EXPERTS = """
import torch, torch.distributed as dist, gradnorm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
for rank in range(16):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=16)
    dense = init_device_mesh("cpu", (2, 4, 2), mesh_dim_names=("pp", "dp", "tp"))
    sparse = init_device_mesh("cpu", (2, 2, 4), mesh_dim_names=("pp", "edp", "ep"))
    layouts = [(dense["dp", "tp"], Replicate()), (sparse["edp", "ep"], Shard(0))]
    layouts += [(dense["dp", "tp"], Shard(0))]
    tensors = [DTensor.from_local(torch.ones(1), m, [Shard(0), last]) for m, last in layouts]
    print(gradnorm.get_total_norm(tensors, 1, group=dense["pp"]).item())
    dist.destroy_process_group()
"""


def test_experts_beside_tensor_parallel_in_a_pipeline():
    # A fake all-reduce changes nothing, so each rank prints its own share of the sum.
    shares = subprocess.check_output([sys.executable, "-c", EXPERTS], text=True).split()
    assert sum(map(float, shares)) == 2 * (4 + 8 + 8)
