"""What only CUDA tensors show of a Clipper's step: graphs, devices and host syncs."""

import gc
import math

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import on
from oracle import holding
from syncs import count_syncs, no_sync
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

import gradnorm.optim
from gradnorm import Clipper
from gradnorm.policies import AdaGC, PerGroup, ZClip

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]


def captured(call):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return graph, result


def with_gradients(*devices, dtype=torch.float32):
    parameters = [nn.Parameter(torch.zeros(2, device=each, dtype=dtype)) for each in devices]
    for parameter in parameters:
        parameter.grad = torch.tensor([3.0, 4.0]).to(parameter)
    return parameters


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD, gradnorm.optim.AdamW])
def test_a_fused_optimizer_with_a_cpu_parameter_is_skipped(devices, make):
    parameters = with_gradients(*devices)
    optimizer, clipper = make(parameters, fused=True), Clipper(parameters)
    for value in (math.nan, 1.0, math.nan, 1.0):
        before = oracle.copies(parameters)
        parameters[devices.index("cuda")].grad[0] = value
        assert clipper.step(optimizer).skipped == math.isnan(value)
        assert [*map(torch.equal, parameters, before)] == [math.isnan(value)] * 2


def test_the_loss_scale_reaches_a_fused_optimizers_cpu_parameter():
    parameters = with_gradients("cuda", "cpu", dtype=torch.float16)
    scaler = torch.amp.GradScaler(init_scale=4)
    scaler.scale(torch.ones((), device="cuda"))
    Clipper(parameters, 99).step(optim.SGD(parameters, 1, fused=True), scaler)
    assert [parameter.tolist() for parameter in parameters] == [[-0.75, -1]] * 2


@pytest.mark.parametrize(
    ("make", "syncs"),
    [
        (lambda p: optim.AdamW(p, fused=True), [0, 0, 0]),
        (gradnorm.optim.AdamW, [0, 0, 0]),
        # Until it has its momentum, SGD is skipped on the host, and a skip shows the counters.
        (lambda p: optim.SGD(p, momentum=0.5, fused=True), [2, 1, 0]),
        (optim.SGD, [2, 1, 2]),
    ],
)
def test_an_optimizer_with_a_hook_is_told_to_skip(make, syncs):
    (parameter,) = with_gradients("cuda")
    optimizer, clipper, counted = make([parameter]), Clipper([parameter]), []
    optimizer.register_step_pre_hook(lambda *_: None)
    for value in (math.nan, 1.0, math.nan):
        before = parameter.detach().clone()
        parameter.grad.fill_(value)
        with count_syncs() as seen:
            clipper.step(optimizer)
        counted.append(seen.count)
        assert torch.equal(parameter, before) == math.isnan(value)
    assert counted == syncs


@pytest.mark.parametrize("first", [0.5, ZClip(max_norm=0.5), AdaGC(max_norm=0.5)])
def test_an_eager_step_after_a_captured_first_one(gpu, first):
    parameters = with_gradients(gpu, gpu)
    clipper = Clipper(parameters, PerGroup({"1": first}, 2))
    graph, in_graph = captured(clipper.clip_)
    assert clipper.clip_().max_norm.sort().values.tolist() == [0.5, 2]
    assert [p.grad.norm().item() for p in parameters] == pytest.approx([2, 0.5], 1e-5)
    graph.replay()
    assert in_graph.max_norm.sort().values.tolist() == [0.5, 2]


def test_a_graph_of_a_step_with_more_parameters_than_the_clipper_has(gpu):
    ours, other = with_gradients(gpu, gpu)
    optimizer, clipper = optim.SGD([ours, other], 1, fused=True), Clipper([ours])
    with pytest.warns(UserWarning, match="not counted"):
        graph, _ = captured(lambda: clipper.step(optimizer))
    clipper.step(optimizer)
    graph.replay()
    oracle.assert_weights(nn.ParameterList([ours, other]), [-1.2, -1.6, -6, -8])


def test_a_graph_keeps_the_numbers_that_it_captured(gpu):
    parameters = with_gradients(gpu, gpu)
    groups = [{"params": [parameter], "max_norm": 9.0} for parameter in parameters]
    clipper = Clipper(groups)
    clipper.clip_()
    graph, report = captured(clipper.clip_)
    groups[0]["max_norm"] = 7.0
    assert clipper.clip_().max_norm.tolist() == [7, 9, 1]
    graph.replay()
    assert report.max_norm.tolist() == [9, 9, 1]


def test_what_a_graph_cannot_hold_is_refused_by_name():
    parameters, on_cpu = with_gradients("cuda"), torch.tensor(1.0)
    plain, fused = Clipper(parameters), optim.SGD(parameters, fused=True)
    live, mixed = Clipper(parameters, on_cpu), Clipper(parameters + with_gradients("cpu"))
    raising, model = Clipper(parameters, on_nonfinite="raise"), nn.ParameterList(parameters)
    growing = Clipper(model)
    model.extend(with_gradients("cuda"))
    calls = {
        "follow max_norm on the CPU": live.clip_,
        "follow loss_scale on the CPU": lambda: plain.clip_(on_cpu),
        "cannot follow max_norm": lambda: gradnorm.clip_grad_norm_(parameters, on_cpu),
        "fused=True": lambda: plain.step(optim.AdamW(parameters, capturable=True)),
        "before_step": lambda: plain.before_step(fused),
        "not on a GPU": mixed.clip_,
        "on_nonfinite": raising.clip_,
        "set up its state": lambda: Clipper(parameters),
        "take one step": growing.clip_,
    }
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for message, call in calls.items():
            with pytest.raises((ValueError, RuntimeError), match=message):
                call()
    assert growing.clip_().total_norm.item() == pytest.approx(50**0.5)


