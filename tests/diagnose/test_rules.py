"""Each rule has a history that it alone catches, and each exception one that it alone lets pass."""

import math

import pytest
import torch
from histories import history_of, latest_in, layer

from gradnorm.diagnose import origin, trouble
from gradnorm.diagnose.ledger import findings

LATE = 1000  # a first step after the early ones, in which the rules are more lenient


def steady(noise=0.0, steps=300):
    """Norms of 0.2, with a total of 1. The noise of each alternates, out of step with the next."""
    signs = (-1.0) ** (torch.arange(steps)[:, None] + torch.arange(26))
    return 0.2 * (noise * signs).exp()


def spike(factor, columns, noise=0.0):
    norms = steady(noise)
    norms[200, columns] = 0.2 * factor
    return norms


def small(norms):
    norms[:, 5] /= 10
    return norms


def slow_rise(factor, start):
    norms = steady(steps=900)
    norms[:, 5] = start * torch.cat([torch.ones(600), factor ** torch.linspace(0, 1, 300)])
    return norms


def vanishing(steps):
    norms = steady()
    norms[200 : 200 + steps, 10:20] *= 1e-3
    return norms


def test_gradients_that_vanish_for_one_batch_are_no_trouble():
    assert latest_in(history_of(vanishing(steps=1), LATE)) is None
    assert latest_in(history_of(vanishing(steps=2), LATE)).last_step == LATE + 201


@pytest.mark.parametrize(("columns", "count"), [(5, 1), (slice(None), 2)], ids=["slight", "large"])
def test_a_spike_that_the_total_hardly_shows_is_told_once(columns, count):
    norms = small(steady())
    norms[[190, 200], columns] *= 50
    assert len(findings(history_of(norms, LATE))) == count


NEVER = trouble.Bar(math.inf, math.inf, math.inf)


@pytest.mark.parametrize(
    ("rule", "at", "norms"),
    [
        ("_SPIKE", None, spike(10, slice(None))),
        ("_LONE_SPIKES", 0, spike(8, 5)),
        ("_LONE_SPIKES", 1, small(spike(24, 5, noise=0.06))),
        ("_LONE_SPIKES", 2, small(spike(80, 5, noise=0.3))),
        ("_SLOW_RISES", 0, slow_rise(60, 0.2)),
        ("_SLOW_RISES", 1, slow_rise(600, 0.002)),
        ("_FALL", None, vanishing(steps=2)),
    ],
)
def test_each_bar_is_needed(rule, at, norms, monkeypatch):
    assert latest_in(history_of(norms, LATE))
    without = math.inf if rule == "_FALL" else NEVER
    if at is not None:
        without = [bar for index, bar in enumerate(getattr(trouble, rule)) if index != at]
    monkeypatch.setattr(trouble, rule, without)
    assert latest_in(history_of(norms, LATE)) is None


def test_a_hard_batch_that_comes_again_is_no_spike():
    norms = steady()
    norms[180] *= 7
    norms[200] *= 10
    assert latest_in(history_of(norms, LATE)) is None


@pytest.mark.parametrize("case", ["dip", "climb", "growth"])
def test_what_is_sound_only_in_a_new_model(case):
    norms = steady(steps=100)
    if case == "dip":  # q and k
        norms[:, 5:7] *= torch.logspace(0, -2, 20)[torch.arange(100).clamp(max=19), None]
        norms[60:62, 5:7] = 0.5
    else:
        rate, steps = (1.25, 12) if case == "climb" else (1.08, 48)
        norms *= rate ** (torch.arange(100.0) - 50).clamp(0, steps)[:, None]
    assert latest_in(history_of(norms)) is None and latest_in(history_of(norms, LATE))


def noted(loss, **fields):
    return {"loss": loss, "has_loss": torch.ones(len(loss), dtype=torch.bool)} | fields


def losses(steps=300):
    return 3 + 0.02 * (torch.arange(steps) % 3 - 1)


def passes(norms, ranks):
    ranks = torch.tensor(ranks, dtype=torch.int32).expand_as(norms)
    indices = torch.zeros_like(ranks)
    return {"pass_norms": norms, "pass_ranks": ranks, "pass_indices": indices}


def kinds(norms, first_step=LATE, **fields):
    found = findings(history_of(norms, first_step, **fields))
    return [(each.kind, each.step - first_step) for each in found]


def test_a_clipped_spike_counts_if_it_is_large_or_the_loss_shows_it():
    loss = losses()
    assert kinds(spike(10, slice(None)), **noted(loss)) == []
    assert kinds(spike(30, slice(None)), **noted(loss)) == [("spike", 200)]
    loss[200:210] += 0.3
    assert kinds(spike(10, slice(None)), **noted(loss)) == [("spike", 200)]


def test_the_loss_alone_is_no_evidence():
    loss = losses()
    loss[[200, 210]] = 6
    assert kinds(steady(), **noted(loss)) == []


def test_a_loss_near_zero_hides_no_spike():
    assert kinds(spike(30, slice(None)), **noted(losses() - 3)) == [("spike", 200)]


