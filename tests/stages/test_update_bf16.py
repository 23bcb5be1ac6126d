"""The ways to store a bf16 step, against float64 and against each other, on every backend."""

import math

import oracle
import pytest
import torch
from adamw_oracle import KEYS, exact_weight, no_step, one_step, parameters_like, tensors_of
from torch import nn

import gradnorm
from gradnorm import _C
from gradnorm.backends import torch_bf16
from gradnorm.optim import AdamW
from gradnorm.stages.update import PendingClip

BF16 = torch.bfloat16
LARGEST = torch.finfo(BF16).max
NEW = ["stochastic", "fp32_weights", "fp32"]
each_new = pytest.mark.parametrize("precision", NEW)


def holding(weights, gradient, device="cpu"):
    parameter = nn.Parameter(weights.to(device, BF16, copy=True))
    parameter.grad = torch.empty_like(parameter).copy_(gradient)
    return parameter


def pending(device, factor, skipped=False):
    factor = torch.tensor(factor, dtype=torch.float64, device=device)
    return PendingClip(factor, None, torch.tensor(skipped, device=device))


@each_new
def test_every_size_with_a_clip_and_a_skip(device, precision):
    sizes = [0, 1, 4, 7, 8, 17, 33, 1028, _C.CHUNK_ELEMENTS + 9]
    gradients = [oracle.randn(size, BF16, device) for size in sizes]
    gradients += [oracle.randn(9, dtype, device) for dtype in (torch.float32, torch.float64)]
    image = torch.randn(2, 3, 4, 5).to(device, BF16, memory_format=torch.channels_last)
    optimizer = AdamW(parameters_like(*gradients, image), 0.01, eps=0.01, precision=precision)
    for _ in range(2):
        optimizer.pending_clip = pending(device, math.nan, skipped=True)
        with no_step(optimizer):
            optimizer.step()
        optimizer.pending_clip = pending(device, 0.3)
        with one_step(optimizer, 0.3):
            optimizer.step()
    assert [len(state) for state in optimizer.state.values()][-3:-1] == [3, 3]  # fp32 and fp64


@pytest.mark.parametrize("precision", NEW[1:])
@pytest.mark.parametrize("key", ["exp_avg", "remainder_high", "remainder_low"])
def test_a_misaligned_state_tensor(device, precision, key):
    (parameter,) = parameters_like(oracle.randn(64, BF16, device))
    optimizer = AdamW([parameter], precision=precision)
    optimizer.step()
    state = optimizer.state[parameter]
    buffer = state[key].new_full((80,), 7)
    state[key] = buffer[1:65].copy_(state[key])
    with one_step(optimizer):
        optimizer.step()
    assert buffer[0] == 7 and (buffer[65:] == 7).all()


def three_steps(precision, device, place=torch.clone, shape=(520,)):
    """Every tensor after three clipped steps. `place` puts a gradient in memory."""
    generator = torch.Generator().manual_seed(0)
    weights, *gradients = torch.randn(4, *shape, generator=generator).to(device, BF16)
    parameter = nn.Parameter(weights.t().contiguous().t())
    optimizer = AdamW([parameter], 1e-3, weight_decay=0.1, precision=precision)
    for gradient in gradients:
        parameter.grad = place(gradient.t().contiguous().t())
        optimizer.pending_clip = pending(device, 0.3)
        optimizer.step()
    return tensors_of(optimizer, parameter)


@pytest.mark.parametrize("precision", NEW[:2])
def test_a_gradients_address_and_strides_change_no_bit(device, target, precision):
    """The first takes single elements on a GPU, and the second plain torch, in several pieces."""

    def misaligned(x):
        return x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)

    expected = three_steps(precision, device, shape=(184, 180))
    for place in [misaligned, torch.Tensor.contiguous][: 1 if target == "cpu-portable" else 2]:
        found = three_steps(precision, device, place, (184, 180))
        assert all(map(oracle.same_bits, found, expected))


@pytest.mark.parametrize("precision", ["nearest", *NEW])
def test_every_backend_gives_the_bits_of_plain_torch(device, target, precision, monkeypatch):
    found = three_steps(precision, device)
    monkeypatch.setenv("GRADNORM_BACKEND", "torch")
    expected = three_steps(precision, "cpu")
    if target == "cpu-portable":  # which on x86 has no fused multiply-add
        assert (found[0] != expected[0]).sum() <= 1  # other random bits would move about 100
    else:
        assert all(map(oracle.same_bits, found, expected))


