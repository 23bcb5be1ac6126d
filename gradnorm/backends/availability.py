"""Why a backend cannot run on a device. Each function returns None if it can.

A GPU backend is tried by launching an empty kernel. That waits for nothing, and goes to the current
stream so that it is harmless while a CUDA graph is being captured.
"""

import os
import shutil
from importlib import import_module
from importlib.util import find_spec

import torch

_OLDEST_TRITON_GPU = (7, 0)  # the same limit as torch.compile's


def why_not_cpu(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it takes CPU tensors only"


def built_with_cuda() -> bool:
    return find_spec("gradnorm._cuda") is not None


def why_not_cuda(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "it takes tensors on NVIDIA GPUs only"
    if not built_with_cuda():
        return "gradnorm was built without nvcc; reinstall it with nvcc on PATH"
    if reason := _why_no_gpu(device):
        return reason
    try:
        module = import_module("gradnorm._cuda")
    except ImportError as error:
        return f"its kernels do not load ({error}); reinstall gradnorm on this machine"
    major, minor = torch.cuda.get_device_capability(device)
    try:
        with torch.cuda.device(device):
            module.probe(torch.cuda.current_stream().cuda_stream)
    except RuntimeError as error:
        return (
            f"{error}; it needs a driver of R530 or newer (R580 if built with CUDA 13), "
            f"and a build with {major}.{minor} in TORCH_CUDA_ARCH_LIST"
        )
    return None


def why_not_triton(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "triton is not installed"
    try:
        knobs = import_module("triton").knobs
    except (ImportError, AttributeError) as error:
        return f"triton is broken or too old ({error}); install the one that torch asks for"
    if knobs.runtime.interpret:
        return None if device.type == "cpu" else "with TRITON_INTERPRET=1 it takes CPU tensors only"
    if device.type != "cuda":
        return "it takes GPU tensors, or CPU tensors with TRITON_INTERPRET=1"
    if reason := _why_no_gpu(device):
        return reason
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_TRITON_GPU:
        return "Triton needs compute capability 7.0, and this GPU has {}.{}".format(*capability)
    # The launch below could come from Triton's cache, and a later kernel still need the compiler.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (knobs.build.impl or any(map(shutil.which, compilers))):
        return f"Triton needs a C compiler, and finds no {' or '.join(compilers)}; set CC to one"
    try:
        options = import_module("gradnorm.triton_kernels").OPTIONS
        with torch.cuda.device(device):
            import_module("gradnorm.triton_kernels.probe").probe[(1,)](**options)
    except Exception as error:  # its compiler, its driver and the C compiler each raise their own
        return f"Triton cannot launch a kernel ({type(error).__name__}: {error})"
    return None


def _why_no_gpu(device: torch.device) -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no CUDA device"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"torch sees no device {device}"
    return None
