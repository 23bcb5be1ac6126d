"""The `device` fixture runs a test once on every backend, through the public API."""

import gc
import inspect
import os
import re
import shutil
import sys
from functools import cache

import cluster
import pytest
import torch
from gpusim.requirements import why_not
from hypothesis import HealthCheck, settings
from syncs import SIMULATED, simulator

from gradnorm import _C
from gradnorm.backends import BACKENDS, kernels_for

os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
os.environ.pop("GRADNORM_BACKEND", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

TARGETS = [
    *(f"cpu-{name}" for name in _C.instruction_sets()),
    "torch-cpu",
    *(pytest.param(f"{name}-gpu", marks=pytest.mark.gpu) for name in ("cuda", "triton", "torch")),
]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="one backend, and one process")
    parser.addoption(
        "--skip-missing",
        default="",
        metavar="PACKAGES",
        help="skip the tests that import one of these packages, if it is not installed",
    )


def skipped_if_missing(report, node):
    missing = report.failed and re.search(r"No module named '(\w+)'", report.longreprtext)
    if missing and missing[1] in node.config.getoption("skip_missing").split():
        report.outcome = "skipped"
        report.longrepr = str(node.path), 1, f"Skipped: needs {missing[1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_if_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_if_missing((yield), item)


def pytest_configure(config):
    for marker in (
        "hardware(reason): needs a real GPU, and skips on the simulated one",
        "simulator: needs the simulated GPU, and skips on a real one",
        "two_gpus: needs a second CUDA device",
    ):
        config.addinivalue_line("markers", marker)


def is_quick(item):
    """Tests that start ranks are told by their xdist group."""
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    is_plain = not any(map(item.get_closest_marker, ("gpu", "build", "xdist_group")))
    return is_plain and chosen.get("target", TARGETS[0]) == TARGETS[0]


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = filter(is_quick, items)


@cache
def how_to_simulate():
    return why_not() or "tests/gpusim/run simulates one"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(f"needs a GPU; {how_to_simulate()}")
    if (marker := item.get_closest_marker("hardware")) and SIMULATED:
        pytest.skip(f"needs a real GPU: {marker.args[0]}")
    if item.get_closest_marker("simulator") and not SIMULATED:
        pytest.skip("needs the simulated GPU")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if item.get_closest_marker("nvcc") and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def sound_gpu(request):
    """No test leaves a fault behind, or takes more than 20 GB of a GPU that others share."""
    on_hardware = request.node.get_closest_marker("gpu") and not SIMULATED
    if on_hardware:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, 20e9 / total), 0)
    yield
    if SIMULATED:
        simulator.runtime.gpusim_recover()
    if on_hardware and request.node.get_closest_marker("hardware"):
        torch.cuda.empty_cache()


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(params=["cuda", "triton"])
def gpu(request, monkeypatch):
    """A GPU with each of its two kinds of kernels; the CPU keeps its own. Mark the test `gpu`."""
    if request.param == "triton":
        monkeypatch.setitem(sys.modules, "gradnorm._cuda", None)  # as in a build without nvcc
    device = torch.device("cuda:0")
    kernels_for.cache_clear()
    assert kernels_for("auto", device) is BACKENDS[request.param]
    yield device
    kernels_for.cache_clear()


@pytest.fixture
def device(target, monkeypatch):
    backend, variant = target.split("-")
    monkeypatch.setenv("GRADNORM_BACKEND", backend)
    if backend == "cpu":
        _C.use_instruction_set(variant)
    kernels_for.cache_clear()
    yield torch.device("cuda:0" if variant == "gpu" else "cpu")
    _C.use_instruction_set(_C.instruction_sets()[0])
    kernels_for.cache_clear()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The body of a test that takes `ranks` runs in each of that many real processes."""
    if "ranks" not in pyfuncitem.funcargs:
        return None
    wanted = inspect.signature(pyfuncitem.function).parameters
    cluster.run(pyfuncitem.function, **{name: pyfuncitem.funcargs[name] for name in wanted})
    return True


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all the objects of torch and the trainers


def pytest_sessionfinish():
    cluster.stop()