@each_new
@pytest.mark.parametrize("eps", [1e-8, 0.0, 1e-40, 1e25])
@pytest.mark.parametrize("largest", [2.0**38, LARGEST])
@pytest.mark.gpu
@pytest.mark.skipif(_C.instruction_sets() == ["portable"], reason="may lack a fused multiply-add")
def test_every_magnitude_gives_the_cpus_bits(gpu, precision, eps, largest):
    """CUDA has a quick division for moments below 2 ** 80, and leaves it at a larger one."""
    exponents = torch.rand(3, 8192) * (math.log2(largest) + 140) - 140
    values = (exponents.exp2() * torch.randn(3, 8192).sign()).clamp(-largest, largest)
    values[:, ::64] *= 0
    values[0, ::2] *= 0
    results = []
    for place in gpu, "cpu":
        parameter = holding(torch.linspace(-1, 1, 8192) * (largest > 1e30), values[0], place)
        optimizer = AdamW([parameter], 2**-40, eps=eps, precision=precision)
        moments = {
            "step": 3,
            "exp_avg": values[1].bfloat16(),
            "exp_avg_sq": values[2].abs().bfloat16(),
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: moments}})
        optimizer.pending_clip = pending(place, 0.5)._replace(writes_back=True)
        optimizer.step()
        results.append(
            [
                optimizer.fp32_weight(parameter),
                parameter.grad,
                *map(optimizer.state[parameter].get, KEYS),
            ]
        )
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("start", ["weight", "gradient", "exp_avg"])
def test_rounding_is_unbiased_in_one_step(device, start):
    """Elements that differ in one value alone still get independent random bits."""
    count = 4096  # every bf16 from 2 ** -16 to 2 ** 16
    varied = (torch.arange(count) + (111 << 7)).short().view(BF16)
    weights, gradient, mean = (
        varied if start == name else torch.full((count,), value).bfloat16()
        for name, value in {"weight": 1.5, "gradient": 0.7, "exp_avg": 1.3}.items()
    )
    parameter = holding(weights, gradient, device)
    optimizer = AdamW([parameter], 1e-3, eps=1e30, weight_decay=0.7)  # so that only decay acts
    optimizer.state[parameter].update(
        step=5, exp_avg=mean.to(device, copy=True), exp_avg_sq=torch.ones_like(parameter)
    )
    optimizer.step()
    weights, gradient, mean = weights.double(), gradient.double(), mean.double()
    exact = weights * (1 - 0.7e-3), 0.9 * mean + 0.1 * gradient, 0.999 + 0.001 * gradient**2
    for found, expected in zip(tensors_of(optimizer, parameter), exact):
        last_place = 2.0 ** (expected.frexp().exponent - 8)
        errors = (oracle.dense(found) - expected) / last_place
        assert errors.abs().max() < 1
        assert errors.mean().abs() < 4 * 0.5 / math.sqrt(count)  # four standard errors


def coin_flips(count, step=0, device="cpu", weight=1.0):
    """Whether equal weights, and their two moments, round down from halfway, as -1 and 1."""
    parameter = holding(torch.full((count,), weight), torch.zeros(()), device)
    keep = 1 - 2**-9
    optimizer = AdamW([parameter], 1 - keep, (keep, keep), eps=1e30, weight_decay=1.0)
    optimizer.state[parameter].update({key: torch.ones_like(parameter) for key in KEYS}, step=step)
    optimizer.step()
    starts = weight, 1, 1
    flips = [oracle.dense(x) == start for x, start in zip(tensors_of(optimizer, parameter), starts)]
    return 2 * torch.stack(flips).double() - 1


def largest_correlation(first, second, first_lag=0):
    """In standard errors, over all rows and lags. Independent flips give under 6 here."""
    count = first.shape[-1]
    spectra = [torch.fft.rfft(each, 2 * count) for each in (first, second)]
    sums = torch.fft.irfft(spectra[0] * spectra[1].conj())[..., first_lag:]
    return sums.abs().max() / math.sqrt(count)


def test_equal_elements_round_independently(device, target):
    count = 3 * _C.CHUNK_ELEMENTS if target.endswith("gpu") else 1 << 18
    flips = coin_flips(count, device=device)
    assert flips.sum(1).abs().max() < 4 * math.sqrt(count)
    assert largest_correlation(flips, flips, first_lag=1) < 6
    assert largest_correlation(flips, flips.roll(1, 0)) < 6  # each of the three against another
    assert flips.prod(0).sum().abs() < 4 * math.sqrt(count)


@pytest.mark.parametrize(
    "other", [{"step": 1}, {"weight": -1.0}, {"weight": 2.0}, {"count": 65537}], ids=str
)
def test_another_step_or_tensor_rounds_independently(other):
    first, second = coin_flips(65536), coin_flips(**{"count": 65536} | other)[:, :65536]
    assert largest_correlation(first[:, None], second) < 6


