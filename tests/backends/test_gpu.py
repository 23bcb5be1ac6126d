"""What only a GPU shows: stream order, host syncs, graph capture, launches and memory."""

import math
import warnings
from itertools import pairwise

import oracle
import pytest
import torch
from oracle import assert_norm, assert_scaled, copies, holding, randn
from syncs import count_launches, no_sync

import gradnorm
from gradnorm import clip_grad_norm_
from gradnorm.backends import BACKENDS, kernels_for
from gradnorm.policies import AdaGC, AutoClip, ClipMeter, PerGroup, PerTensor, SkipSpikes, ZClip

pytestmark = pytest.mark.gpu


def mixed(count, device):
    """Few are long, since the simulator's time goes with the elements."""
    sizes = (1 + 997 * i % (300 if i % 100 > 4 else 40_000) for i in range(count))
    return [randn(size, oracle.DTYPES[i % 3], device) for i, size in enumerate(sizes)]


def test_runs_on_the_current_stream(gpu):
    gradient = torch.zeros(1 << 20, device=gpu)
    parameters = holding(gradient)
    clip_grad_norm_(parameters, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would still see zeros
        gradient.fill_(2)
        norm = clip_grad_norm_(parameters, 1024)
    torch.cuda.synchronize()
    assert norm == 2048
    assert_scaled([gradient], [torch.ones(1 << 20)], 1)


def test_the_host_never_waits(gpu):
    parameters = holding(*mixed(2000, gpu), randn(99, device=gpu)[::2])
    limit = torch.ones((), device=gpu)

    def calls():
        norm = clip_grad_norm_(parameters, limit)
        gradnorm.clip_grads_with_norm_(parameters, 0.5, norm)
        gradnorm.clip_grad_value_(parameters, limit)

    calls()
    # torch cannot see a sync inside the extension, but the end of this sleep would.
    torch.cuda._sleep(2_000_000_000)
    with no_sync():
        calls()
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("count", [5, 1500])
def test_a_graph_replays_after_eager_calls_on_other_gradients(gpu, count):
    gradients, graph = mixed(count, gpu), torch.cuda.CUDAGraph()
    parameters = holding(*gradients)
    clip_grad_norm_(parameters, 100)
    with torch.cuda.graph(graph):
        norm = clip_grad_norm_(parameters, 100)
    for size in (3, 1e-3):
        others = mixed(count, gpu)
        for _ in range(3):
            clip_grad_norm_(holding(*others), 1)
        untouched = copies(others)
        before = copies(gradient.normal_(0, size) for gradient in gradients)
        graph.replay()
        total = oracle.norm(before)
        assert_norm(norm, total)
        assert_scaled(gradients, before, oracle.coefficient(total, 100))
        assert all(map(torch.equal, others, untouched))


def test_three_launches_and_little_memory(gpu):
    gradients = mixed(1000, gpu)
    parameters = holding(*gradients)
    clip_grad_norm_(parameters, 10)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    with count_launches() as launches:
        clip_grad_norm_(parameters, 1)
    assert launches.count == 3
    allowed = sum(g.nbytes for g in gradients) / 1000 + 128 * len(gradients) + 2**20
    assert torch.cuda.max_memory_allocated() - held <= allowed


@pytest.mark.parametrize("step", [1, -1])
def test_devices_mix(step):
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))][::step]
    gradients = [randn(50_000, device=device) for device in devices * 2]
    before = copies(gradients)
    norm = clip_grad_norm_(holding(*gradients), 1)
    assert norm.device == gradients[0].device
    assert_norm(norm, oracle.norm(before))
    assert_scaled(gradients, before, oracle.coefficient(oracle.norm(before), 1))


def test_pinned_gradients_take_the_cpu_kernels():
    gradient = torch.tensor([3.0, 4.0]).pin_memory()
    assert clip_grad_norm_(holding(gradient), 2.5, backend="cpu") == 5