def test_gradients_that_change_their_device_leak_nothing():
    parameters = with_gradients("cpu", "cuda")
    clipper, on_cpu, held = Clipper(parameters, ZClip(max_norm=99)), parameters[0].grad, []
    for step in range(8):
        parameters[0].grad = on_cpu if step % 2 else None
        assert clipper.clip_().total_norm.item() == pytest.approx(50**0.5 if step % 2 else 5)
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[2:4] == held[6:] and clipper.state_dict()["state"]["steps"] == 8


@on(2, gloo=False)
def test_collectives_of_offloaded_gradients_use_the_parameters_gpu(ranks):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "allreduce" in function.__name__:
                seen.append(args[0][0].device)
            return function(*args, **(kwargs or {}))

    own, seen = torch.device("cuda", ranks.rank), []
    with torch.cuda.device(0):  # as without set_device
        clipper = Clipper(
            with_gradients(own),
            group=dist.group.WORLD,
            grad_of=lambda *_: torch.tensor([3.0, 4.0]),
            statistics=True,
        )
        with Spy():
            assert clipper.clip_().total_norm.item() == pytest.approx(5 * ranks.world**0.5)
    assert seen == [own] * 3


@on(2, gloo=False)
def test_a_first_step_across_ranks_is_captured_and_then_an_eager_one_runs(ranks):
    clipper = Clipper(with_gradients("cuda"), 99, group=dist.group.WORLD, per_parameter=True)
    graph, report = captured(clipper.clip_)
    assert clipper.clip_().norms() == {"0": pytest.approx(5 * ranks.world**0.5)}
    graph.replay()
    assert report.norms() == {"0": pytest.approx(5 * ranks.world**0.5)}


def batch_norm_run():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).cuda()
    model.register_buffer("average", torch.zeros(2, device="cuda"))
    inputs, clipper = torch.randn(4, 2, device="cuda"), Clipper(model)
    optimizer = optim.SGD(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        model.average += inputs.mean(0)
        model(inputs)[0].sum().backward()
        clipper.step(optimizer)

    return model, inputs, step


@pytest.mark.parametrize("in_graph", [False, True])
def test_running_statistics_are_restored_without_a_sync(in_graph):
    model, inputs, step = batch_norm_run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    run = captured(step)[0].replay if in_graph else step
    first = model[1].running_mean.clone()
    with no_sync():
        run()
        second = model[1].running_mean.clone()
        inputs.fill_(math.nan)
        run()
    assert torch.equal(model[1].running_mean, second) and not torch.equal(first, second)


def test_a_model_that_moves_to_the_gpu_keeps_state_and_statistics():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    clipper = Clipper(model, ZClip())
    model(torch.randn(4, 2))[0].sum().backward()
    clipper.clip_()
    before = model[1].running_var.clone()
    model.cuda()(torch.full((4, 2), math.nan, device="cuda"))[0].sum().backward()
    assert clipper.clip_().skipped and torch.equal(model[1].running_var.cpu(), before)
    assert clipper.state_dict()["state"]["steps"] == 1


def test_a_checkpoint_reaches_a_graph(gpu):
    clipper = Clipper(holding(torch.ones(1, device=gpu)), gradnorm.policies.ClipMeter(mom=1))
    graph, report = captured(clipper.clip_)
    state = clipper.state_dict()
    clipper.load_state_dict(state | {"state": {"value": state["state"]["value"] * 0 + 4}})
    graph.replay()
    assert report.max_norm == 6


def test_a_captured_threshold_cannot_be_replaced():
    clipper = Clipper(with_gradients("cuda"), 1.0)
    clipper.clip_()
    captured(clipper.clip_)
    clipper.max_norm = 1
    with pytest.raises(RuntimeError, match="tensor on the GPU"):
        clipper.max_norm = 2


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("micro_batches", [False, True])
def test_eager_steps_on_a_replayed_backward_go_on_after_an_exception(scaled, micro_batches):
    def backward():
        model.zero_grad(set_to_none=False)
        scaler.scale(model(x)).backward()

    model, x = oracle.net().cuda(), torch.tensor([3.0, 4.0], device="cuda")
    scaler, optimizer = torch.amp.GradScaler(enabled=scaled), optim.SGD(model.parameters(), 1)
    clipper = Clipper(model, micro_batches=micro_batches)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        backward()
    torch.cuda.synchronize()
    graph = captured(backward)[0]
    graph.replay()
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        clipper.step(optimizer, scaler)
    for _ in range(3):
        graph.replay()
        optimizer.load_state_dict(optimizer.state_dict())
        assert clipper.step(optimizer, scaler).total_norm == 5
        scaler.update()
    assert model.weight[0].tolist() == pytest.approx([-1.8, -2.4])
