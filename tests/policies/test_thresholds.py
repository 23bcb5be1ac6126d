"""Thresholds by group, by tensor and by step, and resuming under another policy."""

import math
import warnings

import oracle
import pytest
import torch
from oracle import assert_norm, assert_scaled, copies, holding
from torch import nn, optim

import gradnorm
from gradnorm import Clipper, clip_grad_norm_, clip_grad_value_
from gradnorm.policies import (
    AdaGC,
    AutoClip,
    ClipMeter,
    Decision,
    PerGroup,
    PerTensor,
    Policy,
    SkipSpikes,
    ZClip,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:gradnorm. (At s|S)tep")
NAMES = ["lm_head.weight", "h.0.router.weight", "h.0.mlp.weight", "h.1.mlp.weight", "norm", "embed"]


class Run:
    """Each parameter has one float64 element, so a step's input is its norms."""

    def __init__(self, policy, names="ab", **settings):
        self.memory = torch.zeros(len(names), dtype=torch.float64)
        # A history would warn that a run with norms of zero has stopped learning.
        self.clipper = Clipper(zip(names, holding(*self.memory)), policy, history=0, **settings)

    def step(self, *norms):
        self.memory.copy_(torch.tensor(norms, dtype=torch.float64))
        self.report = self.clipper.clip_()
        return self.memory.tolist()

    def state(self):
        return {key: value.tolist() for key, value in self.clipper.state_dict()["state"].items()}


@pytest.mark.parametrize(("p", "head"), [(2, 0.1), (3, ZClip(max_norm=0.1)), (math.inf, "tensor")])
def test_each_group_has_its_own_norm_and_coefficient(device, p, head):
    gradients = [oracle.randn(size, device=device) * 8 for size in (5, 300, 7, 9, 11, 13)]
    before = [gradient / 8 for gradient in copies(gradients)]
    head = torch.tensor(0.1, dtype=torch.float64, device=device) if head == "tensor" else head
    policy = PerGroup({"lm_head.*": head, "*.router.*": 0.5, "h.*": " INF"}, default=0.25)
    report = Clipper(zip(NAMES, holding(*gradients)), policy, p).clip_(8)
    assert_norm(report.total_norm, oracle.norm(before, p), p)
    members = {"lm_head.*": [0], "*.router.*": [1], "h.*": [2, 3], "default": [4, 5]}
    assert list(report.groups()) == list(members)
    for (label, slots), limit in zip(members.items(), (0.1, 0.5, math.inf, 0.25)):
        norm = oracle.norm([before[at] for at in slots], p)
        expected = norm, limit, oracle.coefficient(norm, limit)
        assert report.groups()[label] == pytest.approx(expected, 1e-5)
        assert report.metrics()[f"grad/group/{label}/norm"] == pytest.approx(norm, 1e-5)
        assert_scaled([gradients[at] for at in slots], [before[at] for at in slots], expected[2], p)


def test_per_tensor(device):
    gradients = [*oracle.worked_example(device), torch.ones(1, device=device)]
    report = Clipper(holding(*gradients), PerTensor(2.5)).clip_()
    assert (report.max_norm.tolist(), report.total_norm.item()) == (
        [2.5] * 3,
        pytest.approx(170**0.5),
    )
    assert_scaled(gradients, [torch.tensor(v) for v in ([1.5, -2], [0, 2.5], [1.0])], 1)


@pytest.mark.parametrize(
    "inner",
    [ClipMeter(), ZClip(warmup_steps=3), AutoClip(50), AdaGC(warmup_steps=3), PerTensor(0.7)],
    ids=lambda policy: policy.name,
)
def test_a_groups_policy_acts_as_it_would_alone(inner):
    both, alone, rest = (
        Run(PerGroup({"[ac]": inner}, ClipMeter(0.5)), "abc"),
        Run(inner),
        Run(ClipMeter(0.5), "b"),
    )
    for step, (a, b, c) in enumerate((torch.rand(12, 3) * 2).tolist()):
        a, c = (0, 0) if step == 1 else (a, c)
        (x, z), (y,) = alone.step(a, c), rest.step(b)
        assert both.step(a, b, c) == pytest.approx([x, y, z], 1e-12)
    assert both.report.groups()["default"].coefficient == pytest.approx(y / b)


@pytest.mark.parametrize("outside", [False, True])
def test_all_groups_share_the_decision_to_skip(outside):
    def spikes(inner):
        return SkipSpikes(inner, window=4, warmup_steps=2)

    run = Run(
        spikes(PerGroup({"a": 1}, 2)) if outside else PerGroup({"a": spikes(1), "b": spikes(2)})
    )
    for _ in range(4):
        assert run.step(3, 4) == pytest.approx([1, 2], 1e-6)
    assert run.step(300, 4) == pytest.approx([1, 2], 1e-6) and run.report.skipped
    assert run.step(3, math.inf) == [3, math.inf] and run.clipper.skipped_steps == 2


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.module.", "_fsdp_wrapped_module.", "base_model.model."]
)
def test_patterns_and_state_ignore_wrappers(prefix):
    names = ["head.weight", "h.0._checkpoint_wrapped_module.weight"]
    policy = PerGroup({"head.*": 1, "h.0.weight": AdaGC(max_norm=2)})
    wrapped, bare = (
        Run(policy, [prefix + name for name in names]),
        Run(policy, ["h.0.weight", names[0]]),
    )
    assert wrapped.step(3, 4) == pytest.approx([1, 2], 1e-6)
    bare.clipper.load_state_dict(wrapped.clipper.state_dict())
    assert bare.state() == wrapped.state()


