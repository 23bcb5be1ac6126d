"""The update kernels against float64, on every backend."""

import math
from contextlib import nullcontext
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
from adamw_oracle import assert_scaled, no_step, one_step, parameters_like, tensors_of
from torch import nn

import gradnorm
from gradnorm import _C
from gradnorm.backends import torch_update
from gradnorm.backends.base import Action, Write
from gradnorm.optim import AdamW
from gradnorm.stages.apply import apply
from gradnorm.stages.gather import gather
from gradnorm.stages.update import PendingClip

DTYPES = [torch.float32, torch.bfloat16, torch.float64]
CHUNK = _C.CHUNK_ELEMENTS
SIZES = [0, 1, 3, 4, 7, 8, 17, 0, 0, 33, 1023, 1028, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 8, 0]


def pending(device, factors, parameters=None, skipped=False):
    return PendingClip(
        torch.tensor(factors, dtype=torch.float64, device=device),
        parameters and {id(p): slot for slot, p in enumerate(parameters)},
        torch.tensor(skipped, device=device),
    )


@pytest.fixture
def kernels_only(target):
    """Fails if a backend with kernels leaves anything to plain torch."""
    with mock.patch.object(torch_update, "update", wraps=torch_update.update) as fallback:
        yield
    assert fallback.called == target.startswith("torch")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_size(device, dtype, kernels_only):
    parameters = parameters_like(*(oracle.randn(size, dtype, device) for size in SIZES))
    optimizer = AdamW(parameters, lr=0.1, betas=(0.8, 0.99), eps=0.01, weight_decay=0.5)
    for _ in range(2):
        with one_step(optimizer):
            optimizer.step()
        for parameter in parameters:
            parameter.grad.normal_()


@pytest.mark.parametrize("shifted", ["data", "grad", "exp_avg", "exp_avg_sq"])
def test_any_one_tensor_may_be_misaligned(device, shifted, kernels_only):
    parameters = parameters_like(*(oracle.randn(64, dtype, device) for dtype in DTYPES))
    optimizer = AdamW(parameters)
    optimizer.step()
    buffers = [torch.full((80,), 7, dtype=dtype, device=device) for dtype in DTYPES]
    for parameter, buffer in zip(parameters, buffers):
        if shifted in (state := optimizer.state[parameter]):
            state[shifted] = buffer[1:65].copy_(state[shifted])
        else:
            setattr(parameter, shifted, buffer[1:65].copy_(getattr(parameter, shifted)))
    with one_step(optimizer):
        optimizer.step()
    assert all(buffer[0] == 7 and (buffer[65:] == 7).all() for buffer in buffers)


@pytest.mark.parametrize(
    "group",
    [
        {"betas": (0.0, 0.0), "eps": 0.0},
        {"lr": 0.0, "weight_decay": 0.0},
        {"maximize": True},
        {"lr": torch.tensor(0.25)},
        {"lr": torch.tensor([0.1], dtype=torch.float64)},
    ],
    ids=str,
)
def test_groups_have_their_own_settings(device, group):
    parameters = parameters_like(*(oracle.randn(40, dtype, device) for dtype in DTYPES * 2))
    group = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in group.items()}
    optimizer = AdamW([{"params": parameters[:3]}, {"params": parameters[3:]} | group])
    for _ in range(2):
        with one_step(optimizer):
            optimizer.step()


def test_all_groups_take_one_table(device, target):
    """Every number differs by group, and the rates change at each step as a scheduler has it."""
    kinds = [(torch.float32, None), (torch.bfloat16, "fp32"), (torch.float64, None)]
    kinds += [(torch.bfloat16, name) for name in ("nearest", "stochastic", "fp32_weights")]
    forms = [float, torch.tensor, *(partial(torch.tensor, dtype=d, device=device) for d in DTYPES)]
    groups = [
        {
            "params": parameters_like(*(oracle.randn(9, dtype, device) for _ in range(at % 4))),
            "betas": (at / 40, 0.9 + at / 400),
            "eps": at / 100,
            "weight_decay": at / 10,
            "maximize": at % 7 == 1,
            "precision": precision,
        }
        for at, (dtype, precision) in enumerate(kinds * 5)
    ]
    optimizer = AdamW(groups)
    groups[3]["params"][1].grad = None
    for step in 1, 2:
        for at, group in enumerate(groups):
            group["lr"] = forms[at % 5]((at + 1) / 64 / step)
        with one_step(optimizer):
            optimizer.step()
    assert len(optimizer.plan_step(None).routes.tables) == (not target.startswith("torch"))


