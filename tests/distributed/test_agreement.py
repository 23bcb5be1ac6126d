"""Ranks take the same decision or all raise, however they differ."""

import math
from types import SimpleNamespace

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, collectives, grid, on
from oracle import assert_norm, assert_weights, holding, loss_of, net
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from gradnorm import Clipper, clip_grad_norm_, get_total_norm
from gradnorm.distributed import collectives as our_collectives
from gradnorm.optim import AdamW
from gradnorm.policies import AdaGC, PerGroup, PerTensor, SkipSpikes, ZClip

CPU = torch.device("cpu")


def assert_still_in_step(ranks):
    assert get_total_norm(torch.ones(1), 1, group=dist.group.WORLD) == ranks.world


@on(2, nccl=False)
def test_settings_that_differ_are_refused_on_all(ranks):
    r, world = ranks.rank, dist.group.WORLD
    parameters = holding(*oracle.worked_example())
    for settings in (
        {"max_norm": 1 + r},
        {"max_norm": ZClip(alpha=0.9 + r / 100)},
        {"max_norm": SkipSpikes(AdaGC(ratio=1 + r))},
        {"max_norm": PerGroup({"0": 1 + r})},
        {"max_consecutive_skips": 5 + r},
        {"restart_after": 5 + r},
    ):
        with pytest.raises(RuntimeError, match="differ in their settings"):
            Clipper(parameters, group=world, **settings)
    changed = Clipper(parameters, group=world)
    changed.max_norm = 1 + r
    calls = [
        changed.clip_,
        Clipper(parameters, torch.tensor(1.0 + r), group=world).clip_,
        Clipper(parameters, PerGroup({"0": 1}, lambda step: 1 + r), group=world).clip_,
        lambda: Clipper(parameters, group=world).clip_(2 + r),
        lambda: clip_grad_norm_(parameters, 1 + r, group=world),
        lambda: clip_grad_norm_(parameters, 1 + r, "inf", group=world),
        *(
            lambda p=p: clip_grad_norm_(parameters, 1, p[r], group=world)
            for p in ((1, 2), (2, "inf"), ("inf", 100), (2, 500), (500, 600))
        ),
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match="differ in their settings"):
            call()
    assert all(map(oracle.same_bits, [p.grad for p in parameters], oracle.worked_example()))
    assert_still_in_step(ranks)


@on(2, nccl=False)
def test_bad_input_on_one_rank_raises_on_all(ranks):
    wrong, world = ranks.rank == 1, dist.group.WORLD
    parameters, limit = holding(*oracle.worked_example()), torch.tensor(1.0)
    clipper = Clipper(parameters, limit, group=world)
    limit.fill_(-1 if wrong else 1)
    with pytest.raises(Exception, match="max_norm" if wrong else "on rank 1"):
        clipper.clip_()
    for p in ("inf", 500):
        with pytest.raises(Exception, match="norm_type" if wrong else "on rank 1"):
            clip_grad_norm_(parameters, 1, "fro" if wrong else p, group=world)
    frozen = nn.Parameter(distribute_tensor(torch.ones(2), grid(ranks, "dp"), [Shard(0)]), False)
    with collectives() as seen, pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_([frozen, *parameters], -1)
    assert not seen  # as on a good call, so no other rank would be waiting
    assert_still_in_step(ranks)


@on(2, nccl=False)
@pytest.mark.parametrize("p", [18, 20, 500, 5000])
def test_high_orders_with_denormals_flushed(ranks, p):
    torch.set_flush_denormal(True)
    try:
        for size in (1e-300, 1, 1e300):
            whole = torch.tensor([3, 4], dtype=torch.float64) * size
            norm = get_total_norm(whole[ranks.rank], p, group=dist.group.WORLD)
            assert_norm(norm, oracle.norm([whole], p), p)
    finally:
        torch.set_flush_denormal(False)


def replicated(ranks, placement):
    mesh, parameters = grid(ranks, "dp"), []
    for _ in range(2):
        parameters.append(nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Replicate()])))
        parameters[-1].grad = DTensor.from_local(torch.full((2,), 2.0), mesh, [placement])
    return parameters


@on(2, nccl=False)
@pytest.mark.parametrize("placement", [Replicate(), Partial()])
@pytest.mark.parametrize("p", [2, math.inf])
def test_replicated_and_partial_dtensors(ranks, placement, p):
    wrong = ranks.rank == 1
    for group in (None, dist.group.WORLD):
        parameters = replicated(ranks, placement)
        clipper = Clipper(parameters, 99, p, group=group)
        assert_norm(clipper.clip_().total_norm, (4 if placement.is_partial() else 2) * 4 ** (1 / p))
        parameters[0].grad.to_local()[0] = math.nan if wrong else 1
        assert clipper.clip_().skipped
        with pytest.raises(Exception, match="max_norm" if wrong else "on rank 1"):
            clip_grad_norm_(parameters, -1 if wrong else 1, p, group=group)
        for parameter in parameters:  # first one is missing, and then both
            parameter.grad = None if wrong else parameter.grad
            for call in (
                clipper.clip_,
                lambda g=group, x=parameters: clip_grad_norm_(x, 1, p, group=g),
            ):
                with pytest.raises(RuntimeError, match="on some ranks and none on others"):
                    call()
    assert_still_in_step(ranks)