def test_a_module_that_the_user_calls_module_is_matched_and_told_apart():
    run = Run(PerGroup({"module.*": 1}, "inf"), ["module.w", "w"])
    assert run.step(3, 4) == pytest.approx([1, 4], 1e-6)
    saved, loaded = Run(AdaGC(max_norm=9), ["module.w", "w"]), Run(AdaGC(), ["w", "module.w"])
    saved.step(3, 4)
    loaded.clipper.load_state_dict(saved.clipper.state_dict())
    assert loaded.state()["gamma"] == [4, 3]


def test_an_uncounted_gradient_gets_its_groups_coefficient():
    run = Run(PerGroup({"[ab]": 1}, "inf"), "abc", counted=lambda name, _: name != "b")
    assert run.step(2, 50, 7) == pytest.approx([1, 25, 7], 1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PerGroup({"head": 1}), r"'head' matches no parameter.*'head\.weight'"),
        (lambda: PerGroup({"*": -1}), r"group '\*'.*zero or more"),
        (lambda: PerGroup({"*": SkipSpikes(PerGroup({}))}), "groups of its own"),
        (lambda: PerGroup({"default": 1}), "default="),
        (lambda: PerGroup({0: 1}), "0 is not a pattern"),
        (lambda: PerGroup(0.5), "must map"),
    ],
)
def test_wrong_groups(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Run(make(), ["head.weight"])


def test_parameter_groups_are_groups_and_are_read_at_every_step():
    memory = torch.zeros(3, dtype=torch.float64)
    a, b, c = (torch.nn.Parameter(torch.zeros_like(memory[0])) for _ in "abc")
    a.grad, b.grad, c.grad = memory
    optimizer = optim.SGD([{"params": [a], "max_norm": 1, "name": "head"}, {"params": [b]}])
    clipper = Clipper(optimizer.param_groups, 2)

    def step():
        memory.fill_(8)
        return clipper.step(optimizer), pytest.approx(memory.tolist(), 1e-6)

    report, clipped = step()
    assert (list(report.groups()), clipped) == (["head", "default"], [1, 2, 8])
    optimizer.add_param_group({"params": [c], "max_norm": "3"})
    assert step()[1] == [1, 2, 3]
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["max_norm"], clipper.max_norm = 4, 5
    assert step()[1] == [4, 5, 3]
    unaware = Clipper([a, b, c])
    with pytest.warns(UserWarning, match="does not read"):
        unaware.step(optimizer)
    unaware.step(optim.SGD([{"params": [a, b, c], "max_norm": 1}]))  # it warns once


def test_a_parameter_group_may_be_a_generator():
    first, second = holding(*oracle.worked_example())
    clipper = Clipper(iter([{"params": iter([first]), "max_norm": "inf"}, {"params": second}]), 6)
    for expected in ([1, 0.5], [1, 1]):
        assert clipper.clip_().coefficient.tolist() == pytest.approx(expected)


WITH_THRESHOLD = [
    lambda limit: limit,
    PerTensor,
    lambda limit: ZClip(max_norm=limit),
    lambda limit: AdaGC(max_norm=limit),
    SkipSpikes,
    lambda limit: PerGroup({"a": limit}),
    lambda limit: PerGroup({"b": ZClip()}, limit),
]


@pytest.mark.parametrize("policy", WITH_THRESHOLD)
@pytest.mark.parametrize("on_device", [False, True])
def test_a_live_tensor_and_a_schedule_work_everywhere(policy, on_device, monkeypatch):
    monkeypatch.setattr("gradnorm.arguments.is_readable", lambda tensor: not on_device)
    limit = torch.tensor(1.0)
    live, scheduled = Run(policy(limit)), Run(policy(lambda step: 1 + step))
    for step in range(3):
        limit.fill_(1 + step)
        assert live.step(8, 0) == scheduled.step(8, 0) == pytest.approx([1 + step, 0], 1e-6)
    resumed = Run(policy(lambda step: 1 + step))
    resumed.clipper.load_state_dict(scheduled.clipper.state_dict())
    assert resumed.step(8, 0) == pytest.approx([4, 0], 1e-6)
    for bad in (-1, math.nan):
        limit.fill_(bad)
        if on_device:
            assert live.step(8, 0) == [8, 0] and live.report.skipped
        else:
            with pytest.raises(ValueError, match="max_norm"):
                live.step(8, 0)


def test_a_schedule_counts_skipped_steps_and_a_bad_value_changes_nothing():
    run = Run(lambda step: [1, 2, 3, -1][step])
    run.step(8, 0), run.step(math.nan, 0)
    assert run.step(8, 0) == pytest.approx([3, 0], 1e-6)
    with pytest.raises(ValueError, match="max_norm at step 3"):
        run.step(8, 0)
    assert run.memory[0] == 8


@pytest.mark.parametrize("policy", [1.0, PerTensor(1), SkipSpikes(1)])
def test_max_norm_can_be_set_and_a_shared_policy_is_left_alone(policy):
    run, other = Run(policy), Run(policy)
    for value, expected in ((0.3, 0.3), (torch.tensor(2.0), 2), ("inf", 8), (lambda step: step, 3)):
        run.clipper.max_norm = value
        assert run.step(8, 0) == pytest.approx([expected, 0], 1e-6)
    assert other.step(8, 0) == pytest.approx([1, 0], 1e-6)
    assert other.clipper.max_norm == policy


@pytest.mark.parametrize(
    ("target", "name", "value"),
    [
        (lambda: Run(1).clipper, "norm_type", 1),
        (lambda: Run(1).clipper, "max_grad_norm", 1),
        (lambda: Run(1).clipper, "max_norm", -1),
        (lambda: Run(1).clipper, "max_norm", ZClip()),
        (lambda: Run(AutoClip()).clipper, "max_norm", 1),
        (AutoClip, "max_norm", 1),
        (AutoClip, "history", 5),
        (SkipSpikes, "window", 99),
        (SkipSpikes, "max_norm", ZClip()),
        (lambda: PerGroup({}), "default", 2),
    ],
)
def test_an_assignment_without_effect_is_an_error(target, name, value):
    with pytest.raises((AttributeError, ValueError), match=f"{name}|plain threshold"):
        setattr(target(), name, value)


def test_an_assignment_to_a_policy_that_is_allowed_has_its_effect():
    for policy in (ZClip(), SkipSpikes()):
        run, policy.max_norm = Run(policy), 2
        assert run.step(8, 0) == pytest.approx([2, 0], 1e-6)


@pytest.mark.parametrize("off", [False, "Off", torch.tensor(False), None])
@pytest.mark.parametrize(
    "call",
    [
        *(lambda off, make=make: Run(make(off)) for make in WITH_THRESHOLD),
        lambda off: clip_grad_norm_([], off),
        lambda off: clip_grad_value_([], off),
    ],
)
def test_off_is_refused_with_inf_as_the_remedy(off, call):
    with pytest.raises((TypeError, ValueError), match='"inf"'):
        call(off)


class Last(Policy):
    """A user's policy, with state in several dtypes and a threshold that is part of it."""

    def initial_state(self, parameters):
        return {
            "seen": torch.tensor([False]),
            "last": torch.tensor(9.0).double(),
            "n": torch.tensor(0),
        }

    def decide(self, state, norm, norms):
        return Decision(state["last"], {"seen": norm > 0, "last": norm, "n": state["n"] + 1})


POLICIES = [ClipMeter(), ZClip(), AutoClip(), AdaGC(), SkipSpikes(ZClip()), Last()]


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy.name)
def test_a_zero_norm_enters_no_state(policy):
    run, fresh = Run(policy), Run(policy)
    for _ in range(70):
        run.step(0, 0)
    assert str(run.state()) == str(fresh.state()) and run.report.coefficient.min() == 1
    assert run.step(0.3, 0.4) == pytest.approx([0.3, 0.4], 1e-5)