@pytest.mark.parametrize("skipped", [False, True])
@pytest.mark.parametrize("precision", _C.UPDATE_STATE)
def test_the_write_back_is_applys_and_changes_no_other_result(device, precision, skipped):
    def build():
        torch.manual_seed(0)
        dtypes = DTYPES if precision == "nearest" else [torch.bfloat16]
        sizes = 0, 8, 37, 64, CHUNK + 8
        gradients = [oracle.randn(size, dtype, device) for dtype in dtypes for size in sizes]
        gradients += [oracle.randn(33, dtype, device)[1:] * 1e30 for dtype in dtypes]
        gradients += [oracle.randn(33, dtype, device)[1:] for dtype in dtypes]
        parameters = parameters_like(*gradients)
        return parameters, gradients, AdamW(parameters[::-1], 0.1, eps=0.1, precision=precision)

    (parameters, gradients, writing), (twins, applied, reading) = build(), build()
    factors = [
        1e-35 if g.sum().abs() > 1e20 else 1 / (at % 4 + 0.5 + 0.5 * (at % 4 == 0))
        for at, g in enumerate(gradients)
    ]
    assert 1 in factors and 1e-35 in factors
    before, versions = list(map(oracle.dense, gradients)), [g._version for g in gradients]
    writing.pending_clip = pending(device, factors, parameters, skipped)._replace(writes_back=True)
    reading.pending_clip = clip = pending(device, factors, twins, skipped)
    with no_step(writing) if skipped else nullcontext():
        writing.step(), reading.step()
    apply(gather(applied, None, write=True), Write(Action.SCALE_EACH, clip.factors))
    for at, (parameter, twin) in enumerate(zip(parameters, twins)):
        assert_scaled(parameter.grad, before[at] * factors[at])
        assert oracle.same_bits(parameter.grad, twin.grad)
        assert parameter.grad._version > versions[at]
        assert all(map(oracle.same_bits, tensors_of(writing, parameter), tensors_of(reading, twin)))


def test_gradients_that_share_memory_are_written_back_once(device):
    memory = torch.randn(40, device=device)
    optimizer = AdamW(parameters_like(memory[:30], memory[10:], memory[:30]), eps=1.0)
    for _ in range(2):
        optimizer.pending_clip = pending(device, 0.3)._replace(writes_back=True)
        with one_step(optimizer, 0.3, written=True):
            optimizer.step()


def test_the_kernel_writes_back_without_a_pass_of_apply(device, target):
    optimizer = AdamW(
        parameters_like(*torch.randn(2, 9, device=device), torch.empty(0, device=device))
    )
    optimizer.pending_clip = pending(device, 0.3)._replace(writes_back=True)
    with (
        mock.patch("gradnorm.stages.update.apply", wraps=apply) as later,
        one_step(optimizer, 0.3, written=True),
    ):
        optimizer.step()
    assert later.called == target.startswith("torch")


@pytest.mark.parametrize("skipped", [False, True])
def test_a_factor_of_one_writes_nothing_back(device, skipped):
    """A product would make the signalling NaN a quiet one."""
    gradients = [torch.full((16,), 0x7F81, dtype=torch.int16, device=device).view(torch.bfloat16)]
    gradients += [
        torch.full((9,), 0x7F800001, dtype=torch.int32, device=device).view(torch.float32)
    ]
    before = [gradient.view(torch.uint8).clone() for gradient in gradients]
    optimizer = AdamW(parameters_like(*gradients))
    optimizer.pending_clip = pending(device, 1.0, skipped=skipped)._replace(writes_back=True)
    optimizer.step()
    assert all(torch.equal(new.view(torch.uint8), old) for new, old in zip(gradients, before))


