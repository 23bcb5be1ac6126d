"""What the adapters of all trainers share: a Clipper for an optimizer, its warnings and its log."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from .. import arguments
from ..clipper.clipper import Clipper, adapt, number_latest_step
from ..clipper.report import Report, describe_skip, summary_of
from ..model.settings import Settings
from ..model.sources import Stepped
from ..policies import Policy


def is_deepspeed_engine(model: object) -> bool:
    """Whether `model` clips and steps by itself, as DeepSpeed's engines do."""
    return hasattr(model, "_take_model_step")


def pack_state(clipper: Clipper) -> str:
    """Return a Clipper's state as text, which any trainer's checkpoint can hold."""
    torch.save(clipper.state_dict(), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def load_packed_state(clipper: Clipper, text: str) -> None:
    state = torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)
    clipper.load_state_dict(state, strict=False)


def trainers_threshold(max_norm: Any) -> Any:
    """Return a threshold as a Clipper takes it. In a trainer, 0 means no clipping."""
    is_plain = not (max_norm is None or callable(max_norm) or isinstance(max_norm, Policy | Tensor))
    return "inf" if is_plain and arguments.threshold(max_norm, "max_norm") == 0 else max_norm


def check_settings(settings: dict[str, Any]) -> None:
    """Wrong settings should fail on the user's line, and not once training has begun."""
    Settings(**settings)


class Held(nn.Module):
    """A model as a Clipper should see it: with its buffers, and only the parameters given here."""

    def __init__(self, parts: Sequence[nn.Module], parameters: Sequence[Any]) -> None:
        """`parameters` may come with their names."""
        super().__init__()
        self._parts, self._held = tuple(parts), tuple(parameters)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[Any]:
        return iter(self._held)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        for part in self._parts:
            yield from part.named_modules(*args, **kwargs)


class Interval:
    """The steps since the last log, so that a spike between two logs leaves a trace."""

    def __init__(self) -> None:
        self._steps = self._clipped = self._skipped = 0
        self._largest, self._largest_at = -math.inf, -1

    def add(self, metrics: dict[str, float], step: int) -> None:
        self._steps += 1
        self._skipped += bool(metrics["skipped"])
        self._clipped += metrics["coefficient"] < 1 and not metrics["skipped"]
        if self._largest < metrics["norm"] < math.inf:  # NaN and inf show as skips
            self._largest, self._largest_at = metrics["norm"], step

    def metrics(self) -> dict[str, float]:
        largest = {"largest_norm": self._largest, "largest_norm_step": self._largest_at}
        return (largest if self._largest_at >= 0 else {}) | {
            "clipped_share": self._clipped / self._steps,
            "skipped_share": self._skipped / self._steps,
        }


class Adapter:
    """A Clipper inside a trainer that steps the optimizer, and its scaler, by itself."""

    def __init__(self, clipper: Clipper, stepped: Stepped | None = None) -> None:
        self.clipper, self._stepped = clipper, stepped
        self.report: Report | None = None  # of the latest step
        self._interval: Interval | None = None
        adapt(clipper)

    @staticmethod
    def of(
        model: nn.Module, optimizer: Optimizer, *, wrapper: nn.Module, settings: dict[str, Any]
    ) -> "Adapter":
        """`model` gives the names, and `wrapper`, the module that the trainer runs, the layout."""
        stepped = Stepped(model, optimizer, wrapper=wrapper)
        return Adapter(Clipper(stepped, **settings), stepped)

    def before_step(self, optimizer: Any, *, scaler: GradScaler | None, step: int) -> Report:
        """Clip for one optimizer, or for a list of them that share one norm."""
        if self._stepped:
            self._stepped.optimizer = optimizer  # the trainer may have replaced it
        return self.note(self.clipper.before_step(optimizer, scaler), step)

    def note(self, report: Report, step: int) -> Report:
        """Count a step for the next log, and warn if it was skipped."""
        self.report, self._interval = report, self._interval or Interval()
        self._interval.add(metrics := summary_of(report), step)
        cause = describe_skip(report) if metrics["skipped"] else None
        if cause := number_latest_step(self.clipper, step, cause):
            warnings.warn(f"gradnorm skipped step {step}: {cause}", stacklevel=3)
        return report

    def take_metrics(self, prefix: str = "grad/") -> dict[str, float]:
        """The latest step's metrics, and those of the interval, which then starts again."""
        interval, self._interval = self._interval, None
        if self.report is None:
            return {}
        counts = {"skipped_steps": self.clipper.skipped_steps} | (
            interval.metrics() if interval else {}
        )
        return self.report.metrics(prefix) | {prefix + key: value for key, value in counts.items()}