@pytest.mark.parametrize("start", [2**24 - 2, 2**25 - 4])
def test_the_bits_go_on_changing_where_fp32_stops_counting(device, start):
    parameter, seen = holding(torch.ones(256), torch.zeros(()), device), set()
    optimizer = AdamW([parameter], 2**-9, weight_decay=1.0)
    optimizer.step()
    optimizer.state[parameter]["step"].fill_(start)
    for _ in range(5):
        parameter.data.fill_(1)
        optimizer.step()
        seen.add(tuple(parameter.tolist()))
    assert len(seen) == 5 and 2**24 <= optimizer.state[parameter]["step"] <= 2**25


def test_weights_that_only_decay_do_not_merge():
    """Weights that met once would stay together, if their bits followed from their values alone."""
    start = (torch.arange(4096) % 128 / 128 + 1).bfloat16()
    parameter = holding(start, torch.zeros(()))
    optimizer = AdamW([parameter], 1e-3, weight_decay=1.0)
    for _ in range(1000):
        optimizer.step()
    errors = (parameter.detach().double() / start.double() / 0.999**1000 - 1).view(32, 128)
    assert errors.mean().abs() < 4 * errors.std() / 64
    assert errors.mean(0).std() < 1.3 * errors.std() / math.sqrt(32)


def test_tied_copies_stay_equal_in_any_optimizer_and_position(device):
    first, second = (holding(torch.linspace(1, 2, 99), torch.zeros(()), device) for _ in range(2))
    others = parameters_like(*(oracle.randn(9, dtype, device) for dtype in (BF16, torch.float32)))
    optimizers = AdamW([first]), AdamW([{"params": others}, {"params": second}])
    for _ in range(3):
        second.grad.copy_(first.grad.normal_())
        for optimizer in optimizers:
            optimizer.step()
    assert all(map(oracle.same_bits, *map(tensors_of, optimizers, (first, second))))


@pytest.mark.parametrize("precision", ["nearest", *NEW])
def test_weight_decay_and_the_second_moment_decay(precision):
    """Each step takes 0.1% of both, which is less than half of bf16's last place."""
    parameter = holding(torch.randn(4096), torch.randn(4096))
    optimizer = AdamW([parameter], 0.0, (0.0, 0.999), weight_decay=1.0, precision=precision)
    optimizer.step()
    state = optimizer.state[parameter]
    before = oracle.dense(parameter), oracle.dense(state["exp_avg_sq"])
    optimizer.param_groups[0]["lr"] = 1e-3
    parameter.grad.zero_()
    for _ in range(500):
        optimizer.step()
    after = exact_weight(parameter, state), oracle.dense(state["exp_avg_sq"])
    for new, old in zip(after, before):
        expected = 1 if precision == "nearest" else 0.999**500
        assert (new / old).mean().item() == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(
    ("precision", "share", "error"),
    [("nearest", 0.05, 1.0), ("stochastic", 1, 0.6), ("fp32_weights", 1, 0.02), ("fp32", 1, 2e-4)],
)
def test_many_small_steps_add_up(precision, share, error):
    drift, parameter = torch.randn(4096) / 3, holding(torch.randn(4096) / 50, torch.zeros(()))
    optimizer = AdamW([parameter], 1e-5, precision=precision)
    start, exact, mean, square = oracle.dense(parameter), oracle.dense(parameter), 0, 0
    for step in range(1, 1001):
        gradient = parameter.grad.copy_(drift + torch.randn(4096)).double()
        optimizer.step()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        exact -= 1e-5 * (0.01 * exact + direction)
    moved, true = exact_weight(parameter, optimizer.state[parameter]) - start, exact - start
    assert (moved @ true / (true @ true)).item() == pytest.approx(share, abs=0.03)
    assert (moved - true).norm() / true.norm() < error


def test_a_constant_element_gets_new_bits_on_each_step():
    """Its values stay the same until it moves, so only the step count can vary its bits."""
    parameter, moves = holding(torch.ones(1), torch.zeros(())), 0
    optimizer = AdamW([parameter], 2**-8 / 10, weight_decay=1.0)  # a tenth of the gap below 1
    for _ in range(2000):
        parameter.data.fill_(1)
        optimizer.step()
        moves += parameter.item() < 1
    assert moves == pytest.approx(200, abs=4 * math.sqrt(180))