def test_state_of_several_dtypes(device):
    gradient = torch.full((1,), 4.0, device=device)
    clipper = Clipper(holding(gradient), Last())
    clipper.clip_(), gradient.fill_(8)
    assert (clipper.clip_().max_norm, gradient.item()) == (4, pytest.approx(4))
    state = clipper.state_dict()["state"]
    assert {key: value.item() for key, value in state.items()} == {"seen": True, "last": 8, "n": 2}


def test_a_policy_that_returns_the_wrong_shape_is_told_so():
    class Each(Policy):
        def decide(self, state, norm, norms):
            return Decision(torch.ones(2), state)

    with pytest.raises(ValueError, match="per_parameter = True"):
        Run(Each()).step(3, 4)


STUCK = [(AdaGC(warmup_steps=2), 1e-8), (ZClip(max_norm="inf"), 0.1)]


@pytest.mark.parametrize(("policy", "early"), STUCK)
def test_a_stuck_policy_starts_afresh_unless_that_is_turned_off(policy, early):
    stuck, restarted = Run(policy, restart_after=None), Run(policy)
    for step in range(120):
        norm = (early if step < 30 else 0.9) * (1 + step % 3 / 100)
        stuck.step(norm, 0), restarted.step(norm, 0)
    assert stuck.report.coefficient.min() < 0.25 and restarted.report.coefficient.min() > 0.95


