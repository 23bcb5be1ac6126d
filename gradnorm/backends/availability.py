"""Why a backend cannot run on a device. Each function returns None if it can."""

from importlib import import_module
from importlib.util import find_spec

import torch


def why_not_cpu(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it takes CPU tensors only"


def why_not_cuda(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "it takes tensors on NVIDIA GPUs only"
    if find_spec("gradnorm._cuda") is None:
        return "gradnorm was built without nvcc; reinstall it with nvcc on PATH"
    if not torch.cuda.is_available():
        return "torch sees no CUDA device"
    module = import_module("gradnorm._cuda")
    try:
        with torch.cuda.device(device):
            module.probe()
    except RuntimeError as error:
        return f"{error} (check the driver, and TORCH_CUDA_ARCH_LIST at build time)"
    return None


def why_not_triton(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "triton is not installed"
    if import_module("triton").knobs.runtime.interpret:
        if device.type != "cpu":
            return "with TRITON_INTERPRET=1 it takes CPU tensors only"
    elif device.type != "cuda":
        return "it takes GPU tensors, or CPU tensors with TRITON_INTERPRET=1"
    elif not torch.cuda.is_available():
        return "torch sees no CUDA device"
    return None
