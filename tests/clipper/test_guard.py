"""The step that an optimizer takes is the one that was checked, unscaled once and clipped."""

import copy
import io
import math
import warnings

import pytest
import torch
from oracle import CLIPPED, assert_weights, loss_of, net
from torch import nn, optim
from torch.amp import GradScaler
from torch.fx.experimental.proxy_tensor import make_fx

from gradnorm import Clipper, MasterGrads
from gradnorm.policies import AdaGC, Decision, PerGroup, Policy, ZClip

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:gradnorm. At step")
NAN = (math.nan, 4.0)


class Scaled:
    """A wrapper that steps a scaler by itself, as those of trainers do."""

    def __init__(self, optimizer, scaler):
        self.optimizer, self.param_groups, self.scaler = optimizer, optimizer.param_groups, scaler

    def step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Unscaling(Scaled):
    def step(self):
        self.scaler.unscale_(self.optimizer)
        super().step()


class Hidden:
    """Neither its optimizer nor its scaler can be found."""

    def __init__(self, optimizer, scaler):
        self.param_groups = optimizer.param_groups
        self.step = lambda: (scaler.step(optimizer), scaler.update())


def by_accelerate(optimizer, scaler):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True), GradientState._reset_state()
    Accelerator(cpu=True)
    return AcceleratedOptimizer(optimizer, scaler=scaler)


def by_fabric(optimizer, scaler):
    from lightning.fabric import Fabric, plugins

    precision = plugins.MixedPrecision("16-mixed", "cpu", scaler)
    return Fabric(accelerator="cpu", plugins=precision).setup_optimizers(optimizer)


FINDABLE = [Scaled, Unscaling, by_accelerate, by_fabric]


def scaled_step(wrap, fused=False, x=(3.0, 4.0)):
    model, scaler = net(), GradScaler("cpu", 256)
    inner = optim.SGD(model.parameters(), 1, fused=fused)
    scaler.scale(loss_of(model, x)).backward()
    return model, scaler, inner, wrap(inner, scaler)


@pytest.mark.parametrize("wrap", [*FINDABLE, Hidden])
@pytest.mark.parametrize("fused", [False, True])
def test_a_wrapper_that_steps_the_scaler_does_not_unscale_again(wrap, fused):
    model, scaler, _, wrapper = scaled_step(wrap, fused)
    assert Clipper(model).step(wrapper, scaler).total_norm == 5
    assert_weights(model, CLIPPED)
    assert "unscale_" not in vars(scaler)


@pytest.mark.parametrize("wrap", FINDABLE)
@pytest.mark.parametrize("unscaled", [False, True])
def test_a_wrappers_scaler_is_found(wrap, unscaled):
    model, scaler, inner, wrapper = scaled_step(wrap)
    if unscaled:
        scaler.unscale_(inner)
    assert Clipper(model).step(wrapper).total_norm == 5
    assert_weights(model, CLIPPED)


@pytest.mark.parametrize("wrap", FINDABLE)
def test_a_wrapper_backs_off_its_scale_after_a_skip_and_goes_on(wrap):
    model, scaler, _, wrapper = scaled_step(wrap, x=NAN)
    clipper = Clipper(model)
    assert clipper.step(wrapper, scaler).skipped and scaler.get_scale() == 128
    assert_weights(model, [0, 0])
    assert model.weight.grad.isnan().any()
    model.zero_grad()
    scaler.scale(loss_of(model)).backward()
    clipper.step(wrapper, scaler)
    assert_weights(model, CLIPPED)


def test_two_wrappers_that_each_update_the_scaler():
    model, scaler = nn.ModuleList([net(), net()]), GradScaler("cpu", 256)
    scaler.scale(loss_of(model[0], (3.0, 0.0)) + loss_of(model[1], (0.0, 4.0))).backward()
    Clipper(model).step([Scaled(optim.SGD(m.parameters(), 1), scaler) for m in model], scaler)
    assert_weights(model, [-0.6, 0, 0, -0.8])