@pytest.mark.parametrize("cap", [1.0, "tensor", lambda step: 1 + step / 1000])
def test_a_policy_that_clips_hard_to_the_users_own_threshold_goes_on_learning(device, cap):
    cap = torch.tensor(1.0, device=device) if cap == "tensor" else cap
    gradient = torch.ones(1, device=device)
    policy = SkipSpikes(AdaGC(warmup_steps=9, max_norm=cap), window=6, warmup_steps=6)
    clipper = Clipper(holding(gradient), policy, restart_after=3)
    skips = [bool(clipper.clip_().skipped) for size in [30, 31] * 4 + [900] if gradient.fill_(size)]
    assert skips == [False] * 8 + [True] and clipper.state_dict()["state"]["steps"] == 8


def test_adagc_recovers_on_lora_whose_b_starts_at_zero():
    a, b = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
    nn.init.zeros_(b.weight)
    model, least = nn.Sequential(a, b), []
    optimizer, clipper = torch.optim.AdamW(model.parameters(), 1e-3), Clipper(model, AdaGC())
    for _ in range(320):
        (model(x := torch.randn(256, 8)) - 4 * x).square().mean().backward()
        least.append(clipper.step(optimizer, zero_grad=True).coefficient.min().item())
    assert least[120] < 0.25 and sum(least[150:]) / 170 > 0.4


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_clip_meter_starts_from_the_first_norm(size):
    assert Run(ClipMeter()).step(3 * size, 4 * size) == [3 * size, 4 * size]


@pytest.mark.parametrize(
    "make",
    [
        lambda zero: zero,
        lambda zero: lambda step: zero,
        lambda zero: PerGroup({"a": zero}),
        PerTensor,
        SkipSpikes,
        lambda zero: ZClip(max_norm=zero),
    ],
)
@pytest.mark.parametrize("zero", [0, "0.0", torch.zeros(())])
def test_a_threshold_of_zero_is_refused(make, zero):
    with pytest.raises(ValueError, match=r'above 0.*"inf"'):
        Run(make(zero)).step(3, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [lambda limit: limit, lambda limit: ZClip(max_norm=limit)])
