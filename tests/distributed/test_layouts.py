"""Every rank has the true norm with nothing to pass, or all raise and name what to pass."""

import copy
import math
import random
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, collectives, grid, on
from oracle import assert_norm, loss_of, net
from spy import installed
from torch import nn, optim
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from gradnorm import Clipper, clip_grad_norm_
from gradnorm.policies import AdaGC, PerGroup, PerTensor
from gradnorm.torch_private import has_communicator


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


# Experts.


class Weighted(nn.Module):
    """Its gradient is its input."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, gradient):
        return (local(self.weight) * gradient).sum()


class Mixture(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.dense, self.experts = Weighted(torch.zeros(4, 2).double()), Weighted(experts)

    def forward(self, dense, experts):
        return self.dense(dense) + self.experts(experts)


def mixture(ranks, trainer):
    """Four experts, of which each rank along "ep" has two, laid out as that trainer does."""
    mesh, experts = grid(ranks, "fsdp", "ep"), torch.zeros(4, 2, 2).double()
    is_dtensor = trainer in ("torchtitan", "NeMo Automodel")
    model = Mixture(
        distribute_tensor(experts, mesh["ep"], [Shard(0)]) if is_dtensor else experts[:2]
    )
    if trainer != "ignored":
        dim = 0 if trainer == "torchtitan" else 1
        fully_shard(model.experts, mesh=mesh["fsdp"], shard_placement_fn=lambda _: Shard(dim))
    dense = mesh if trainer == "VeOmni, HSDP" else grid(ranks, "all")
    return fully_shard(
        model, mesh=dense, ignored_params={model.experts.weight} if trainer == "ignored" else None
    )


@on(4, nccl=False)
@pytest.mark.parametrize(
    "trainer", ["torchtitan", "NeMo Automodel", "VeOmni", "VeOmni, HSDP", "ignored"]
)
def test_a_spike_in_one_ranks_experts(ranks, trainer):
    model, dense, experts = mixture(ranks, trainer), torch.randn(4, 2), torch.randn(4, 2, 2, 2)
    experts[3] *= 200
    own = experts[ranks.rank if trainer == "ignored" else 2 + ranks.rank % 2]
    total = oracle.norm([dense, experts if trainer == "ignored" else experts[2:]])
    model(dense, own).backward()
    calls = [
        lambda **group: Clipper(model, "inf", **group).clip_().total_norm,
        lambda **group: local(clip_grad_norm_(model.parameters(), "inf", **group)),
    ]
    for call in calls:
        if trainer in ("torchtitan", "NeMo Automodel"):
            assert_norm(call(), total)
        else:
            with pytest.raises((ValueError, RuntimeError), match=r"pass `group`|failed on"):
                call()
        assert_norm(call(group=dist.group.WORLD), total)
    with (
        installed(),
        nullcontext() if trainer[0] in "tN" else pytest.raises(Exception, match=r"mesh|mixed"),
    ):
        assert_norm(local(nn.utils.clip_grad_norm_(model.parameters(), 1e9)), total)


def drawn_case(ranks, seed):
    """Returns parameters, the whole gradients, the arguments, and whether those must be enough."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    mesh = grid(ranks, *(names := draw.choice([("dp", "tp"), ("ep", "fsdp"), ("x", "y")])))
    has_copies = "tp" in names or draw.random() < 0.5  # outside a mesh of one dimension
    small = names[0] if "tp" in names else draw.choice(names)
    other = names[1 - names.index(small)]
    meshes = [draw.choice([mesh, grid(ranks, "all")])]
    meshes += draw.choices([mesh, grid(ranks, "all"), mesh[small]], k=draw.randint(1, 3))
    parameters, whole = [], []
    for each in meshes:
        versions = torch.randn(2, draw.choice([1, 3, 4]), 5, generator=generator).double()
        is_own = each.size() == 2 and not has_copies
        values = versions[mesh[other].get_local_rank() if is_own else 0]
        placements = draw.choices([Shard(0), Shard(1), Replicate()], k=each.ndim)
        gradient = distribute_tensor(values.clone(), each, placements, src_data_rank=None)
        parameters.append(nn.Parameter(torch.zeros_like(gradient)))
        if placements == [Replicate()] and draw.random() < 0.3:
            gradient = DTensor.from_local(values / each.size(), each, [Partial()])
        if len(parameters) == 1 or draw.random() < 0.8:
            parameters[-1].grad = gradient
            whole.append(versions if is_own else versions[0])
    settling = {"replicas": mesh[other]} if has_copies else {"group": dist.group.WORLD}
    arguments = settling if draw.random() < 0.5 else {}
    is_plain = all(each.size() == 4 for each in meshes) or (
        "tp" in names and any(m is not grid(ranks, "all") for m in meshes)
    )
    return draw, parameters, whole, arguments, bool(arguments) or is_plain


