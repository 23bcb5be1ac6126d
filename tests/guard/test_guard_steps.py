"""The guard in one process. A run with a bad batch must end as one that never had that batch."""

import copy
import gc
import math
import pickle
import threading
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from guarding import Spoiler, assert_same_bits, batch, installed, network, values_of
from readers import needs_linked, using
from syncs import count_syncs, no_sync
from torch import nn, optim
from torch.nn import utils

import gradnorm
from gradnorm.backends.native import CpuKernels
from gradnorm.stages import reads


class Own(optim.Optimizer):
    """Needs every gradient, and changes the weights and its count even without one."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                p.mul_(0.99).sub_(p.grad.sign() * group["lr"] / group["count"] + 0 * p.grad)
        return loss


class Subclass(optim.AdamW):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.data -= 0.01 * p.grad
        return super().step(closure)


class Wrapper:
    def __init__(self, params):
        self.inner = optim.AdamW(params)
        self.step, self.state = self.inner.step, self.inner.state
        self.param_groups = self.inner.param_groups


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "fused": partial(optim.AdamW, fused=True),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9),
    "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "gradnorm's": gradnorm.optim.AdamW,
    "own": Own,
    "subclass": Subclass,
    "wrapper": Wrapper,
}


def by_norm(model):
    utils.clip_grad_norm_(model.parameters(), 0.1)


def in_two_calls(model):
    norm = utils.get_total_norm([p.grad for p in model.parameters()][::-1])
    utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)


def by_value(model):
    utils.clip_grad_value_(model.parameters(), 0.01)


CLIPS = {
    "none": lambda model: None,
    "norm": by_norm,
    "inf-norm": lambda model: utils.clip_grad_norm_(model.parameters(), 0.1, "inf"),
    "two calls": in_two_calls,
    "value": by_value,
    "value, then norm": lambda model: (by_value(model), by_norm(model)),
    "each alone": lambda model: [utils.clip_grad_norm_(p, 0.1) for p in model.parameters()],
    "a part": lambda model: by_norm(model[0]),
}


def train(make, clip=by_norm, *, bad=(), left_out=(), factor=None, device="cpu", steps=6):
    """A bad step has a NaN batch or, given a factor, that factor in the middle of backward."""
    model = network(device)
    optimizer = make(model.parameters())
    for step in (step for step in range(steps) if step not in left_out):
        model.zero_grad()
        model[2].factor = factor if factor and step in bad else 1
        for half in batch(step, device, is_bad=step in bad and not factor).split(2):
            model(half).square().mean().backward()
        clip(model)
        optimizer.step()
    return values_of(model, optimizer)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bad", [(), (0, 3)], ids=["sound", "bad"])
def test_any_optimizer_ends_as_if_the_bad_batches_had_not_been(name, bad):
    with installed(guard=False):
        expected = train(OPTIMIZERS[name], left_out=bad)
    with installed() as run:
        assert_same_bits(train(OPTIMIZERS[name], bad=bad), expected)
    assert f"guarded 6 steps and skipped {len(bad)}." in run.summary
    assert [(each.kind, each.step) for each in run.findings] == [("nan", step) for step in bad]
    assert len(run.warnings) == bool(bad)


@pytest.mark.parametrize("name", CLIPS)
@pytest.mark.parametrize("factor", [math.nan, math.inf])
def test_what_a_clip_has_spread_or_hidden_is_named_where_it_began(name, factor, device):
    own = partial(train, optim.AdamW, CLIPS[name], device=device, steps=4)
    with installed(guard=False):
        expected = own(left_out=[2])
    with installed() as run:
        assert_same_bits(own(bad=[2], factor=factor), expected)
    (found,) = run.findings
    assert found.step == 2 and found.suspects[0] in ("1.weight", "1.bias")
    assert "reached 4 of 6 gradients" in found.summary and found.summary in run.summary


@needs_linked
@pytest.mark.parametrize("name", CLIPS)
def test_the_gradients_are_read_once_and_recorded_as_they_were_before_the_clip(name, monkeypatch):
    model, read, measure = network(), [], CpuKernels.measure

    def spy(self, table, *arguments):
        read.extend(start for start, _ in table.spans())
        return measure(self, table, *arguments)

    monkeypatch.setattr(CpuKernels, "measure", spy)
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        model(batch(0)).square().mean().backward()
        p = math.inf if name == "inf-norm" else 2
        norms = torch.stack([each.grad.double().norm(p) for each in model.parameters()])
        CLIPS[name](model)
        assert torch.ones(()).add_(1).isfinite()  # scripts look at single numbers here
        optimizer.step()
        counts = [read.count(each.grad.data_ptr()) for each in model.parameters()]
    assert counts == [2 if name == "value, then norm" else 1] * 6  # that norm is of other values
    history = run.runs[0].history
    assert history.names == [name for name, _ in model.named_parameters()]
    torch.testing.assert_close(history.norms[0], norms.float())
    assert history.total_norm.item() == pytest.approx(norms.norm(p).item(), 1e-6)


@pytest.mark.parametrize("change", ["in place", "replaced", "a number", "a tensor"])
def test_a_nan_that_comes_after_the_clips_read_is_seen(change):
    model = network()
    with installed():
        optimizer, before = optim.SGD(model.parameters()), values_of(model)
        model(batch(0)).square().mean().backward()
        by_norm(model)
        if change == "in place":
            model[4].bias.grad.mul_(math.nan)
        elif change == "replaced":
            model[4].bias.grad = model[4].bias.grad * math.nan
        else:
            norm = math.nan if change == "a number" else torch.tensor(math.nan)
            utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
        optimizer.step()
    assert_same_bits(values_of(model), before)


UNCOUNTED_WRITES = {
    "in place": lambda gradient: gradient.data.div_(0),
    "one element": lambda gradient: gradient.data.view(-1).__setitem__(0, math.nan),
    "foreach": lambda gradient: torch._foreach_mul_([gradient.data], math.nan),
    "out": lambda gradient: torch.mul(gradient, math.inf, out=gradient.data),
    "NumPy": lambda gradient: gradient.numpy().fill(math.nan),
}


@pytest.mark.parametrize("name", [pytest.param("linked", marks=needs_linked), "dlpack"])
@pytest.mark.parametrize("write", UNCOUNTED_WRITES)
@pytest.mark.parametrize("clip", ["norm", "each alone"])
def test_a_nan_that_no_version_counter_shows_is_seen_after_a_clip(name, write, clip):
    def clip_and_write(model):
        CLIPS[clip](model)
        if model[2].factor != 1:
            UNCOUNTED_WRITES[write](model[4].bias.grad)
        CLIPS[clip](model[0])  # a later clip of others must not hide it

    with installed(guard=False):
        expected = train(optim.AdamW, clip_and_write, left_out=[4])
    with using(name), installed() as run:
        assert_same_bits(train(optim.AdamW, clip_and_write, bad=[4], factor=2), expected)
    assert [(each.step, each.suspects) for each in run.findings] == [(4, ["4.bias"])]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_such_a_write_to_a_single_number_is_seen_without_a_sync(place):
    scale = nn.Parameter(torch.ones((), device=place))
    with installed() as run:
        optimizer = optim.SGD([scale], 0.5, fused=True)
        for factor in 1, math.nan, 1:
            (4 * scale).backward()
            with no_sync() if scale.is_cuda else nullcontext():
                utils.clip_grad_norm_(scale, 1), scale.grad.data.mul_(factor)
                optimizer.step(), optimizer.zero_grad()
    assert scale.item() == pytest.approx(0, abs=1e-6) and "skipped 1." in run.summary


def test_a_script_that_reads_its_gradients_after_the_clip_has_their_earlier_norm_recorded():
    model = network()
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        model(batch(0)).square().sum().backward()
        before = torch.cat([p.grad.double().flatten() for p in model.parameters()]).norm().item()
        by_norm(model), [p.grad.data.norm() for p in model.parameters()], optimizer.step()
    assert before > 1 and run.runs[0].history.total_norm.item() == pytest.approx(before, 1e-6)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("how", ["no step", "no step, zeros", "a step without gradients"])
def test_a_nan_that_the_script_drops_is_explained_and_costs_no_other_step(how, place):
    model = network(place)
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        for step in range(4):
            optimizer.zero_grad(set_to_none="zeros" not in how)
            assert "zeros" in how or not reads.known  # and so no gradient is kept alive
            model[2].factor = math.nan if step == 2 else 1
            model(batch(step, place)).square().sum().backward()
            is_finite = utils.clip_grad_norm_(model.parameters(), 1).isfinite()
            if not is_finite and "without" in how:
                optimizer.zero_grad()
            if is_finite or "without" in how:
                optimizer.step()
    (found,) = run.findings
    assert f"guarded {3 + ('without' in how)} steps and skipped 0.\n{found.summary}" in run.summary
    assert found.summary.startswith("At step 2, NaN entered backward in '1', and reached 4 of 6")


def test_an_optimizer_and_a_scheduler_from_before_the_install_are_guarded_and_let_go():
    model = network()
    optimizer = optim.Adagrad(model.parameters())
    scheduler, before = optim.lr_scheduler.StepLR(optimizer, 1, 0.5), values_of(model)
    with installed() as run:
        model(batch(0, is_bad=True)).sum().backward()
        optimizer.step(), scheduler.step()
    assert_same_bits(values_of(model), before)
    assert optimizer.param_groups[0]["lr"] == 0.005 and len(run.warnings) == 1
    optimizer.step()
    assert model[0].weight.isnan().all()


@pytest.mark.parametrize("clip", [CLIPS["none"], by_norm])
def test_optimizers_of_one_backward_pass_skip_together(clip):
    def make(parameters):
        first, *rest = parameters
        both = optim.Muon([first]), optim.AdamW(rest)
        holder = Wrapper.__new__(Wrapper)
        holder.step, holder.param_groups = lambda: [each.step() for each in both[::-1]], []
        return holder

    def spoil_the_last_to_step(model):
        model[0].weight.grad *= math.nan if model[2].factor != 1 else 1
        clip(model)

    with installed(guard=False):
        expected = train(make, clip, left_out=[0, 3])
    with installed() as run:
        assert_same_bits(train(make, spoil_the_last_to_step, bad=[0, 3], factor=2), expected)
    assert "guarded 6 steps and skipped 2." in run.summary and len(run.runs) == 1


@pytest.mark.parametrize("detaches", [True, False])
def test_the_halves_of_a_gan_are_judged_apart(detaches):
    def gan(bad=None, left_out=None):
        maker, critic = network(), nn.Linear(8, 1)
        makers, critics = optim.Adam(maker.parameters()), optim.Adam(critic.parameters())
        for step in range(5):
            if step != left_out:
                critics.zero_grad()
                with torch.set_grad_enabled(not detaches):
                    fake = maker.eval()(batch(step))
                (critic(fake).mean() - critic(batch(9, is_bad=step == bad)).mean()).backward()
                critics.step()
            makers.zero_grad()
            critic(maker.train()(batch(step))).mean().neg().backward()
            makers.step()
        return values_of(nn.ModuleList([maker, critic]), makers, critics)

    expected = gan(left_out=2)
    with installed() as run:
        assert_same_bits(gan(bad=2), expected)
    assert [(each.step, each.suspects) for each in run.findings] == [(2, ["weight"])]
    assert "guarded 10 steps and skipped 1." in run.summary


class Sharpness(optim.Optimizer):
    """Climbs by the present gradients, calls the closure there, and steps from where it was."""

    def __init__(self, params):
        super().__init__(params, {})
        self.base = optim.SGD(self.param_groups, 0.1)

    @torch.no_grad()
    def step(self, closure):
        climbs = [(p, 0.05 * p.grad) for p in self.param_groups[0]["params"]]
        for p, climb in climbs:
            p.add_(climb)
        loss = closure()
        for p, climb in climbs:
            p.sub_(climb)
        self.base.step()
        return loss


@pytest.mark.parametrize("make", [optim.AdamW, Own, partial(optim.LBFGS, max_iter=3), Sharpness])
def test_a_closure_is_guarded_and_its_loss_returned(make):
    def with_closures(bad=(), left_out=()):
        model, losses = network(), []
        optimizer = make(model.parameters())
        for step in (step for step in range(5) if step not in left_out):

            def closure(step=step):
                model.zero_grad()
                with torch.enable_grad():
                    (loss := model(batch(step, is_bad=step in bad)).square().mean()).backward()
                by_norm(model)
                return loss.detach()

            if make is Sharpness:
                closure()
            losses.append(optimizer.step(closure=closure) if step % 2 else optimizer.step(closure))
        return values_of(model, optimizer), [each for each in losses if each.isfinite()]

    with installed(guard=False):
        expected = with_closures(left_out=[0, 3])
    with installed() as run:
        assert_same_bits(with_closures(bad=[0, 3]), expected)
    assert [each.step for each in run.findings] == [0, 3] and "guarded 5 steps" in run.summary


def test_a_sam_in_two_calls_that_keeps_the_weights_it_came_from():
    def climb(model):
        kept = [(p, p.data.clone()) for p in model.parameters()]
        for p, _ in kept:
            p.data.add_(p.grad, alpha=0.05)
        model.zero_grad(), model(batch(9)).square().mean().backward()
        for p, weight in kept:
            p.data = weight

    with installed(guard=False):
        expected = train(optim.AdamW, climb, left_out=[0, 3])
    with installed():
        assert_same_bits(train(optim.AdamW, climb, bad=[0, 3]), expected)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_lazy_batch_norm_whose_first_batch_is_bad(is_loaded):
    model, plain = nn.LazyBatchNorm1d(), nn.BatchNorm1d(8)
    if is_loaded:
        plain(batch(1))
    with installed():
        optimizer = optim.SGD(model.parameters())
        if is_loaded:
            model.load_state_dict(plain.state_dict())
        model(batch(0, is_bad=True)).square().sum().backward(), optimizer.step()
    assert_same_bits(values_of(model), values_of(plain))


def scaled(make, *, unscales, device="cpu", bad=()):
    """The first scales overflow, which is part of a sound run."""
    model = network(device)
    scaler = torch.amp.GradScaler(model[0].weight.device.type, 2.0**127, backoff_factor=2.0**-60)
    optimizer = make(model.parameters())
    for step in range(6):
        model.zero_grad()
        scaler.scale(1e3 * model(batch(step, device, is_bad=step in bad)).square().sum()).backward()
        if unscales:
            scaler.unscale_(optimizer), by_norm(model)
        scaler.step(optimizer), scaler.update()
    return [*values_of(model, optimizer), torch.tensor(scaler.get_scale())]


@pytest.mark.parametrize("name", ["AdamW", "fused"])
@pytest.mark.parametrize("unscales", [True, False])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_loss_scalers_own_skips_stay_its_own(name, unscales, place):
    own = partial(scaled, OPTIMIZERS[name], unscales=unscales, device=place)
    with installed(guard=False):
        expected = own()
    with installed() as run:
        assert_same_bits(own(), expected)
    assert "guarded 6 steps and skipped 0. The loss scaler skipped 1." in run.summary
    assert not (run.findings or run.warnings)
    assert run.runs[0].lines.loss_scale.tolist() == [2.0**127] + [2.0**67] * 5
    with installed():  # a scaler does not protect the running statistics
        assert all(each.isfinite().all() for each in own(bad=[3]))


@pytest.mark.parametrize("call", ["step", "clip_", "before_step"])
def test_it_stands_aside_for_a_clipper(call):
    model = network()
    with installed() as run:
        optimizer, clipper = optim.AdamW(model.parameters()), gradnorm.Clipper(model)
        for step in range(3):
            model(batch(step)).sum().backward()
            clipper.clip_() if call == "clip_" else getattr(clipper, call)(optimizer)
            if call != "step":
                optimizer.step()
        model(batch(3, is_bad=True)).sum().backward()
        optimizer.step()  # the Clipper has not seen this one
    assert "guarded 1 step and skipped 1." in run.summary
    assert all(each.isfinite().all() for each in values_of(model))


def test_a_run_that_only_skips_stops_with_the_finding():
    with installed(), pytest.raises(RuntimeError, match=r"(?s)At step 2, NaN entered.*101 steps"):
        train(optim.AdamW, bad=range(2, 200), factor=math.nan, steps=200)


def test_a_resumed_run_counts_on_and_a_step_that_creates_the_state_is_none():
    model = network()
    optimizer = optim.AdamW(model.parameters())
    for step in range(3):
        model(batch(step)).sum().backward(), optimizer.step()
    model.zero_grad()
    with installed() as run:
        resumed = optim.AdamW(model.parameters(), 0.0)
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        resumed.step()  # as torch.distributed.checkpoint does
        resumed.load_state_dict(optimizer.state_dict())
        model(batch(3, is_bad=True)).sum().backward(), resumed.step()
    assert [(each.step, each.suspects[0][0]) for each in run.findings] == [(3, "4")]


def test_several_modules_a_frozen_backbone_and_a_loose_parameter():
    class Head(nn.Linear):
        def loss(self, x):
            return self(x).sum()

    backbone, body, head = network().requires_grad_(False), network(), Head(8, 1)
    everything, scale = nn.ModuleList([backbone, body, head]), nn.Parameter(torch.ones(()))
    with installed() as run:
        optimizer = optim.SGD([*body.parameters(), *head.parameters(), scale])
        for step in range(3):
            before = values_of(everything)
            (scale * head.loss(body(backbone(batch(step, is_bad=step != 1))))).backward()
            optimizer.step(), optimizer.zero_grad()
            if step != 1:
                assert_same_bits(values_of(everything), before)
    names = run.runs[0].history.names
    assert (names[0], *names[-3:]) == ("Sequential.0.weight", "Head.weight", "Head.bias", "8")


def test_it_keeps_no_model_alive_and_leaves_nothing_in_a_pickle():
    with installed() as run:
        model = network()
        optimizer = optim.AdamW(model.parameters())
        for step in range(3):
            model(batch(step)).sum().backward(), by_norm(model), optimizer.step()
        assert b"gradnorm." not in pickle.dumps([model, optimizer, vars(optimizer)])
        assert copy.deepcopy(optimizer).state_dict()["state"][0]["step"] == 3
        alive = weakref.ref(model[0].weight.untyped_storage())
        gc.disable()
        try:
            del model, optimizer
            assert alive() is None
        finally:
            gc.enable()
    assert "guarded 3 steps" in run.summary


def test_an_optimizer_inside_backward_is_left_alone_and_named(capsys):
    model = nn.Linear(8, 1)
    with installed() as run:
        for p in model.parameters():
            own = optim.SGD([p])
            p.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
        model(batch(0)).sum().backward()
    assert "guarded no optimizer step" in run.summary and "inside backward" in run.summary
    assert "leaves alone SGD" in capsys.readouterr().err


@pytest.mark.parametrize("what", ["module", "function", "whole step"])
def test_under_torch_compile_the_same_graphs_run_and_a_bad_step_is_undone(what):
    def compiled(bad=(), left_out=()):
        torch.compiler.reset()
        model, graphs = network(), []
        optimizer = optim.AdamW(model.parameters())
        jit = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
        forward = jit(model if what == "module" else lambda x: model(x), fullgraph=True)
        update = lambda: (by_norm(model), optimizer.step())  # noqa: E731
        update = jit(update) if what == "whole step" else update
        for step in (step for step in range(4) if step not in left_out):
            model.zero_grad()
            forward(batch(step, is_bad=step in bad)).square().mean().backward()
            update()
        return values_of(model, optimizer), len(graphs)

    with installed(guard=False):
        expected, graphs = compiled(left_out=[0, 2])
    with installed() as run:
        found, count = compiled(bad=[0, 2])
    assert_same_bits(found, expected)
    assert count == graphs and run.runs[0].history.names[0] == "0.weight"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["AdamW", "fused", "fused SGD", "gradnorm's", "own"])
def test_on_a_gpu_bad_batches_leave_no_trace(gpu, name):
    with installed(guard=False):
        expected = train(OPTIMIZERS[name], left_out=[0, 3], device=gpu)
    with installed() as run:
        assert_same_bits(train(OPTIMIZERS[name], bad=[0, 3], device=gpu), expected)
    assert "skipped 2." in run.summary and [each.step for each in run.findings] == [0, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("clip", ["none", "norm"])
@pytest.mark.parametrize(
    ("name", "adamw", "syncs"),
    [("fused", False, 0), ("gradnorm's", False, 0), ("AdamW", True, 0), ("SGD", False, 1)],
)
def test_only_an_optimizer_that_cannot_skip_on_the_device_costs_a_sync(
    gpu, clip, name, adamw, syncs
):
    model = nn.Sequential(nn.Linear(8, 8), Spoiler(), nn.Linear(8, 8)).to(gpu)
    x = batch(0, gpu)
    with installed(adamw=adamw) as run:
        optimizer = OPTIMIZERS[name](model.parameters())
        with count_syncs() if syncs else no_sync() as counted:
            for step in range(40):
                model.zero_grad()
                model[1].factor = math.nan if step == 5 else 1
                model(x).sum().backward(), CLIPS[clip](model), optimizer.step()
    assert not syncs or counted.count == 40
    assert all(each.isfinite().all() for each in values_of(model, optimizer))
    assert "guarded 40 steps and skipped 1." in run.summary


@pytest.mark.gpu
def test_a_cuda_graph_captures_the_guarded_step(gpu):
    model, x = nn.Linear(8, 8, device=gpu), batch(0, gpu)
    with installed() as run:
        optimizer = optim.AdamW(model.parameters(), fused=True, capturable=True)
        model(x).sum().backward(), by_norm(model), optimizer.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            by_norm(model), optimizer.step()
        graph.replay()
        before = values_of(model, optimizer)
        model.bias.grad.fill_(math.nan), graph.replay()
        assert_same_bits(values_of(model, optimizer), before)
    assert "guarded 3 steps and skipped 1." in run.summary


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"history_dir": "x"}, ValueError, "needs guard=True"),
        ({"guard": True, "history_dir": 3}, TypeError, "folder's path"),
        ({"guard": True, "history_dir": __file__}, ValueError, "is not a folder"),
        ({"guard": "maybe"}, (TypeError, ValueError), "guard"),
    ],
)
def test_bad_arguments_install_nothing(arguments, error, text):
    with pytest.raises(error, match=text):
        gradnorm.install(**arguments)
    assert not gradnorm.integrations.patching.installed


def is_finite(model):
    return all(each.isfinite().all() for each in values_of(model))


def test_a_nan_at_a_rate_of_0_reaches_no_loose_parameter():
    weight = nn.Parameter(torch.ones(8))
    with installed():
        optimizer = optim.AdamW([weight], 0.0)
        (weight * math.nan).sum().backward(), optimizer.step()
    assert weight.tolist() == [1] * 8


def test_a_script_that_mends_what_it_has_measured_is_left_to_it():
    model = nn.Linear(8, 8)
    with installed() as run:
        optimizer = optim.SGD(model.parameters())
        model(batch(0, is_bad=True)).sum().backward()
        utils.get_total_norm([p.grad for p in model.parameters()])
        model.weight.grad.data.nan_to_num_(), optimizer.step()
    assert "skipped 0." in run.summary


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        return (x - self.centre).square().mean()


@pytest.mark.parametrize("late_head", ["in the optimizer", "added to it"])
def test_a_loss_a_teacher_and_a_late_head_get_their_buffers_back(late_head):
    model, teacher, head, loss = everything = nn.ModuleList(
        [network(), network(), network()]
    ).append(Centred())
    with installed() as run:
        first = [model, head] if late_head == "in the optimizer" else [model]
        optimizer = optim.SGD(nn.ModuleList(first).parameters())
        for step in range(6):
            if step == 2 and len(first) == 1:
                optimizer.add_param_group({"params": head.parameters()})
            before, x = values_of(everything), batch(step, is_bad=step in (1, 2, 4))
            with torch.no_grad():
                target = teacher(x)
            loss((head(model(x)) if step >= 2 else model(x)) - target).backward()
            optimizer.step(), optimizer.zero_grad()
            if step in (1, 2, 4):
                assert_same_bits(values_of(everything), before)
    assert "guarded 6 steps and skipped 3.\nAt step 1" in run.summary


def test_new_optimizers_count_on_and_many_of_them_leave_few_logs():
    model = network()
    with installed() as run:
        for step in range(40):
            optimizer = optim.SGD(model.parameters())
            model(batch(step, is_bad=step in (30, 35))).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    assert "guarded 40 steps and skipped 2.\nAt step 30," in run.summary
    assert len(run.runs) == 16 and is_finite(model)


def test_an_optimizer_of_another_thread_is_judged_apart():
    models, optimizers = [nn.Linear(8, 8), nn.Linear(8, 8)], []

    def begin(model, is_bad):
        optimizers.append(optim.SGD(model.parameters()))
        model(batch(0, is_bad=is_bad)).sum().backward()

    with installed() as run:
        (thread := threading.Thread(target=begin, args=(models[0], True))).start(), thread.join()
        begin(models[1], False), optimizers[1].step()
    assert "guarded 1 step and skipped 0." in run.summary