def test_a_threshold_of_zero_on_a_gpu_skips_the_step(gpu, make):
    gradient = torch.ones(1, device=gpu)
    assert Clipper(holding(gradient), make(torch.zeros((), device=gpu))).clip_().skipped
    assert gradient == 1


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.AdamW, gradnorm.optim.AdamW])
@pytest.mark.parametrize("had_clipper", [True, False])
def test_a_schedule_resumes_from_model_and_optimizer_alone(make, had_clipper):
    def start():
        model = nn.Linear(2, 1)
        policy = SkipSpikes(lambda step: 1 / (1 + step))
        return model, make(model.parameters()), Clipper(model, policy)

    def step(x):
        model(torch.tensor([x, 4.0])).backward()
        return clipper.step(optimizer, zero_grad=True)

    model, optimizer, clipper = start()
    clipper = clipper if had_clipper else Clipper(model)
    for x in (3, math.nan, 3, 3):
        step(x)
    saved = optimizer.state_dict()
    model, optimizer, clipper = start()
    optimizer.load_state_dict(saved)
    # Without the Clipper's note, the optimizer's own count lacks the skip, and SGD has none.
    taken = 4 if had_clipper else 0 if make is torch.optim.SGD else 3
    limits = [step(3).max_norm.item() for _ in range(2)]
    assert limits == pytest.approx([1 / (1 + taken), 1 / (2 + taken)])
    assert clipper._history().steps.tolist() == [taken, taken + 1]


def test_restarts_are_counted_on_every_backend(device):
    gradient = torch.ones(1, device=device)
    clipper = Clipper(holding(gradient), ClipMeter(mom=1, init=False), restart_after=2)
    state = clipper.state_dict()
    clipper.load_state_dict(state | {"state": {"value": state["state"]["value"] / 100}})
    limits = [clipper.clip_().max_norm.item() for _ in range(3) if gradient.fill_(1)]
    assert limits == pytest.approx([0.015, 0.015, 1.5])


def test_a_spike_does_not_hide_the_next():
    run, norms = Run(SkipSpikes()), (1 + torch.randn(400) / 20).tolist()
    norms[100], norms[121] = 1e4, 1e3
    norms[200:] = [10 * norm for norm in norms[200:]]
    skipped = [at for at, norm in enumerate(norms) if run.step(norm, 0) and run.report.skipped]
    assert skipped[:3] == [100, 121, 200] and skipped[-1] < 250


def used(policy, names="ab", **settings):
    run = Run(policy, names, **settings)
    run.step(*[math.nan] * len(names)), run.step(*[0.3, 0.4, 0.5][: len(names)])
    return run


