"""The contenders in each case. A string in place of one says why it is missing."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import utils

import gradnorm
from gradnorm.policies import AdaGC, AutoClip, ClipMeter, PerGroup, SkipSpikes, ZClip

from .workloads import MAX_NORM, Gradients

Peer = Callable[[Gradients], Any]  # returns the norm, or a Report
Peers = dict[str, Peer | str]
LOSS_SCALE = 4.0
OURS, TORCH, NORM_THEN_IF = "gradnorm", "torch", "torch's norm, then if"
FLOOR = "forward and backward alone"


def _backends(device: torch.device) -> dict[str, str | None]:
    return {OURS: None} | ({"gradnorm triton": "triton"} if device.type == "cuda" else {})


def _foreach_norm(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


def _scaled(norm: Callable[[list[Tensor]], Tensor], gradients: Gradients) -> Tensor:
    total = norm(held := gradients.held())
    torch._foreach_mul_(held, (MAX_NORM / (total + 1e-6)).clamp(max=1))
    return total


def _scaled_if_needed(gradients: Gradients) -> Tensor:
    """Reads the norm on the host, and skips the write when it can, as Megatron does."""
    total = utils.get_total_norm(held := gradients.held())
    if (factor := MAX_NORM / (total.item() + 1e-6)) < 1:
        torch._foreach_mul_(held, factor)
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
    return function if isinstance(function, str) else lambda g: function(g.held())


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
        NORM_THEN_IF: _scaled_if_needed,
        "TransformerEngine": (
            engine if isinstance(engine, str) else partial(_scaled, partial(_l2norm, engine))
        ),
    }


def _prepared(make: Callable[[Gradients], Callable[[], Tensor]]) -> Peer:
    """A peer that is set up once for each set of gradients."""
    calls: WeakKeyDictionary[Gradients, Callable[[], Tensor]] = WeakKeyDictionary()

    def peer(gradients: Gradients) -> Tensor:
        if gradients not in calls:
            calls[gradients] = make(gradients)
        return calls[gradients]()

    return peer


class _Idle(torch.optim.Optimizer):
    """An optimizer whose step takes no time."""

    def __init__(self, parameters: list[Any]) -> None:
        super().__init__(parameters, {})

    def step(self, closure: Any = None) -> Any:
        return None


def loss_scale_peers(device: torch.device, compiled: bool) -> Peers:
    """All that a scaler adds to a step: unscale, check, clip, skip and `update()`."""

    def make(backend: str | None, ours: bool, gradients: Gradients) -> Callable[[], Tensor]:
        parameters, optimizer = gradients.parameters, _Idle(gradients.parameters)
        scaler = torch.amp.GradScaler(device.type, LOSS_SCALE, growth_interval=2**30)
        scaler.scale(torch.ones((), device=device))
        clipper = gradnorm.Clipper(parameters, MAX_NORM, backend=backend)

        def call() -> Tensor:
            if ours:
                norm = clipper.step(optimizer, scaler).total_norm
            else:
                scaler.unscale_(optimizer)
                norm = utils.clip_grad_norm_(parameters, MAX_NORM)
                scaler.step(optimizer)
            scaler.update()
            return norm

        return call

    found = {name: _prepared(partial(make, b, True)) for name, b in _backends(device).items()}
    return {**found, TORCH: _prepared(partial(make, None, False))}


def clipper_peers(device: torch.device, compiled: bool) -> Peers:
    """The Clipper's options. None clips, so their cost is set against a single read."""

    def make(settings: dict[str, Any], gradients: Gradients) -> Callable[[], Any]:
        clipper = gradnorm.Clipper(gradients.parameters, **settings)
        clipper.clip_(2 / 3, unscale=False)  # a larger norm, which the thresholds then stay near
        return clipper.clip_

    rules = [
        ClipMeter(init=True),
        ZClip(max_norm=MAX_NORM),
        AutoClip(100),
        AdaGC(max_norm=MAX_NORM),
        SkipSpikes(MAX_NORM),
    ]
    variants: dict[str, dict[str, Any]] = {
        OURS: {"max_norm": MAX_NORM},
        f"{OURS} history=0": {"max_norm": MAX_NORM, "history": 0},
        f"{OURS} PerGroup": {"max_norm": PerGroup({"*0": MAX_NORM, "*1": "inf"}, MAX_NORM)},
        f"{OURS} per_parameter": {"max_norm": MAX_NORM, "per_parameter": True},
    }
    variants |= {f"{OURS} {type(rule).__name__}": {"max_norm": rule} for rule in rules}
    found = {name: _prepared(partial(make, settings)) for name, settings in variants.items()}
    drop_in = {f"{OURS} drop-in": _of_parameters(gradnorm.clip_grad_norm_)}
    return {
        **found,
        **drop_in,
        NORM_THEN_IF: _scaled_if_needed,
        TORCH: _of_parameters(utils.clip_grad_norm_),
    }


def against_drop_in(device: torch.device, compiled: bool) -> Peers:
    """What a Clipper, and then the guard of its `step`, add to the drop-in."""

    def make(steps: bool, gradients: Gradients) -> Callable[[], Any]:
        clipper = gradnorm.Clipper(gradients.parameters, MAX_NORM)
        return partial(clipper.step, _Idle(gradients.parameters)) if steps else clipper.clip_

    return {
        OURS: _of_parameters(gradnorm.clip_grad_norm_),
        f"{OURS} Clipper.clip_": _prepared(partial(make, False)),
        f"{OURS} Clipper.step": _prepared(partial(make, True)),
    }
