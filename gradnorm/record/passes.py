"""`micro_batches=True`: the passes of all ranks in one table, whose size never changes.

Each entry is an int64 key, with a float32's bits above the rank and the micro-batch. So a maximum
of keys keeps the larger norm together with where it came from, and NaN wins over any number.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed.collectives import all_reduce, collective_device
from ..distributed.flat_shards import FlatPart
from ..master.grads import has_flat_shards
from ..model.parameters import Parameters
from ..stepping.plan import Plan
from ..tensors import is_capturing, on_device
from .pass_hooks import MOST_PASSES, PassHooks, PassMeter, fsdp2_modules

COLUMNS = 64  # beyond so many passes on all ranks, several share a column, which holds the largest
NO_PASS = -(2**63)


class Passes(NamedTuple):
    """One step's passes."""

    table: Tensor  # int64 [2 * COLUMNS]: the keys of all ranks' norms, and then of their losses
    own: Tensor  # float64 [MOST_PASSES + 1]: this rank's norms, and -1 after the last


def unpack(tables: Tensor) -> dict[str, Tensor]:
    """Return the fields of a History, from a row of keys for each step."""
    keys = tables.view(len(tables), 2, COLUMNS)
    keys = keys[:, :, (keys[:, 0] != NO_PASS).any(0)]
    is_pass, places = keys != NO_PASS, (keys[:, 0] & 0xFFFFFFFF).int()
    values = (keys >> 32).int().view(torch.float32).where(is_pass, math.nan)
    return {
        "pass_ranks": (places // MOST_PASSES).where(is_pass[:, 0], -1),
        "pass_indices": (places % MOST_PASSES).where(is_pass[:, 0], -1),
        "pass_norms": values[:, 0].contiguous(),
        "pass_losses": values[:, 1].contiguous(),
    }


def _refuse_unseen(parameters: Parameters, module: nn.Module | None) -> None:
    named, settings = parameters.local.named, parameters.settings
    sharded = [name for name, each in named.items() if hasattr(each, "placements")]
    if settings.grad_of:
        cause = "gradients that come from `grad_of`, as under DeepSpeed or Megatron"
    elif FlatPart in map(type, named.values()) or (module and has_flat_shards(module)):
        cause = "the parameters of FSDP1; use fully_shard"
    elif parameters.local.holders.group is not None or settings.counted:
        cause = "a pass that is split among the ranks of `group`, or by `counted`"
    elif sharded and not fsdp2_modules(module):
        cause = (
            f"the DTensor {sharded[0]!r}. Tensor parallelism is not supported, and under FSDP2 the "
            "Clipper must be given the module"
        )
    elif lazy := [name for name, each in named.items() if nn.parameter.is_lazy(each)]:
        cause = f"the lazy parameter {lazy[0]!r}; run one forward pass first"
    else:
        return
    raise ValueError(f"micro_batches cannot see {cause}")


class PassRecorder:
    """Follows a model with hooks, and joins what they have measured once in each step."""

    def __init__(self, parameters: Parameters, module: nn.Module | None) -> None:
        self._module = module
        self.may_have_missed = False  # whether backward may have run before the hooks were there
        self._has_joined = False  # in this step
        self._attach(parameters)

    def _attach(self, parameters: Parameters) -> None:
        _refuse_unseen(parameters, self._module)
        settings, weights = parameters.settings, list(parameters.weights_in_model().values())
        self.meter = PassMeter(weights, settings.norm_type, settings.backend, parameters.device)
        self._hooks = PassHooks(self.meter, weights, self._module)
        self._groups = parameters.pipeline.groups()
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._ranks = math.prod(group.size() for group in self._groups)
        self._parameters = parameters

    def check(self, parameters: Parameters, plan: Plan) -> None:
        """Refuse a step whose passes the hooks have not seen whole."""
        were_swapped = self._hooks.restore_swapped()
        if were_swapped or parameters is not self._parameters:  # this step's passes went unseen
            self._attach(parameters)
            self.may_have_missed = True
        if is_capturing() and any(collective_device(g).type == "cpu" for g in self._groups):
            raise ValueError("a CUDA graph cannot capture ranks that meet on the host; use NCCL")
        if self.may_have_missed:
            return
        meter, names, gradients = self.meter, parameters.names.own, plan.gradients
        unseen = self._hooks.unhooked if meter.has_seen_pass else range(len(names))
        if meter.repeated is not None:
            raise ValueError(
                f"micro_batches cannot see the gradient of {names[meter.repeated]!r}, which "
                "reentrant checkpointing delivers in parts; checkpoint with use_reentrant=False"
            )
        if missed := [slot for slot in unseen if gradients[slot] is not None]:
            raise ValueError(
                f"micro_batches saw no backward pass give {names[missed[0]]!r} its gradient. "
                "Construct the Clipper before forward. Gradients that are set by hand, and those "
                "of tensor parallelism or compiled autograd, cannot be seen"
            )

    def join(self, plan: Plan) -> Passes:
        """Return this step's passes, with one all-reduce on each group. It changes nothing."""
        figures, count = self.meter.figures, self.meter.count
        indices = torch.arange(MOST_PASSES + 1, device=count.device)
        is_pass, scale = (
            indices < count,
            plan.scaling.whole_scale if plan.scaling else plan.loss_scale,
        )
        norms = figures[0] if scale is None else figures[0] / on_device(scale, count.device)
        values = torch.stack([norms.abs(), figures[1]])[:, :-1].float()
        values = values.masked_fill(values.isnan(), math.nan)  # a negative NaN would be the least
        keys = values.view(torch.int32).long() * 2**32 + (indices[:-1] + self._rank * MOST_PASSES)
        columns = (indices[:-1] * self._ranks + self._position()) % COLUMNS
        table = keys.new_full((2, COLUMNS), NO_PASS).scatter_reduce_(
            1, columns.expand(2, -1), keys.where(is_pass[:-1], NO_PASS), "amax"
        )
        own = norms.where(is_pass, -1)
        return Passes(self._reduced(table.view(-1)), own)

    def _position(self) -> int:
        """Return this rank's number among those that share the table."""
        position = 0
        for group in self._groups:
            position = position * group.size() + group.rank()
        return position

    def _reduced(self, table: Tensor) -> Tensor:
        self._has_joined = True
        return all_reduce(table, self._groups, maximum=True, near=self._parameters.device)

    def clear(self) -> None:
        """Begin the next step."""
        self._has_joined = self.may_have_missed = False
        self.meter.clear()

    def join_as_failed(self) -> None:
        """Take part in the all-reduce that the other ranks have gone on to."""
        if not (self._has_joined or is_capturing()):
            self._reduced(self.meter.count.new_full((2 * COLUMNS,), NO_PASS))
