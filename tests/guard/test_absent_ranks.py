"""A rank leaves out a step that the others take. Nobody waits, and no sound program changes."""

import gc
import threading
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
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel as DDP

WRAPPERS = {
    "DDP": lambda model, ranks: DDP(model),
    "FSDP1": lambda model, ranks: FSDP(model, device_id=model[0].weight.device),
    "FSDP2": lambda model, ranks: fully_shard(model, mesh=grid(ranks, "dp")),
    "HSDP": lambda model, ranks: fully_shard(model, mesh=grid(ranks, "copies", "dp")),
    "compiled DDP": lambda model, ranks: torch.compile(DDP(model), backend="eager"),
}


def logs(model, ranks):
    dist.all_reduce(count := torch.ones((), device=ranks.device))
    assert count == ranks.world


@torch.no_grad()
def evaluates(model, ranks):
    model.eval()(batch(0, ranks.device)), model.train()


HABITS = {
    "nothing": lambda model, ranks: None,
    "logs": logs,
    "waits": lambda model, ranks: dist.barrier(),
    "gathers": lambda model, ranks: assert_same_everywhere("a text"),
    "evaluates": evaluates,
}


def train(ranks, name, *, bad=(), left_out=(), passes=1, before="nothing", after="nothing"):
    """Each rank looks at its own loss alone, as many scripts do. The ranks take turns at NaN."""
    model = WRAPPERS[name](network(ranks.device), ranks)
    optimizer = optim.AdamW(model.parameters())
    for step in (step for step in range(20) if step not in left_out):
        optimizer.zero_grad()
        for _ in range(passes):
            is_bad = step in bad and ranks.rank == step % ranks.world
            x = batch(step, ranks.device, rank=ranks.rank, is_bad=is_bad)
            (loss := model(x).square().mean()).backward()
        (getattr(model, "clip_grad_norm_", None) or _clip_of(model))(0.1)
        HABITS[before](model, ranks)
        if loss.isfinite():
            optimizer.step()
        HABITS[after](model, ranks)
    assert all(each.isfinite().all() for each in model.buffers())
    return values_of(nn.ParameterList(model.parameters()), optimizer)


def _clip_of(model):
    return lambda limit: nn.utils.clip_grad_norm_(model.parameters(), limit)


def assert_survives(ranks, name, **habits):
    with installed(guard=False):
        expected = train(ranks, name, left_out=(bad := [2, 3, 9, 16, 17]), **habits)
    with installed():
        assert_same_bits(train(ranks, name, bad=bad, **habits), expected)


@on(2)
@pytest.mark.parametrize("name", ["DDP", "FSDP1", "FSDP2"])
@pytest.mark.parametrize(("passes", "after"), [(2, "nothing"), (1, "logs")])
def test_the_run_ends_as_if_the_bad_steps_had_not_been(ranks, name, passes, after):
    assert_survives(ranks, name, passes=passes, after=after)


@on(2, nccl=False)
@pytest.mark.parametrize("name", ["DDP", "FSDP2"])
@pytest.mark.parametrize(
    ("before", "after"), [("logs", "nothing"), ("gathers", "waits"), ("nothing", "evaluates")]
)
def test_the_programs_own_collectives_around_the_step(ranks, name, before, after):
    assert_survives(ranks, name, before=before, after=after)


@on(2, nccl=False)
def test_a_compiled_wrapper(ranks):
    assert_survives(ranks, "compiled DDP", passes=2, after="logs")


@on(4, nccl=False)
@pytest.mark.parametrize("after", ["nothing", "logs"])
def test_copies_of_shards(ranks, after):
    assert_survives(ranks, "HSDP", after=after)


@on(2, nccl=False)
@pytest.mark.parametrize("absent_from", [(0,), (1,), (0, 1)])
def test_a_gan(ranks, absent_from):
    maker, critic = DDP(nn.Linear(8, 8)), DDP(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 1)))
    with installed():
        optimizers = optim.SGD(critic.parameters()), optim.SGD(maker.parameters())
        for step in range(5):
            for turn, optimizer in enumerate(optimizers):
                x = batch(step, is_bad=step == 3 and ranks.rank and turn in absent_from)
                optimizer.zero_grad()
                (loss := critic(maker(x) if turn else x).sum()).backward()
                if loss.isfinite():
                    optimizer.step()
            logs(maker, ranks)
    weights = torch.cat([p.flatten() for p in (*maker.parameters(), *critic.parameters())])
    assert weights.isfinite().all()
    assert_same_everywhere(weights.tolist())


