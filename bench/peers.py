"""The contenders in each case. A string in place of one says why it is missing."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

import gradnorm

from .workloads import MAX_NORM, Gradients

Peer = Callable[[Gradients], Tensor]
Peers = dict[str, Peer | str]
OURS, TORCH = "gradnorm", "torch"


def _backends(device: torch.device) -> dict[str, str | None]:
    return {OURS: None} | ({"gradnorm triton": "triton"} if device.type == "cuda" else {})


def _foreach_norm(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


def _scaled(norm: Callable[[list[Tensor]], Tensor], gradients: Gradients) -> Tensor:
    total = norm(gradients.tensors)
    torch._foreach_mul_(gradients.tensors, (MAX_NORM / (total + 1e-6)).clamp(max=1))
    return total


@cache
def _optional(module: str, device: torch.device) -> Any:
    try:
        return import_module(module) if device.type == "cuda" else "needs a GPU"
    except ImportError:
        return "not installed"


def _l2norm(module: Any, tensors: list[Tensor]) -> Tensor:
    """The call that apex and TransformerEngine share."""
    flag = torch.zeros(1, dtype=torch.int32, device=tensors[0].device)
    return module.multi_tensor_l2norm(65536, flag, [tensors], False)[0][0]


def _compiled(function: Callable[..., Tensor], wanted: bool) -> Any:
    return torch.compile(function, dynamic=False) if wanted else "not compiled for this list"


def _of_tensors(function: Any) -> Peer | str:
    return function if isinstance(function, str) else lambda g: function(g.tensors)


def _of_parameters(function: Any) -> Peer | str:
    return function if isinstance(function, str) else lambda g: function(g.parameters, MAX_NORM)


def norm_peers(device: torch.device, compiled: bool) -> Peers:
    functions: dict[str, Any] = {
        name: partial(gradnorm.get_total_norm, backend=backend)
        for name, backend in _backends(device).items()
    }
    functions |= {
        TORCH: utils.get_total_norm,
        "torch per tensor": partial(utils.get_total_norm, foreach=False),
        "torch.compile": _compiled(utils.get_total_norm, compiled),
        "foreach by hand": _foreach_norm,
    }
    for name, path in (
        ("apex", "amp_C"),
        ("TransformerEngine", "transformer_engine.pytorch.optimizers"),
    ):
        module = _optional(path, device)
        functions[name] = module if isinstance(module, str) else partial(_l2norm, module)
    return {name: _of_tensors(function) for name, function in functions.items()}


def clip_peers(device: torch.device, compiled: bool) -> Peers:
    apex = _optional("apex.contrib.clip_grad", device)
    engine = _optional("transformer_engine.pytorch.optimizers", device)
    functions: dict[str, Any] = {
        name: partial(gradnorm.clip_grad_norm_, backend=backend)
        for name, backend in _backends(device).items()
    }
    functions |= {
        TORCH: utils.clip_grad_norm_,
        "torch per tensor": partial(utils.clip_grad_norm_, foreach=False),
        "torch.compile": _compiled(utils.clip_grad_norm_, compiled),
        "apex": getattr(apex, "clip_grad_norm_", apex),
    }
    return {name: _of_parameters(function) for name, function in functions.items()} | {
        "foreach by hand": partial(_scaled, _foreach_norm),
        "TransformerEngine": (
            engine if isinstance(engine, str) else partial(_scaled, partial(_l2norm, engine))
        ),
    }
