"""A skipped step leaves the model as it was."""

import copy
import gc
import math
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from cluster import on
from syncs import no_sync
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gradnorm import _C, Clipper, MasterGrads, torch_private
from gradnorm.model import forwards
from gradnorm.policies import SkipSpikes

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:gradnorm. At step")
SOURCES = {
    "module": lambda model: model,
    "generator": nn.Module.parameters,
    "list": lambda model: [*model.parameters()],
    "groups": lambda model: optim.SGD(model.parameters()).param_groups,
}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def network():
    norms = nn.BatchNorm2d(3), nn.InstanceNorm2d(3, track_running_stats=True)
    return nn.Sequential(nn.Conv2d(1, 3, 3), norms[0], nn.ReLU(), nn.Conv2d(3, 3, 1), norms[1])


def backward(model, pixel=0.0):
    weight = next(model.parameters())
    images = torch.randn(4, 1, 5, 5)
    images[0, 0, 0, 0] = pixel
    model.zero_grad()
    model(images.to(weight))[:, :, 0, 0].float().square().sum().backward()


def statistics(model):
    return torch.cat([b.detach().cpu().double().flatten() for b in model.buffers()])


@pytest.mark.parametrize("pixel", [math.nan, math.inf])
@pytest.mark.parametrize("call", ["step", "before_step", "clip_"])
@each_source
def test_running_statistics_and_their_counts_go_back(pixel, call, source):
    optimizer = optim.SGD((model := network()).parameters())
    clipper = Clipper(source(model))
    for value in (pixel, 0.0, 1.0, pixel, pixel):
        before = statistics(model)
        backward(model, value)
        moved = statistics(model)
        report = getattr(clipper, call)(*[optimizer] * (call != "clip_"))
        assert report.skipped != math.isfinite(value) and not torch.equal(moved, before)
        assert torch.equal(statistics(model), before if report.skipped else moved)


class Averaging(nn.Module):
    """Keeps an average of its inputs, as a codebook does."""

    def __init__(self, write, persistent=True):
        super().__init__()
        self.weight, self.write = nn.Parameter(torch.ones(3)), write
        self.register_buffer("average", torch.zeros(3, 2).T, persistent)

    def forward(self, x):
        self.write(self, x.detach().clone())
        return (self.weight * x).sum()


