"""Chooses the kernels for a device."""

import warnings
from functools import cache

import torch

from .. import _C
from .availability import built_with_cuda
from .base import Kernels
from .native import CpuKernels, CudaKernels
from .triton import TritonKernels

# Best first. "torch" has no kernels: it takes tensors one at a time, in torch_ops.
BACKENDS: dict[str, Kernels | None] = {
    "cuda": CudaKernels(),
    "cpu": CpuKernels(),
    "triton": TritonKernels(),
    "torch": None,
}


def why_not(name: str, device: torch.device) -> str | None:
    kernels = BACKENDS[name]
    return kernels.why_not(device) if kernels else None


def available_backends(device: torch.device | str | int) -> list[str]:
    """The backends that can run on a device.

    Args:
        device: a device, its name, or the index of a GPU.

    Returns:
        Names that `backend=` takes, best first.

    Example:
        >>> gradnorm.available_backends("cpu")[0]
        'cpu'
    """
    device = torch.device(device.strip().lower() if isinstance(device, str) else device)
    return [name for name in BACKENDS if why_not(name, device) is None]


def backend_name(backend: str, source: str = "backend") -> str:
    name = backend.strip().lower() if isinstance(backend, str) else None
    if name in ("", "auto"):
        return "auto"
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)} or auto, not {backend!r}")
    return name


def chosen_backend(backend: str | None) -> str:
    if backend is not None:
        return backend_name(backend)
    name = _C.getenv("GRADNORM_BACKEND")  # os.environ takes ten times as long to find nothing
    return backend_name(name, "GRADNORM_BACKEND") if name else "auto"


def _warn_of_fallback(name: str, device: torch.device) -> None:
    """Triton is no surprise on ROCm or in a build without nvcc, so there it is used in silence."""
    cuda = f"cuda: {why_not('cuda', device)}"
    if name == "torch":
        warnings.warn(
            f"gradnorm has no kernels for {device} and uses slow torch operations "
            f"({cuda}; triton: {why_not('triton', device)})",
            stacklevel=3,
        )
    elif built_with_cuda() and not torch.version.hip:
        warnings.warn(f"gradnorm uses its Triton kernels on {device} ({cuda})", stacklevel=3)


@cache
def kernels_for(name: str, device: torch.device) -> Kernels | None:
    if name == "auto":
        name = next(name for name in BACKENDS if why_not(name, device) is None)
        if device.type == "cuda" and name != "cuda" and torch.cuda.is_available():
            _warn_of_fallback(name, device)
    elif reason := why_not(name, device):
        raise RuntimeError(f"the {name!r} backend cannot run on {device}: {reason}")
    return BACKENDS[name]
