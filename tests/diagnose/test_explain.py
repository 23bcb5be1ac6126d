"""What `explain` makes of histories whose trouble is known."""

import math

import pytest
import torch
from histories import history_of, latest_in, layer, names_of, sound_norms
from hypothesis import given
from hypothesis import strategies as st


def found(norms, **fields):
    finding = latest_in(history_of(norms, **fields))
    return finding and (finding.step, finding.suspects[0].rpartition(".")[0])


@pytest.mark.parametrize("steps", [0, 1, 7, 1000])
def test_a_sound_run(steps):
    assert found(sound_norms(steps)) is None


def test_what_is_odd_but_sound():
    norms = sound_norms()
    norms[:60, layer(1)] = -0.0  # unfrozen later
    norms[torch.rand(120) < 0.8, layer(2)] = 0  # a rare expert
    norms[:, 14] = 1e-2 * torch.logspace(-4, 0, 120)  # starts from a zero initialisation
    norms[::3] *= 12  # a second task
    assert found(norms) is None


def test_a_spike_in_a_small_layer_is_not_hidden_by_the_embedding():
    norms = sound_norms()
    norms[70, layer(3)] *= 30
    norms[70, : layer(3).start] *= 10
    assert norms[70].argmax() == 0
    assert found(norms, first_step=1000) == (1070, "blocks.3")


def test_a_spike_that_flows_on_undiminished():
    norms = sound_norms()
    norms[70, : layer(4).stop] *= 100
    assert found(norms) == (70, "blocks.4")


def test_a_bad_batch_blames_no_layer():
    norms = sound_norms()
    norms[50] *= 40
    assert "At step 50 all gradients rose together" in str(latest_in(history_of(norms)))


@pytest.mark.parametrize(("rate", "leeway"), [(2, 0), (1.2, 1), (1.02, 10)])
def test_a_blow_up_is_dated_from_its_start_and_not_its_nan(rate, leeway):
    end = 40 + int(math.log(1e4, rate))
    norms = sound_norms(end + 5)
    norms[40:end, layer(2)] *= rate ** torch.arange(1.0, end - 39)[:, None]
    norms[end:] = math.nan
    finding = latest_in(history_of(norms))
    assert abs(finding.step - 40) <= leeway
    assert finding.suspects[0].startswith("blocks.2.")
    assert f"At step {end} they turned to NaN" in str(finding)


def test_gradients_that_vanish_after_a_layer():
    norms = sound_norms()
    norms[80:, layer(2).stop : -1] *= 1e-4
    assert found(norms) == (80, "blocks.2")


def test_gradients_that_vanish_most_in_the_layer_itself():
    norms = sound_norms()
    norms[80:, layer(2)] *= 1e-4
    assert found(norms) == (80, "blocks.2")


def test_the_latest_trouble_is_told():
    norms = sound_norms(200)
    norms[30, layer(1)] *= 1e4
    norms[45, layer(4)] *= 100
    assert found(norms[:100]) == (45, "blocks.4")
    norms[100:] *= 30  # a lasting change becomes the usual
    norms[190, layer(0)] *= 100
    assert found(norms) == (190, "blocks.0")


@pytest.mark.parametrize("step", [0, 50])
def test_a_nan_is_traced_to_where_it_entered_backward(step):
    norms = sound_norms()
    norms[step, : layer(3).stop] = math.nan
    assert found(norms) == (step, "blocks.3")


def test_the_observed_order_counts_unless_it_contradicts_the_nans():
    norms, names = sound_norms(), names_of()
    norms[50, : layer(3).stop] = norms[50, -1] = math.nan
    tied = [*names[-2::-1], names[-1]]  # the head is also the embedding, so it comes last
    assert found(norms, backward_order=tied) == (50, "blocks.3")
    norms[50, -1] = 1
    assert found(norms, backward_order=names) == (50, "blocks.3")


def test_a_nan_from_forward_points_to_locate():
    norms = sound_norms()
    norms[50] = math.nan
    norms[:, layer(5)] = -0.0
    text = str(latest_in(history_of(norms)))
    assert (
        "22 of 22 gradients" in text and "cannot show where" in text and "gradnorm.locate" in text
    )


@pytest.mark.parametrize(
    ("overflows", "start", "lowered", "step"),
    [
        ([*range(9), 60, 61, 119], 2.0**16, True, None),
        (range(60, 70), 2.0**16, True, 60),
        (range(20), 2.0**16, True, 0),  # even a scale of 1 overflowed
        ([60], 2.0**16, False, 60),
    ],
)
def test_a_scalers_routine_overflows_are_no_trouble(overflows, start, lowered, step):
    norms = sound_norms()
    norms[list(overflows), :9] = math.inf
    halvings = norms[:, 0].isinf().cumsum(0) - norms[:, 0].isinf().long()
    finding = latest_in(history_of(norms, loss_scale=start * 0.5 ** (halvings * lowered)))
    assert (finding and finding.step) == step


def test_a_policys_skip_is_trouble():
    norms = sound_norms()
    norms[50, layer(2)] *= 4
    assert found(norms, skipped=torch.arange(120) == 50) == (50, "blocks.2")


@given(
    st.integers(1, 40),
    st.integers(1, 5),
    st.lists(
        st.tuples(
            st.integers(0, 39),
            st.integers(1, 40),
            st.integers(0, 4),
            st.sampled_from([0.0, -0.0, 1e-40, 3e38, 1e3, math.inf, math.nan]),
        )
    ),
)
def test_any_history_gets_an_answer(steps, count, edits):
    norms = torch.ones(steps, count)
    for start, length, column, value in edits:
        norms[start : start + length, column:] = value
    history = history_of(norms, names=list("abcde"[:count]))
    history.skipped[steps // 2] = True
    finding = latest_in(history)
    assert 0 <= finding.step <= finding.last_step < steps
    assert len(finding.suspects) == len(set(finding.suspects)) == len(finding.evidence)
