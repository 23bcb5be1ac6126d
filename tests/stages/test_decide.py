"""The join and decide kernels on every backend, and what they save the host."""

import math
from contextlib import contextmanager

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import on
from oracle import assert_norm, holding
from syncs import count_launches
from torch.utils._python_dispatch import TorchDispatchMode

from gradnorm import _C, Clipper
from gradnorm.backends import structs
from gradnorm.distributed import wire as wires
from gradnorm.pipeline import Pipeline
from gradnorm.policies import AdaGC, AutoClip, ClipMeter, PerGroup, PerTensor, SkipSpikes, ZClip
from gradnorm.stages import join
from gradnorm.stages.gather import place_on


def two_ranks(monkeypatch):
    """Plays ranks 0 and 1 to note their buffers, and then rank 0 again to join them.

    Real ranks would run only the CPU's kernels.
    """
    sent, rank = [], [0]

    def all_reduce(buffer, groups, *, maximum, **_):
        if len(sent) < 2:
            sent.append(buffer.clone())
            return buffer
        if maximum:
            return torch.maximum(*(each.view(torch.int64) for each in sent)).view(torch.float64)
        return sent[0] + sent[1]

    alone = Pipeline.gather

    def gather(self, tensors, *, write):
        gathered = alone(self, tensors, write=write)
        gathered.topology = type(gathered.topology)((None,), gathered.topology.reductions)
        return gathered

    monkeypatch.setattr(Pipeline, "gather", gather)
    monkeypatch.setattr("gradnorm.stepping.plan.gather_one", lambda *_, **__: None)
    monkeypatch.setattr(join, "all_reduce", all_reduce)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: rank[0])
    for rank[0] in (0, 1, 0):
        yield rank[0]


@pytest.mark.parametrize(("p", "size"), [(1, 1), (2, 1e-200), (3, 1e200), (0.5, 1), (math.inf, 1)])
def test_the_buffer_of_two_ranks(device, p, size, monkeypatch):
    whole = [oracle.randn(2, torch.float64, device) * size for _ in range(3)]
    for rank in two_ranks(monkeypatch):
        model = [*holding(*(t[rank].clone() for t in whole)), torch.nn.Parameter(whole[0][0])]
        clipper = Clipper(model, PerGroup({"[01]": "inf"}, "inf"), p, per_parameter=True)
        report = clipper.clip_()
    assert_norm(report.total_norm, oracle.norm(whole, p), p)
    assert_norm(report.groups()["[01]"].norm, oracle.norm(whole[:2], p), p)
    expected = {str(at): oracle.norm([tensor], p) for at, tensor in enumerate(whole)}
    assert report.norms() == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("p", [2, math.inf])
def test_the_buffer_names_the_rank_of_a_nan(device, p, monkeypatch):
    for rank in two_ranks(monkeypatch):
        values = torch.tensor([1.0, -math.nan if rank else 1.0], device=device)
        report = Clipper(holding(*values), 1, p).clip_()
    assert report.nonfinite(ranks=True) == {"1": [1]} and report.total_norm.isnan()


def test_a_negative_nan_wins_the_maximum_over_ranks(device, monkeypatch):
    """A GPU's own float64 NaN is negative, and plain torch can hand one to the kernel."""
    monkeypatch.setattr(wires, "rank_code", lambda: 1.0)
    terms = join.Terms(wires.wire_for(math.inf), wires.COMMON_SIZE)
    totals = torch.tensor([-math.nan, math.inf], dtype=torch.float64, device=device)
    buffers = [join._packed(place_on(device), terms, total=each.data_ptr()) for each in totals]
    joined = torch.maximum(*(each.view(torch.int64) for each in buffers))
    assert joined.view(torch.float64)[_C.HEADER_SIZE].isnan()


@pytest.mark.parametrize("p", [2.0, math.inf])
def test_every_backend_writes_the_header_that_the_cpu_does(device, p, monkeypatch):
    monkeypatch.setattr(wires, "rank_code", lambda: 4.0)
    limit, wire = torch.tensor(0.3, device=device), wires.wire_for(p)
    terms = join.Terms(wire, wires.COMMON_SIZE, limit=limit, loss_scale=8.0, signature=-5)
    place, total = place_on(device), torch.tensor(13.0, dtype=torch.float64, device=device)
    contents = {"has_fp64": True, "absent": 7.0, "failed": True}
    ours = join._packed(place, terms, **contents)
    assert torch.equal(
        ours.cpu(), join._packed(place_on(torch.device("cpu"), "cpu"), terms, **contents)
    )
    assert join.read_header(ours) == (join.Status.FAILED, 4, True, False)
    buffer, out = join._packed(place, terms, total=total.data_ptr()), torch.zeros(1, device=device)
    unpack = structs.UnpackArguments(
        wire, buffer.data_ptr(), total.zero_().data_ptr(), out.data_ptr()
    )
    place.kernels.launch("unpack", unpack, place.device)
    assert (total.item(), out.item()) == (pytest.approx(13, 1e-14), 13)