@pytest.mark.parametrize(
    ("saved", "policy", "kept", "message"),
    [
        (lambda: used(ZClip()), AdaGC(), {"steps": 0}, "AdaGC starts afresh.*of ZClip is dropped"),
        (lambda: used(ZClip()), SkipSpikes(ZClip()), {"steps": 1}, "of SkipSpikes starts afresh$"),
        (lambda: used(SkipSpikes(ZClip())), ZClip(), {"mean": 0.5}, "SkipSpikes is dropped"),
        (lambda: used(ZClip(), norm_type=1), ZClip(), {"steps": 0}, "norm_type=1.0"),
        (lambda: used(AutoClip(history=3)), AutoClip(history=1), {"norms": [math.inf]}, "afresh"),
        (lambda: used(AdaGC(), "bc"), AdaGC(), {"gamma": [0, 0.3], "steps": 1}, "state for 'a'"),
        (
            lambda: used(PerGroup({"a": ZClip()}, ZClip())),
            PerGroup({"a": ZClip()}, ClipMeter()),
            {"a/mean": 0.3, "default/value": 0},
            "ClipMeter of 'default' starts afresh",
        ),
    ],
)
def test_resuming_under_another_policy(saved, policy, kept, message):
    run, state = Run(policy), saved().clipper.state_dict()
    with pytest.raises(ValueError, match="cannot load"):
        run.clipper.load_state_dict(state)
    assert run.clipper.skipped_steps == 0
    with pytest.warns(UserWarning, match=message):
        run.clipper.load_state_dict(state, strict=False)
    assert run.clipper.skipped_steps == 1 and kept.items() <= run.state().items()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("part", "key", "value", "message"),
    [
        ("state", "variance", torch.tensor(math.nan).double(), "holds NaN"),
        ("state", "mean", torch.tensor(-1.0).double(), "negative"),
        ("state", "mean", torch.tensor(math.inf).double(), "holds inf"),
        ("state", "variance", torch.zeros((), device="meta").double(), "meta"),
        ("state", "variance", 3.0, "another type"),
        ("skips", "run", torch.tensor(-1), "negative"),
        ("skips", "run", torch.tensor(0, device="meta"), "meta"),
    ],
)
def test_impossible_state_is_refused_whole(strict, part, key, value, message):
    run, state = Run(ZClip()), used(ZClip()).clipper.state_dict()
    state[part][key] = value
    with pytest.raises(ValueError, match=message):
        run.clipper.load_state_dict(state, strict)
    assert run.state() == Run(ZClip()).state() and run.clipper.skipped_steps == 0


def test_distributed_checkpoint_loads_both_formats(tmp_path):
    import torch.distributed.checkpoint as dcp
    from release import FIRST as FILES
    from release import POLICIES, network

    old = torch.load(FILES / "policies.pt")["AdaGC"]["state"]
    clipper, later = (Clipper(network(), POLICIES["AdaGC"]) for _ in "ab")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.save({"clipper": old}, checkpoint_id=tmp_path / "old")
        dcp.load({"clipper": clipper}, checkpoint_id=tmp_path / "old")
        dcp.save({"clipper": clipper}, checkpoint_id=tmp_path / "new")
        dcp.load({"clipper": later}, checkpoint_id=tmp_path / "new")
    assert torch.equal(later.state_dict()["state"]["gamma"], old["state"]["gamma"])
    assert later.skipped_steps == 1


def test_an_exempt_and_an_empty_group_beside_thresholds_by_tensor():
    run = Run(PerGroup({"a": PerTensor(1), "b": "inf"}))
    assert run.step(4, 8) == pytest.approx([1, 8], 1e-6)
    assert run.report.groups()["default"] == (0, math.inf, 1)


def test_a_per_parameter_policy_with_one_threshold_clips_by_its_groups_norm():
    class Largest(Policy):
        per_parameter = True

        def decide(self, state, norm, norms):
            return Decision(norms.max(), state)

    assert Run(PerGroup({"*": Largest()})).step(3, 4) == pytest.approx([2.4, 3.2], 1e-6)


def test_a_negative_threshold_in_a_policy_is_refused_before_any_write():
    run = Run(policy := ZClip(max_norm=1.0))
    policy.max_norm = -1.0
    with pytest.raises(ValueError, match="zero or more"):
        run.step(3, 4)
    assert run.memory.tolist() == [3, 4] and run.state() == Run(ZClip()).state()


def test_adagc_keeps_the_mean_of_a_gradient_that_is_zero_for_a_step():
    run = Run(AdaGC(warmup_steps=1, max_norm=99))
    run.step(3, 4), run.step(0, 4)
    assert run.state()["gamma"] == [3, 4]


@pytest.mark.parametrize("case", ["an idle tensor", "an easy batch"])
def test_light_steps_now_and_then_do_not_keep_a_policy_stuck(device, case):
    parameters = holding(*torch.ones(2, 1, device=device))
    kind = AdaGC if case == "an idle tensor" else ZClip
    clipper = Clipper(parameters, kind(warmup_steps=2, max_norm=99), restart_after=8)
    for step in range(23):
        sizes = 1, 1e-6 if step < 2 else 1 - step % 2
        if case == "an easy batch":
            sizes = [1 if step < 2 or step % 5 == 0 else 30] * 2
        for parameter, size in zip(parameters, sizes):
            parameter.grad.fill_(size)
        report = clipper.clip_()
    assert report.coefficient.min() > 0.25