WRITES = {
    "in place": lambda module, x: module.average.lerp_(x, 0.5),
    "through data": lambda module, x: module.average.data.lerp_(x, 0.5),
    "new data": lambda module, x: setattr(module.average, "data", module.average.lerp(x, 0.5)),
    "new tensor": lambda module, x: setattr(module, "average", module.average.lerp(x, 0.5)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("persistent", [True, False])
def test_any_write_of_forward_is_undone_after_nan_and_after_a_spike(place, write, persistent):
    model = Averaging(write, persistent).to(place)
    clipper = Clipper(model, SkipSpikes(window=4, warmup_steps=2))
    expected = torch.zeros(2, 3, dtype=torch.float64)
    for value in (math.nan, 1, 2, 1, 2, 1, 2, math.nan, 1e30, 1):
        model.zero_grad()
        for x in (value, 1):  # the second micro-batch must not hide the first
            model(torch.full((2, 3), float(x), device=place)).backward()
        with no_sync() if place == "cuda" and value == 1e30 else nullcontext():
            report = clipper.clip_()
        assert report.skipped == (value not in (1, 2))
        expected = expected if report.skipped else expected / 4 + value / 4 + 1 / 2
        assert torch.equal(model.average.cpu().double(), expected)


def test_a_users_tensor_that_became_a_buffer_is_not_overwritten():
    model = Averaging(None)
    model.write = lambda module, _: setattr(module, "average", batch)
    clipper = Clipper(model)
    model(batch := torch.full((3, 2), math.nan).T).backward()
    assert clipper.clip_().skipped and not model.average.any() and batch.isnan().all()


@pytest.mark.parametrize("when", ["before", "after evaluating", "between", "after"])
def test_writes_from_outside_forward_stay(place, when):
    clipper = Clipper(model := network().to(place))
    backward(model), clipper.clip_()
    variance = model[1].running_var.clone()

    def write(now):
        if when == now:
            (model[1].running_mean.data if now == "before" else model[1].running_mean).fill_(7)

    write("before")
    with torch.no_grad():
        model.eval()(torch.ones(1, 1, 5, 5, device=place))
    write("after evaluating")
    backward(model.train(), math.nan)
    write("between")
    backward(model, math.nan)
    write("after")
    assert clipper.clip_().skipped
    assert (model[1].running_mean == 7).all() and torch.equal(model[1].running_var, variance)


@pytest.mark.parametrize("kind", ["grows", "grows, persistent", "in place", "new tensor"])
def test_a_cache_that_forward_rebuilt_stays(kind):
    def rebuild(module, x):
        if len(x) > module.length:
            module.length = len(x)
            table = torch.arange(len(x) if "grows" in kind else 6) * float(len(x))
            module.table = module.table.copy_(table) if kind == "in place" else table

    model = Averaging(rebuild)
    model.register_buffer(
        "table", torch.zeros(6 * ("grows" not in kind) or 2), "persistent" in kind
    )
    model.length, clipper = 2, Clipper(model)
    model(torch.full((4, 3), math.nan)).backward()
    assert clipper.clip_().skipped and model.table[:4].tolist() == [0, 4, 8, 12]


def test_the_dynamic_rotary_table_of_a_llama_stays():
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    config = LlamaConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=1, max_position_embeddings=4, rope_parameters=rope,
    )  # fmt: skip
    clipper = Clipper(model := LlamaForCausalLM(config))
    first = model.model.rotary_emb.inv_freq.clone()
    (model(torch.ones(1, 16).long()).logits.sum() * math.nan).backward()
    rebuilt = model.model.rotary_emb.inv_freq.clone()
    assert clipper.clip_().skipped and not torch.equal(rebuilt, first)
    assert torch.equal(model.model.rotary_emb.inv_freq, rebuilt)


def test_a_constant_is_not_saved_until_it_is_written_after_all():
    model = Averaging(lambda *_: None)
    clipper = Clipper(model, history=0)

    def step(value=1.0):
        model.zero_grad()
        with mock.patch.object(_C, "restore", wraps=_C.restore) as restore:
            model(torch.full((2, 3), value)).backward()
            clipper.clip_()
        return restore.call_count

    copies = [step() for _ in range(7)]
    assert copies[0] and not any(copies[4:])
    assert not clipper._stepper.model.buffers.saved
    model.write = WRITES["through data"]
    step(), step(), step(math.nan)
    assert (model.average == 0.75).all()


@pytest.mark.parametrize("reentrant", [True, False])
def test_passes_that_checkpointing_runs_again_are_undone(reentrant):
    clipper = Clipper(model := network())
    before, images = statistics(model), torch.full((4, 1, 5, 5), math.nan, requires_grad=True)
    model[3:](checkpoint(model[:3], images, use_reentrant=reentrant)).sum().backward()
    assert clipper.clip_().skipped and torch.equal(statistics(model), before)


@pytest.mark.parametrize("how", ["module", "in place", "function"])
@pytest.mark.parametrize("source", ["module", "list"])
def test_a_compiled_model_is_restored_and_compiled_once(how, source):
    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model, graphs, options = network(), [], {"backend": count, "fullgraph": True}
    clipper, run = Clipper(SOURCES[source](model)), model
    if how == "in place":
        model = run = type("Own", (nn.Sequential,), {"forward": lambda self, x: self[0](x)})(model)
        model.compile(**options)
    else:
        run = torch.compile(model if how == "module" else lambda x: model(x), **options)
    for pixel in (math.nan, 0, 1, math.nan, 0):
        if how == "module":
            model[1].running_var.fill_(7)
        before = statistics(model)
        model.zero_grad()
        run(torch.randn(4, 1, 5, 5) + pixel)[:, :, 0].sum().backward()
        assert (
            bool(clipper.clip_().skipped)
            == torch.equal(statistics(model), before)
            == (pixel != pixel)
        )
    assert len(graphs) == 1


def test_a_skip_inside_a_closure_undoes_all_its_passes():
    def closure():
        backward(model, next(pixels))
        return torch.tensor(1.0)

    clipper = Clipper(model := network())
    before, pixels = statistics(model), iter([0.0, math.nan])
    assert clipper.step(optim.LBFGS(model.parameters()), closure=closure).skipped
    assert torch.equal(statistics(model), before)


@on(2, nccl=False)
def test_ddps_broadcast_between_micro_batches_is_no_write_from_outside(ranks):
    clipper = Clipper(model := network())
    wrapped, before = DistributedDataParallel(model), statistics(model)
    for pixel in (0.0 if ranks.rank else math.nan, 0.0):
        wrapped(torch.randn(4, 1, 5, 5) + pixel).sum().backward()
    assert clipper.clip_().skipped and torch.equal(statistics(model), before)


def trained_network():
    model = network()
    for _ in range(3):
        backward(model)
    return model


def load(model):
    model.load_state_dict(trained_network().state_dict())


def assign(model):
    model.load_state_dict(trained_network().state_dict(), assign=True)


def add_a_layer(model):
    model.append(nn.BatchNorm2d(3, affine=False))
    backward(model)
    model.clipper.clip_()


@pytest.mark.parametrize("change", [load, assign, nn.Module.double, add_a_layer])
@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy])
def test_the_values_to_go_back_to_follow_the_model(change, duplicate):
    model = trained_network()
    model.clipper = Clipper(model)
    change(model)
    model = duplicate(model)
    before = statistics(model)
    backward(model, math.nan)
    assert model.clipper.clip_().skipped and torch.equal(statistics(model), before)


