"""Each policy against its rule, written again in plain float64."""

import io
import math
import statistics
from typing import NamedTuple

import numpy as np
import oracle
import pytest
import torch

from gradnorm import Clipper
from gradnorm.policies import AdaGC, AutoClip, ClipMeter, Decision, Policy, SkipSpikes, ZClip

# A rule is a generator. It is sent each step's norms and yields their factors.


class Spike(NamedTuple):
    factor: object


def clip_meter(mom=0.9, thresh=0.5, min_max=False, mean=False, init=True):
    norms = yield
    v = math.hypot(*norms) if init else 1
    while True:
        g = math.hypot(*norms)
        x = min(g, v * (1 + thresh))
        v = mom * v + (1 - mom) * (max(x, v * (1 - thresh)) if min_max else x)
        norms = yield oracle.coefficient(g, v if mean else v * (1 + thresh))


def zclip(max_norm=1):
    norms, seen = (yield), []
    for _ in range(25):
        seen.append(g := math.hypot(*norms))
        norms = yield oracle.coefficient(g, max_norm)
    mu, v = statistics.fmean(seen), statistics.pvariance(seen)
    while True:
        g = math.hypot(*norms)
        z = (g - mu) / (math.sqrt(v) + 1e-6)
        t = mu + 2.5**2 * math.sqrt(v) / z if z > 2.5 else g
        mu = 0.97 * mu + 0.03 * t
        v = 0.97 * v + 0.03 * (t - mu) ** 2
        norms = yield oracle.coefficient(g, min(t, max_norm)) if g > min(t, max_norm) else 1


def autoclip(percentile=10, history=1000):
    norms, seen = (yield), []
    while True:
        seen.append(g := math.hypot(*norms))
        norms = yield oracle.coefficient(g, np.percentile(seen[-history:], percentile))


def adagc():
    norms, gamma = (yield), np.inf
    for _ in range(100):
        h = oracle.coefficient(math.hypot(*norms), 1)
        gamma = np.minimum(gamma, h * norms)
        norms = yield h
    while True:
        h = np.minimum(1.04 * gamma / norms, 1)
        gamma = 0.99 * gamma + 0.01 * h * norms
        norms = yield h


def fixed():
    norms = yield
    while True:
        norms = yield oracle.coefficient(math.hypot(*norms), 1)


def replayed(rule, steps):
    """Return a rule's last factor, after it has been sent all these steps."""
    next(rule := rule())
    return [rule.send(norms) for norms in steps][-1]


def skip_spikes(rule):
    next(inner := rule())
    norms, seen, sound = (yield), [], []
    while True:
        g, last = math.hypot(*norms), seen[-128:]
        bound = np.mean(last) + 6 * np.std(last) if last else math.inf
        spike = len(last) >= 64 and g > bound
        seen.append(min(g, 2 * bound))
        if spike:  # it is clipped as the inner rule would clip it, and that rule learns nothing
            norms = yield Spike(replayed(rule, [*sound, norms]))
        else:
            sound.append(norms)
            norms = yield inner.send(norms)


