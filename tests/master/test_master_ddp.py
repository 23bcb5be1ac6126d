"""MasterGrads under DistributedDataParallel and tensor parallelism."""

import contextlib
import copy
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from cluster import assert_same_everywhere, collectives, grid, on
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradnorm
from gradnorm import Clipper, MasterGrads


class Model(nn.Module):
    def __init__(self, device, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.twice, self.rare, self.never = (
            nn.Linear(8, 8).bfloat16() for _ in range(4)
        )
        self.gain, self.reentrant = nn.Parameter(torch.ones(8)), reentrant
        self.to(device)

    def forward(self, seed):
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
        x = self.first(x.to(self.first.weight)) * self.gain
        x = self.rare(x.bfloat16()) if seed % 10 == 0 else x.bfloat16()  # on rank 0 alone
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=self.reentrant)
        return {"loss": x.float().square().mean()}


@on(2)
@pytest.mark.parametrize("wrap_first", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_ddp_averages_in_fp32(ranks, wrap_first, reentrant):
    model, single = Model(ranks.device, reentrant), Model(ranks.device, reentrant)
    masters = None if wrap_first else MasterGrads(model)
    ddp = DistributedDataParallel(model, bucket_cap_mb=2e-4)
    masters, alone = masters or MasterGrads(ddp), MasterGrads(single)
    optimizer = torch.optim.AdamW(masters.parameters(), 1e-2)
    clipper = Clipper(masters, "inf")
    for step in range(3):
        optimizer.zero_grad(), alone.zero_grad()
        single.load_state_dict(model.state_dict())
        for micro in range(3):
            with contextlib.nullcontext() if micro == 2 else ddp.no_sync():
                ddp(100 * step + 10 * micro + ranks.rank)["loss"].backward()
            for rank in range(ranks.world):
                single(100 * step + 10 * micro + rank)["loss"].backward()
        for ours, theirs in zip(masters.parameters(), alone.parameters()):
            expected = None if theirs.grad is None else theirs.grad / ranks.world
            torch.testing.assert_close(ours.grad, expected, rtol=1e-6, atol=1e-7)  # bf16: 4e-3
        assert model.never.weight.grad is None and model.rare.weight.grad is not None
        clipper.step(optimizer)
        assert_same_everywhere([p.tolist() for p in [*masters.parameters(), *model.parameters()]])
    assert "first.weight" in masters.state_dict()["weights"]


@on(2)
def test_buckets_leave_during_backward_and_not_under_no_sync(ranks):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))).to(
        ranks.device, torch.bfloat16
    )
    ddp, x = DistributedDataParallel(model, bucket_cap_mb=2e-4), torch.ones(8).to(model[0].weight)
    MasterGrads(ddp)
    early = []
    model[0].weight.register_hook(lambda _: early.append(len(seen)))
    with collectives() as seen:
        with ddp.no_sync():
            ddp(x).sum().backward()
        ddp(x).sum().backward()
    assert (early, len(seen)) == ([0, 3], 4)


@on(2, nccl=False)
def test_ddp_may_wrap_a_model_with_masters_and_then_be_compiled(ranks):
    torch.compiler.reset()
    MasterGrads(model := nn.Sequential(nn.Linear(1, 1, bias=False)).bfloat16())
    compiled = torch.compile(DistributedDataParallel(model), backend="eager")
    compiled(torch.tensor([512.0**ranks.rank]).bfloat16()).backward()
    assert model[0].weight.grad.item() == 256.5


@on(2)
def test_tensor_parallel_parameters(ranks):
    model = nn.Linear(4, 8).to(ranks.device, torch.bfloat16)
    masters = MasterGrads(parallelize_module(model, grid(ranks, "tp"), ColwiseParallel()))
    before = model.bias.full_tensor().float()
    model(torch.zeros(1, 4, dtype=torch.bfloat16, device=ranks.device)).sum().backward()
    report = Clipper(masters, 9).step(torch.optim.SGD(masters.parameters(), 1))
    assert report.total_norm.item() == pytest.approx(8**0.5)
    assert torch.equal(model.bias.full_tensor(), (before - 1).bfloat16())
    optimizer, (_, master) = torch.optim.SGD(masters.parameters(), 0), masters.parameters()
    saved = copy.deepcopy(optimizer.state_dict())
    model.bias.data.to_local().fill_(7)
    optimizer.step()
    assert (master.full_tensor() == 7).all()
    optimizer.load_state_dict(saved)
    model.bias.data.copy_(master)
    optimizer.step()
    assert torch.equal(master.full_tensor(), before - 1)


@on(2, nccl=False)
def test_what_cannot_be_combined_is_refused(ranks):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    hooked, later = (DistributedDataParallel(nn.Linear(2, 2).bfloat16()) for _ in range(2))
    hooked.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ValueError, match="communication hook"):
        MasterGrads(hooked)
    MasterGrads(later)
    with pytest.raises(AttributeError, match="communication hook"):
        later.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ValueError, match="FSDP"):
        MasterGrads(fully_shard(nn.Linear(2, 2), mesh=grid(ranks, "dp")))