def test_more_parameters_than_threads(device):
    memory = torch.arange(1.0, 301, device=device)
    gathered = holding(*memory)
    norms = torch.linalg.vector_norm(memory.double()[1::2]), memory[::2].double()
    report = Clipper(gathered, PerGroup({"*[13579]": 1}, PerTensor(100))).clip_()
    assert_norm(report.groups()["*[13579]"].norm, norms[0].item())
    torch.testing.assert_close(memory[::2].double(), norms[1].clamp(max=100), rtol=1e-6, atol=0)
    assert_norm(oracle.norm([memory[1::2]]), 1)


def test_the_history_ring_wraps(device):
    memory = torch.zeros(2, device=device)
    clipper = Clipper([*holding(*memory), torch.nn.Parameter(memory[0].clone())], 5, history=3)
    for step in range(5):
        memory.copy_(torch.tensor([6.0 * step, math.nan if step == 3 else 8.0 * step]))
        clipper.clip_(2)
    history = clipper._stepper.state.ring.read(5, 2.0)
    expected = torch.tensor([[6, 8, 0], [9, math.nan, 0], [12, 16, 0]])
    torch.testing.assert_close(history.norms, expected, equal_nan=True)
    assert history.norms[:, 2].signbit().all() and history.steps.tolist() == [2, 3, 4]
    assert history.coefficient.tolist() == pytest.approx([0.5, 1, 0.25])
    assert history.skipped.tolist() == [False, True, False]
    assert (history.total_norm[0], history.max_norm[0], history.loss_scale[0]) == (10, 5, 2)


@contextmanager
def operations():
    """The torch operations that are neither views nor allocations."""
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view and "empty" not in function.__name__:
                seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with Spy():
        yield seen


def operations_of(policy, **settings):
    clipper = Clipper(holding(*oracle.worked_example()), policy, **settings)
    scale = torch.tensor(2.0)
    clipper.clip_(scale)
    with operations() as seen:
        clipper.clip_(scale)
    return seen


@pytest.mark.parametrize("policy", [1.0, torch.tensor(1.0), PerTensor(1), PerGroup({"0": 2})])
def test_a_fixed_threshold_takes_no_torch_operation(policy):
    assert operations_of(policy, per_parameter=True) == []


@pytest.mark.parametrize("policy", [ClipMeter(), ZClip(), AutoClip(), AdaGC(), SkipSpikes()])
def test_a_built_in_policy_takes_no_torch_operation(policy):
    assert operations_of(policy) == []


@on(2, nccl=False)
def test_across_ranks_the_all_reduce_is_the_only_operation(ranks):
    assert operations_of(1.0, group=dist.group.WORLD, per_parameter=True) == ["allreduce_.default"]


@pytest.mark.gpu
def test_launches(gpu):
    clipper = Clipper(holding(*oracle.worked_example(gpu)), per_parameter=True)
    scale = torch.tensor(2.0, device=gpu)
    clipper.clip_(scale)
    with count_launches() as launches:
        clipper.clip_(scale)
    assert launches.count == 4


@pytest.mark.gpu
@pytest.mark.parametrize("cell", [None, 0, 4, 5, 7, 10])
def test_the_kernel_judges_the_header_as_the_host_does(gpu, cell, monkeypatch):
    monkeypatch.setattr(wires, "rank_code", lambda: 1.0)
    terms, place = join.Terms(wires.wire_for(2.0), wires.COMMON_SIZE), place_on(gpu)
    buffer = 3 * join._packed(place, terms)  # three ranks that agree
    if cell is not None:
        buffer[cell] += 1
    assert (join.read_header(buffer).status == join.Status.OK) == (cell is None)
    total, rounded = buffer.new_empty(()), buffer.new_empty((), dtype=torch.float32)
    unpack = structs.UnpackArguments(
        terms.wire, buffer.data_ptr(), total.data_ptr(), rounded.data_ptr()
    )
    place.kernels.launch("unpack", unpack, gpu)
    assert total.isfinite() == (cell is None)