@on(2, nccl=False)
@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_old_optimizer_that_one_rank_frees_sooner(ranks, is_replaced):
    model = DDP(network())
    with installed() as run:
        kept = [optim.SGD(model.module[0].parameters())]
        model(batch(0)).sum().backward(), kept[0].step()
        if ranks.rank:
            kept.clear(), gc.collect()
        optimizer = optim.SGD((model if is_replaced else model.module[4]).parameters())
        for step in range(3):
            model(batch(step)).sum().backward(), optimizer.step(), logs(model, ranks)
    assert "guarded 4 steps" in run.summary


@on(2, nccl=False)
@pytest.mark.parametrize("name", ["DDP", "FSDP2"])
def test_a_sound_step_has_one_all_reduce_of_the_guards(ranks, name):
    def count_in_last_step():
        model = WRAPPERS[name](network(), ranks)
        optimizer = optim.SGD(model.parameters())
        for step in range(4):
            with collectives() if step == 3 else nullcontext() as seen:
                model(batch(step)).sum().backward()
                logs(model, ranks), optimizer.step(), logs(model, ranks)
        return len(seen)

    plain = count_in_last_step()
    with installed():
        assert count_in_last_step() == plain + 1


@on(2, nccl=False)
def test_collectives_that_are_not_all_ranks_own_or_are_batched(ranks):
    """They come between backward and the step, but on some ranks only, or from another thread."""
    model, other = DDP(network()), dist.new_group()
    own = [dist.new_group([rank]) for rank in range(2)][ranks.rank]
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        for step in range(3):
            saver = threading.Thread(target=dist.barrier, args=[other])
            if ranks.rank:
                saver.start()
            model(batch(step)).sum().backward()
            if not ranks.rank:
                dist.barrier(own), saver.start(), saver.join()
            with dist.distributed_c10d._coalescing_manager():
                dist.broadcast(sent := torch.tensor(ranks.rank + 5), 0)
            optimizer.step(), saver.join()
            assert sent == 5
    assert "guarded 3 steps" in run.summary


@on(2, nccl=False)
def test_a_gradient_of_the_input_on_one_rank_alone(ranks):
    model = DDP(nn.Linear(8, 8))
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        for step in range(4):
            model(batch(step)).sum().backward(), optimizer.step()
            if step > 1 and not ranks.rank:
                torch.autograd.grad(model(x := batch(9).requires_grad_()).sum(), x)
            logs(model, ranks)
    assert "guarded 4 steps" in run.summary


@on(4, nccl=False)
@pytest.mark.parametrize("name", ["DDP", "FSDP2"])
def test_stages_take_their_passes_in_different_orders(ranks, name):
    mesh, model = grid(ranks, "pp", "dp"), nn.Linear(8, 8)
    if name == "DDP":
        model = DDP(model, process_group=mesh["dp"].get_group())
    else:
        fully_shard(model, mesh=mesh["dp"])
    index, group = mesh["pp"].get_local_rank(), mesh["pp"].get_group()
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        stage = PipelineStage(model, index, 2, torch.device("cpu"), group=group)
        schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
        for step in range(3):
            schedule.step(target=batch(9)) if index else schedule.step(batch(step))
            optimizer.step(), logs(model, ranks)
    assert "guarded 3 steps" in run.summary


@on(2, nccl=False)
def test_a_barrier_in_a_compiled_function(ranks):
    model = DDP(network())
    halved = torch.compile(lambda loss: (dist.barrier(), loss / 2)[1], backend="eager")
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        for step in range(3):
            halved(model(batch(step)).sum()).backward(), halved(torch.ones(())), optimizer.step()
    assert "guarded 3 steps" in run.summary


@on(2, nccl=False)
def test_a_group_that_is_written_in_python(ranks):
    class Group(dist.ProcessGroup):
        pass

    model = DDP(network())
    with installed():
        optimizer = optim.SGD(model.parameters())
        model(batch(0)).sum().backward(), optimizer.step()
        with pytest.raises(RuntimeError, match="No backend type"):
            Group(0, 1).allreduce([torch.ones(1)])


@on(2, gloo=False)
@pytest.mark.parametrize("name", ["DDP", "FSDP2"])
def test_passes_without_a_step_do_not_wait_for_the_device(ranks, name):
    model, x = WRAPPERS[name](network(ranks.device), ranks), batch(0, ranks.device)
    with installed() as run:
        optimizer = optim.AdamW(model.parameters(), fused=True)
        for step in range(8):
            with no_sync() if step > 5 else nullcontext():  # DDP waits to time its first ten passes
                for _ in range(2):
                    (loss := model(x).sum()).backward()
                    dist.all_reduce(loss.detach())
                optimizer.step()
    assert "guarded 8 steps" in run.summary