@on(2)
def test_a_gradient_penalty_is_averaged_too(ranks):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).to(ranks.device, torch.bfloat16)
    masters = MasterGrads(ddp := DistributedDataParallel(model))
    x = torch.full((1, 2), 1.0 + ranks.rank).to(model[0].weight).requires_grad_()
    (slope,) = torch.autograd.grad(ddp(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert_same_everywhere([parameter.grad.tolist() for parameter in masters.parameters()])


class Uneven(nn.Module):
    """Runs the layers that it is told to, each in a reentrant checkpoint."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4))
        self.to(device, torch.bfloat16)

    def forward(self, path, seed, boxed=False):
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
        x = x.to(self.layers[0].weight).requires_grad_() * 1
        for at in path:
            x = checkpoint(self.layers[at], x, use_reentrant=True)
        loss = x.float().square().mean()
        return SimpleNamespace(loss=loss) if boxed else loss


def assert_averaged(ranks, ddp, single, paths, boxed=False, extra=lambda: 0):
    ddp.zero_grad(), single.zero_grad()
    output = ddp(paths[ranks.rank], ranks.rank, boxed)
    ((output.loss if boxed else output) + extra()).backward()
    for rank in range(ranks.world):
        single(paths[rank], rank).backward()
    for ours, theirs in zip(ddp.parameters(), single.parameters()):
        expected = None if theirs.grad is None else theirs.grad / ranks.world
        torch.testing.assert_close(ours.grad, expected, rtol=1e-6, atol=1e-7)
    assert_same_everywhere([p.grad is None or p.grad.tolist() for p in ddp.parameters()])


def uneven(ranks, **settings):
    ddp = DistributedDataParallel(Uneven(ranks.device), bucket_cap_mb=2e-4, **settings)
    MasterGrads(single := Uneven(ranks.device))
    return ddp, MasterGrads(ddp), single


@on(2)
@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("boxed", [False, True])
def test_ranks_that_use_different_parameters_get_the_same_mean(ranks, find_unused, boxed):
    ddp, _, single = uneven(ranks, find_unused_parameters=find_unused)
    paths = [[0, 1, 2, 3], [0, 1, 2, 2, 3], [0, 2, 2], [3, 0, 1, 2, 3], [3, 3], [1]]
    for pair in product(paths if boxed else [*paths, []], repeat=2):
        assert_averaged(ranks, ddp, single, pair, boxed)


@on(2)
def test_a_loss_on_the_masters_does_not_end_the_reduction_early(ranks):
    ddp, masters, single = uneven(ranks)
    for boxed in (False, True):
        penalty = lambda: sum(0 * p.sum() for p in masters.parameters())  # noqa: E731
        assert_averaged(ranks, ddp, single, [range(4)] * 2, boxed, extra=penalty)


@on(2)
def test_a_layer_that_is_unfrozen_later_is_averaged_in_fp32(ranks):
    model, single = Uneven(ranks.device), Uneven(ranks.device)
    MasterGrads(single)
    model.layers[1].requires_grad_(False)
    MasterGrads(ddp := DistributedDataParallel(model, bucket_cap_mb=2e-4))
    ddp(range(4), 0).backward()
    model.requires_grad_()
    assert_averaged(ranks, ddp, single, [range(4)] * 2)


@on(2)
def test_ddp_is_copied_wrapped_again_and_given_back(ranks):
    ddp, masters, single = uneven(ranks)
    paths = [range(4)] * 2
    assert_averaged(ranks, copy.deepcopy((ddp, masters))[0], single, paths)
    ddp(range(4), 0)  # no backward pass follows
    assert_averaged(ranks, DistributedDataParallel(ddp.module), single, paths)
    ddp, masters, _ = uneven(ranks)
    masters.remove()
    ddp(range(4), ranks.rank).backward()
    assert all(parameter.grad.dtype is torch.bfloat16 for parameter in ddp.parameters())
    assert_same_everywhere([parameter.grad.tolist() for parameter in ddp.parameters()])


@on(2, nccl=False)
@pytest.mark.parametrize("make", [torch.optim.AdamW, gradnorm.optim.AdamW])
def test_distributed_checkpoint_names_an_optimizers_masters(ranks, make):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def new_run():
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(2, 1).bfloat16())
        masters = MasterGrads(model)
        return model, masters, make(masters.parameters())

    def step(model, masters, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([3.0, 4.0]).bfloat16()).square().backward()
        optimizer.step()
        return torch.cat([master.flatten() for master in masters.parameters()])

    run, resumed = new_run(), new_run()
    step(*run)
    weights, state = copy.deepcopy(get_state_dict(run[0], run[2]))
    assert state["state"].keys() == {"weight", "bias"}
    set_state_dict(resumed[0], resumed[2], model_state_dict=weights, optim_state_dict=state)
    resumed[1].load_state_dict(run[1].state_dict())
    assert torch.equal(step(*resumed), step(*run))
    master = next(run[1].parameters())
    assert not (master == run[0].module.weight).all() and (master == master.detach()).all()
