"""`micro_batches=True` and `note`: each pass's norm against float64, and who is blamed."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, collectives, grid, on
from histories import latest_in
from oracle import holding
from syncs import no_sync
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import gradnorm
from gradnorm import Clipper, MasterGrads
from gradnorm.diagnose import files


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            is_plain = self.reentrant is None
            x = layer(x) if is_plain else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x.float().square().mean()


def true_norm(model, batch, p=2):
    twin = Model().double()
    twin.load_state_dict(model.state_dict())
    gradients = torch.autograd.grad(twin(batch.cpu().double()), list(twin.parameters()))
    return float(torch.cat([each.flatten() for each in gradients]).norm(p))


def batches(count=3, device="cpu"):
    return list(torch.randn(count, 16, 4).to(device))


def close(expected, tolerance=1e-5):
    return pytest.approx(expected, tolerance)


@pytest.mark.parametrize(("reentrant", "p"), [(None, 2), (False, 1), (True, math.inf)])
def test_each_pass_is_measured_and_no_gradient_changes(device, reentrant, p):
    model = Model(reentrant).to(device)
    twin, clipper = copy.deepcopy(model), Clipper(model, "inf", p, micro_batches=True)
    for count in (3, 1):
        for batch in (given := batches(count, device)):
            model(batch).backward(), twin(batch).backward()
        norms = clipper.clip_().micro_batch_norms()
        assert norms == close([true_norm(model, batch, p) for batch in given])
        assert all(map(torch.equal, *([w.grad for w in m.parameters()] for m in (model, twin))))


def test_autograd_need_not_copy_a_gradient():
    model, seen = Model(), []
    clipper = Clipper(model, micro_batches=True)
    model.layers[0].bias.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    model(batches()[0]).backward()
    assert seen == [model.layers[0].bias.grad.data_ptr()] and clipper


@pytest.mark.parametrize("unscaled", [False, True])
def test_the_loss_scale_is_taken_off(unscaled):
    model, scaler, (batch,) = Model(), torch.amp.GradScaler("cpu", 1024), batches(1)
    optimizer, clipper = torch.optim.SGD(model.parameters(), 0), Clipper(model, micro_batches=True)
    scaler.scale(model(batch)).backward()
    if unscaled:
        scaler.unscale_(optimizer)
    assert clipper.step(optimizer, scaler).micro_batch_norms() == close([true_norm(model, batch)])
    assert clipper._history().loss_scale.tolist() == [1024]


def test_masters_frozen_and_sparse_parameters():
    model, (batch,) = Model().bfloat16(), batches(1)
    model.layers[1].requires_grad_(False)
    clipper = Clipper(model, micro_batches=True)
    model.requires_grad_()
    model(batch.bfloat16()).backward()
    assert clipper.clip_().micro_batch_norms() == close([true_norm(model, batch)], 0.02)
    model.zero_grad()
    clipper = Clipper(MasterGrads(model), micro_batches=True)
    model(batch.bfloat16()).backward()
    assert clipper.clip_().micro_batch_norms() == close([true_norm(model, batch)], 0.02)
    clipper = Clipper(table := nn.Embedding(5, 4, sparse=True), micro_batches=True)
    table(torch.tensor([1, 1])).sum().backward()
    assert clipper.clip_().micro_batch_norms() == [4]


def test_what_is_no_pass_of_this_step():
    model, (first, second) = Model(), batches(2)
    clipper = Clipper(model, micro_batches=True)
    model(first).backward()
    with pytest.raises(ValueError):
        clipper.clip_(loss_scale=-1)
    torch.autograd.grad(model(first), list(model.parameters()))
    failing = model.layers[0].bias.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(first).backward()
    failing.remove()
    model(second).backward(inputs=list(model.parameters()))
    assert clipper.clip_().micro_batch_norms() == close([true_norm(model, second)])
    assert clipper.clip_().micro_batch_norms() == []


def test_new_parameters_are_followed_and_a_dropped_clipper_leaves_no_hooks():
    model, (batch,) = Model(), batches(1)
    clipper = Clipper(model, micro_batches=True)
    model.layers[1] = nn.Linear(4, 4)
    for expected in ([], [true_norm(model, batch)]):
        model(batch).backward()
        assert clipper.clip_().micro_batch_norms() == close(expected)
    del clipper
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_what_it_cannot_see_is_refused():
    with pytest.raises(ValueError, match="cannot see gradients that come from `grad_of`"):
        Clipper(Model(), grad_of=lambda name, parameter: parameter.grad, micro_batches=True)
    with pytest.raises(ValueError, match="needs a history"):
        Clipper(Model(), history=0, micro_batches=True)
    with pytest.raises(ValueError, match="saw no backward pass"):
        Clipper(holding(torch.ones(2)), micro_batches=True).clip_()
    with pytest.raises(RuntimeError, match="micro_batches=True"):
        Clipper(holding(torch.ones(2))).clip_().micro_batch_norms()
    with pytest.raises(TypeError, match="not str"):
        Clipper(Model()).note("0.5")
    model = Model(reentrant=True)
    model.layers[2] = model.layers[1]
    clipper = Clipper(model, micro_batches=True)
    model(batches()[0]).backward()
    with pytest.raises(ValueError, match=r"'layers\.1\..*use_reentrant=False"):
        clipper.clip_()


def train(model, clipper, steps, spoil=lambda step, index: 1, passes=3):
    device = next(model.parameters()).device
    for step in steps:
        model.zero_grad()
        for index in range(passes):
            is_early = index < passes - 1 and hasattr(model, "no_sync")
            with model.no_sync() if is_early else nullcontext():
                loss = model(torch.randn(64, 4, device=device) * spoil(step, index))
                clipper.note(loss, torch.arange(2, device=device) + 10 * step + index)
                loss.backward()
        report = clipper.clip_()
    return report


@pytest.mark.parametrize(("passes", "factor"), [(3, 30), (3, math.nan), (70, math.nan)])
def test_the_pass_and_its_label_are_named(passes, factor, tmp_path):
    model, bad = Model(), (20 if passes == 3 else 1, passes - 2)
    clipper = Clipper(model, micro_batches=True)
    train(model, clipper, range(bad[0] + 2), lambda *at: factor if at == bad else 1, passes)
    (finding,) = copy.deepcopy(clipper).findings()
    label = 10 * bad[0] + bad[1]
    assert (finding.kind, finding.step, finding.micro_batch) == ("batch", *bad)
    assert (finding.rank, finding.label) == (0, str([label, label + 1]))
    clipper.save_history(tmp_path / "run")
    assert latest_in(files.load(tmp_path / "run")) == finding


def test_a_negative_nan_loss_keeps_a_column_that_passes_share():
    model = nn.Linear(2, 1)
    clipper = Clipper(model, micro_batches=True)
    for index in range(70):
        clipper.note(torch.tensor(-math.nan if index == 1 else 1.0))
        model(torch.ones(2)).backward()
    clipper.clip_()
    assert clipper._history().pass_losses[0].isnan().nonzero().tolist() == [[1]]


def test_losses_rates_and_weights_are_recorded(device):
    model = nn.Linear(2, 1, bias=False).to(device)
    optimizer, clipper = torch.optim.SGD(model.parameters()), Clipper(model, history=20)
    for step in range(34):
        model.weight.detach().copy_(torch.tensor([3.0, 4.0]) * step)
        model.weight.grad, rate = torch.ones_like(model.weight), step / 4
        optimizer.param_groups[0]["lr"] = torch.tensor(rate) if step == 32 else rate
        if step in (12, 31):
            clipper.note(1.0), clipper.note(torch.tensor([2.0, 4.0], device=device))
        clipper.step(optimizer)
    history = clipper._history()
    assert history.rate.tolist() == [step / 4 for step in range(14, 34)]
    assert history.steps[history.has_loss].tolist() == [31] and history.loss[-3] == 2
    assert history.steps[history.weight_rows].tolist() == [16, 32]
    assert history.weight_norms.tolist() == [[80], [160]]


def wrapped(ranks, wrapper):
    torch.manual_seed(0)
    plain = Model(reentrant=False)
    model = copy.deepcopy(plain).to(ranks.device)
    torch.manual_seed(ranks.rank)
    if wrapper == "fsdp2":
        for module in (*model.layers[1:], model):
            fully_shard(module, mesh=grid(ranks, "dp"))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    replicas = dist.group.WORLD if wrapper == "replicas" else None
    return plain, model, Clipper(model, replicas=replicas, micro_batches=True)


@on(2)
@pytest.mark.parametrize("wrapper", ["ddp", "replicas", "fsdp2"])
def test_the_rank_is_named(ranks, wrapper):
    (plain, model, clipper), last = wrapped(ranks, wrapper), ranks.world - 1
    for batch in (given := batches(2, ranks.device)):
        model(batch).backward()
    with collectives() as seen:
        report = clipper.clip_()
    assert report.micro_batch_norms() == close([true_norm(plain, batch) for batch in given])
    assert ranks.world == 1 or (len(seen), seen[-1][1]) == (2, 1024)

    def spoil(step, index):
        return math.nan if (step % 5, index, ranks.rank) == (2, 1, last) else 1

    train(model, clipper, range(1, 4), spoil, passes=2)
    finding = clipper.explain()
    assert (finding.kind, finding.step, finding.rank, finding.micro_batch) == ("batch", 2, last, 1)
    assert finding.label == ("[21, 22]" if ranks.rank == last else None)
    if ranks.world > 1 and wrapper == "ddp":
        train(model, clipper, range(4, 30), spoil, passes=2)
        assert (clipper.explain().kind, clipper.explain().rank) == ("rank", last)
        assert_same_everywhere(clipper.explain())


@on(2, nccl=False)
@pytest.mark.parametrize("wrapper", ["ddp", "replicas"])
def test_a_refusal_on_one_rank_leaves_none_waiting(ranks, wrapper):
    _, model, clipper = wrapped(ranks, wrapper)
    model(batches()[0]).backward()
    with pytest.raises((ValueError, RuntimeError)):
        clipper.clip_(loss_scale=-1 if ranks.rank else None)
    assert len(train(model, clipper, range(1)).micro_batch_norms()) == 3


@on(2, nccl=False)
def test_layouts_that_it_cannot_see(ranks):
    weight = nn.Parameter(distribute_tensor(torch.ones(4), grid(ranks, "tp"), [Shard(0)]))
    with pytest.raises(ValueError, match="cannot see the DTensor 'w'"):
        Clipper({"w": weight}, micro_batches=True)
    with pytest.raises(ValueError, match="split among the ranks of `group`"):
        Clipper(Model(), group=dist.group.WORLD, micro_batches=True)


@pytest.mark.gpu
def test_no_sync_and_a_stall_is_still_noticed(gpu):
    model = Model()
    clipper = Clipper(model, micro_batches=True, statistics=True)
    train(model.to(gpu), clipper, range(2), passes=1)
    with pytest.warns(UserWarning, match="From step 2 every gradient was zero"), no_sync():
        for _ in range(94):  # 32 make it a fact, and the look at a GPU's history comes late
            model.zero_grad()
            clipper.note(loss := model(torch.ones(4, device=gpu)) * 0, torch.ones(2, device=gpu))
            loss.backward()
            clipper.clip_()


@pytest.mark.gpu
@pytest.mark.parametrize("captured", ["step", "pass"])
def test_in_a_cuda_graph(gpu, captured):
    model, static = Model().to(gpu), torch.randn(2, 16, 4, device=gpu)
    rate = torch.zeros((), device=gpu)
    optimizer = gradnorm.optim.AdamW(model.parameters(), rate)
    clipper = Clipper(model, micro_batches=True, statistics=True)

    def one_pass(batch):
        clipper.note(loss := model(batch))
        loss.backward()

    def step():
        optimizer.zero_grad(set_to_none=False)
        one_pass(static[0]), one_pass(static[1])
        return clipper.step(optimizer)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        report = step() if captured == "step" else one_pass(static[0])
    for replay in range(2):
        given = batches(2, gpu)
        expected = [true_norm(model, batch) for batch in given]
        loss = sum(model(batch).item() for batch in given) / 2
        rate.fill_(replay / 1024)
        with no_sync():
            if captured == "step":
                static.copy_(torch.stack(given))
                graph.replay()
            else:
                for batch in given:
                    static[0].copy_(batch)
                    graph.replay()
                report = clipper.step(optimizer)
        history = clipper._history()
        assert report.micro_batch_norms() == close(expected)
        assert history.pass_norms[-1].tolist() == close(expected)
        assert (history.loss[-1].item(), history.rate[-1].item()) == close((loss, replay / 1024))
        norms = [each.norm for each in report.statistics().values()]
        assert history.steps[-1] == replay + 1 and history.norms[-1].tolist() == close(norms)


def test_compiled_autograd_is_refused_by_name():
    torch.compiler.reset()
    model = torch.nn.Linear(2, 1)
    clipper = Clipper(model, micro_batches=True)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: model(torch.ones(2)).backward(), backend="eager")()
    with pytest.raises(ValueError, match="compiled autograd"):
        clipper.clip_()
