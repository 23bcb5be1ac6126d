"""gradnorm's AdamW does the Clipper's writing: in a loop, in the trainers and on a real model."""

import math
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import adamw_oracle
import oracle
import pytest
import torch
from adamw_oracle import no_step
from spy import kernel_calls
from torch import nn

import gradnorm
from gradnorm.optim import AdamW
from gradnorm.policies import PerGroup, PerTensor

pytestmark = pytest.mark.filterwarnings(
    "ignore:gradnorm skipped", "ignore:::lightning", "ignore:.*pin_memory"
)
NORM_ERROR = oracle.tolerance(2)
one_step = partial(adamw_oracle.one_step, written=True)


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(device, dtype)


def backward(model, scaler=None):
    model.zero_grad()
    weight = model[0].weight
    loss = model(torch.randn(5, 6).to(weight)).float().square().sum()
    (scaler.scale(loss) if scaler else loss).backward()


def factor(parameters, max_norm, scale=1):
    coefficient = oracle.coefficient(oracle.norm([p.grad for p in parameters]) / scale, max_norm)
    assert coefficient < 0.9
    return coefficient / scale


def _one_coefficient(model, scale):
    return lambda _: factor(model.parameters(), 0.1, scale)


def _by_group(model, scale):
    factors = dict.fromkeys(model[0].parameters(), factor(model[0].parameters(), 0.05, scale))
    factors |= {model[2].weight: factor([model[2].weight], 0.2, scale), model[2].bias: 1 / scale}
    return factors.get


def _by_tensor(_, scale):
    return lambda parameter: factor([parameter], 0.01, scale)


POLICIES = {
    "one": (lambda: 0.1, _one_coefficient),
    "group": (lambda: PerGroup({"0.*": 0.05, "2.bias": "inf"}, default=0.2), _by_group),
    "tensor": (lambda: PerTensor(0.01), _by_tensor),
}


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_the_coefficient_the_scale_and_the_skip(device, policy, scaled):
    make_policy, factors = POLICIES[policy]
    model = network(device)
    first, *rest = model.parameters()
    optimizer = AdamW([{"params": rest[::-1]}, {"params": first}], lr=0.01)
    clipper = gradnorm.Clipper(model, make_policy())
    scaler = torch.amp.GradScaler(device.type, 256.0) if scaled else None
    for scale, bad in (256, True), (128, False), (128, True), (64, False):
        backward(model, scaler)
        if bad:
            first.grad[1, 2] = math.inf
        check = partial(one_step, optimizer, slack=NORM_ERROR)
        with no_step(optimizer) if bad else check(factors(model, scale if scaled else 1)):
            report = clipper.step(optimizer, scaler)
        assert bool(report.skipped) == bad
        if scaler:
            scaler.update()


@pytest.mark.parametrize("precision", ["stochastic", "fp32_weights", "fp32"])
def test_bf16_with_a_loss_scale(device, precision):
    model, scaler = network(device, torch.bfloat16), torch.amp.GradScaler(device.type, 256.0)
    optimizer = AdamW(model.parameters(), precision=precision)
    backward(model, scaler)
    with one_step(optimizer, _by_tensor(model, 256), NORM_ERROR):
        gradnorm.Clipper(model, PerTensor(0.01)).step(optimizer, scaler)


def test_gradients_that_the_user_unscaled_are_not_unscaled_again():
    model, scaler = network(), torch.amp.GradScaler("cpu", 256.0)
    optimizer = AdamW(model.parameters())
    backward(model, scaler)
    scaler.unscale_(optimizer)
    with one_step(optimizer, factor(model.parameters(), 0.1), NORM_ERROR):
        gradnorm.Clipper(model, 0.1).step(optimizer, scaler)


@pytest.mark.filterwarnings("ignore:.*PerGroup")
def test_gradients_outside_the_clipper_are_checked_and_not_clipped():
    model = network()
    optimizer = AdamW(model.parameters(), betas=(0.0, 0.9))  # so exp_avg is the applied gradient
    backward(model)
    before, expected = (
        [p.grad.clone() for p in model.parameters()],
        factor(model[0].parameters(), 0.1),
    )
    clipper = gradnorm.Clipper(model[0], 0.1)
    clipper.step(optimizer)
    applied = [optimizer.state[p]["exp_avg"] for p in model.parameters()]
    oracle.assert_scaled(applied[:2], before[:2], expected)
    oracle.assert_scaled(applied[2:], before[2:], 1)
    model[2].bias.grad[0] = math.nan
    with no_step(optimizer):
        clipper.step(optimizer)


