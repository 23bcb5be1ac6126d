"""The simulator catches what it claims to, and lets the sound twin of each fault pass."""

import ctypes
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import syncs
import torch
import torch.distributed as dist
from cluster import on
from oracle import holding

import gradnorm

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Runs a kernel of test_kernels.cu on 64 threads, and returns its output."""
    source, driver = Path(__file__).with_name("test_kernels.cu"), syncs.simulator.runtime
    ptx = tmp_path_factory.mktemp("kernels") / "kernels.ptx"
    subprocess.check_call(["nvcc", "-ptx", "-arch=compute_90", source, "-o", ptx])
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), ptx.read_bytes()) == 0

    def run(name, pointer, number=0):
        out = torch.empty(64, device="cuda")
        values = [ctypes.c_void_p(pointer), ctypes.c_void_p(out.data_ptr()), ctypes.c_int(number)]
        arguments = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
        assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, name.encode()) == 0
        assert driver.cuLaunchKernel(kernel, 1, 1, 1, 64, 1, 1, 0, None, arguments, None) == 0
        try:
            return out.tolist()
        finally:
            driver.gpusim_recover()

    return run


@pytest.fixture
def values():
    return torch.arange(64.0, device="cuda")


def test_a_host_pointer(launch, values):
    assert launch("copy", values.data_ptr()) == list(range(64))
    with pytest.raises(RuntimeError, match="not to device memory"):
        launch("copy", values.cpu().data_ptr())


def test_a_pointer_to_the_wrong_device(launch, values):
    with pytest.raises(RuntimeError, match="another device"):
        launch("copy", values.to("cuda:1").data_ptr())


def test_one_element_beyond_a_tensor(launch, values):
    with pytest.raises(RuntimeError, match="out of bounds"):
        launch("copy", values.data_ptr(), 1)


def test_a_freed_tensor(launch):
    freed = torch.zeros(1 << 20, device="cuda").data_ptr()  # too large for the output to reuse
    with pytest.raises(RuntimeError, match="freed memory"):
        launch("copy", freed)


def test_a_misaligned_pointer(launch, values):
    with pytest.raises(RuntimeError, match="misaligned"):
        launch("copy", values.data_ptr() + 2)


@pytest.mark.parametrize("dropped", [1, 2])
def test_a_missing_barrier(launch, values, dropped):
    assert launch("reverse_twice", values.data_ptr()) == list(range(64))
    for _ in range(2):  # warps run in another order each time
        with pytest.raises(RuntimeError, match="a missing barrier"):
            launch("reverse_twice", values.data_ptr(), dropped)


def test_a_shuffle_without_all_its_lanes(launch, values):
    assert launch("shuffle", values.data_ptr(), 32) == [i ^ 1 for i in range(64)]
    with pytest.raises(RuntimeError, match="never come"):
        launch("shuffle", values.data_ptr(), 16)


def test_lanes_that_diverge(launch, values):
    def steps(n):
        return 0 if n <= 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    assert launch("collatz_steps", values.data_ptr()) == list(map(steps, range(64)))


def test_what_is_not_supported_fails_by_name(launch, values):
    with pytest.raises(RuntimeError, match=r"does not support this instruction, at `nanosleep"):
        launch("sleep", values.data_ptr())
    with pytest.raises(RuntimeError, match="cudaProfilerStart is not supported"):
        torch.cuda.profiler.start()
    syncs.simulator.runtime.cudaGetLastError()
    with pytest.raises(RuntimeError, match=r"no plain PTX is not supported: .*lstm_cell_forward"):
        torch.ops.aten._thnn_fused_lstm_cell(*[values.view(1, 64)] * 2, values[:16].view(1, 16))


def test_new_memory_is_nan():
    torch.zeros(5, device="cuda")
    assert torch.empty(5, device="cuda").isnan().all()


def test_the_host_cannot_read_device_memory():
    program = (
        "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "from simulated_gpu import runtime; pointer = ctypes.c_void_p();"
        "print(runtime.cudaMalloc(ctypes.byref(pointer), 4), flush=True);"
        "ctypes.string_at(pointer, 4)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("0\n", -signal.SIGSEGV)


def test_a_read_before_a_sync(values):
    host = torch.zeros(64).pin_memory().copy_(values, non_blocking=True)
    torch.cuda.Stream().synchronize()
    torch.cuda.synchronize("cuda:1")
    assert not host.any()
    assert torch.equal(host.to("cuda", non_blocking=True), values)  # the device sees it in order
    assert host.tolist() == list(range(64))


def test_a_write_to_the_source_of_a_copy_in_flight(values):
    host = torch.ones(64).pin_memory()
    values.copy_(host, non_blocking=True)
    host.zero_()
    with pytest.raises(RuntimeError, match="pinned memory changed"):
        torch.cuda.synchronize()


def test_a_fault_on_the_device_sticks(values):
    torch._assert_async(values[1]), torch.cuda.synchronize()
    torch._assert_async(values[0], "planted")  # which the host does not notice yet
    try:
        for later in torch.cuda.synchronize, values.sum().item, torch.cuda.current_stream().query:
            with pytest.raises(RuntimeError, match="device-side assertion: planted"):
                later()
    finally:
        syncs.simulator.runtime.gpusim_recover()


def test_an_event_is_not_ready_until_it_is_waited_for_polled_or_left_behind(values):
    waited = torch.cuda.current_stream().record_event()
    host = values.to("cpu", non_blocking=True)
    polled = torch.cuda.current_stream().record_event()
    assert not waited.query()
    waited.synchronize()
    assert waited.query() and not polled.query()
    assert any(polled.query() for _ in range(100)) and host.tolist() == list(range(64))
    values.neg_()
    left_behind = torch.cuda.current_stream().record_event()
    for _ in range(16):
        assert not left_behind.query()
        values.neg_()
    assert left_behind.query()


def replaying(function):
    def prepare(values):
        function(values)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function(values)
        return graph.replay

    return prepare


def eagerly(function):
    return lambda values: partial(function, values)


def scale_by_a_kernel(values):
    gradnorm.clip_grads_with_norm_(holding(values), 1.0, 2.0)


WRITERS = {
    "operator": eagerly(torch.Tensor.neg_),
    "out": eagerly(lambda values: torch.ones(len(values), out=values)),
    "copy": eagerly(lambda values: values.copy_(values.new_ones(()))),
    "upload": eagerly(lambda values: values.copy_(torch.ones(len(values)), non_blocking=True)),
    "kernel": eagerly(scale_by_a_kernel),
    "replayed operator": replaying(torch.Tensor.neg_),
    "replayed kernel": replaying(scale_by_a_kernel),
}
READERS = {
    "operator": torch.sum,
    "download": lambda values: values.to("cpu", non_blocking=True),
    "kernel": gradnorm.get_total_norm,
}
ORDERS = {
    "an event": lambda first, second: second.wait_stream(first),
    "the host": lambda first, second: first.synchronize(),
    "a third stream": lambda first, second: (
        (third := torch.cuda.Stream()).wait_stream(first),
        second.wait_stream(third),
    ),
}


def races(earlier, later, order=lambda first, second: None):
    """Runs the two on a stream each, and returns whether the next sync reports a race."""
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        earlier()
    order(first, second)
    with torch.cuda.stream(second):
        later()
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        assert "a race between streams" in str(error)
        return True
    return False


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("reader", READERS)
def test_a_race_between_streams(values, writer, reader):
    write, read = WRITERS[writer](values[:32]), partial(READERS[reader], values[31:])
    read()  # the first use of a kernel waits for its trial
    assert races(write, read) and races(read, write) and races(write, write)
    assert races(write, read, lambda first, second: (first.query(), first.wait_stream(second)))
    assert not any(races(write, read, order) for order in ORDERS.values())
    assert not races(read, read) and not races(write, partial(READERS[reader], values[32:]))


@pytest.mark.parametrize("recorded", [False, True])
def test_memory_that_is_reused_while_another_stream_reads_it(recorded):
    def read_and_free():
        tensor = held.pop()
        tensor.sum()
        if recorded:
            tensor.record_stream(torch.cuda.current_stream())

    def reuse():
        with torch.cuda.stream(owner):
            torch.zeros(1 << 19, device="cuda")

    torch.cuda.empty_cache()
    with torch.cuda.stream(owner := torch.cuda.Stream(priority=-1)):
        held = [torch.zeros(1 << 19, device="cuda")]
    assert races(read_and_free, reuse) != recorded


def test_a_race_between_the_branches_of_a_graph(values):
    # torch deals streams out of a small pool, so its own one for captures may be `side` again.
    main, side = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=main):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            values.neg_()
        values.sum()
        torch.cuda.current_stream().wait_stream(side)
    with pytest.raises(RuntimeError, match="aten::sum reads what aten::neg_ writes"):
        torch.cuda.synchronize()


@on(2, gloo=False)
def test_a_collective_that_is_not_waited_for(ranks):
    work = dist.all_reduce(values := torch.ones(4, device="cuda"), async_op=True)
    with pytest.raises(RuntimeError, match="reads what NCCL's all-reduce writes"):
        values.sum().item()
    work.wait()
    assert values.sum() == 8


def test_torch_refuses_tensors_on_different_devices(values):
    assert (values + torch.tensor(1.0))[0] == 1
    for other in values.cpu(), values.to("cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            values + other


def test_captured_work_runs_only_in_replays(values):
    elsewhere = torch.zeros((), device="cuda:1")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = values.add_(1).sum()
        elsewhere += 1  # its stream is not being captured
    assert values[0] == 0 and total.isnan() and elsewhere == 1
    graph.replay(), graph.replay()
    assert values[0] == 2 and total == sum(range(2, 66)) and elsewhere == 1


def test_a_sync_in_a_capture(values):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="cudaStreamSynchronize during a capture"):
            torch.cuda.current_stream().synchronize()
        with pytest.raises(RuntimeError, match="cudaStreamSynchronize during a capture"):
            graph.capture_end()


def test_random_numbers_follow_the_devices_generator():
    host_state, draws = torch.get_rng_state(), []
    for seed in (1, 2, 1):
        torch.cuda.manual_seed(seed)
        draws.append([torch.rand((), device="cuda").item() for _ in range(2)])
    assert draws[0] == draws[2] and len({*draws[0], *draws[1]}) == 4
    assert torch.equal(torch.get_rng_state(), host_state)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: torch.rms_norm(x, [4], weight),
        lambda x, weight: torch.softmax(x * weight, 1, torch.float32),
        lambda x, weight: torch.log_softmax(x * weight, 1, torch.float32),
    ],
    ids=["rms_norm", "softmax", "log_softmax"],
)
def test_operators_that_have_no_cpu_twin(function):
    given, results = [torch.randn(2, 3, 4).half(), torch.randn(4).half()], []
    for place, dtype in ("cuda", torch.float16), ("cpu", torch.float64):
        inputs = [tensor.to(place, dtype).requires_grad_() for tensor in given]
        output = function(*inputs)
        found = output, *torch.autograd.grad(output.sin().sum(), inputs)
        results.append([tensor.detach().cpu().half() for tensor in found])
    torch.testing.assert_close(*results, rtol=5e-3, atol=5e-3)


WAITS = {
    "item": lambda values: values[0].item(),
    "copy": lambda values: values.cpu(),
    "upload": lambda values: torch.ones(2).cuda(),
    "nonzero": lambda values: values.nonzero(),
    "event": lambda values: torch.cuda.current_stream().record_event().synchronize(),
    "stream": lambda values: torch.cuda.current_stream().synchronize(),
    "device": lambda values: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_syncs_are_counted_as_they_are_on_hardware(values, wait):
    with syncs.count_syncs() as simulated, syncs.syncs_seen_by_torch() as seen:
        with syncs.syncs_seen_by_torch() as inner:
            doubled = values * 2
        wait(doubled)
    assert inner.count == 0
    assert simulated.count == seen.count == 1
    with pytest.raises((RuntimeError, AssertionError), match=r"synchroniz|waited"), syncs.no_sync():
        wait(values)


@on(2, gloo=False)
def test_nccl_computes_its_collectives(ranks):
    rank, peer = ranks.rank, 1 - ranks.rank
    assert (dist.get_backend(), torch.cuda.current_device()) == ("nccl", rank)
    mine = torch.tensor([1.0, 2.0], device="cuda") * 10**rank
    dist.all_reduce(total := mine.bfloat16(), dist.ReduceOp.AVG)
    dist.all_gather_into_tensor(both := mine.new_empty(4), mine)
    dist.reduce_scatter_tensor(share := mine.new_empty(1), mine)
    dist.all_to_all_single(swapped := mine.new_empty(2), mine)
    dist.broadcast(second := mine.clone(), 1)
    theirs = mine.new_empty(2)
    calls = [dist.P2POp(dist.irecv, theirs, peer), dist.P2POp(dist.isend, mine, peer)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert [t.tolist() for t in (total, both, second)] == [[5.5, 11], [1, 2, 10, 20], [10, 20]]
    assert (share.item(), swapped.tolist()) == [(11, [1, 10]), (22, [2, 20])][rank]
    assert theirs.tolist() == [10**peer, 2 * 10**peer]
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(mine.cpu())
    with pytest.raises(RuntimeError, match=r"all-reduce of \d elements .* and another all-reduce"):
        dist.all_reduce(mine[rank:], group=dist.new_group())