def test_a_wrapper_whose_hidden_optimizer_was_unscaled_is_refused():
    model, scaler, inner, wrapper = scaled_step(Hidden)
    scaler.unscale_(inner)
    with pytest.raises(RuntimeError, match="give both calls the same object"):
        Clipper(model).before_step(wrapper, scaler)
    scaler.update()
    model.zero_grad()
    scaler.scale(loss_of(model)).backward()
    scaler.unscale_(inner)
    assert Clipper(model).step(inner, scaler).total_norm == 5
    assert_weights(model, CLIPPED)


def test_what_cannot_be_told_about_a_wrapper_is_refused():
    model, scaler, inner, wrapper = scaled_step(Hidden)
    scaler.unscale_(inner)
    wrapper.param_groups = list(map(dict, inner.param_groups))  # the last link to `inner`
    with pytest.raises(RuntimeError, match="cannot tell"):
        Clipper(model).step(wrapper, scaler)
    with pytest.raises(ValueError, match="GradScaler of its own"):
        Clipper(model).step(Scaled(inner, scaler), GradScaler("cpu"))
    with pytest.raises(TypeError, match="closure="):
        Clipper(model).step(inner, lambda: None)
    accelerated = by_accelerate(inner, None)
    accelerated.gradient_state._set_sync_gradients(False)
    with pytest.raises(RuntimeError, match="sync_gradients"):
        Clipper(model).step(accelerated)
    accelerated.gradient_state._set_sync_gradients(True)
    assert_weights(model, [0, 0])


@pytest.mark.parametrize("in_model", [False, True])
def test_a_new_heads_nan_is_skipped_and_named(in_model):
    model, head = nn.ModuleDict({"body": net()}), net()
    optimizer, clipper = optim.SGD(model.parameters(), 1), Clipper(model)
    loss_of(model["body"], (0.0, 0.0)).backward()
    clipper.step(optimizer)
    optimizer.add_param_group({"params": head.parameters()})
    model.update({"head": head} if in_model else {})
    (loss_of(model["body"]) + loss_of(head, NAN)).backward()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the optimizer steps 1 parameters")
        report = clipper.step(optimizer)
    assert report.skipped
    assert report.nonfinite() == ["head.weight" if in_model else "param_groups[1]['params'][0]"]
    assert_weights(nn.ModuleList([model["body"], head]), [0] * 4)


def replace_module(model):
    model[0] = net()


def replace_parameter(model):
    model[0].weight = nn.Parameter(torch.zeros(1, 2))


def replace_behind_torchs_back(model):
    model[0]._parameters["weight"] = nn.Parameter(torch.zeros(1, 2))


def load_with_assign(model):
    model.load_state_dict({"0.weight": torch.zeros(1, 2)}, assign=True)


def parametrize(model):
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Identity())


@pytest.mark.parametrize(
    "change",
    [replace_module, replace_parameter, replace_behind_torchs_back, load_with_assign, parametrize],
)
@pytest.mark.parametrize("call", ["step", "clip_", "before_step"])
def test_replaced_parameters_are_counted_and_clipped(change, call):
    model = nn.Sequential(net())
    clipper = Clipper(model)
    loss_of(model, (0.0, 0.0)).backward()
    clipper.clip_()
    change(model)
    optimizer = optim.SGD(model.parameters(), 1)
    loss_of(model).backward()
    report = getattr(clipper, call)(*[optimizer] * (call != "clip_"))
    if call != "step":
        optimizer.step()
    assert report.total_norm == 5 and report.names == [name for name, _ in model.named_parameters()]
    assert_weights(model, CLIPPED)


def test_state_carries_over_by_name_when_a_parameter_comes_first():
    model = nn.ModuleDict({"a": nn.ModuleDict(), "b": net()})
    asked = []
    clipper = Clipper(model, AdaGC(max_norm=99), counted=lambda name, _: not asked.append(name))
    loss_of(model["b"]).backward()
    clipper.clip_()
    model["a"]["new"] = net()
    loss_of(model["a"]["new"], (0.0, 2.0)).backward()
    assert clipper.clip_().names == ["a.new.weight", "b.weight"] == asked[::-1]
    state = clipper.state_dict()["state"]
    assert (state["gamma"].tolist(), state["steps"]) == ([2, 5], 2)


