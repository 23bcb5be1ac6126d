"""The parameters that a Clipper knows, as all its ranks have agreed on them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import is_
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import backend_name, kernels_for
from ..distributed.failures import sharing_failure
from ..distributed.flat_shards import original_parameters, sharding_of
from ..distributed.names import Description, Names, agree
from ..distributed.shards import topology_of
from ..distributed.topology import Group, process_group
from ..master.grads import data_parallel_group, model_weights
from ..pipeline import Pipeline, gradients_of
from ..policies import Policy
from ..policies.base import Fixed
from ..policies.grouped import Grouped
from ..policies.tree import bind_groups, describe, with_clipping_part
from ..tensors import FP64_DTYPES, dtensor_type, first_device
from ..warn import warn_user
from .settings import Settings
from .sources import Source


class LocalParameters(NamedTuple):
    """What this rank reads from its model, before any collective."""

    named: dict[str, Tensor]
    own: Description
    group: Group  # the one that the user gave, or else the one that FSDP1 shards among
    parameter_groups: dict[str, Policy]
    answers: dict[str, bool]  # what the user's `counted` said of each name
    replica_groups: list["dist.ProcessGroup"]  # the data-parallel groups of DDP and FSDP1
    unplaced: list[Tensor]  # what FSDP1 has flattened, in a wrapper that has not been seen yet


def _ranks(group: "dist.ProcessGroup") -> set[int]:
    return set(dist.get_process_group_ranks(group))


def _group_for(shard_groups: list["dist.ProcessGroup"], given: Group) -> Group:
    given = process_group(given)
    if given is None and len(shard_groups) < 2:
        return next(iter(shard_groups), None)
    if given is None or any(not _ranks(group) <= _ranks(given) for group in shard_groups):
        raise ValueError(
            "FSDP1 shards this model among the ranks "
            f"{' and '.join(str(sorted(_ranks(group))) for group in shard_groups)}; pass a "
            "`group` that spans them"
        )
    return given


def read_local(
    source: Source, settings: Settings, earlier: LocalParameters | None
) -> LocalParameters:
    """Read this rank's parameters, and how they are laid out. It takes no collective."""
    named, known = source.read(), earlier.named if earlier else {}
    DTensor = dtensor_type() or ()
    for name, parameter in named.items():
        # Until it reshards, FSDP2 shows whole copies in place of the parameters that it steps.
        if isinstance(known.get(name), DTensor) and not isinstance(parameter, DTensor):
            named[name] = known[name]
    if settings.backend is not None and settings.grad_of is None:
        for device in {parameter.device for parameter in named.values()}:
            kernels_for(backend_name(settings.backend), device)

    answers = {name: earlier.answers[name] for name in named.keys() & known} if earlier else {}
    for name in named:
        if name not in answers:
            answers[name] = settings.counted is None or bool(settings.counted(name, named[name]))
    sharding = sharding_of(source.wrappers(), list(named.values()))
    counted = {name: answers[name] for name in named}
    maybe_own = []
    if sharding.groups and (settings.group is None or settings.counted is None):
        # What FSDP1 leaves whole counts on its first rank, unless each step must find that out.
        maybe_own = [n for n, p in named.items() if counted[n] and sharding.may_be_own(p)]
        first = all(group.rank() == 0 for group in sharding.groups)
        counted = {n: counted[n] and (first or id(p) in sharding.sharded) for n, p in named.items()}
        counted |= dict.fromkeys(maybe_own, True)
    parameter_groups, parameter_group_of = source.parameter_groups()
    other_names = source.other_names(named)
    if settings.grad_of is None and (
        sharding.groups or sharding.replica_groups or sharding.unplaced
    ):
        parts = {name: original_parameters(name, p, known) for name, p in named.items()}
        named = {part: p for each in parts.values() for part, p in each.items()}
        counted = {part: counted[name] for name in parts for part in parts[name]}
        maybe_own = [part for name in maybe_own for part in parts[name]]
        parameter_group_of = {
            part: label
            for name, label in parameter_group_of.items()
            for part in parts.get(name, ())
        }
    own = Description(
        counted,
        parameter_group_of=parameter_group_of,
        other_names=other_names,
        maybe_own=tuple(maybe_own),
        has_fp64=any(parameter.dtype in FP64_DTYPES for parameter in named.values()),
        settings=f"{settings.shared_by_ranks()}, parameter groups {describe(parameter_groups)}",
    )
    ddp = next(filter(None, map(data_parallel_group, source.wrappers())), None)
    return LocalParameters(
        named,
        own,
        group=_group_for(sharding.groups, settings.group),
        parameter_groups=parameter_groups,
        answers=answers,
        replica_groups=sharding.replica_groups + ([] if ddp is None else [ddp]),
        unplaced=sharding.unplaced,
    )


def _agree_as_failed(source: Source | None, error: Exception, **groups: Group) -> None:
    """Tell the ranks that are constructing their Clippers that this one has failed."""
    parameters: list[Tensor] = []
    with suppress(TypeError, ValueError):  # reading them may be what has failed
        parameters += source.read().values() if source else ()
    wrappers = source.wrappers() if source else []
    group = _group_for(sharding_of(wrappers, parameters).groups, groups["group"])
    own = Description({}, {}, error=f"{type(error).__name__}: {error}")
    agree(
        topology_of(parameters, group, groups["replicas"], with_copies=True),
        own,
        first_device(parameters),
    )