RULES = {
    "ClipMeter": (ClipMeter(), clip_meter),
    "ClipMeter, min_max": (ClipMeter(0.8, 0.1, min_max=True), lambda: clip_meter(0.8, 0.1, True)),
    "ClipMeter, mean": (
        ClipMeter(mean=True, init=False),
        lambda: clip_meter(mean=True, init=False),
    ),
    "ZClip": (ZClip(), zclip),
    "ZClip, no cap": (ZClip(max_norm="inf"), lambda: zclip(math.inf)),
    "AutoClip": (AutoClip(), autoclip),
    "AutoClip, short": (AutoClip(75, 20), lambda: autoclip(75, 20)),
    "AdaGC": (AdaGC(), adagc),
    "SkipSpikes": (SkipSpikes(), lambda: skip_spikes(fixed)),
    "SkipSpikes, ZClip": (SkipSpikes(ZClip()), lambda: skip_spikes(zclip)),
    "SkipSpikes, AdaGC": (SkipSpikes(AdaGC()), lambda: skip_spikes(adagc)),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def history():
    norms = np.random.default_rng(0).lognormal(-1, 0.3, (320, 3))
    norms[[10, 70, 230]] *= [[3], [40], [9]]
    norms[[0, 50, 150], 1] = [np.nan, np.inf, np.nan]
    return norms


class Run:
    def __init__(self, policy, device="cpu"):
        self.memory = torch.zeros(3, dtype=torch.float64, device=device)
        self.clipper = Clipper(oracle.holding(*self.memory), policy)

    def step(self, norms):
        self.memory.copy_(torch.tensor(norms, dtype=torch.float64))
        self.report = self.clipper.clip_()
        return self.memory.cpu().numpy().copy()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("place", DEVICES)
def test_follows_its_rule(name, place):
    run, rule, spikes = Run(RULES[name][0], place), RULES[name][1](), 0
    next(rule)
    for norms in history():
        finite = np.isfinite(norms).all()
        factor = rule.send(norms) if finite else 1
        spikes += (is_spike := isinstance(factor, Spike))
        np.testing.assert_allclose(
            run.step(norms), norms * (factor[0] if is_spike else factor), 1e-11
        )
        assert (run.report.skipped, run.report.found_nonfinite) == (
            is_spike or not finite,
            not finite,
        )
    assert spikes == (2 if name.startswith("SkipSpikes") else 0)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("stop", [12, 140])
@pytest.mark.parametrize("place", DEVICES)
def test_resumes_to_the_same_bits(name, stop, place):
    whole, resumed = (Run(RULES[name][0], place) for _ in range(2))
    for norms in history()[:stop]:
        whole.step(norms)
    torch.save(whole.clipper.state_dict(), file := io.BytesIO())
    resumed.clipper.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for norms in history()[stop:240]:
        assert whole.step(norms).tobytes() == resumed.step(norms).tobytes()
    assert whole.clipper.skipped_steps == resumed.clipper.skipped_steps


def test_a_factor_for_each_tensor_on_every_backend(device):
    gradients = [oracle.randn(n, dtype, device) for dtype in oracle.DTYPES for n in (5, 40_000)]
    gradients.append(oracle.randn(9, device=device)[::2])
    clipper = Clipper(oracle.holding(*gradients), AdaGC(1, warmup_steps=0, max_norm="inf"))
    clipper.clip_()
    before = oracle.copies(gradients)
    for gradient in gradients[::2]:
        gradient *= 4
    assert clipper.clip_().coefficient.tolist() == pytest.approx([0.25, 1] * 4 + [0.25])
    oracle.assert_scaled(gradients, before, 1)


@pytest.mark.parametrize("policy", [ClipMeter(init=True), ClipMeter(0, 1), AdaGC(warmup_steps=2)])
def test_a_zero_norm_does_not_pin_the_threshold(policy):
    run = Run(policy)
    for _ in range(4):
        run.step([0, 0, 0])
    for _ in range(2):
        assert run.step([0.1, 0.2, 0.3]).tolist() == [0.1, 0.2, 0.3]


def test_a_constant_norm_is_no_spike_and_a_lasting_rise_is_accepted():
    run = Run(SkipSpikes())
    for _ in range(130):
        run.step([0.1, 0.2, 0.3])
    assert run.clipper.skipped_steps == 0
    for _ in range(10):
        run.step([1, 2, 3])
    assert run.clipper.skipped_steps == 8 and not run.report.skipped


def test_a_policy_of_ones_own():
    class LastNorm(Policy):
        def initial_state(self, parameters):
            return {"last": torch.tensor(math.inf, dtype=torch.float64)}

        def decide(self, state, norm, norms):
            return Decision(state["last"], {"last": norm})

    run = Run(LastNorm())
    assert run.step([3, 4, 0]).tolist() == [3, 4, 0]
    run.step([math.nan, 0, 0])
    assert run.step([6, 8, 0]).tolist() == pytest.approx([3, 4, 0])
    assert run.report.max_norm == 5


@pytest.mark.parametrize(
    ("policy", "setting"),
    [
        (ClipMeter, {"mom": 1.5}),
        (ClipMeter, {"thresh": -1}),
        (ZClip, {"warmup_steps": 0}),
        (ZClip, {"max_norm": math.nan}),
        (AutoClip, {"percentile": 101}),
        (AutoClip, {"history": 0}),
        (AdaGC, {"ratio": 0.5}),
        (AdaGC, {"beta": 1.5}),
        (AdaGC, {"max_norm": 0}),
        (ZClip, {"alpha": 2}),
        (SkipSpikes, {"warmup_steps": 200}),
        (SkipSpikes, {"max_norm": SkipSpikes()}),
    ],
)
def test_wrong_settings(policy, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        policy(**setting)
