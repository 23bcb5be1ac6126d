"""torch.optim.AdamW on gradnorm's kernel, against torch's own code in float64."""

import copy
import io

import pytest
import torch
from guarding import assert_same_bits, batch, installed, values_of
from torch import nn, optim

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def start(device="cpu", dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device, dtype)
    groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]
    return model, optim.AdamW(groups, 0.01, weight_decay=0.1, **options)


def go_on(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.param_groups[1]["lr"] = 0.01 / (1 + step)
        model(batch(step).to(model[0].weight)).abs().square().mean().backward()
        optimizer.step()
    return values_of(model, optimizer)


def assert_close(found, exact):
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"maximize": True}], ids=str)
def test_it_is_torchs_class_with_torchs_results(place, guard, options):
    exact = go_on(*start(dtype=torch.float64, maximize="maximize" in options), range(5))
    with installed(guard, adamw=True) as run:
        model, optimizer = start(place, **options)
        assert_close(go_on(model, optimizer, range(5)), exact)
    assert type(optimizer) is optim.AdamW and not run.warnings
    assert run.summary.endswith("5 steps of AdamW ran on gradnorm's kernel.\n")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ours_first", [True, False])
def test_checkpoints_go_both_ways(place, dtype, ours_first):
    def layout(state):
        tensors = [
            (k, x.dtype, x.device, x.shape) for s in state["state"].values() for k, x in s.items()
        ]
        return tensors, state["param_groups"]

    plain = start(place, dtype)
    go_on(*plain, range(3))
    with installed(False, adamw=ours_first):
        go_on(*(first := start(place, dtype)), range(3))
        assert layout(first[1].state_dict()) == layout(plain[1].state_dict())
        torch.save([each.state_dict() for each in first], file := io.BytesIO())
    with installed(False, adamw=not ours_first):
        second = start(place, dtype)
        for each, saved in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
            each.load_state_dict(saved)
        found = go_on(*second, range(3, 6))
    if dtype is torch.float32:
        assert_close(found, go_on(*start(dtype=torch.float64), range(6)))
    assert [int(each) for each in found if not each.ndim] == [6] * 4


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"amsgrad": True}, "amsgrad=True"),
        ({"dtype": torch.float16, "eps": 1e-3}, "is fp16"),
        ({"dtype": torch.complex64}, "holds torch.complex64"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_the_kernel_lacks_runs_on_torchs_code(options, reason):
    expected = go_on(*start(**options), range(3))
    with installed(adamw=True) as run:
        assert_same_bits(go_on(*start(**options), range(3)), expected)
    assert "3 steps of AdamW ran on torch's own code" in run.summary and reason in run.summary


@pytest.mark.parametrize("place", PLACES)
def test_torchs_code_takes_over_in_the_middle_of_a_run(place):
    with installed(adamw=True) as run:
        model, optimizer = start(place)
        go_on(model, optimizer, range(2))
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "amsgrad": True})
        found = go_on(model, optimizer, range(2, 4))
    assert_close(found, go_on(*start(dtype=torch.float64), range(4)))
    assert "2 steps of AdamW ran on torch's" in run.summary
    assert all(state["step"].is_cpu for state in optimizer.state.values())


def test_a_fused_one_unscales_for_a_scaler_and_other_optimizers_are_untouched():
    with installed(adamw=True) as run:
        (model, optimizer), scaler = start(fused=True), torch.amp.GradScaler("cpu")
        other = optim.Adam((twin := copy.deepcopy(model)).parameters())
        scaler.scale(model(batch(0)).abs().square().mean()).backward()
        scaler.step(optimizer)
        twin(batch(0)).sum().backward(), other.step()
    assert_close(values_of(model, optimizer), go_on(*start(dtype=torch.float64), range(1)))
    assert "1 step of AdamW ran" in run.summary