def test_fp32_equals_fp32_masters(device):
    model = nn.ParameterList([oracle.randn(300, BF16, device)])
    parameter = holding(model[0].detach(), torch.zeros(()), device)
    (master,) = gradnorm.MasterGrads(model).parameters()
    ours, theirs = AdamW([parameter], precision="fp32"), AdamW([master])
    for _ in range(5):
        master.grad = parameter.grad.normal_().float()
        for optimizer in ours, theirs:
            optimizer.pending_clip = pending(device, 0.3)
            optimizer.step()
    assert oracle.same_bits(ours.fp32_weight(parameter), master.detach())
    assert oracle.same_bits(parameter, model[0])
    assert all(oracle.same_bits(ours.state[parameter][k], theirs.state[master][k]) for k in KEYS)


@each_new
def test_special_values_come_through(device, precision):
    values = torch.tensor([math.inf, LARGEST, 2**-133, 0.0, 1.0])
    values = torch.cat([values, -values, torch.tensor([math.nan] * 6)]).repeat(2)
    parameter = holding(values, torch.zeros(()), device)
    optimizer = AdamW([parameter], weight_decay=0.0, precision=precision)
    for _ in range(2):
        optimizer.step()
        for found in parameter.detach(), optimizer.fp32_weight(parameter):
            torch.testing.assert_close(found.cpu().float(), values, rtol=0, atol=0, equal_nan=True)


@each_new
def test_a_finite_weight_never_rounds_to_infinity(device, precision):
    signs = torch.tensor([1.0, -1.0]).repeat(32)
    parameter = holding(LARGEST * signs, -signs * torch.linspace(1, 2, 64), device)
    optimizer = AdamW([parameter], 0.9 * 2.0**120, weight_decay=0.0, precision=precision)
    optimizer.step()  # to 0.9 of the way from the largest bf16 to 2 ** 128
    assert torch.equal(parameter.cpu(), (LARGEST * signs).bfloat16())
    assert (optimizer.fp32_weight(parameter).cpu() * signs >= LARGEST).all()


@each_new
def test_a_bad_gradient_stays_in_its_element(device, precision):
    parameter = holding(torch.ones(16), torch.ones(()), device)
    parameter.grad[2], parameter.grad[5] = math.nan, math.inf
    optimizer = AdamW([parameter], precision=precision)
    for _ in range(2):
        optimizer.step()
        assert parameter.isnan().nonzero().tolist() == [[2], [5]]
    assert optimizer.state[parameter]["exp_avg_sq"][5] == math.inf


@each_new
def test_a_nan_factor_with_every_bit_set_stays_nan(device, precision):
    """Any draw that was added to those bits would carry, and leave a zero."""
    parameter = holding(torch.ones(16), torch.ones(()), device)
    optimizer, clip = AdamW([parameter], precision=precision), pending(device, 0.0)
    clip.factors.view(torch.int64).fill_(-1)
    optimizer.pending_clip = clip
    optimizer.step()
    assert all(tensor.isnan().all() for tensor in tensors_of(optimizer, parameter)[:3])


@pytest.mark.parametrize("precision", NEW[1:])
def test_overwritten_weights_win(device, precision):
    (parameter,) = parameters_like(oracle.randn(64, BF16, device))
    optimizer = AdamW([parameter], 1e-4, precision=precision)
    optimizer.step()  # which leaves remainders of both signs
    values = torch.tensor([0.0, -0.0, math.inf, -math.inf, LARGEST, 1.0, -3.0, 2**-133])
    values = values.repeat_interleave(8).to(device, BF16)
    parameter.data.copy_(values)  # which no version counter sees
    assert oracle.same_bits(optimizer.fp32_weight(parameter)[:32], values[:32].float())
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert torch.equal(parameter, values)


def test_the_split_is_exact_and_nearest():
    uppers = torch.arange(1, 0x7F7F, dtype=torch.int32)[:, None] << 16
    x = (uppers + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]).int()).view(torch.float32)
    x = torch.cat([x, -x])
    weight, high, low = torch_bf16.split_remainder(x)
    assert oracle.same_bits(torch_bf16.add_remainder(weight, high, low), x)
    assert torch.equal(exact_weight(weight, {"remainder_high": high, "remainder_low": low}), x)
    assert torch.equal((weight.double() - x).abs(), (x.bfloat16().double() - x).abs())


@each_new
def test_what_no_kernel_takes(device, precision):
    strided = nn.Parameter(torch.randn(6, 10).to(device, BF16)[:, ::2])
    strided.grad = torch.randn_like(strided)
    wide = nn.Parameter(oracle.randn(9, BF16, device))
    wide.grad_dtype, wide.grad = torch.float32, torch.randn(9, device=device)
    scalar = holding(torch.ones(()), torch.ones(()), device)
    optimizer = AdamW([strided, wide, scalar], precision=precision)
    for _ in range(2):
        with one_step(optimizer):
            optimizer.step()