def test_a_closure_runs_before_the_clip():
    model, twin = network(), network()
    optimizer, other = (AdamW(each.parameters(), eps=0.1) for each in (model, twin))
    torch.manual_seed(1)
    gradnorm.Clipper(model, 0.1).step(optimizer, closure=lambda: backward(model))
    torch.manual_seed(1)
    backward(twin)
    with one_step(other, factor(twin.parameters(), 0.1), NORM_ERROR):
        gradnorm.Clipper(twin, 0.1).step(other)
    assert all(map(oracle.same_bits, model.parameters(), twin.parameters()))


def test_a_layer_that_is_unfrozen_later():
    model = network()
    model[0].requires_grad_(False)
    optimizer, clipper = AdamW(model[2].parameters()), gradnorm.Clipper(model, PerTensor(0.01))
    backward(model)
    clipper.step(optimizer)
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    backward(model)
    with one_step(optimizer, _by_tensor(model, 1), NORM_ERROR):
        clipper.step(optimizer)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_beside_muon_each_gradient_is_clipped_once(order, scaled):
    model = network()
    scaler, scale = (torch.amp.GradScaler("cpu", 256.0), 256) if scaled else (None, 1)
    matrices = [model[0].weight, model[2].weight]
    ours, muon = AdamW([model[0].bias, model[2].bias]), torch.optim.Muon(matrices, momentum=0.0)
    clipper = gradnorm.Clipper(model, 0.1)
    backward(model, scaler)
    before, expected = [p.grad.clone() for p in matrices], factor(model.parameters(), 0.1, scale)
    with one_step(ours, expected, NORM_ERROR):
        clipper.step([ours, muon][::order], scaler)
    oracle.assert_scaled([p.grad for p in matrices], before, expected)
    assert len(muon.state) == 2

    if scaler:
        scaler.update()
    backward(model, scaler)
    model[0].bias.grad[0] = math.nan
    with no_step(ours), no_step(muon):
        clipper.step([ours, muon][::order], scaler)


def test_a_refusal_comes_before_another_optimizers_gradients_are_written():
    model = network()
    ours, other = AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1)
    ours.param_groups[0]["amsgrad"] = True
    backward(model)
    with no_step(other, model[2].weight.grad), pytest.raises(ValueError, match="amsgrad"):
        gradnorm.Clipper(model, 0.1).step([other, ours])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_masters(device, dtype):
    model, scaler = network(device, dtype), torch.amp.GradScaler(device.type, 16.0)
    masters = gradnorm.MasterGrads(model)
    optimizer, clipper = AdamW(masters.parameters(), lr=0.01), gradnorm.Clipper(masters, 0.1)
    for _ in range(2):
        backward(model, scaler)
        with one_step(optimizer, factor(masters.parameters(), 0.1, 16), NORM_ERROR):
            clipper.step(optimizer, scaler)
        scaler.update()
        for weight, master in zip(model.parameters(), masters.parameters()):
            assert oracle.same_bits(weight, master.to(dtype))


@contextmanager
def nothing_but_measure():
    with kernel_calls() as calls:
        yield
    assert calls["measure"] and not calls["apply"]


def _transformers_losses(folder, kind, adapter, **settings):
    from transformers_runs import logged, trainer

    from gradnorm.integrations.transformers import attach

    made = trainer(folder, gradient_accumulation_steps=2, **settings)
    made.optimizer = kind(made.model.parameters(), 1e-2, eps=1e-3)  # so that the clip shows
    if adapter:
        attach(made)
    made.train()
    return logged(made, "loss")


def test_the_transformers_adapter(tmp_path):
    losses = partial(_transformers_losses, tmp_path)
    stock = losses(torch.optim.AdamW, adapter=False)
    assert losses(torch.optim.AdamW, False, max_grad_norm=0) != pytest.approx(stock, 1e-4)
    assert losses(AdamW, adapter=True) == pytest.approx(stock, 1e-5)
    skipping = losses(AdamW, adapter=True, nan_at=3)
    assert skipping == pytest.approx(losses(torch.optim.AdamW, adapter=True, nan_at=3), 1e-5)