def test_under_masters():
    clipper = Clipper(MasterGrads(model := trained_network().bfloat16()))
    before = statistics(model)
    backward(model, math.nan)
    assert clipper.clip_().skipped and torch.equal(statistics(model), before)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_scripted_model(is_traced):
    model, images = network()[:4], torch.randn(4, 1, 5, 5)
    model = torch.jit.trace(model, images) if is_traced else torch.jit.script(model)
    clipper = Clipper(model)
    model.load_state_dict(trained_network()[:4].state_dict())
    before = statistics(model)
    backward(model, math.nan)
    assert clipper.clip_().skipped and torch.equal(statistics(model), before)


def test_a_graph_that_is_kept_can_be_run_backward_again():
    clipper = Clipper(model := network())
    loss = model(torch.randn(4, 1, 5, 5)).square().sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
        assert not clipper.clip_().skipped


def test_the_model_keeps_no_trace_of_the_clipper():
    def interrupt(*_):
        raise KeyboardInterrupt

    clipper = Clipper(model := network(), history=0)
    backward(model), clipper.clip_()
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    with model[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        backward(model)
    assert b"gradnorm" not in pickle.dumps(model)
    load(twin := pickle.loads(pickle.dumps(model)))
    backward(twin)
    del clipper
    gc.collect()
    assert not model[1]._load_state_dict_post_hooks


@pytest.mark.gpu
def test_a_graph_restores_after_a_stray_pass_and_beside_a_buffer_on_the_cpu():
    def step():
        model(x).square().sum().backward()
        clipper.step(optimizer, zero_grad=True)

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).cuda()
    model.register_buffer("unused", torch.zeros(()))
    optimizer = optim.AdamW(model.parameters(), fused=True, capturable=True)
    clipper, x = Clipper(model), torch.randn(4, 2, device="cuda")
    step()
    with no_sync():
        step()
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()
    before = statistics(model)
    x.fill_(math.nan)
    graph.replay()
    assert torch.equal(statistics(model), before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf])
def test_a_batch_that_the_loop_drops_leaves_no_nan(device, dtype, value):
    model = Averaging(lambda module, x: None).to(device, dtype)
    model.register_buffer("running_var", torch.full((300,), -2.0).to(device, dtype))
    model.write = lambda *_: (model.running_var[1:].mul_(factor), model.average.data.add_(factor))
    clipper, x = Clipper(model), torch.ones(2, 3).to(device, dtype)
    for factor in 2, value, 2:
        loss = model(x)
        if factor == 2:
            loss.backward()
            assert not clipper.clip_().skipped
    assert model.running_var.tolist() == [-2] + [-4] * 299
    assert (model.average == (math.inf if value == math.inf else 2)).all()


def test_nan_from_a_method_that_checkpointing_runs_again_is_undone():
    class Model(nn.Linear):
        def averaged(self, x):
            self.average.lerp_(x.detach().mean(0), 0.5)
            return super().forward(x).sin()

        def forward(self, x):
            return checkpoint(self.averaged, x, use_reentrant=False)

    (model := Model(2, 1)).register_buffer("average", torch.ones(2))
    clipper = Clipper(model)
    model(torch.full((3, 2), math.nan)).sum().backward()
    assert clipper.clip_().skipped and model.average.tolist() == [1, 1]


def test_a_list_finds_a_model_that_is_run_through_a_method():
    class Model(nn.Sequential):
        def loss(self, x):
            return self[1](self[0](x)).sum()

    model = Model(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    clipper, before = Clipper([*model.parameters()]), statistics(model)
    model.loss(torch.full((3, 2), math.nan)).backward()
    assert clipper.clip_().skipped and torch.equal(statistics(model), before)


def test_a_listener_that_ends_during_an_export_does_not_bring_the_hook_back(monkeypatch):
    wrappers, clippers = [], [Clipper(network()), Clipper(network())]
    monkeypatch.setattr(torch_private, "wrap_export_capture", wrappers.append)
    forwards._hide_from_export.__wrapped__()

    def capture():
        forwards.Listener().listen(True)  # and it is freed at once
        return [*torch_private.forward_pre_hooks]

    assert wrappers[0](capture) == [] and torch_private.forward_pre_hooks and clippers


def test_a_strict_export_is_left_alone():
    optim.SGD((model := nn.Sequential(nn.Linear(2, 2))).parameters())
    clipper = Clipper(network())
    exported = torch.export.export(model, (x := torch.ones(2),), strict=True)
    assert torch.equal(exported.module()(x), model(x)) and clipper