def check_drawn_cases(ranks, seeds):
    raised = 0
    for seed in seeds:
        draw, parameters, whole, arguments, must_work = drawn_case(ranks, seed)
        p, fault = draw.choice([1, 2, 2, 7, math.inf]), draw.choice([None, None, "NaN", "missing"])
        shard, is_chosen = local(parameters[0].grad), ranks.rank == draw.randrange(4)
        spoils = torch.tensor(fault == "NaN" and is_chosen and shard.numel() > 0)
        if spoils:
            shard[0, 0] = math.nan
        if fault == "missing" and is_chosen:
            parameters[0].grad = None
        dist.all_reduce(spoils, dist.ReduceOp.MAX)
        try:
            report = Clipper(parameters, 0.5, p, **arguments).clip_()
            outcome = [
                each.item() for each in (report.total_norm, report.coefficient, report.skipped)
            ]
        except (ValueError, RuntimeError) as error:
            assert fault == "missing" or not must_work, (seed, error)
            outcome, raised = None, raised + 1
        assert_same_everywhere(outcome)
        if outcome:
            assert fault != "missing" and outcome[2] == spoils, seed
            assert spoils or outcome[0] == pytest.approx(oracle.norm(whole, p), 1e-12), seed
    assert len(seeds) / 5 < raised < len(seeds) / 1.6


@on(4, nccl=False)
def test_drawn_layouts(ranks):
    check_drawn_cases(ranks, range(60))


@on(4, nccl=False)
@pytest.mark.slow
def test_many_drawn_layouts(ranks):
    check_drawn_cases(ranks, range(60, 1500))


# DistributedDataParallel.


@on(2)
@pytest.mark.parametrize("source", ["module", "generator", "groups"])
def test_ddps_ranks_skip_together(ranks, source):
    model = DistributedDataParallel(net().to(ranks.device))
    optimizer = optim.SGD(model.parameters(), 1)
    given = {"generator": model.parameters(), "groups": optimizer.param_groups}.get(source, model)
    clipper, x = Clipper(given), torch.tensor([3.0, 4.0], device=ranks.device)
    for is_bad in (True, False):
        model(x).backward()
        model.module.weight.grad *= math.nan if is_bad and ranks.rank == ranks.world - 1 else 1
        with collectives() as seen:
            assert clipper.step(optimizer, zero_grad=True).skipped == is_bad
    assert len(seen) == (ranks.world > 1)
    oracle.assert_weights(model.module.cpu(), oracle.CLIPPED)


@on(2, nccl=False)
def test_ddp_with_a_group_and_without_replicas(ranks):
    loss_of(model := DistributedDataParallel(net())).backward()
    assert Clipper(model, 99, group=dist.group.WORLD).clip_().total_norm == 5
    with collectives() as seen:
        assert Clipper(model, 99, replicas=False).clip_().total_norm == 5
    assert not seen


@on(2, nccl=False)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_that_ddp_has_not_averaged_have_their_own_norm(ranks, is_compiled):
    clipper = Clipper(model := DistributedDataParallel(net()), 99)
    if is_compiled:
        model.compile(backend="eager")
    with model.no_sync():
        (loss_of(model) * (1 + ranks.rank)).backward()
    assert clipper.clip_().total_norm == 5 * (1 + ranks.rank)
    loss_of(model).backward()
    assert clipper.clip_().total_norm == 12.5


@on(2, nccl=False)
@pytest.mark.parametrize("micro_batches", [False, True])
def test_join_does_not_hang(ranks, micro_batches):
    model = DistributedDataParallel(net())
    optimizer, clipper = (
        optim.SGD(model.parameters()),
        Clipper(model, AdaGC(), micro_batches=micro_batches),
    )
    for _ in range(2):
        with model.join(divide_by_initial_world_size=False):
            for _ in range(3 * ranks.rank):
                loss_of(model).backward()
                assert clipper.step(optimizer, zero_grad=True).total_norm == 5
    assert_same_everywhere(model.module.weight.tolist())


@on(2, nccl=False)
def test_experts_that_ddp_ignores_count_on_each_rank(ranks):
    model = Mixture(torch.zeros(1))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["experts.weight"])
    wrapped = DistributedDataParallel(model)
    wrapped(torch.ones(4, 2), 1.0 + 3 * ranks.rank).backward()
    assert Clipper(wrapped).clip_().total_norm == 5


# FSDP1.


@on(2)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_drop_in_finds_fsdp1s_ranks_or_asks_for_them(ranks, use_orig_params):
    place = torch.empty(0, device=ranks.device).device
    model = FullyShardedDataParallel(
        net().to(place), device_id=place, use_orig_params=use_orig_params
    )
    model(torch.tensor([3.0, 4.0], device=place)).backward()
    if ranks.world > 1:
        with pytest.raises(ValueError, match=r"model.parameters\(\) itself, or `group`"):
            clip_grad_norm_(list(model.parameters()), 1)
    assert clip_grad_norm_(model.parameters(), 1) == 5
    assert clip_grad_norm_(model.parameters(), 1).item() == pytest.approx(1)


