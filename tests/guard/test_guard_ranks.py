"""The guard on real ranks. The NaN is on one of them."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, collectives, grid, on
from guarding import assert_same_bits, batch, installed, network, values_of
from syncs import no_sync
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP


def _fsdp2(model, ranks):
    fully_shard(model[0], mesh=grid(ranks, "dp"))
    return fully_shard(model, mesh=grid(ranks, "dp"))


def _fsdp1(model, **options):
    return FSDP(model, device_id=model[0].weight.device, **options)


WRAPPERS = {
    "DDP": lambda model, ranks: DDP(model),
    "DDP with bucket views": lambda model, ranks: DDP(model, gradient_as_bucket_view=True),
    "ZeRO": lambda model, ranks: DDP(model),
    "FSDP1": lambda model, ranks: _fsdp1(model),
    "FSDP1 with its parameters": lambda model, ranks: _fsdp1(model, use_orig_params=True),
    "FSDP2": _fsdp2,
}


def train(ranks, name, *, clips=True, bad=(), left_out=(), how="batch"):
    inner = network(ranks.device)
    model, is_last = WRAPPERS[name](inner, ranks), ranks.rank == ranks.world - 1
    optimizer = optim.AdamW(model.parameters())
    if name == "ZeRO":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW)
    for step in (step for step in range(5) if step not in left_out):
        optimizer.zero_grad()
        is_bad = step in bad and is_last
        inner[2].factor = math.nan if is_bad and how == "backward" else 1
        x = batch(step, ranks.device, rank=ranks.rank, is_bad=is_bad and how == "batch")
        model(x).square().mean().backward()
        if clips and isinstance(model, FSDP):
            model.clip_grad_norm_(0.1)
        elif clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if is_bad and how == "late":
            last = [p.grad for p in model.parameters() if p.grad is not None][-1]
            getattr(last, "_local_tensor", last).fill_(math.nan), last.mul_(1)
        optimizer.step()
    return values_of(model, optimizer)


@on(2)
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize(("how", "clips"), [("batch", False), ("backward", True), ("late", True)])
def test_all_ranks_end_as_if_the_bad_step_had_not_been(ranks, name, how, clips):
    with installed(guard=False):
        expected = train(ranks, name, clips=clips, left_out=[0, 3])
    with installed() as run:
        assert_same_bits(train(ranks, name, clips=clips, bad=[0, 3], how=how), expected)
    assert "guarded 5 steps and skipped 2." in run.summary
    assert_same_everywhere(run.summary.splitlines()[:2])
    if not ranks.rank:
        assert [each.step for each in run.findings] == [0, 3]
        assert run.runs[0].history.names == [name for name, _ in network().named_parameters()]
        assert how != "backward" or "reached 4 of 6" in run.findings[1].summary


@on(2, nccl=False)
@pytest.mark.parametrize("name", ["DDP", "FSDP1", "FSDP2"])
def test_adamw_on_the_kernel(ranks, name):
    with installed(guard=False):
        expected = train(ranks, name, left_out=[3])
    with installed(adamw=True) as run:
        found = train(ranks, name, bad=[3])
    # The bias before a batch norm has only rounding errors as its gradient, which Adam amplifies.
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-3)
    assert "5 steps of AdamW ran on gradnorm's kernel" in run.summary


@on(4, nccl=False)
def test_copies_of_shards_count_once(ranks):
    model, whole = network()[2:], network()[2:].double()
    fully_shard(model, mesh=grid(ranks, "copies", "dp"))
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        model(batch(0)).sum().backward(), whole(batch(0).double()).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step()
    exact = torch.cat([p.grad.flatten() for p in whole.parameters()]).norm().item()
    assert ranks.rank or run.runs[0].lines.total_norm.item() == pytest.approx(exact, 1e-6)


@on(2, nccl=False)
@pytest.mark.parametrize("layout", ["by hand", "rank 0 alone", "no_sync", "a DDP of one"])
def test_where_it_cannot_be_sure_it_says_so_once_and_takes_no_collective(ranks, layout):
    groups = [dist.new_group([rank]) for rank in range(2)]
    model = network()
    if layout in ("no_sync", "a DDP of one"):
        model = DDP(model, process_group=None if layout == "no_sync" else groups[ranks.rank])
    if layout == "rank 0 alone" and ranks.rank:
        return
    with installed() as run, model.no_sync() if layout == "no_sync" else nullcontext():
        optimizer = optim.SGD(model.parameters())
        for step in range(3):
            model(batch(step, is_bad=step == 2)).sum().backward()
            with collectives() as seen:
                optimizer.step()
            assert not seen
    assert run.summary.count("only watches SGD") == 1 and "guarded no optimizer step" in run.summary
    assert "At step 2" in run.summary and next(model.parameters()).isnan().all()
    assert ranks.rank or not run.runs[0].lines.skipped.any()


@on(2, nccl=False)
def test_join_does_not_hang_and_the_ranks_stay_equal(ranks):
    model = DDP(nn.Linear(8, 8))
    with installed() as run, model.join():
        optimizer = optim.SGD(model.parameters())
        for step in range(2 + 2 * ranks.rank):
            optimizer.zero_grad()
            model(batch(step, is_bad=step % 2 and ranks.rank)).sum().backward(), optimizer.step()
    assert model.module.weight.isfinite().all() and f"skipped {1 + ranks.rank}." in run.summary
    assert_same_everywhere(model.module.weight.tolist())


@on(2, nccl=False)
def test_a_scaler_that_skips_on_one_rank_alone(ranks):
    model, scaler = DDP(nn.Linear(8, 8)), torch.amp.GradScaler("cpu")
    with installed():
        optimizer, before = optim.SGD(model.parameters()), values_of(model)
        scaler.scale(model(batch(0)).sum()).backward()
        model.module.bias.grad *= math.inf if ranks.rank else 1
        scaler.step(optimizer)
    assert_same_bits(values_of(model), before)


@on(2, nccl=False)
def test_the_stages_of_a_pipeline_skip_together(ranks):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = nn.Linear(8, 8)
    with installed() as run:
        optimizer, before = optim.SGD(model.parameters()), values_of(model)
        stage = PipelineStage(model, ranks.rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
        schedule.step(target=batch(1)) if ranks.rank else schedule.step(batch(0))
        model.bias.grad *= math.nan if ranks.rank else 1
        optimizer.step()
    assert_same_bits(values_of(model), before)
    assert "guarded 1 step and skipped 1." in run.summary


@on(2, gloo=False)
@pytest.mark.parametrize("name", ["DDP", "FSDP2"])
def test_under_nccl_only_the_first_step_waits(ranks, name):
    model = WRAPPERS[name](network(ranks.device), ranks)
    with installed() as run:
        optimizer = optim.AdamW(model.parameters(), fused=True)
        for step in range(20):
            optimizer.zero_grad()
            model(batch(step, ranks.device, is_bad=step == 9 and not ranks.rank)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            with no_sync() if step else nullcontext():
                optimizer.step()
    assert "skipped 1." in run.summary and all(x.isfinite().all() for x in values_of(model))
