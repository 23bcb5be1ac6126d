"""A Clipper inside a trainer that steps the optimizer, and its scaler, by itself."""

import warnings
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..clipper import Clipper
from ..clipper.report import Report, describe_faults
from ..master.grads import has_flat_shards
from ..tensors import stepped_parameters


def clipper_for(model: nn.Module, optimizer: Optimizer, settings: dict[str, Any]) -> Clipper:
    if has_flat_shards(model) and settings.get("group") is None:
        raise ValueError(
            "FSDP1's shards look like whole gradients; pass its process group as `group`"
        )
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    stepped = {id(parameter): parameter for parameter in stepped_parameters([optimizer])}
    named = [(name, stepped.pop(key)) for key, name in names.items() if key in stepped]
    return Clipper([*named, *stepped.values()], **settings)


def check_settings(settings: dict[str, Any]) -> None:
    """Wrong settings should fail on the user's line, and not once training has begun."""
    local = {
        key: value
        for key, value in settings.items()
        if key not in ("group", "replicas", "counted", "backend")
    }
    Clipper([nn.Parameter()], **local)


def clip_or_drop(
    clipper: Clipper, optimizer: Optimizer, *, scaler: GradScaler | None, step: int
) -> Report:
    """`Clipper.before_step`, with a warning that says why a step was skipped."""
    report = clipper.before_step(optimizer, scaler)
    if report.skipped:
        cause = (
            describe_faults(report)
            if report.found_nonfinite
            else f"the norm {report.total_norm.item():.4g} is a spike"
        )
        warnings.warn(f"gradnorm skipped step {step}: {cause}", stacklevel=2)
    return report


def metrics_of(clipper: Clipper, report: Report, prefix: str = "grad/") -> dict[str, float]:
    return report.metrics(prefix) | {f"{prefix}skipped_steps": clipper.skipped_steps}
