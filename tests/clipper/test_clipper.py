"""Clipper.clip_, its report and its state."""

import io
import json
import math

import oracle
import pytest
import torch
from oracle import assert_norm, assert_scaled, copies, holding, randn, same_bits, worked_example
from torch import nn

import gradnorm
from gradnorm import Clipper
from gradnorm.policies import AdaGC, AutoClip, ClipMeter, ZClip


def named(*gradients):
    return dict(zip("abcdefgh", holding(*gradients)))


@pytest.mark.parametrize("p", oracle.ORDERS)
def test_norms_of_each_parameter_and_of_all(device, p):
    gradients = [randn(n, dtype, device) for dtype in oracle.DTYPES[:3] for n in (3, 70_001)]
    gradients.append(randn(50, device=device)[::2])
    before, total = copies(gradients), oracle.norm(gradients, p)
    model = named(*gradients) | {"unused": nn.Parameter(torch.ones(1, device=device))}
    report = Clipper(model, total / 2, p, per_parameter=True).clip_()
    assert_norm(report.total_norm, total, p)
    assert list(report.norms()) == list("abcdefg")
    for norm, gradient in zip(report.norms().values(), before):
        assert_norm(norm, oracle.norm([gradient], p), p)
    assert_scaled(gradients, before, oracle.coefficient(total, total / 2), p)
    assert report.coefficient.item() == pytest.approx(0.5, 1e-5)
    assert report.max_norm.item() == pytest.approx(total / 2)
    assert not report.found_nonfinite and not report.skipped and report.nonfinite() == []
    fields = [value for value in vars(report).values() if isinstance(value, torch.Tensor)]
    assert [(field.device, field.shape) for field in fields] == [(device, ())] * 5


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("max_norm", "coefficient"), [(6.5, 0.5), (20, 1), ("inf", 1)])
@pytest.mark.parametrize("unscale", [False, True])
def test_loss_scale(device, as_tensor, max_norm, coefficient, unscale):
    gradients = [1024 * gradient for gradient in worked_example(device)]
    scale = torch.tensor([1024.0], device=device) if as_tensor else 1024
    report = Clipper(named(*gradients), max_norm, per_parameter=True).clip_(scale, unscale)
    assert (report.total_norm, report.norms()) == (13, {"a": 5, "b": 12})
    assert_scaled(gradients, worked_example(), coefficient * (1 if unscale else 1024))


def test_unscaling_that_would_overflow_is_skipped(device):
    gradient = torch.tensor([3e38], device=device)
    report = Clipper(holding(gradient), math.inf).clip_(loss_scale=0.5)
    assert report.found_nonfinite and report.skipped and gradient.isfinite()


def test_unscaling_fp16_in_place_is_refused():
    gradient = torch.tensor([3, 2**-14], dtype=torch.float16)
    with pytest.raises(ValueError, match="unscale=False"):
        Clipper(holding(gradient), "inf").clip_(4096)
    assert Clipper(holding(gradient), "inf").clip_(4096, unscale=False).total_norm == 3 / 4096
    assert Clipper(holding(gradient), "inf").clip_(1).total_norm == 3 and gradient[1] == 2**-14


def test_finite_gradients_whose_norm_overflows_are_clipped_and_skipped(device):
    gradient = torch.full((4,), 3e38, device=device)
    assert Clipper(holding(gradient)).clip_().skipped
    assert gradient.tolist() == pytest.approx([0.5] * 4)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("mode", ["skip", " Poison", "RAISE"])
def test_nonfinite_modes(device, bad, mode):
    gradients = [randn(40_000, torch.bfloat16, device), randn(9, device=device)[::2]]
    gradients += [torch.zeros(3, device=device), randn(5, device=device)]
    gradients[0][-1] = gradients[1][0] = bad
    before = copies(gradients)
    clipper = Clipper(named(*gradients), ClipMeter(), on_nonfinite=mode)
    if mode == "RAISE":
        with pytest.raises(RuntimeError, match=r"gradients of 'a', 'b'; nothing was changed"):
            clipper.clip_(4)
    else:
        report = clipper.clip_(4)
        assert report.found_nonfinite and report.skipped
        assert report.nonfinite() == ["a", "b"]
    if mode == " Poison":
        assert all(gradient.isnan().all() for gradient in gradients)
    else:
        assert all(map(same_bits, gradients, before))
    assert clipper.state_dict()["state"]["value"] == 0
    assert clipper.skipped_steps == (mode != "RAISE")


@pytest.mark.parametrize("step", [1, 2])
def test_an_uncounted_gradient_is_scaled_and_checked(device, step):
    gradients = [*worked_example(device), torch.full((4,), 100.0, device=device)[::step]]
    before = copies(gradients)
    clipper = Clipper(
        named(*gradients), 6.5, counted=lambda name, _: name != "c", per_parameter=True
    )
    report = clipper.clip_()
    assert report.total_norm == 13
    assert_norm(report.norms()["c"], oracle.norm(before[2:]))
    assert_scaled(gradients, before, 0.5)
    gradients[2][1] = math.inf
    assert clipper.clip_().nonfinite() == ["c"]
    assert clipper.skipped_steps == 1