@pytest.mark.parametrize(("rows", "expected"), [([200, 202], [200, 202]), (range(200, 300), [200])])
def test_a_pass_far_above_its_siblings_needs_no_loss(rows, expected):
    norms, by_pass = steady(), torch.ones(300, 4)
    norms[list(rows)] *= 5
    by_pass[list(rows), 2] = 9
    found = findings(history_of(norms, LATE, **passes(by_pass, [0] * 4)))
    assert [(each.kind, each.step - LATE) for each in found] == [("batch", at) for at in expected]
    assert found[-1].ongoing == (rows[-1] == 299)


def test_a_spike_that_keeps_coming_is_part_of_the_recipe():
    norms = steady()
    norms[::64] *= 30
    assert [step for _, step in kinds(norms)] == [64, 128]


def test_a_jump_of_one_groups_rate_is_not_hidden_by_a_larger_rate():
    rates, norms = torch.tensor([0.02, 1e-4]).repeat(300, 1), steady()
    rates[200:, 1] = 1e-2
    norms[201:220] *= 30
    (found,) = findings(history_of(norms, rates=rates, rate=rates[:, 0]))
    assert (found.kind, found.step) == ("rate", 200) and "parameter group 1" in found.summary


def test_a_spike_from_the_start_of_backward_blames_no_layer():
    assert kinds(spike(40, -1)) == [("spike", 200)] and kinds(spike(40, 5)) == [("layer", 200)]


def test_a_jump_of_the_rate_counts_if_it_is_huge_or_does_damage():
    rate, loss, norms = torch.full((300,), 1e-3), losses(), steady()
    rate[200:] = 0.1
    assert kinds(norms, **noted(loss, rate=rate)) == [("rate", 200)]
    rate[200:] = 0.01
    assert kinds(norms, **noted(loss, rate=rate)) == []
    loss[201:220] = 5
    assert kinds(norms, **noted(loss, rate=rate)) == [("rate", 200)]
    norms[201:220] *= 30
    assert kinds(norms, rate=rate) == [("rate", 200)]


def weights(*factors, columns=slice(None)):
    norms = torch.ones(len(factors), 26)
    norms[:, columns] *= torch.tensor(factors)[:, None]
    return {"weight_norms": norms, "weight_rows": 16 * torch.arange(len(factors))}


def test_a_rate_that_is_too_high_from_the_start():
    rate, norms, loss = torch.full((40,), 0.1), steady(steps=40), losses(40)
    assert kinds(norms, 0, rate=rate, **weights(1, 2)) == []
    assert kinds(norms, 0, rate=rate, **weights(1, 9)) == [("rate", 0)]
    norms[1:] *= 100
    loss[1:] *= 100
    assert kinds(norms, 0, **noted(loss, rate=rate)) == [("rate", 0)]


def test_weights_that_blow_up_unseen_and_overflow():
    norms, grown = steady(steps=60), weights(1, 1, 1, 50, columns=layer(2))
    assert kinds(norms, **grown) == [("layer", 32)]
    norms[45:] = math.nan
    scale = 2.0 ** (16 - (torch.arange(60) - 45).clamp(min=0))
    (found,) = findings(history_of(norms, loss_scale=scale, **grown))
    assert (found.kind, found.step, found.suspects[0][:8]) == ("overflow", 45, "blocks.2")


def test_zeros_are_a_dead_layer_or_underflow():
    norms = steady()
    norms[200:, layer(2)] = 0
    assert kinds(norms) == [("dead", 200)]
    norms[:, :-2] = 0
    assert kinds(norms * 1e-4) == [("underflow", 0)]
    norms = steady()
    norms[200:] *= 1e-5
    assert kinds(norms) == [("underflow", 200)]


def test_layers_that_train_in_turns_have_not_stopped():
    norms = steady()
    norms[(torch.arange(300) // 20) % 2 == 0, layer(2)] = -0.0
    assert kinds(norms) == []


def test_a_rank_that_is_quietly_different():
    norms = torch.ones(300, 4)
    norms[torch.arange(300), torch.arange(300) % 4] = 5
    assert kinds(steady(), **passes(norms, [0, 1, 2, 3])) == []
    norms = torch.ones(300, 4)
    norms[100:, 2] = 5
    found = latest_in(history_of(steady(), **passes(norms, [0, 1, 2, 3])))
    assert (found.kind, found.rank, found.step) == ("rank", 2, 100)


def test_a_slow_rise_in_a_long_history_takes_little_memory():
    logs = (torch.arange(20_000) - 10_000).clamp(min=0) / 2000
    with torch.profiler.profile(profile_memory=True) as profile:
        start = origin._onset(logs, 16_000)
    assert abs(start - 10_000) < 50
    assert max(event.cpu_memory_usage for event in profile.events()) < 10e6


def test_the_first_norms_of_a_new_model_are_no_measure_for_later_ones():
    growth = 40 ** torch.linspace(0, 1, 30)  # as it begins to learn
    norms = steady(0.1) * torch.cat([torch.ones(40), growth, torch.full((230,), 40)])[:, None]
    assert not findings(history_of(norms, 0))
