"""A Clipper's arguments, checked."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import arguments
from ..backends import backend_name
from ..backends.structs import ON_NONFINITE
from ..distributed.topology import Group
from ..pipeline import GradOf
from ..policies.base import Policy, as_policy
from ..policies.tree import describe


@dataclass(kw_only=True)
class Settings:
    """The Clipper's docstring explains each of these."""

    max_norm: Policy = 1.0  # type: ignore[assignment]
    norm_type: float = 2.0
    on_nonfinite: str = "skip"
    group: Group = None
    counted: Callable[[str, Any], bool] | None = None
    grad_of: GradOf | None = None
    per_parameter: bool = False
    backend: str | None = None
    replicas: Any = None
    max_consecutive_skips: int | None = 100
    restart_after: int | None = 50
    history: int = 256
    history_dir: Path | None = None
    statistics: bool = False
    micro_batches: bool = False

    def __post_init__(self) -> None:
        self.max_norm = as_policy(self.max_norm)
        self.norm_type = arguments.positive(self.norm_type, "norm_type")
        self.on_nonfinite = arguments.choice(self.on_nonfinite, "on_nonfinite", ON_NONFINITE)
        self.counted = arguments.callback(self.counted, "counted")
        self.grad_of = arguments.callback(self.grad_of, "grad_of")
        self.per_parameter = arguments.flag(self.per_parameter, "per_parameter")
        if isinstance(self.replicas, str) and not arguments.flag(self.replicas, "replicas"):
            self.replicas = False
        if self.backend is not None:
            backend_name(self.backend)
        if self.max_consecutive_skips is not None:
            limit = self.max_consecutive_skips
            self.max_consecutive_skips = arguments.integer(limit, "max_consecutive_skips", 0)
        if self.restart_after is not None:
            self.restart_after = arguments.integer(self.restart_after, "restart_after", 1)
        self.history = arguments.integer(self.history or 0, "history", 0)
        self.statistics = arguments.flag(self.statistics, "statistics")
        self.micro_batches = arguments.flag(self.micro_batches, "micro_batches")
        if self.micro_batches and not self.history:
            raise ValueError("micro_batches needs a history; set history to a number of steps")
        if self.history_dir is not None:
            if not isinstance(self.history_dir, str | os.PathLike):
                raise TypeError(f"history_dir must be a folder's path, not {self.history_dir!r}")
            if not self.history:
                raise ValueError("history_dir needs a history; set history to a number of steps")
            self.history_dir = Path(self.history_dir).expanduser().absolute()

    def shared_by_ranks(self) -> str:
        """Put in words the settings that would make ranks decide unalike, or wait in vain."""
        return (
            f"max_norm={describe(self.max_norm)}, norm_type={self.norm_type}, "
            f"on_nonfinite={self.on_nonfinite}, per_parameter={self.per_parameter}, "
            f"max_consecutive_skips={self.max_consecutive_skips}, "
            f"restart_after={self.restart_after}, history={self.history}, "
            f"statistics={self.statistics}, micro_batches={self.micro_batches}"
        )
