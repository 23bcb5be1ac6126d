"""The self-test that `gradnorm` runs when it is given no command."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import _C, __version__, available_backends, clip_grad_norm_
from ..backends import BACKENDS, why_not
from .transformer import Transformer

TOLERANCE = 1e-6
_REPEATS = 15


def _timed(
    clip: Callable[..., Tensor], parameters: list[Tensor], max_norm: float
) -> tuple[float, float, Tensor]:
    """The median milliseconds, the norm and the clipped gradients. Restores the gradients."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    saved, times = [gradient.clone() for gradient in gradients], []
    wait = torch.get_device_module(gradients[0].device).synchronize
    for _ in range(_REPEATS):
        wait()
        start = time.perf_counter()
        norm = clip(parameters, max_norm)
        wait()
        times.append(time.perf_counter() - start)
        clipped = torch.cat([gradient.flatten() for gradient in gradients])
        torch._foreach_copy_(gradients, saved)
    return 1e3 * statistics.median(times), norm.item(), clipped


def check(device: torch.device) -> bool:
    name = (
        torch.cuda.get_device_name(device) if device.index is not None else _C.instruction_sets()[0]
    )
    print(f"\n{device} ({name})")
    for backend in BACKENDS:
        print(f"  {backend:8}{why_not(backend, device) or 'works'}")

    torch.manual_seed(0)
    model = Transformer().to(device)
    model(torch.randint(4096, (4, 65), device=device)).backward()
    parameters: list[Tensor] = list(model.parameters())
    exact = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]).double()
    total = exact.square().sum().sqrt().item()
    expected = exact * (total / 2 / (total + 1e-6))
    print(f"\n  {len(parameters)} gradients, {len(exact):,} elements, float64 norm {total:.9g}")
    print(f"  {'':24}{'norm error':>11}{'clip error':>12}{'no clip, ms':>13}{'clip, ms':>10}")

    contenders: dict[str | None, Callable[..., Tensor]] = {None: torch.nn.utils.clip_grad_norm_}
    for backend in available_backends(device):
        if (backend, device.type) != ("triton", "cpu"):  # its interpreter would take minutes
            contenders[backend] = partial(clip_grad_norm_, backend=backend)
    passed = True
    for key, clip in contenders.items():
        idle, _, _ = _timed(clip, parameters, max_norm=2 * total)
        busy, norm, clipped = _timed(clip, parameters, max_norm=total / 2)
        errors = abs(norm / total - 1), ((clipped - expected).norm() / expected.norm()).item()
        good = all(error <= TOLERANCE for error in errors)
        passed &= good or key is None
        label, outcome = f"gradnorm, {key}", "ok" if good else "WRONG"
        if key is None:
            label, outcome = "torch.nn.utils", ""
        print(f"  {label:24}{errors[0]:11.1e}{errors[1]:12.1e}{idle:13.3f}{busy:10.3f}  {outcome}")
    return passed


def run() -> int:
    print(f"gradnorm {__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    devices = [torch.device("cpu")]
    if torch.cuda.is_available():
        devices.append(torch.device("cuda", torch.cuda.current_device()))
    else:
        print(f"No GPU kernels will run: {why_not('cuda', torch.device('cuda'))}")
    return int(not all([check(device) for device in devices]))