def test_grad_of(device):
    model = named(*worked_example(device, torch.bfloat16), torch.ones(2, device=device))
    buffers = dict(zip("ab", worked_example(device)))
    assert Clipper(model, 6.5, grad_of=lambda name, _: buffers.get(name)).clip_().total_norm == 13
    assert_scaled(list(buffers.values()), worked_example(), 0.5)
    assert model["a"].grad.tolist() == [3, -4]


def test_a_report_outlives_later_steps(device):
    gradients = worked_example(device)
    clipper = Clipper(named(*gradients), ClipMeter(), per_parameter=True)
    first = clipper.clip_()
    seen = first.metrics()
    gradients[0][0] = math.nan
    second = clipper.clip_()
    gradients[0][0] = 0
    clipper.clip_()
    assert (first.metrics(), first.nonfinite(), second.nonfinite()) == (seen, [], ["a"])


def test_metrics_by_layer_take_one_copy(monkeypatch):
    names = ["h.0.attn.weight", "h.0.mlp.bias", "h.10.weight", "head.out.weight", "<b>{x}%s"]
    gradients = [torch.tensor([value]) for value in (3.0, 4.0, 12.0, 84.0, 0.0)]
    report = Clipper(zip(names, holding(*gradients)), 100, per_parameter=True).clip_()
    copied, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: copied.append(t) or tolist(t))
    assert report.metrics() == {
        "grad/norm": 85,
        "grad/max_norm": 100,
        "grad/coefficient": 1,
        "grad/skipped": 0,
        "grad/layer/h.0": 5,
        "grad/layer/h.10": 12,
        "grad/layer/head.out": 84,
        "grad/layer/<b>{x}%s": 0,
    }
    assert len(copied) == 1


def test_norms_must_be_asked_for():
    report = Clipper(holding(*worked_example())).clip_()
    with pytest.raises(RuntimeError, match="per_parameter=True"):
        report.norms()
    assert len(report.metrics()) == 4


@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        lambda m: m.parameters(),
        lambda m: m.named_parameters(),
        lambda m: m.named_parameters(remove_duplicate=False),
        lambda m: dict(m.named_parameters()),
        lambda m: torch.optim.SGD(m.parameters()).param_groups,
    ],
)
def test_forms_of_model(form):
    first, second = holding(*worked_example())
    clipper = Clipper(form(nn.ParameterList([first, second, first])), "100")
    assert clipper.clip_().total_norm == clipper.clip_().total_norm == 13


def test_a_tensor_threshold_can_follow_a_schedule(device):
    limit = torch.tensor(20.0, device=device)
    clipper = Clipper(holding(*worked_example(device)), limit)
    first = clipper.clip_()
    limit.fill_(6.5)
    assert (first.max_norm, clipper.clip_().coefficient.item()) == (20, pytest.approx(0.5))


def test_a_long_run_of_skips_is_an_error(device):
    gradient = torch.ones(2, device=device)
    clipper = Clipper(holding(gradient), max_consecutive_skips=2)
    for value in [math.nan, math.nan, 1] * 4:
        gradient.fill_(value)
        clipper.clip_()
    assert clipper.skipped_steps == 8
    gradient.fill_(math.nan)
    with pytest.raises(RuntimeError, match="steps in a row were skipped"):
        for _ in range(3 if device.type == "cpu" else 11):  # a GPU's count is read with a lag
            clipper.clip_()


def test_no_gradients_warns():
    with pytest.warns(UserWarning, match="no gradients"):
        assert Clipper(nn.Linear(1, 1)).clip_().total_norm == 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"max_norm": -1}, "max_norm"),
        ({"max_norm": None}, "max_norm"),
        ({"max_norm": ZClip}, r"write ZClip\(\)"),
        ({"norm_type": 0}, "norm_type"),
        ({"on_nonfinite": "ignore"}, "skip, raise, poison"),
        ({"counted": ["a"]}, "counted"),
        ({"grad_of": "main_grad"}, "grad_of"),
        ({"per_parameter": "sometimes"}, "per_parameter"),
        ({"backend": "fast"}, "backend"),
        ({"backend": "cuda"}, "cannot run on cpu"),
        ({"group": 3}, "process group"),
        ({"max_consecutive_skips": 1.5}, "whole number"),
        ({"model": iter(())}, "no parameters"),
        ({"model": [3]}, "item 0"),
        ({"model": [("a", torch.ones(1)), ("a", torch.ones(1))]}, "named 'a'"),
    ],
)
def test_wrong_settings_fail_at_construction(setting, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        Clipper(**{"model": nn.Linear(1, 1)} | setting)


@pytest.mark.parametrize("scale", [0, -1, math.inf, math.nan, torch.ones(2)])
def test_a_wrong_loss_scale_changes_nothing(scale):
    gradients = worked_example()
    with pytest.raises(ValueError, match="loss_scale"):
        Clipper(holding(*gradients)).clip_(scale)
    assert all(map(same_bits, gradients, worked_example()))


def as_bytes(clipper):
    torch.save(clipper.state_dict(), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: nn.Linear(1, 1).state_dict(), "not the state of a gradnorm.Clipper"),
        (lambda s: s | {"format": "gradnorm.MasterGrads"}, "MasterGrads"),
        (lambda s: s | {"version": 3}, "version 3.*upgrade"),
        (lambda s: s | {"skips": {"total": s["skips"]["total"]}}, "lacks 'run'"),
        (
            lambda s: s | {"state": s["state"] | {"gamma": s["state"]["gamma"][:1]}},
            r"'gamma' is .*\[1\]",
        ),
        (lambda s: s | {"names": ["a", "z"]}, "'z' in place of 'b'"),
        (lambda s: Clipper(nn.Linear(1, 1), AutoClip()).state_dict(), "'AutoClip', not 'AdaGC'"),
    ],
)
def test_bad_state_is_refused_whole(spoil, message):
    used, fresh = (Clipper(named(*worked_example()), AdaGC()) for _ in range(2))
    used.clip_()
    before = as_bytes(fresh)
    with pytest.raises(ValueError, match=message):
        fresh.load_state_dict(spoil(used.state_dict()))
    assert as_bytes(fresh) == before