def test_each_parameter_counts_its_own_steps(device):
    parameters = parameters_like(*torch.randn(3, 9, device=device))
    optimizer = AdamW(parameters, lr=0.1)
    gradient, parameters[1].grad = parameters[1].grad, None
    optimizer.step()
    assert parameters[1] not in optimizer.state
    parameters[1].grad = gradient
    optimizer.state[parameters[2]]["step"].fill_(100_000)
    with one_step(optimizer):
        optimizer.step()
    assert [optimizer.state[p]["step"] for p in parameters] == [2, 1, 100_001]


def test_only_empty_parameters(device):
    optimizer = AdamW(parameters_like(torch.empty(0, 3, device=device)))
    with one_step(optimizer):
        optimizer.step()


@pytest.mark.parametrize("count", [61, 530])
def test_more_rows_than_a_launch_takes(device, count):
    parameters = parameters_like(*torch.randn(count, 3, device=device))
    optimizer = AdamW(parameters)
    with one_step(optimizer):
        optimizer.step()


def test_one_factor_and_a_factor_each(device, kernels_only):
    parameters = parameters_like(*(oracle.randn(50, dtype, device) for dtype in DTYPES))
    optimizer = AdamW(parameters[::-1], lr=0.1, eps=0.1)
    optimizer.pending_clip = pending(device, 0.3)
    with one_step(optimizer, 0.3):
        optimizer.step()
    factors = dict(zip(parameters, [0.5, 0.0, 1e-3]))
    optimizer.pending_clip = pending(device, list(factors.values()), parameters)
    with one_step(optimizer, factors.get):
        optimizer.step()
    with one_step(optimizer):  # a clip is for one step
        optimizer.step()


def test_a_factor_below_the_range_of_fp32(device):
    optimizer = AdamW(parameters_like(torch.randn(20, device=device) * 1e37), eps=1e-12)
    optimizer.pending_clip = pending(device, 1e-46)
    with one_step(optimizer, 1e-46):
        optimizer.step()


def test_a_skipped_step_changes_nothing(device):
    parameters = parameters_like(*(oracle.randn(50, dtype, device) for dtype in DTYPES))
    optimizer = AdamW(parameters)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad[3] = math.nan
        optimizer.pending_clip = pending(device, math.nan, skipped=True)
        with no_step(optimizer):
            optimizer.step()
        for parameter in parameters:
            parameter.grad[3] = 1
        with one_step(optimizer):
            optimizer.step()


def test_nan_stays_in_its_element_and_a_mask_stays_infinite(device):
    parameters = parameters_like(*(torch.ones(9, dtype=dtype, device=device) for dtype in DTYPES))
    for parameter in parameters:
        parameter.grad[2], parameter.data[5] = math.nan, -math.inf
    AdamW(parameters).step()
    for parameter in parameters:
        assert parameter.isnan().nonzero().tolist() == [[2]]
        assert parameter[5] == -math.inf


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_models_weights_are_written(device, dtype, kernels_only):
    buffer = torch.full((80,), 7, dtype=dtype, device=device)
    weights = [oracle.randn(size, dtype, device) for size in (1, 7, 36, CHUNK + 21)]
    model = nn.ParameterList([*weights, buffer[1:65], torch.randn(5, device=device)])
    masters = gradnorm.MasterGrads(model)
    optimizer = AdamW(masters.parameters(), lr=0.1)
    sum((weight * torch.randn_like(weight)).sum() for weight in model).backward()
    masters_before = list(masters.parameters())
    with mock.patch.object(torch, "_foreach_copy_") as copy, one_step(optimizer):
        optimizer.step()
    assert not copy.called
    optimizer.pending_clip = pending(device, 0.3)._replace(writes_back=True)
    with one_step(optimizer, 0.3, written=True):
        optimizer.step()
    for weight, master in zip(model, masters_before):
        assert oracle.same_bits(weight, master.to(weight.dtype))
    assert buffer[0] == 7 and (buffer[65:] == 7).all()
    optimizer.pending_clip = pending(device, 1.0, skipped=True)
    with no_step(optimizer, *model):
        optimizer.step()