def test_a_subset_is_clipped_and_the_rest_checked_with_one_warning():
    model = nn.ModuleList([net(), net()])
    optimizer, clipper = optim.SGD(model.parameters(), 1), Clipper(model[0])
    (loss_of(model[0]) + loss_of(model[1])).backward()
    with pytest.warns(UserWarning, match="PerGroup") as caught:
        assert clipper.step(optimizer).total_norm == 5
        model[1].weight.grad[0, 0] = math.inf
        assert clipper.step(optimizer).skipped
    advice = [each for each in caught if not str(each.message).startswith("gradnorm: At step")]
    assert len(advice) == 1 and {each.filename for each in caught} == {__file__}
    assert_weights(model, [*CLIPPED, -3, -4])


def test_an_optimizer_of_copies_is_refused_unless_it_shares_the_gradients():
    model, twin = net(), net()
    loss_of(model).backward()
    for gradient in (None, model.weight.grad.clone()):
        twin.weight.grad = gradient
        with pytest.raises(ValueError, match="none of the Clipper's parameters"):
            Clipper(model).step(optim.SGD(twin.parameters(), 1))
    twin.weight.grad = model.weight.grad.view(1, 2)
    Clipper(model).step(optim.SGD(twin.parameters(), 1))
    assert_weights(twin, CLIPPED)


def test_a_grad_beside_the_buffer_is_refused():
    model, buffer = net(), torch.tensor([[3.0, 4.0]])
    loss_of(model).backward()
    clipper, optimizer = Clipper(model, grad_of=lambda *_: buffer), optim.SGD(model.parameters(), 1)
    with pytest.raises(ValueError, match=r"'weight' with its \.grad"):
        clipper.step(optimizer)
    model.weight.grad = buffer.view(1, 2)
    clipper.step(optimizer)
    assert_weights(model, CLIPPED)


def test_a_clipper_of_the_model_serves_an_optimizer_of_its_masters():
    masters = MasterGrads(model := net(torch.bfloat16))
    scaler = GradScaler("cpu", 256)
    scaler.scale(loss_of(model).float()).backward()
    Clipper(model).step(optim.SGD(masters.parameters(), 1), scaler)
    assert_weights(masters, CLIPPED)


def test_before_step_drops_a_skipped_steps_gradients_whatever_zero_grad_takes():
    class Apex(optim.SGD):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    optimizer = Apex((model := net()).parameters(), 1)
    loss_of(model, NAN).backward()
    assert Clipper(model).before_step(optimizer).skipped and model.weight.grad is None


def closure_for(model, optimizer, inputs):
    def closure():
        optimizer.zero_grad()
        loss = (loss_of(model, next(inputs)) + 1) ** 2 / 2
        loss.backward()
        return loss

    return closure


class Sam(optim.SGD):
    """Steps by the gradient at a point further up the slope."""

    @torch.no_grad()
    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        weight += 1
        closure()
        weight -= 1
        super().step()


@pytest.mark.parametrize("make", [optim.SGD, Sam, lambda p, lr: optim.LBFGS(p, lr, max_iter=1)])
def test_a_closures_gradients_are_clipped(make):
    optimizer = make((model := net()).parameters(), 1)
    closure = closure_for(model, optimizer, iter([(3.0, 4.0)] * 9))
    assert not Clipper(model, 0.5).step(optimizer, closure=closure).skipped
    assert_weights(model, [-0.3, -0.4])


@pytest.mark.parametrize(("make", "good"), [(optim.SGD, 0), (Sam, 0), (optim.LBFGS, 2)])
def test_a_nan_in_any_call_of_the_closure_undoes_the_step(make, good):
    optimizer, clipper = make((model := net()).parameters(), 0.01), Clipper(model, ZClip())
    closure = closure_for(model, optimizer, iter([(3.0, 4.0)] * good + [NAN]))
    assert clipper.step(optimizer, closure=closure).skipped
    assert_weights(model, [0, 0])
    assert not any(optimizer.state.values())
    assert (clipper.skipped_steps, clipper.state_dict()["state"]["steps"]) == (1, 0)