@pytest.mark.hardware("it goes over 8 GB twice")
@pytest.mark.xdist_group("large")
def test_offsets_beyond_32_bits(gpu):
    gradient = torch.zeros(2**32 + 5, dtype=torch.bfloat16, device=gpu)
    gradient[0], gradient[-1] = 3, 4
    assert clip_grad_norm_(holding(gradient), 2.5) == 5
    assert (gradient[0], gradient[-1]) == (1.5, 2)


@pytest.mark.parametrize("limit", [-1.0, math.nan])
def test_a_bad_threshold_on_the_device_gives_nan(gpu, limit):
    gradient = torch.ones(3, device=gpu)
    clip_grad_norm_(holding(gradient), torch.tensor(limit, device=gpu))
    assert gradient.isnan().all()


def test_falling_to_torch_warns_once(monkeypatch):
    assert gradnorm.available_backends("cuda") == ["cuda", "triton", "torch"]
    for name in ("cuda", "triton"):
        monkeypatch.setattr(BACKENDS[name], "why_not", lambda device: "absent")
    kernels_for.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert gradnorm.get_total_norm(oracle.worked_example("cuda")) == 13
    kernels_for.cache_clear()
    assert ["slow torch operations" in str(warning.message) for warning in caught] == [True]


POLICIES = [1.0, ClipMeter(), ZClip(warmup_steps=2), AutoClip(), SkipSpikes(AdaGC(warmup_steps=2))]
POLICIES += [
    PerTensor(1.0),
    PerGroup({"[0b]*": 0.5}),
    PerGroup({"[0b]*": ZClip(warmup_steps=2)}, AdaGC()),
]


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
def test_a_fused_step_skips_without_a_sync(gpu, policy):
    model = torch.nn.Linear(8, 8, device=gpu)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    clipper, scaler = gradnorm.Clipper(model, policy, per_parameter=True), torch.amp.GradScaler()
    weights = []
    for value in [1.0, math.nan, 1.0] * 7:
        with no_sync():
            optimizer.zero_grad()
            scaler.scale(model(torch.full((8,), value, device=gpu)).sum()).backward()
            clipper.step(optimizer, scaler)
            scaler.update()
            weights.append(model.weight.detach().clone())
    assert [torch.equal(*pair) for pair in pairwise(weights[:4])] == [True, False, False]
    assert (clipper.skipped_steps, scaler.get_scale()) == (7, 2**9)


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
def test_a_captured_clipper_carries_its_state(gpu, policy):
    gradients, twins = mixed(3, gpu), mixed(3, gpu)
    torch._foreach_copy_(twins, gradients)
    captured, eager = (gradnorm.Clipper(holding(*each), policy) for each in (gradients, twins))
    captured.clip_(), eager.clip_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        report = captured.clip_()
    for size in (1, 2, math.inf, 9, 0.1):
        torch._foreach_copy_(twins, [gradient.normal_().mul_(size) for gradient in gradients])
        graph.replay()
        assert torch.equal(report.coefficient, eager.clip_().coefficient)
        assert all(map(oracle.same_bits, gradients, twins))
    assert captured.skipped_steps == 1


def test_a_graph_reads_a_tensor_threshold_and_refuses_a_schedule(gpu):
    gradients, limit = oracle.worked_example(gpu), torch.tensor(99.0, device=gpu)
    live = gradnorm.Clipper(holding(*gradients), PerGroup({"0": limit}, "inf"))
    scheduled = gradnorm.Clipper(holding(*gradients), lambda step: 99)
    live.clip_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        report = live.clip_()
        with pytest.raises(RuntimeError, match="one value of this schedule"):
            scheduled.clip_()
    limit.fill_(2.5)
    graph.replay()
    assert report.coefficient.tolist() == pytest.approx([0.5, 1])


def test_a_clipper_with_a_loss_scale_takes_four_launches(gpu):
    clipper, scale = (
        gradnorm.Clipper(holding(*mixed(100, gpu)[2::3])),
        torch.ones((), device=gpu),
    )
    clipper.clip_(scale)
    with count_launches() as launches:
        clipper.clip_(scale)
    assert launches.count == 4