@on(2, nccl=False)
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
@pytest.mark.parametrize("given", ["wrapper", "inner", "parameters", "early", "flat"])
def test_fsdp1s_group_is_found(ranks, strategy, given):
    inner = net()
    early = Clipper(inner)
    model = FSDP(
        inner, None, ShardingStrategy[strategy], device_id=CPU, use_orig_params=given != "flat"
    )
    source = {"inner": inner, "parameters": model.parameters()}.get(given, model)
    clipper, optimizer = (
        early if given == "early" else Clipper(source),
        optim.SGD(model.parameters(), 1),
    )
    loss_of(model, (math.nan, 4.0)).backward()
    assert clipper.step(optimizer).skipped
    optimizer.zero_grad()
    loss_of(model).backward()
    assert clipper.step(optimizer).total_norm == 5
    with FSDP.summon_full_params(model):
        assert_weights(model, oracle.CLIPPED)


@on(4, nccl=False)
def test_hybrid_fsdp1_beside_an_ignored_module(ranks):
    inner, mesh = nn.Sequential(net(), nn.Linear(1, 1)), grid(ranks, "replicate", "shard")
    nn.init.ones_(inner[1].weight)
    model = FSDP(
        inner,
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        process_group=(mesh.get_group("shard"), mesh.get_group("replicate")),
        device_id=CPU,
        ignored_modules=[inner[1]],
        use_orig_params=True,
    )
    loss_of(model).backward()
    with pytest.raises(ValueError, match="neither sharded nor averaged"):
        Clipper(model)
    copies = {
        "replicas": mesh["replicate"],
        "counted": lambda n, _: "1." not in n or ranks.rank % 2 == 0,
    }
    assert_norm(Clipper(model, 99, **copies).clip_().total_norm, 26**0.5)
    inner[1].bias.grad *= 1 + ranks.rank  # so that each rank's is its own
    inner[1].weight.grad = None
    assert_norm(Clipper(model, 99, group=dist.group.WORLD).clip_().total_norm, 55**0.5)
    with pytest.raises(ValueError, match="spans them"):
        Clipper(model, group=mesh["replicate"])


@on(2, nccl=False)
def test_a_clipper_follows_fully_shard(ranks):
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    clipper = Clipper(model)
    fully_shard(model, mesh=grid(ranks, "dp"))
    optimizer = optim.SGD(model.parameters(), 1)
    for reshard in (True, False):
        model.set_reshard_after_backward(reshard)
        optimizer.zero_grad()
        (model(torch.ones(1)) * torch.tensor([3.0, 4.0])).sum().backward()
        assert (clipper.step(optimizer) if reshard else clipper.clip_()).total_norm == 5


@on(2, nccl=False)
@pytest.mark.parametrize("everywhere", [True, False])
def test_new_parameters_work_on_all_ranks_or_raise_on_all(ranks, everywhere):
    model = nn.ModuleDict({f"stage{ranks.rank}": net()})
    optimizer = optim.SGD(model.parameters(), 1)
    clipper = Clipper(model, AdaGC(max_norm=99), group=dist.group.WORLD)
    if everywhere or ranks.rank:
        model[f"head{ranks.rank}"] = head = net()
        optimizer.add_param_group({"params": head.parameters()})
    sum(map(loss_of, model.values())).backward()
    if everywhere:
        report = clipper.step(optimizer)
        assert report.total_norm == 10 and len(report.names) == 4
    else:
        with pytest.raises(RuntimeError, match="changed on only some"):
            clipper.step(optimizer)
        assert_weights(model, [0] * 2 * len(model))
    assert_still_in_step(ranks)


@on(2, nccl=False)
def test_an_unknown_parameters_nan_on_one_rank_skips_all(ranks):
    model, other = net(), net()
    optimizer = optim.SGD([*model.parameters(), *[other.weight] * ranks.rank], 1)
    (loss_of(model) + loss_of(other, (math.nan, 0.0))).backward()
    report = Clipper(model, group=dist.group.WORLD).step(optimizer)
    assert report.skipped and len(report.nonfinite()) == ranks.rank


@on(2, nccl=False)
def test_no_gradient_on_any_rank_warns(ranks):
    with pytest.warns(UserWarning, match="no gradients"):
        Clipper(net(), group=dist.group.WORLD).clip_()