def test_dense_layouts(device, kernels_only):
    image = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    scalar = torch.randn((), device=device)
    optimizer = AdamW(parameters_like(image, torch.randn(6, 7, device=device).T, scalar))
    with one_step(optimizer):
        optimizer.step()


def test_a_subclass_of_parameter(device, kernels_only):
    class Flat(nn.Parameter):
        pass

    parameter = Flat(torch.randn(5, device=device))
    parameter.grad = torch.randn_like(parameter)
    optimizer = AdamW([parameter])
    for _ in range(2):
        with one_step(optimizer):
            optimizer.step()


def test_what_no_kernel_takes(device):
    class Tagged(torch.Tensor):
        pass

    def randn(*shape):
        return torch.randn(shape, device=device)

    cases = [
        (nn.Parameter(randn(6, 6)), randn(6, 6).T),
        (nn.Parameter(randn(300, 500)[:, ::2]), randn(300, 250)),
        (nn.Parameter(randn(4, 3)), randn(3).expand(4, 3)),
        (nn.Parameter(randn()), torch.complex(randn(), randn()).conj().imag),
        (nn.Parameter(torch.complex(randn(), randn()).conj().imag), randn()),
        (nn.Parameter(randn(5).as_subclass(Tagged)), randn(5)),
        (nn.Parameter(randn(5).bfloat16()), randn(5)),
        (nn.Parameter(randn(5)), randn(5)),
    ]
    for parameter, gradient in cases:
        parameter.grad_dtype, parameter.grad = gradient.dtype, gradient
    optimizer = AdamW([parameter for parameter, _ in cases], lr=0.1)
    factors = {parameter: 0.5 / (1 + at) for at, (parameter, _) in enumerate(cases[::-1])}
    for written in True, False, True:
        clip = pending(device, list(factors.values()), list(factors))
        optimizer.pending_clip = clip._replace(writes_back=written)
        with one_step(optimizer, factors.get, written=written):
            optimizer.step()


def test_plain_torch_skips_without_reading_the_flag(monkeypatch):
    monkeypatch.setenv("GRADNORM_BACKEND", "torch")
    monkeypatch.setattr(torch_update, "is_readable", lambda _: False)  # as on a GPU
    test_a_skipped_step_changes_nothing("cpu")
    test_one_factor_and_a_factor_each("cpu", None)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stride", [1, 2])
def test_parameters_that_share_memory_are_stepped_in_list_order(device, order, stride):
    memory, expected = torch.zeros(60, device=device), torch.zeros(60, dtype=torch.float64)
    spans = [(slice(0, 50), 1), (slice(10, 20, stride), -1), (slice(30, 55), -1)][::order]
    parameters = [nn.Parameter(memory[span]) for span, _ in spans]
    for parameter, (_, sign) in zip(parameters, spans):
        parameter.grad = torch.full_like(parameter, sign)
    groups = [{"params": parameters[:1]}, {"params": parameters[1:]}]
    optimizer = AdamW(groups, lr=1.0, weight_decay=0.5)  # the decay makes the order matter
    for _ in range(2):
        optimizer.step()
        for span, sign in spans:
            expected[span] = 0.5 * expected[span] - sign
    torch.testing.assert_close(oracle.dense(memory), expected, rtol=1e-6, atol=1e-6)


def test_a_skip_without_factors(device):
    optimizer = AdamW(parameters_like(torch.randn(9, device=device)))
    for skipped in True, False:
        optimizer.pending_clip = pending(device, 0.0, skipped=skipped)._replace(factors=None)
        with no_step(optimizer) if skipped else one_step(optimizer):
            optimizer.step()


def test_threads_do_not_change_the_result():
    results, before = [], torch.get_num_threads()
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            parameters = parameters_like(*(torch.randn(size) for size in SIZES * 3))
            AdamW(parameters).step()
            results.append(torch.cat(parameters))
    finally:
        torch.set_num_threads(before)
    assert oracle.same_bits(*results)
