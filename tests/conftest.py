"""The `device` fixture runs a test once on every backend, through the public API."""

import inspect
import os
import shutil

import cluster
import pytest
import torch
from hypothesis import HealthCheck, settings

from gradnorm import _C
from gradnorm.backends import BACKENDS, kernels_for

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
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
    *(["triton-interpreter"] if INTERPRETED else []),
    "cuda-shim",
    *(pytest.param(f"{name}-gpu", marks=pytest.mark.gpu) for name in ("cuda", "triton", "torch")),
]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("nvcc") and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def device(target, monkeypatch):
    backend, variant = target.split("-")
    monkeypatch.setenv("GRADNORM_BACKEND", backend)
    if backend == "cpu":
        _C.use_instruction_set(variant)
    if variant == "shim":
        if not shutil.which("nvcc"):
            pytest.skip("needs CUDA's headers")
        import shim

        monkeypatch.setitem(BACKENDS, "cuda", shim.kernels())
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


def pytest_sessionfinish():
    cluster.stop()
