"""FSDP1's `clip_grad_norm_` on gradnorm. `gradnorm.install()` puts it in place."""

from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import TrainingState
from torch.distributed.fsdp._runtime_utils import _lazy_init

from ..backends import available_backends
from ..dropin import eager
from ..dropin.paths import PLAIN
from ..tracing import is_traced
from .patching import Integration, attribute_swaps, originals

integration = Integration("fsdp")


def clip_grad_norm_(self: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
    _lazy_init(self, self)
    if not _is_served(self, float(max_norm), float(norm_type)):
        return originals[clip_grad_norm_](self, max_norm, norm_type)
    self._assert_state(TrainingState.IDLE)
    is_sharded: dict[Any, bool] = {}
    for handle in self._all_handles:
        held = handle.flat_param._params if handle._use_orig_params else [handle.flat_param]
        is_sharded |= dict.fromkeys(held, handle.uses_sharded_strategy)
    for parameter in self.parameters():
        is_sharded.setdefault(parameter, False)
    # Every rank holds all of an unsharded gradient, and the first one counts it.
    is_first = self.process_group.rank() == 0
    integration.count("clip_grad_norm_")
    norm = eager.clip_norm(
        list(is_sharded),
        max_norm=float(max_norm),
        norm_type=norm_type,
        group=self.process_group,
        counted=bytes(sharded or is_first for sharded in is_sharded.values()),
    )
    return norm.cpu() if self.cpu_offload.offload_params else norm


def _is_served(model: Any, max_norm: float, norm_type: float) -> bool:
    """The same on every rank. FSDP's own method refuses a call that is not on the root, and
    hands a model that is not sharded at all to torch.nn.utils."""
    return (
        model._is_root
        and any(handle.uses_sharded_strategy for handle in model._all_handles)
        and max_norm >= 0
        and norm_type > 0
        and not is_traced()
        and available_backends(model.compute_device) != ["torch"]
        and all(type(parameter) in PLAIN for parameter in model._ignored_params)
    )


def install() -> None:
    integration.install(lambda: attribute_swaps(FullyShardedDataParallel, clip_grad_norm_))
