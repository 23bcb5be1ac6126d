"""What only a GPU shows of AdamW: stream order, host syncs, graph capture and memory."""

import copy
import math

import oracle
import pytest
import torch
from adamw_oracle import no_step, one_step, parameters_like, tensors_of
from syncs import SIMULATED, no_sync

import gradnorm
from gradnorm.optim import AdamW
from gradnorm.policies import PerTensor

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:gradnorm skipped", "ignore:.*rounds bf16"),
]
DTYPES = torch.float32, torch.bfloat16, torch.float64


@pytest.fixture(params=["cuda-gpu", "triton-gpu"])
def target(request):
    return request.param


def mixed(count, device):
    sizes = (1 + 997 * i % (200 if SIMULATED and i % 100 > 4 else 20_000) for i in range(count))
    return parameters_like(*(oracle.randn(n, DTYPES[n % 3], device) for n in sizes))


def factor(parameters):
    return oracle.coefficient(oracle.norm([p.grad for p in parameters]), 1.0)


@pytest.mark.hardware("it takes 17 GB")
@pytest.mark.xdist_group("large")
def test_offsets_beyond_32_bits(device):
    weight = torch.nn.Parameter(torch.zeros(2**31 + 5, dtype=torch.bfloat16, device=device))
    weight.grad = torch.zeros_like(weight)
    weight.grad[0], weight.grad[-1] = 3, -4
    AdamW([weight], lr=0.5, precision="nearest").step()
    assert weight[[0, 1, -2, -1]].tolist() == [-0.5, 0, 0, 0.5]


def test_runs_on_the_current_stream(device):
    parameters = parameters_like(torch.ones(1 << 20, device=device))
    optimizer = AdamW(parameters, betas=(0.0, 0.9))
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would still see ones
        parameters[0].grad.fill_(2)
        optimizer.step()
    torch.cuda.synchronize()
    assert (optimizer.state[parameters[0]]["exp_avg"] == 2).all()


def test_all_blocks_of_a_row_see_one_step_count(device):
    """Early step counts give different step sizes, and these elements are otherwise alike."""
    (parameter,) = parameters_like(torch.ones(1 << (21 if SIMULATED else 27), device=device))
    parameter.data.zero_()
    optimizer = AdamW([parameter], lr=1.0, weight_decay=0.0)
    for _ in range(3):
        optimizer.step()
    assert parameter.min() == parameter.max() and parameter[0].item() == pytest.approx(-3, 1e-6)


@pytest.mark.parametrize("policy", [lambda: 1.0, lambda: PerTensor(1.0)], ids=["one", "each"])
def test_the_host_never_waits(device, policy):
    parameters = mixed(600, device) + parameters_like(oracle.randn(99, device=device)[::2])
    optimizer = AdamW(parameters, torch.tensor(0.01, device=device))
    clipper, scaler = gradnorm.Clipper(parameters, policy()), torch.amp.GradScaler()
    scaler.scale(torch.ones((), device=device))

    def steps():
        for _ in range(2):
            clipper.step(optimizer, scaler)
            scaler.update()

    steps()
    # torch cannot see a sync inside the extension, but the end of this sleep would.
    torch.cuda._sleep(2_000_000_000)
    with no_sync():
        steps()
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("count", [5, 600])
def test_a_graph_follows_the_gradients_the_skip_and_lr(device, count):
    parameters, lr = mixed(count, device), torch.tensor(0.01, device=device)
    optimizer, clipper = AdamW(parameters, lr), gradnorm.Clipper(parameters, 1.0)
    clipper.step(optimizer)
    graph = torch.cuda.CUDAGraph()
    with no_step(optimizer), torch.cuda.graph(graph):
        clipper.step(optimizer)
    for rate in 0.1, 0.02:
        lr.fill_(rate)
        parameters[1].grad[0] = math.nan
        with no_step(optimizer):
            graph.replay()
        for parameter in parameters:
            parameter.grad.normal_()
        with one_step(optimizer, factor(parameters), oracle.tolerance(2), written=True):
            graph.replay()


@pytest.mark.parametrize("target", ["cuda-gpu", "triton-gpu", "torch-gpu"])
def test_each_precision_in_a_graph_and_without_a_sync(device):
    precisions, sizes = ("stochastic", "fp32_weights", "fp32", "nearest"), (4096, 37)
    parameters = parameters_like(*(oracle.randn(n, torch.bfloat16, device) for n in sizes * 4))
    groups = [
        {"params": parameters[2 * i : 2 * i + 2], "precision": precision}
        for i, precision in enumerate(precisions)
    ]
    optimizer, clipper = AdamW(groups), gradnorm.Clipper(parameters, 1.0)
    clipper.step(optimizer)
    with no_sync():
        clipper.step(optimizer)
    twin = copy.deepcopy(optimizer)
    copies = [p for group in twin.param_groups for p in group["params"]]
    eager, graph = gradnorm.Clipper(copies, 1.0), torch.cuda.CUDAGraph()
    with no_step(optimizer), torch.cuda.graph(graph):
        clipper.step(optimizer)
    for _ in range(2):
        parameters[1].grad[0] = math.nan
        with no_step(optimizer):
            graph.replay()
        for parameter, other in zip(parameters, copies):
            other.grad = parameter.grad.normal_().clone()
        with one_step(optimizer, factor(parameters), oracle.tolerance(2), written=True):
            graph.replay()
        eager.step(twin)
    for parameter, other in zip(parameters, copies):  # so a replay draws each step's own bits
        assert all(map(oracle.same_bits, tensors_of(optimizer, parameter), tensors_of(twin, other)))


def test_a_capture_refuses_a_parameter_on_the_cpu():
    optimizer = AdamW(mixed(1, "cuda") + mixed(1, "cpu"))
    optimizer.step()
    with no_step(optimizer), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")  # torch warns of an empty graph
        with pytest.raises(ValueError, match="parameter 1 of group 0 is on the CPU"):
            optimizer.step()


def test_a_state_from_the_cpu_loads_on_the_gpu_whole():
    old, new = (AdamW(mixed(4, device), precision="fp32") for device in ("cpu", "cuda"))
    old.step()
    new.load_state_dict(old.state_dict())
    for first, second in zip(*(each.param_groups[0]["params"] for each in (old, new))):
        assert all(map(oracle.same_bits, tensors_of(old, first)[1:], tensors_of(new, second)[1:]))
    with one_step(new):
        new.step()


def test_parameters_on_the_gpu_and_the_cpu():
    parameters = mixed(3, "cuda") + mixed(3, "cpu")
    optimizer = AdamW(parameters)
    with one_step(optimizer, factor(parameters), oracle.tolerance(2), written=True):
        gradnorm.Clipper(parameters, 1.0).step(optimizer)


def test_no_memory_beyond_the_moments(device):
    parameters = mixed(2000, device)
    optimizer = AdamW(parameters)
    optimizer.step()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before <= 128 * len(parameters)
