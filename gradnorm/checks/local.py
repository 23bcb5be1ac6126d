"""The checks that one rank can make alone. None waits for the device unless it has failed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed.shards import has_dtensor
from ..distributed.zero_shards import zero_gradients
from ..pipeline import GradOf, gradients_of
from ..stages.gather import gather
from ..stages.measure import measure
from ..tensors import CPU, presence, unwrapped

Named = dict[str, Any]
NO_GRADIENTS = (
    "has no gradients, so there was nothing to check. Check after backward() and before "
    "zero_grad(), and pass grad_of where a framework keeps the gradients elsewhere"
)
NO_TENSORS = (
    "holds no values, so there was nothing to check. It is empty, a generator that was already "
    "used, or partitioned by ZeRO-3"
)


class Probe(NamedTuple):
    """The result of a check, which may still be on the device."""

    failed: Tensor | bool
    explain: Callable[[], list[tuple[str, str]]]  # each name at fault, and what is wrong with it


def known(faults: list[tuple[str, str]]) -> Probe:
    """The result of a check that ran on the host."""
    return Probe(bool(faults), lambda: faults)


def any_values(tensors: Iterable[Any]) -> bool:
    """Whether a check of these tensors would look at anything."""
    return any(t is not None and t.numel() and not t.is_meta for t in tensors)


def device_of(tensors: Iterable[Any]) -> torch.device:
    """Return the accelerator that holds any of the tensors, which need not be the current one."""
    held = (t.device for t in tensors if isinstance(t, Tensor) and not (t.is_cpu or t.is_meta))
    return next(held, CPU)


class Gradients(NamedTuple):
    """Gradients and their names. A missing one is None."""

    names: list[str]
    tensors: Sequence[Any]  # iterating over these would make a Python object for each

    def any_values(self) -> bool:
        return any_values(map(self.tensors.__getitem__, range(len(self.names))))


def _gradients_of(named: Named, grad_of: GradOf | None) -> Sequence[Any]:
    """Return the gradients, or under ZeRO this rank's parts of them."""
    found = gradients_of(named, grad_of)
    if grad_of or not (parts := zero_gradients(named.values())):
        return found
    return [parts.get(id(owner), gradient) for owner, gradient in zip(named.values(), found)]


def gradients(named: Named, grad_of: GradOf | None) -> Gradients:
    """Return the gradients to check. A tensor that is no parameter is the gradient itself."""
    found: Any = _gradients_of(named, grad_of)
    for slot, owner in enumerate(() if grad_of else named.values()):
        if not (owner.requires_grad or isinstance(owner, nn.Parameter)) and found[slot] is None:
            found[slot] = owner
    return Gradients(list(named), found)


def _by_peak(found: Gradients, is_bad: Callable[[Any], Any], text: Callable[[float], str]) -> Probe:
    names, tensors = found
    gathered = gather(unwrapped(tensors) if has_dtensor(tensors) else tensors, None, names=names)
    # The norms are joined on a GPU if there is one, since the CPU would have to wait for it.
    on_gpus = [part.device for part in gathered.parts if part.device != CPU]
    gathered.device = next(
        iter(on_gpus), device_of(gathered.tensors[at] for at in gathered.fallback)
    )
    peak, _, peaks, _ = measure(gathered, math.inf, per_tensor=True)
    assert peaks is not None
    return Probe(
        is_bad(peak),
        lambda: [
            (names[at], text(peaks[at].item())) for at in is_bad(peaks).nonzero()[:, 0].tolist()
        ],
    )


def finite(gradients: Gradients) -> Probe:
    return _by_peak(
        gradients,
        lambda peak: ~(peak < math.inf),
        lambda peak: f"has {'NaN' if math.isnan(peak) else 'inf'} in its gradient",
    )


def zeroed(named: Named, grad_of: GradOf | None) -> Iterator[Probe]:
    for source, what in {grad_of: "accumulator", None: "gradient"}.items():
        yield _by_peak(
            gradients(named, source),
            lambda peak: peak != 0,
            f"has a stale {what}, with values up to {{:.3g}}".format,
        )


def have_grads(named: Named, grad_of: GradOf | None) -> Probe:
    # FSDP1 leaves a parameter empty, and without a gradient, on ranks that hold none of it.
    trainable = {
        name: p
        for name, p in named.items()
        if p.requires_grad and (p.numel() or not hasattr(p, "_fsdp_flattened"))
    }
    found = _gradients_of(trainable, grad_of)
    present = presence(found)
    return known([(name, "has no gradient") for name, has in zip(trainable, present) if not has])


def learning_rates(optimizer: Optimizer, scheduler: Any) -> Iterator[Probe]:
    rates, groups = scheduler.get_last_lr(), optimizer.param_groups
    if len(rates) != len(groups):
        text = f"has {len(groups)} parameter groups, but the scheduler knows {len(rates)}"
        yield known([("optimizer", text)])
    for at, (group, rate) in enumerate(zip(groups, rates)):
        yield _rate(f"parameter group {at}", group["lr"], rate)


def _rate(name: str, actual: Tensor | float, wanted: Tensor | float) -> Probe:
    differs = actual != wanted
    return Probe(
        torch.any(differs) if isinstance(differs, Tensor) else bool(differs),
        lambda: [
            (name, f"has the learning rate {float(actual)}, and the scheduler {float(wanted)}")
        ],
    )