def test_a_closure_that_is_never_called_is_an_error():
    class Deaf(optim.SGD):
        def step(self, closure):
            super().step()

    optimizer = Deaf((model := net()).parameters(), 1)
    loss_of(model).backward()
    with pytest.raises(RuntimeError, match="did not call the closure"):
        Clipper(model).step(optimizer, closure=lambda: None)
    with pytest.raises(ValueError, match="without a scaler"):
        Clipper(model).step(optimizer, GradScaler("cpu"), closure=lambda: None)
    assert_weights(model, [0, 0])


def through_a_file(objects):
    torch.save(objects, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_follows_the_copied_model_and_has_its_own_state(duplicate):
    model = net()
    model.clipper, optimizer = (
        Clipper(model, PerGroup({"w*": ZClip()})),
        optim.SGD(model.parameters(), 1),
    )
    loss_of(model).backward()
    model.report = model.clipper.step(optimizer)
    twin, twins_optimizer = duplicate((model, optimizer))
    twin.zero_grad()
    loss_of(twin).backward()
    twin.clipper.step(twins_optimizer)
    assert_weights(nn.ModuleList([model, twin]), [*CLIPPED, -1.2, -1.6])
    assert [m.clipper.state_dict()["state"]["w*/steps"] for m in (model, twin)] == [1, 2]
    assert twin.report.metrics() == model.report.metrics()


def test_a_tracer_is_refused():
    loss_of(model := net()).backward()
    with pytest.raises(RuntimeError, match="tracer"):
        make_fx(lambda: Clipper(model).clip_().total_norm)()
    assert model.weight.grad.tolist() == [[3, 4]]


def test_step_counts_a_new_parameter_that_is_not_stepped_as_a_fresh_clipper_would():
    model = nn.ModuleList([net()])
    optimizer, clipper = optim.SGD(model.parameters(), 0), Clipper(model, "inf")
    loss_of(model[0]).backward()
    clipper.step(optimizer)
    loss_of(model.append(net())[1], (0.0, 12.0)).backward()
    assert clipper.step(optimizer).total_norm == 13


def test_a_flat_buffer_that_is_covered_in_part_warns():
    model, flat = net(), nn.ParameterList([torch.zeros(3)])
    flat[0].grad = torch.tensor([3.0, 4.0, 12.0])
    model.weight.grad = flat[0].grad[:2].view(1, 2)
    with pytest.warns(UserWarning, match="not counted or clipped"):
        Clipper(model).step(optim.SGD(flat.parameters(), 1))
    assert_weights(flat, [*CLIPPED, -12])


def test_with_a_scaler_a_buffer_may_reach_the_optimizer_later():
    model, scaler, buffer = net(), GradScaler("cpu", 4), torch.tensor([[12.0, 16.0]])
    scaler.scale(torch.ones(()))
    optimizer = optim.SGD((twin := net()).parameters(), 1)
    optimizer.register_step_pre_hook(lambda *_: setattr(twin.weight, "grad", buffer))
    Clipper(model, grad_of=lambda *_: buffer).step(optimizer, scaler)
    assert_weights(twin, CLIPPED)


def test_a_new_parameter_gets_its_own_entry_of_the_initial_state():
    class Numbered(Policy):
        per_parameter = True

        def initial_state(self, parameters):
            return {"number": torch.arange(parameters) + 10}

        def decide(self, state, norm, norms):
            return Decision(torch.ones_like(norm), {"number": state["number"] + 100})

    model = nn.ModuleList([net()])
    clipper = Clipper(model, Numbered())
    loss_of(model[0]).backward()
    clipper.clip_()
    model.extend([net(), net()])
    clipper.clip_()
    assert clipper.state_dict()["state"]["number"].tolist() == [210, 111, 112]


def test_a_buffer_with_no_grad_beside_it_is_clipped():
    model, buffer = net(), torch.tensor([[3.0, 4.0]])
    Clipper(model, grad_of=lambda *_: buffer).step(optim.SGD(model.parameters(), 1))
    assert buffer[0].tolist() == pytest.approx([0.6, 0.8], 1e-6)
