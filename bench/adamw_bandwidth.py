"""AdamW's share of copy bandwidth in each precision, beside torch's fused AdamW.

`python -m bench.adamw_bandwidth` prints each row as soon as it is measured.
"""

import argparse
import gc
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import gradnorm

from .timing import Call, plain, race

_LR, _DECAY, _EPS = 2**-4, 0.5, 1e-8
_TENSORS = 64
_MASTERS = "fp32 masters"
_PRECISIONS = "nearest", "stochastic", "fp32_weights", "fp32"


def _seconds(call: Call, device: torch.device) -> float:
    (row,) = race({"call": plain(call)}, device, 0.2).values()
    return float((row.get("device_us") or row["wall_us"])["median"] / 1e6)


def _copy_bandwidth(size: int, device: torch.device) -> float:
    source, target = torch.randn(2, size // 4, device=device)
    return 2 * size / _seconds(lambda: target.copy_(source), device)


def _check_first_step(optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
    """Compare the end of the last tensor with float64, so that no wrong step is timed."""
    assert parameter.grad is not None
    weight, gradient = (t.detach()[-4096:].cpu().double() for t in (parameter, parameter.grad))
    optimizer.step()
    expected = weight * (1 - _LR * _DECAY) - _LR * gradient / (gradient.abs() + _EPS)
    rounding = max(torch.finfo(parameter.dtype).eps, 1e-6)
    found = parameter.detach()[-4096:].cpu().double()
    torch.testing.assert_close(found, expected, rtol=rounding, atol=0)


def _step(
    make: Callable[..., Any], kind: str, size: int, device: torch.device
) -> tuple[int, float]:
    """Return the bytes that a step has to move, and its seconds. The parameters take `size`."""
    dtype = torch.bfloat16 if kind == "bf16" else torch.float32
    count = size // dtype.itemsize // _TENSORS
    model = nn.ParameterList(
        torch.empty(count, dtype=dtype, device=device).uniform_(1, 2) for _ in range(_TENSORS)
    )
    source = gradnorm.MasterGrads(model.bfloat16()) if kind == _MASTERS else model
    parameters = list(source.parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = make(parameters, _LR, eps=_EPS, weight_decay=_DECAY)
    _check_first_step(optimizer, parameters[-1])
    states = [each for own in optimizer.state.values() for each in own.values()]
    moved = 3 * size + 2 * sum(each.nbytes for each in states if each is not None and each.ndim)
    if kind == _MASTERS:  # masters and weights are compared first, and the weights written last
        moved += 2 * size
    return moved, _seconds(optimizer.step, device)


def _contenders(device: torch.device) -> Iterator[tuple[str, str, str, Callable[..., Any]]]:
    """Yield the parameters' kind, the optimizer's name, gradnorm's backend and the optimizer."""
    backends = [name for name in gradnorm.available_backends(device) if name != "torch"]
    for kind in "fp32", "bf16", _MASTERS:
        yield kind, "torch, fused", "auto", partial(torch.optim.AdamW, fused=True)
        for precision, backend in product(_PRECISIONS if kind == "bf16" else [""], backends):
            name = f"gradnorm, {backend}" + (precision and f", {precision}")
            make = partial(gradnorm.optim.AdamW, precision=precision or "nearest")
            yield kind, name, backend, make


def _lines(device: torch.device, mebibytes: list[int]) -> Iterator[str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    yield f"{name}, torch {torch.__version__}. Medians of `optimizer.step()`, {_TENSORS} tensors.\n"
    yield "| Parameters | MiB | Optimizer | ms | GB/s | Copy, GB/s | Share of copy |"
    yield "|---|---|---|---|---|---|---|"
    for mib in mebibytes:
        copy = _copy_bandwidth(mib << 20, device)
        for kind, name, backend, make in _contenders(device):
            with mock.patch.dict(os.environ, GRADNORM_BACKEND=backend):
                moved, seconds = _step(make, kind, mib << 20, device)
            gc.collect()
            torch.cuda.empty_cache()
            rate = moved / seconds
            figures = (
                f"{1e3 * seconds:.2f} | {rate / 1e9:.0f} | {copy / 1e9:.0f} | {rate / copy:.0%}"
            )
            yield f"| {kind} | {mib} | {name} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, nargs="+", default=[1024, 2048], help="of parameters")
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="a file for the table")
    options = parser.parse_args()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    with open(options.out, "w", buffering=1) as file:
        for line in _lines(device, options.mib):
            print(line, flush=True)
            print(line, file=file)


if __name__ == "__main__":
    main()
