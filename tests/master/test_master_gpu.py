"""MasterGrads in CUDA graphs, across devices, and what it costs in host syncs."""

import copy

import pytest
import torch
from cluster import on
from oracle import same_bits
from syncs import count_syncs, no_sync
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradnorm

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:gradnorm skipped")]
OPTIMIZERS = {
    "ours": lambda parameters: gradnorm.optim.AdamW(parameters, 1e-3),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 1e-3, fused=True, capturable=True),
}


def network(device="cuda"):
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).to(device, torch.bfloat16)


class Run:
    """A training step on a batch that stays in one place, as a graph needs."""

    def __init__(self, model, optimizer="ours", **ddp):
        self.masters = gradnorm.MasterGrads(model)
        self.module, self.batch = model, next(model.parameters()).new_ones(4, 8)
        self.model = DistributedDataParallel(model, **ddp) if ddp else model
        self.optimizer = OPTIMIZERS[optimizer](self.masters.parameters())
        self.clipper = gradnorm.Clipper(self.masters, 0.1)

    def step(self):
        self.optimizer.zero_grad()
        for _ in range(2):
            self.model(self.batch).square().sum().backward()
        self.clipper.step(self.optimizer)

    def captured(self):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step()
        return graph

    def assert_same(self, other):
        assert all(map(same_bits, self.module.parameters(), other.module.parameters()))
        assert all(map(same_bits, self.masters.parameters(), other.masters.parameters()))


def twins(*arguments, **settings):
    """Two equal runs that have each taken a step, on a side stream as torch asks of a warm-up."""
    model = network()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        runs = [Run(each, *arguments, **settings) for each in (copy.deepcopy(model), model)]
        for run in runs:
            run.step()
        torch.cuda.synchronize()
    return runs


def assert_replays_follow(graph, captured, eager):
    for size in (1, torch.nan, 3):
        captured.batch.copy_(eager.batch.normal_().mul_(size))
        graph.replay(), eager.step()
        captured.assert_same(eager)
    assert captured.clipper.skipped_steps == 1


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_captured_step_gives_the_bits_of_an_eager_one(gpu, optimizer):
    captured, eager = twins(optimizer)
    graph = captured.captured()
    assert_replays_follow(graph, captured, eager)
    captured.step(), eager.step()
    captured.assert_same(eager)


@pytest.mark.parametrize("written", ["module", "masters"])
@pytest.mark.parametrize("then", ["replay", "step"])
def test_a_write_just_before_a_capture_is_not_lost(written, then):
    captured, eager = twins()
    weights = [next(getattr(run, written).parameters()) for run in (captured, eager)]
    for weight in weights:
        weight.detach().fill_(0.3)
    graph = captured.captured()
    for _ in range(2):
        graph.replay() if then == "replay" else captured.step()
        eager.step()
    captured.assert_same(eager)


def test_a_load_between_replays_is_not_lost():
    captured, eager = twins()
    graph, state = captured.captured(), network().state_dict()
    for run in captured, eager:
        run.module.load_state_dict(state)
    assert_replays_follow(graph, captured, eager)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_masters_take_no_sync(gpu, optimizer):
    run = Run(network(), optimizer)
    with no_sync():
        for _ in range(3):
            run.step()
            run.masters.state_dict(), run.module.state_dict()


@pytest.mark.two_gpus
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("elsewhere", ["cuda:1", "cpu"])
def test_a_model_that_spans_devices_skips_and_steps_as_one(gpu, optimizer, elsewhere):
    if (optimizer, elsewhere) == ("fused", "cpu"):
        pytest.skip("torch takes no capturable optimizer on the CPU")
    whole = Run(network(), optimizer)
    model = copy.deepcopy(whole.module)
    model[2].to(elsewhere).register_forward_pre_hook(lambda _, inputs: inputs[0].to(elsewhere))
    spread = Run(model, optimizer)
    for size in (1, torch.nan, 3):
        spread.batch.copy_(whole.batch.normal_().mul_(size))
        whole.step(), spread.step()
    for ours, theirs in zip(spread.masters.parameters(), whole.masters.parameters()):
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=2e-5)  # a step is 1e-3
    assert spread.clipper.skipped_steps == 1


@on(2, gloo=False)
def test_ddp_with_one_bucket_is_captured_with_its_all_reduce(ranks):
    captured, eager = twins(bucket_cap_mb=25)
    torch.manual_seed(ranks.rank)
    assert_replays_follow(captured.captured(), captured, eager)
    gradnorm.checks.assert_synced(captured.masters, None)


@on(2, gloo=False)
def test_ddp_with_several_buckets_refuses_a_capture(ranks):
    captured, _ = twins(bucket_cap_mb=1e-5)
    with pytest.raises(RuntimeError, match="bucket_cap_mb"):
        captured.captured()


@pytest.mark.parametrize(("megabytes", "expected"), [(25, 0), (1e-5, 1)])
@on(2, gloo=False)
def test_an_averaged_backward_pass_syncs_once_if_there_are_several_buckets(
    ranks, megabytes, expected
):
    run = Run(network(), bucket_cap_mb=megabytes)
    with no_sync(), run.model.no_sync():
        run.model(run.batch).sum().backward()
    with count_syncs() as syncs:
        run.model(run.batch).sum().backward()
    assert syncs.count == expected


class Branches(nn.Module):
    """Runs every other layer on a side stream."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 1, bias=False) for _ in range(6))
        self.side = torch.cuda.Stream()

    def forward(self, x):
        main, outputs = torch.cuda.current_stream(), []
        self.side.wait_stream(main)
        for at, layer in enumerate(self.layers):
            with torch.cuda.stream(self.side if at % 2 else main):
                outputs.append(layer(x))
        main.wait_stream(self.side)
        return sum(outputs)


@pytest.mark.parametrize("layers_in_a_bucket", [1, 2, 3, 6])
@on(2, gloo=False)
def test_ddp_waits_for_gradients_of_a_side_stream(ranks, layers_in_a_bucket):
    model = Branches().to("cuda", torch.bfloat16)
    ddp = DistributedDataParallel(model, bucket_cap_mb=layers_in_a_bucket * 32 / 2**20)
    gradnorm.MasterGrads(ddp)
    x = model.layers[0].weight.new_full((8,), 512**ranks.rank)
    for _ in range(3):
        model.zero_grad()
        with ddp.no_sync():
            ddp(x).backward()
        ddp(x).backward()
        assert torch.cat([layer.weight.grad for layer in model.layers]).eq(513).all()