@on(2, shared_gpu=True)
@pytest.mark.parametrize("second", [2.5, ZClip(max_norm=2.5), PerTensor(2.5)])
def test_groups_across_ranks_share_one_all_reduce(ranks, second):
    stages = [{"a": 3.0, "shared": 3.0}, {"b": 4.0, "shared": 4.0, "head": 8.0}]
    held = stages[ranks.rank] if ranks.world > 1 else stages[0] | stages[1] | {"shared": 5.0}
    gradients = {
        name: torch.tensor([4 * value], device=ranks.device) for name, value in held.items()
    }
    model = dict(zip(gradients, holding(*gradients.values())))
    clipper = Clipper(model, PerGroup({"head": 1, "shared": second}, 1), group=dist.group.WORLD)
    with collectives() as seen:
        report = clipper.clip_(4)
    assert len(seen) == 1
    factors = {"a": 0.2, "b": 0.2, "shared": 0.5, "head": 0.125}
    for name, gradient in gradients.items():
        assert gradient.item() == pytest.approx(held[name] * factors[name], 1e-6)
    assert_same_everywhere(report.metrics())
    with pytest.raises(ValueError, match="matches no parameter"):
        Clipper(model, PerGroup({"tail": 1}), group=dist.group.WORLD)


def test_the_collectives_device_is_the_parameters_or_the_groups(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    bound, unbound = (SimpleNamespace(bound_device_id=d) for d in (torch.device("cuda:2"), None))
    found = [
        our_collectives.collective_device(group, near).index
        for group, near in ((unbound, torch.device("cuda:3")), (bound, CPU), (unbound, CPU))
    ]
    assert found == [3, 2, 0]


@on(2, nccl=False)
def test_a_policys_state_that_one_rank_alone_loads_is_refused_on_all(ranks):
    for policy in (ZClip(), PerGroup({"0": AdaGC()}), SkipSpikes()):
        clipper = Clipper(parameters := holding(torch.ones(2)), policy, group=dist.group.WORLD)
        fresh = clipper.state_dict()
        clipper.clip_()
        parameters[0].grad.fill_(3)
        if ranks.rank == 0:
            clipper.load_state_dict(fresh)
        with pytest.raises(RuntimeError, match="load_state_dict on all"):
            clipper.clip_()
        assert parameters[0].grad.tolist() == [3, 3]
        clipper.load_state_dict(fresh)
        assert clipper.clip_().coefficient.min().item() == pytest.approx(1 / 6, 1e-6)


@on(2, nccl=False)
def test_one_rank_alone_may_resume_a_fixed_threshold(ranks):
    clipper = Clipper(parameters := holding(torch.ones(2)), group=dist.group.WORLD)
    fresh = clipper.state_dict()
    clipper.clip_()
    parameters[0].grad.fill_(3)
    if ranks.rank == 0:
        clipper.load_state_dict(fresh)
    assert clipper.clip_().coefficient.item() == pytest.approx(1 / 6, 1e-6)


@on(2, nccl=False)
def test_states_of_one_step_that_differ_are_refused_on_all(ranks):
    clipper = Clipper(holding(torch.ones(2)), ZClip(), group=dist.group.WORLD)
    fresh = clipper.state_dict()
    if ranks.rank == 0:  # its own state again, which changes nothing
        clipper.load_state_dict(fresh)
    clipper.clip_()
    old = clipper.state_dict() | {"version": 1, "policy": "ZClip"}  # it has no count of steps
    for states in ((old, fresh), (fresh, fresh | {"state": old["state"]})):
        clipper.load_state_dict(states[ranks.rank])
        with pytest.raises(RuntimeError, match="from different states"):
            clipper.clip_()
    clipper.load_state_dict(old)
    assert not clipper.clip_().skipped


@on(2, nccl=False)
def test_ranks_that_differ_in_unscale_all_raise(ranks):
    clipper = Clipper(parameters := holding(torch.ones(2)), group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="unscale"):
        clipper.clip_(4, unscale=ranks.rank == 0)
    assert parameters[0].grad.tolist() == [1, 1]


@on(2, nccl=False)
def test_what_our_adamw_refuses_on_one_rank_raises_on_all(ranks):
    optimizer = AdamW((model := net()).parameters())
    optimizer.param_groups[0]["eps"] = -ranks.rank
    loss_of(model).backward()
    with pytest.raises(Exception, match="eps" if ranks.rank else "on rank 1"):
        Clipper(model, group=dist.group.WORLD).step(optimizer)
    assert_weights(model, [0, 0])


@on(2, nccl=False)
def test_lbfgs_is_refused_on_shards(ranks):
    sharded = fully_shard(nn.Linear(2, 2), mesh=grid(ranks, "dp"))
    for model, group in ((net(), dist.group.WORLD), (sharded, None)):
        with pytest.raises(ValueError, match="LBFGS needs all"):
            Clipper(model, group=group).step(optim.LBFGS(model.parameters()), closure=pytest.fail)