# Pipelines.


@on(2, 4, nccl=False)
@pytest.mark.parametrize("source", ["stage", "module", "module and group"])
def test_stages_with_equal_names(ranks, source):
    mesh, single = grid(ranks, "dp", "pp"), nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    index, x = mesh["pp"].get_local_rank(), torch.randn(4, 3).double()
    model = copy.deepcopy(single[index])
    if ranks.world == 4:
        fully_shard(model, mesh=mesh["dp"])
    stage = PipelineStage(model, index, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    group = {"group": mesh["pp"]} if "group" in source else {}
    policy = PerGroup({"weight": PerTensor(0.01)}, "inf")
    clipper = Clipper(stage if source == "stage" else model, policy, per_parameter=True, **group)
    schedule = ScheduleGPipe(stage, 2, lambda output, _: output.square().mean())
    schedule.step(*[x] * (index == 0), **({"target": x} if index else {}))
    single(x).square().mean().backward()
    report = clipper.clip_()
    expected = {f"_part{name}": oracle.norm([p.grad]) for name, p in single.named_parameters()}
    assert report.norms() == pytest.approx(expected, 1e-9)
    assert_norm(report.total_norm, oracle.norm(p.grad for p in single.parameters()))
    gradient = model.weight.grad.full_tensor() if ranks.world == 4 else model.weight.grad
    assert gradient.norm().item() == pytest.approx(0.01, 1e-4)


@on(2, nccl=False)
def test_state_from_when_namesakes_were_one_tensor_loads(ranks):
    model, group = nn.Linear(2, 1, bias=False), dist.group.WORLD
    loss_of(model).backward()
    (joint := Clipper(model, AdaGC(max_norm=99), group=group)).clip_()
    apart = Clipper(PipelineStage(model, ranks.rank, 2, torch.device("cpu")), AdaGC())
    apart.load_state_dict(joint.state_dict())
    assert apart.state_dict()["state"]["gamma"].tolist() == pytest.approx([50**0.5] * 2)


# The all-reduce's size.


@on(2, 4)
@pytest.mark.parametrize("p", [4, 1000, 1e7])
def test_a_high_order_sends_no_more_than_the_usual_one(ranks, p):
    values = (
        torch.rand(ranks.world, 200, 2).double()
        * torch.logspace(-200, 200, 200, dtype=torch.float64)[:, None]
    )
    parameters, sent = oracle.holding(*values[ranks.rank].to(ranks.device)), []
    parameters[0].grad = None
    for order in (2, p):
        clipper = Clipper(parameters, "inf", order, group=dist.group.WORLD, per_parameter=True)
        with collectives() as seen:
            report = clipper.clip_()
        sent.append(sum(size for _, size in seen))
    assert sent[1] <= sent[0]
    expected = {str(at): oracle.norm([values[:, at]], p) for at in range(1, 200)}
    assert report.norms() == pytest.approx(expected, rel=1e-9, abs=0)
    assert report.total_norm.item() == pytest.approx(oracle.norm([values], p), 1e-9)


@on(2, gloo=False)
@pytest.mark.two_gpus
def test_a_mesh_under_nccl_makes_no_communicator_for_all_ranks(ranks):
    mesh = DeviceMesh.from_group(
        [dist.new_subgroups(1)[0], dist.new_group([0, 1])],
        "cuda",
        torch.tensor([[0, 1]]),
        mesh_dim_names=("replicate", "shard"),
    )
    weight = nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Replicate(), Shard(0)]))
    weight.grad = DTensor.from_local(torch.tensor([3.0 + ranks.rank]), mesh, weight.placements)
    unused = dist.new_group([0, 1])  # in place of a world that no earlier test has used
    with mock.patch.object(dist, "group", SimpleNamespace(WORLD=unused)):
        assert Clipper([weight]).clip_().total_norm == 5
    assert not has_communicator(unused, "cuda") and has_communicator(mesh.get_group(1), "cuda")


@on(2, nccl=False)
@pytest.mark.parametrize("given", ["the wrapper", "the inner module", "a list with one more"])
def test_ddps_ranks_skip_together_also_after_an_evaluation_on_one(ranks, given):
    wrapped, extra = DistributedDataParallel(model := net()), nn.Parameter(torch.zeros(1))
    sources = {"the wrapper": wrapped, "the inner module": model}
    clipper = Clipper(sources.get(given, [*wrapped.parameters(), extra]), "inf")
    for is_bad in False, True, False:
        wrapped.zero_grad()
        loss_of(wrapped).backward()
        extra.grad = torch.full((1,), 12.0 * ranks.rank)
        if ranks.rank == 0:
            with torch.no_grad():
                loss_of(wrapped)
        elif is_bad:
            model.weight.grad.fill_(math.nan)
        report = clipper.clip_()
        assert report.skipped == is_bad and (is_bad or report.total_norm == 5)