def test_format_1_stays_readable():
    clipper = Clipper(named(*worked_example()), ClipMeter(mom=1))
    clipper.load_state_dict(
        {
            "format": "gradnorm.Clipper",
            "version": 1,
            "policy": "ClipMeter",
            "names": [],
            "state": {"value": torch.tensor(4.0, dtype=torch.float64)},
            "skips": {"total": torch.tensor(7), "run": torch.tensor(0)},
        }
    )
    assert (clipper.clip_().max_norm, clipper.skipped_steps) == (6, 7)


def test_a_float64_buffer_gives_a_float64_norm():
    buffer = torch.full((4,), 1e200, dtype=torch.float64)
    report = Clipper(nn.Parameter(torch.ones(4)), grad_of=lambda *_: buffer).clip_()
    assert_norm(report.total_norm, 2e200)


@pytest.mark.parametrize("p", [1, 3, math.inf])
def test_layer_norms_have_the_clippers_order(p):
    gradients = worked_example()
    report = Clipper(
        zip(["h.0.a", "h.0.b"], holding(*gradients)), 99, p, per_parameter=True
    ).clip_()
    assert_norm(report.metrics()["grad/layer/h.0"], oracle.norm(gradients, p), p)


@pytest.mark.parametrize("scale", [0, -2, math.inf, math.nan])
def test_a_wrong_loss_scale_on_the_device_skips(device, scale, monkeypatch):
    monkeypatch.setattr("gradnorm.arguments.is_readable", lambda tensor: False)  # as on a GPU
    gradients = worked_example(device)
    report = Clipper(holding(*gradients)).clip_(torch.tensor(float(scale), device=device))
    assert report.skipped and report.total_norm.isnan()
    assert all(map(same_bits, gradients, worked_example()))


def test_an_error_names_ten_parameters_and_counts_the_rest():
    clipper = Clipper(holding(*torch.full((13,), math.nan)), on_nonfinite="raise", history=0)
    with pytest.raises(RuntimeError, match="'9' and 3 more; nothing was changed"):
        clipper.clip_()


def test_a_loss_scale_inside_a_compiled_function():
    gradients = [4 * gradient for gradient in worked_example()]
    clipper = Clipper(holding(*gradients), 6.5)
    assert torch.compile(lambda: clipper.clip_(4, False).total_norm, backend="eager")() == 13
    assert_scaled(gradients, worked_example(), 2)


def test_the_history_has_the_smallest_coefficient(device, tmp_path):
    gradients = [torch.tensor([size], device=device) for size in (2.0, 8.0, 4.0)]
    clipper = Clipper(holding(*gradients), gradnorm.policies.PerTensor(1))
    clipper.clip_()
    clipper.save_history(tmp_path / "history.pt")
    assert torch.load(tmp_path / "history.pt")["coefficient"].item() == pytest.approx(1 / 8)


def test_a_finite_spike_is_not_poisoned(device):
    policy = gradnorm.policies.SkipSpikes(99, window=2, warmup_steps=2)
    clipper = Clipper(
        holding(gradient := torch.ones(1, device=device)), policy, on_nonfinite="poison"
    )
    clipper.clip_(), clipper.clip_(), gradient.fill_(50)
    report = clipper.clip_()
    assert report.skipped and (report.coefficient, gradient) == (1, 50)


def test_a_skip_does_not_end_a_run_of_heavy_steps(device):
    policy = gradnorm.policies.ClipMeter(mom=1, thresh=0, init=False)
    clipper = Clipper(holding(gradient := torch.ones(1, device=device)), policy)
    for size in (9, 9, math.nan, 9):
        gradient.fill_(size)
        clipper.clip_()
    assert json.loads(clipper.state_dict()["policy"])["heavy_in_a_row"] == 3
