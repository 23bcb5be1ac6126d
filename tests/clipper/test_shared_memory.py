"""Gradients are memory: each element is scaled once, by one factor, and is the one stepped."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import holding
from torch import nn, optim

import gradnorm.optim
from gradnorm import Clipper
from gradnorm.policies import AdaGC, PerGroup, PerTensor, ZClip
from gradnorm.stages.sharing import coverage, sharing_pairs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sgd(parameters):
    return optim.SGD(parameters, 1)


def adamw(parameters):
    """With so large an eps and lr, it steps as SGD does."""
    return gradnorm.optim.AdamW(parameters, 2**30, (0, 0), 2**30, 0)


def parameters_with(*gradients):
    parameters = [nn.Parameter(torch.zeros_like(each)) for each in gradients]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    return parameters


def assert_moved(parameter, expected):
    torch.testing.assert_close(-parameter.detach().cpu(), torch.tensor(expected))


@pytest.mark.parametrize("makes", [(adamw, sgd), (sgd, adamw), (adamw, adamw), (sgd, sgd)])
def test_one_buffer_in_two_optimizers_is_scaled_once(device, makes):
    a, b = (nn.Parameter(torch.zeros(2, device=device)) for _ in range(2))
    scaler = torch.amp.GradScaler(device.type, 1024)
    scaler.scale((a.view(-1) + b.view(-1)) @ torch.tensor([3.0, 4.0], device=device)).backward()
    assert a.grad.data_ptr() == b.grad.data_ptr()
    Clipper([a, b], 50**0.5 / 5).step([makes[0]([a]), makes[1]([b])], scaler)
    assert_moved(a, [0.6, 0.8]), assert_moved(b, [0.6, 0.8])


def scaled_backward(scaler, *parameters):
    for parameter in parameters:
        parameter.grad = None
    total = sum(parameter.view(-1) for parameter in parameters)
    scaler.scale(total @ torch.tensor([3.0, 4.0], device=total.device)).backward()


@pytest.mark.parametrize("make", [sgd, adamw])
@pytest.mark.parametrize("tied", [True, False], ids=["parameter", "buffer"])
@pytest.mark.parametrize(("sound_steps", "was_alone"), [(0, False), (3, False), (3, True)])
def test_a_second_call_does_not_unscale_a_shared_gradient_again(
    device, make, tied, sound_steps, was_alone
):
    a, b = (nn.Parameter(torch.zeros(2, device=device)) for _ in range(2))
    b, scaler = a if tied else b, torch.amp.GradScaler(device.type, 1024)
    calls = [(a, Clipper([a], 10), make([a])), (b, Clipper({"shared": b}, 10), make([b]))]
    for _ in range(sound_steps):  # as in a GAN, each call has a backward pass of its own
        for parameter, clipper, optimizer in calls[: 1 if was_alone else 2]:
            scaled_backward(scaler, parameter)
            assert clipper.step(optimizer, scaler).total_norm.item() == pytest.approx(5)
        scaler.update()
    for _ in range(3):  # a loop that catches the error gets it in every step
        scaled_backward(scaler, *{a, b})
        calls[0][1].step(calls[0][2], scaler)
        before = b.detach().clone()
        with pytest.raises(RuntimeError, match="'shared' was already unscaled"):
            calls[1][1].step(calls[1][2], scaler)
        assert torch.equal(b, before) and b.grad.tolist() == [3, 4]
        scaler.update()


def test_a_second_call_takes_a_shared_gradient_that_is_scaled(device):
    weight = nn.Parameter(torch.zeros(2, device=device))
    scaler, clipper = torch.amp.GradScaler(device.type, 1024), Clipper([weight], 10)
    optimizers = adamw([weight]), sgd([weight]), sgd([weight])
    scaled_backward(scaler, weight)
    clipper.step(optimizers[0], scaler, zero_grad=True)
    scaled_backward(scaler, weight)
    clipper.step(optimizers[1], scaler)
    optimizers[2].zero_grad(set_to_none=False)
    scaler.scale(weight @ torch.tensor([3.0, 4.0], device=device)).backward()
    clipper.step(optimizers[2], scaler)
    assert_moved(weight, [9.0, 12.0])


def test_a_parameter_in_two_optimizers_is_scaled_once():
    (weight,) = parameters_with(torch.tensor([3.0, 4.0]))
    Clipper([weight]).step([adamw([weight]), sgd([weight])])
    assert_moved(weight, [1.2, 1.6])


def test_a_gradient_that_another_call_steps_is_measured_with_the_rest_clipped():
    a, b = parameters_with(torch.tensor([3.0]), torch.tensor([4.0]))
    clipper = Clipper([a, b])
    clipper.step(adamw([a]))
    assert clipper.step(adamw([b])).total_norm.item() == pytest.approx(1)
    assert_moved(a, [0.6]), assert_moved(b, [0.8])


@pytest.mark.parametrize(
    ("ours", "theirs"), [(slice(2), slice(2, 4)), (slice(0, 4, 2), slice(1, 4, 2))]
)
def test_another_part_of_one_buffer_is_refused(ours, theirs):
    buffer = torch.tensor([3.0, 4.0, 5.0, 6.0])
    clipped, stepped = parameters_with(buffer[ours], buffer[theirs])
    with pytest.raises(ValueError, match="none of the Clipper's parameters"):
        Clipper([clipped]).step(sgd([stepped]))
    assert buffer.tolist() == [3, 4, 5, 6] and not stepped.any()


def test_a_view_with_the_same_start_and_size_is_not_the_same_gradient():
    buffer, scaler = torch.tensor([3.0, 4.0, 5.0, 6.0]), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    clipped, stepped = parameters_with(buffer[:2], buffer[::2])
    with pytest.raises(ValueError, match="the same gradients"):
        Clipper([clipped]).step(sgd([stepped]), scaler)
    with pytest.raises(ValueError, match="not the tensor that grad_of gives"):
        Clipper([stepped], grad_of=lambda *_: buffer[:2]).step(sgd([stepped]))
    with pytest.warns(UserWarning, match="not counted or clipped"):
        Clipper([clipped]).step(sgd([stepped]))


def test_a_flat_buffer_of_all_gradients_is_unscaled_once():
    buffer, scaler = torch.tensor([12.0, 16.0]), torch.amp.GradScaler("cpu", 4)
    scaler.scale(torch.ones(()))
    flat, *parts = parameters_with(buffer, buffer[1:], buffer[:1])
    Clipper(parts).step(sgd([flat]), scaler)
    assert_moved(flat, [0.6, 0.8])


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
@pytest.mark.parametrize(
    ("policy", "offset"),
    [(PerGroup({"0": 2}), 0), (PerTensor(1), 1), (AdaGC(), 0), (PerGroup({}, PerTensor(1)), 1)],
)
def test_elements_that_need_two_factors_are_refused(device, policy, offset, step):
    buffer = torch.arange(1.0, 7, device=device)
    clipper = Clipper(holding(buffer[::step][:2], buffer[::step][offset:][:2]), policy)
    before = clipper.state_dict()
    with pytest.raises(ValueError, match="'0' and '1' share memory"):
        clipper.clip_()
    assert buffer.tolist() == [1, 2, 3, 4, 5, 6] and repr(clipper.state_dict()) == repr(before)


@pytest.mark.parametrize(
    ("policy", "factor"),
    [(PerTensor(1), 0.2), (PerGroup({"[01]": ZClip(max_norm=50**0.5 / 5)}), 0.2)],
)
def test_elements_that_need_one_factor_get_it_once(device, policy, factor):
    buffer = torch.tensor([3.0, 4.0], device=device)
    Clipper(holding(buffer, buffer.view(1, 2), torch.ones(1, device=device)), policy).clip_()
    assert buffer.tolist() == pytest.approx([3 * factor, 4 * factor], 1e-6)


def test_views_that_interleave_take_their_own_factors():
    buffer = torch.tensor([3.0, 6.0, 4.0, 8.0])
    Clipper(holding(buffer[::2], buffer[1::2]), PerTensor(1)).clip_()
    assert buffer.tolist() == pytest.approx([0.6, 0.6, 0.8, 0.8], 1e-6)


def test_shared_memory_of_another_dtype_is_refused():
    buffer = torch.ones(2, dtype=torch.float64)
    clipped, stepped = parameters_with(buffer, buffer.view(torch.float32))
    with pytest.raises(ValueError, match="differ in dtype"):
        Clipper([clipped]).step(sgd([stepped]))


axes = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), max_size=3)
views = st.lists(st.tuples(axes, st.integers(0, 9)), min_size=2, max_size=4)


@settings(max_examples=200)
@given(views)
def test_sharing_is_that_of_the_elements(layouts):
    numbers = torch.arange(64.0)
    tensors = [
        numbers.as_strided([size for size, _ in each], [stride for _, stride in each], offset)
        for each, offset in layouts
    ]
    first, *rest = sets = [set(tensor.flatten().tolist()) for tensor in tensors]
    expected = len(first & set().union(*rest)) / len(first) if first else None
    assert coverage(tensors[:1], by=tensors[1:]) == [pytest.approx(expected)]
    found = list(sharing_pairs(tensors[:2]))
    assert bool(found) == bool(sets[0] & sets[1])
    assert all(sets[0] == sets[1] for _, _, identical in found if identical)
