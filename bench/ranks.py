"""The suites that need ranks: `torchrun --standalone --nproc-per-node 2 -m bench`."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import gradnorm
from gradnorm.stages.fingerprint import fingerprints

from .clipping import Settings
from .peers import OURS, TORCH
from .timing import Call, Row, plain, race
from .workloads import MODELS, Gradients


def _rows(settings: Settings, workload: str, case: str, calls: dict[str, Call]) -> Iterator[Row]:
    trials = {name: plain(call) for name, call in calls.items()}
    for peer, row in race(trials, settings.device, settings.seconds, together=True).items():
        yield {"workload": workload, "dtype": "fp32", "case": case, "peer": peer} | row


def _by_hand(parameters: list[Any], max_norm: float) -> None:
    with torch.no_grad():
        shards = [parameter.grad.to_local() for parameter in parameters]
        square = torch.stack(torch._foreach_norm(shards)).square().sum()
        dist.all_reduce(square)
        torch._foreach_mul_(shards, (max_norm / (square.sqrt() + 1e-6)).clamp(max=1))


def dtensor(settings: Settings) -> Iterator[Row]:
    mesh = init_device_mesh(settings.device.type, (dist.get_world_size(),))
    for count in (300,) if settings.quick else (300, 3000):
        parameters = []
        for _ in range(count):
            weight, gradient = (
                DTensor.from_local(torch.randn(16, device=settings.device), mesh, [Shard(0)])
                for _ in "ab"
            )
            parameters.append(nn.Parameter(weight))
            parameters[-1].grad = gradient
        clips: dict[str, Any] = {
            OURS: gradnorm.clip_grad_norm_,
            TORCH: nn.utils.clip_grad_norm_,
            "unwrapped by hand": _by_hand,
        }
        calls: dict[str, Call] = {
            name: partial(clip, parameters, 1e6) for name, clip in clips.items()
        }
        first = {}
        for name, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            call()
            first[name] = round(1e6 * (time.perf_counter() - start))
        for row in _rows(settings, f"{count:,} DTensors", "no clip", calls):
            yield row | {"first_call_us": first[row["peer"]]}


def checks(settings: Settings) -> Iterator[Row]:
    workload = "ResNet-50" if settings.quick else "GPT-2"
    torch.manual_seed(0)
    gradients = Gradients(MODELS[workload], torch.float32, settings.device)
    tensors = gradients.tensors

    def broadcast_each() -> None:
        for tensor in tensors:
            reference = tensor if dist.get_rank() == 0 else torch.empty_like(tensor)
            dist.broadcast(reference, 0)
            torch.testing.assert_close(tensor, reference, rtol=0, atol=0)

    def finite_everywhere() -> bool:
        bad = (~nn.utils.get_total_norm(tensors).isfinite()).float()
        dist.all_reduce(bad)
        return not bad.item()

    cases: dict[str, dict[str, Call]] = {
        "sync check": {
            OURS: partial(gradnorm.checks.assert_synced, tensors, dist.group.WORLD),
            TORCH: broadcast_each,
        },
        "finite check": {
            OURS: partial(
                gradnorm.checks.assert_finite, gradients.parameters, group=dist.group.WORLD
            ),
            TORCH: finite_everywhere,
        },
        "fingerprint": {
            OURS: partial(fingerprints, tensors, "auto"),
            "the norm": partial(gradnorm.get_total_norm, tensors),
        },
    }
    for case, calls in cases.items():
        yield from _rows(settings, workload, case, calls)