@pytest.mark.parametrize("fp16", [False, True])
def test_the_lightning_adapter(fp16):
    from lightning.pytorch.plugins import MixedPrecision
    from lightning_runs import Module, fit

    from gradnorm.integrations.lightning import ClipperCallback

    def losses(kind, *callbacks, **settings):
        module, scaler = Module(), torch.amp.GradScaler("cpu", 2.0**20)
        module.configure_optimizers = lambda: kind(module.parameters(), 0.05, eps=1e-2)
        plugins = MixedPrecision("16-mixed", "cpu", scaler) if fp16 else None
        fit(module, *callbacks, plugins=plugins, **settings)
        assert not fp16 or 2**14 <= scaler.get_scale() < 2**20  # some steps overflow, not all
        return module.losses

    stock = losses(torch.optim.AdamW, gradient_clip_val=0.1)
    assert losses(torch.optim.AdamW) != pytest.approx(stock, 2**-9)
    assert losses(AdamW, ClipperCallback(0.1)) == pytest.approx(stock, 2**-10 if fp16 else 1e-5)


def test_lightning_clips_by_itself_under_mixed_precision():
    from lightning.pytorch.plugins import MixedPrecision
    from lightning_runs import Module, fit

    def losses(kind):
        module, scaler = Module(), torch.amp.GradScaler("cpu", 2.0**20)
        module.configure_optimizers = lambda: kind(module.parameters(), 0.05, eps=1e-2)
        fit(module, plugins=MixedPrecision("16-mixed", "cpu", scaler), gradient_clip_val=0.1)
        return module.losses

    assert losses(AdamW) == pytest.approx(losses(torch.optim.AdamW), 2**-10)


def test_accelerate_sees_a_skipped_step():
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)
    model, scaler = oracle.net(), torch.amp.GradScaler("cpu")
    optimizer = AcceleratedOptimizer(AdamW(model.parameters()), scaler=scaler)
    for value in math.inf, 3.0:
        optimizer.zero_grad()
        scaler.scale(oracle.loss_of(model, (value, 4.0))).backward()
        optimizer.step()
        assert optimizer.step_was_skipped == (value == math.inf)


def test_distilgpt2_reaches_the_same_losses():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = subprocess.check_output([sys.executable, "-m", "this"], text=True)
    batches = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :32]

    def losses(ours):
        model, seen = AutoModelForCausalLM.from_pretrained(name), []
        kind = AdamW if ours else partial(torch.optim.AdamW, fused=True)
        optimizer, clipper = kind(model.parameters(), 1e-4), gradnorm.Clipper(model, 1.0)
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(batches, labels=batches).loss
            loss.backward()
            seen.append(loss.item())
            if ours:
                clipper.step(optimizer, zero_grad=True)
            else:
                assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 2
                optimizer.step()
        return seen

    stock = losses(ours=False)
    assert stock[-1] < stock[0] - 0.5
    with nothing_but_measure():
        assert losses(ours=True) == pytest.approx(stock, 1e-4)


def test_code_between_the_clip_and_a_trainers_step_sees_clipped_gradients(tmp_path):
    from transformers import TrainerCallback
    from transformers_runs import trainer

    from gradnorm.integrations.transformers import attach

    seen = []

    def look(model):
        seen.append(oracle.norm(parameter.grad for parameter in model.parameters()))

    class LookingCallback(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            look(model)

    made = trainer(tmp_path, max_steps=1, max_grad_norm=0.1)
    made.optimizer = AdamW(made.model.parameters())
    made.add_callback(LookingCallback())
    attach(made)
    made.train()
    oracle.loss_of(model := oracle.net()).backward()
    gradnorm.Clipper(model, 0.1).before_step(AdamW(model.parameters()))
    look(model)
    assert seen == pytest.approx([0.1] * 2, 1e-5)


def test_poison_reaches_the_gradients_and_not_the_weights():
    model = oracle.net()
    oracle.loss_of(model, (math.inf, 4.0)).backward()
    gradnorm.Clipper(model, on_nonfinite="poison").step(AdamW(model.parameters()))
    assert model.weight.grad.isnan().all() and not model.weight.any()


def test_an_adamw_that_holds_another_optimizer_gets_clipped_gradients():
    model = oracle.net()
    optimizer = AdamW(model.parameters())
    optimizer.second = torch.optim.SGD(model.parameters(), 1)
    oracle.loss_of(model).backward()
    gradnorm.Clipper(model).step(optimizer)
    assert model.weight.grad[0].tolist() == pytest.approx([0.6, 0.8], 1e-6)