@dataclass(eq=False)
class Parameters:
    """One reading of the model, with the names of all ranks and the pipeline that reads it."""

    local: LocalParameters
    agreed: Description
    settings: Settings
    names: Names = field(init=False)
    grouped: Grouped | None = field(init=False)
    pipeline: Pipeline = field(init=False)
    device: torch.device = field(init=False)
    has_many_factors: bool = field(init=False)  # whether gradients may get different factors
    may_be_short: bool = field(init=False)  # whether the settings allow the short path

    def __post_init__(self) -> None:
        named, own, settings = self.local.named, self.local.own, self.settings
        self.names, self.device = Names(own, self.agreed), first_device(named.values())
        self.grouped = bind_groups(
            settings.max_norm,
            self.local.parameter_groups,
            names=self.names.all,
            other_names=self.agreed.other_names,
            parameter_group_of=self.agreed.parameter_group_of,
        )
        self.has_many_factors = self.grouped is not None or settings.max_norm.per_parameter
        counted = own.counted | dict.fromkeys(own.maybe_own, False)
        slot_of = {name: slot for slot, name in enumerate(named) if name in own.maybe_own}
        self.pipeline = Pipeline(
            items=tuple(named.values()),
            of_parameters=True,
            p=settings.norm_type,
            backend=settings.backend,
            group=self.local.group,
            replicas=settings.replicas,
            counted=None if all(counted.values()) else bytes(counted.values()),
            maybe_own=[slot_of.get(name) for name in self.agreed.maybe_own],
            names=self.names,
            labels=self.names.own,
            per_parameter=any(
                [
                    self.has_many_factors,
                    settings.per_parameter,
                    settings.history,
                    settings.statistics,
                ]
            ),
        )
        extras = self.local.group, settings.replicas, settings.grad_of, self.pipeline.counted
        self.may_be_short = not settings.statistics and all(each is None for each in extras)

    def policy(self) -> Policy:
        """Return the user's policy, with the groups bound in."""
        policy = self.settings.max_norm
        return policy if self.grouped is None else with_clipping_part(policy, self.grouped)

    def gradients(self) -> Sequence[Any]:
        return gradients_of(self.local.named, self.settings.grad_of)

    def weights_in_model(self) -> dict[str, Tensor]:
        """Return the tensors that backward reaches: a master's weight, or the parameter itself."""
        pairs = zip(self.local.named.items(), model_weights(self.pipeline.items))
        return {name: own if half is None else half for (name, own), half in pairs}

    def are_sharded(self) -> bool:
        """Whether ranks hold different parts of the gradients."""
        groups = topology_of(self.pipeline.items, self.local.group).groups
        return any(group.size() > 1 for group in groups) and (
            self.local.group is not None
            or any(
                each.is_shard()
                for p in self.pipeline.items
                for each in getattr(p, "placements", ())
            )
        )


def _groups_of(local: LocalParameters, settings: Settings) -> tuple["dist.ProcessGroup", ...]:
    return topology_of(
        list(local.named.values()), local.group, settings.replicas, with_copies=True
    ).groups


def _agreed_parameters(local: LocalParameters, settings: Settings) -> Parameters:
    """Agree on the names and the settings. All ranks call it together."""
    parameters = list(local.named.values())
    topology = topology_of(parameters, local.group, settings.replicas, with_copies=True)
    agreed = agree(topology, local.own, first_device(parameters))
    if agreed.error:
        raise RuntimeError(f"cannot construct the Clipper: {agreed.error}")
    if not agreed.counted:
        raise ValueError("model has no parameters; if it is an iterator, it was already used")
    # With `counted`, the user may have left the other replicas out.
    for replicas in local.replica_groups if local.group and settings.counted is None else ():
        if len(shared := _ranks(replicas) & _ranks(local.group)) > 1:  # type: ignore[arg-type]
            warn_user(
                f"`group` holds data-parallel replicas (ranks {sorted(shared)}), so each gradient "
                f"is counted {len(shared)} times in the norm. Leave `group` out, or pass those "
                "ranks as `replicas`"
            )
            break
    return Parameters(local, agreed, settings)


def first_reading(model: Any, given: dict[str, Any]) -> tuple[Source, Parameters]:
    """Check a Clipper's arguments, read the model, and agree on its names with the ranks."""
    source, groups = None, {key: given.get(key) for key in ("group", "replicas")}
    with sharing_failure(lambda error: _agree_as_failed(source, error, **groups)):
        source = Source(model)
        settings = Settings(**given)
        local = read_local(source, settings, earlier=None)
    return source, _agreed_parameters(local, settings)


def read_again(source: Source, known: Parameters) -> Parameters:
    """Read the model again, and return `known` itself if nothing has changed.

    If the names have changed, the ranks must agree on them again. Those that have seen no change
    are on their way into the step's all-reduce, so that is where all first meet.
    """
    old, settings = known.local, known.settings
    new = read_local(source, settings, earlier=old)

    def layout(local: LocalParameters) -> Any:
        own = local.own._replace(settings="", other_names=())
        return (
            own,
            list(own.counted),
            list(local.parameter_groups),
            bool(local.unplaced),
            _groups_of(local, settings),
        )

    if layout(new) != layout(old):
        known.pipeline.require_names_changed_everywhere()
        return _agreed_parameters(new, settings)
    has_same_policies = all(
        policy is old.parameter_groups[label]
        or type(policy) is type(old.parameter_groups[label]) is Fixed
        for label, policy in new.parameter_groups.items()
    )
    if has_same_policies and all(map(is_, new.named.values(), old.named.values())):
        return known
    # Another policy has another state, which a new description of the names makes the run take up.
    return Parameters(new, known.agreed if has_same_policies else known.agreed._replace(), settings)
