"""The parameters that a Clipper knows, as all its ranks have agreed on them."""

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import backend_name, kernels_for
from ..distributed.flat_shards import original_parameters, sharding_of
from ..distributed.names import Description, Names, agree
from ..distributed.shards import topology_of
from ..distributed.topology import Group, process_group
from ..master.grads import data_parallel_group
from ..pipeline import Pipeline
from ..policies import Policy
from ..policies.groups import Grouped
from ..policies.tree import bind_groups, describe
from ..tensors import FP64_DTYPES, dtensor_type, first_device
from .settings import Settings
from .sources import Source


class Found(NamedTuple):
    """What this rank reads from its model, before any collective."""

    named: dict[str, Tensor]
    own: Description
    group: Group  # the user's, or FSDP1's
    parameter_groups: dict[str, Policy]
    answers: dict[str, bool]  # of the user's `counted`
    replica_groups: list["dist.ProcessGroup"]  # of DDP and FSDP1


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


def find(source: Source, settings: Settings, earlier: Found | None) -> Found:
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
    sharding = sharding_of(source.wrapper, list(named.values()))
    counted = {name: answers[name] for name in named}
    if sharding.groups and (settings.group is None or settings.counted is None):
        # What FSDP1 leaves whole is on each of its ranks, and counts on the first.
        first = all(group.rank() == 0 for group in sharding.groups)
        counted = {n: counted[n] and (first or id(p) in sharding.sharded) for n, p in named.items()}
    parameter_groups, parameter_group_of = source.parameter_groups(named)
    other_names = source.other_names(named)
    if settings.grad_of is None and (sharding.groups or sharding.replica_groups):
        parts = {name: original_parameters(name, p, known) for name, p in named.items()}
        named = {part: p for each in parts.values() for part, p in each.items()}
        counted = {part: counted[name] for name in parts for part in parts[name]}
        parameter_group_of = {
            part: label for name, label in parameter_group_of.items() for part in parts[name]
        }
    own = Description(
        counted,
        parameter_group_of=parameter_group_of,
        other_names=other_names,
        has_fp64=any(parameter.dtype in FP64_DTYPES for parameter in named.values()),
        settings=f"{settings.shared_by_ranks()}, parameter groups {describe(parameter_groups)}",
    )
    ddp = data_parallel_group(source.wrapper)
    return Found(
        named,
        own,
        group=_group_for(sharding.groups, settings.group),
        parameter_groups=parameter_groups,
        answers=answers,
        replica_groups=sharding.replica_groups + ([] if ddp is None else [ddp]),
    )


def agree_as_failed(model: Any, named: dict[str, Any], error: Exception, **groups: Group) -> None:
    """For `sharing_failure`: meets the ranks that are constructing their Clippers."""
    parameters = list(named.values())
    group = _group_for(sharding_of(model, parameters).groups, groups["group"])
    own = Description({}, {}, error=f"{type(error).__name__}: {error}")
    agree(
        topology_of(parameters, group, groups["replicas"], with_copies=True),
        own,
        first_device(parameters),
    )


@dataclass(eq=False)
class Parameters:
    found: Found
    agreed: Description
    settings: Settings
    names: Names = field(init=False)
    grouped: Grouped | None = field(init=False)
    pipeline: Pipeline = field(init=False)
    device: torch.device = field(init=False)

    def __post_init__(self) -> None:
        named, own, settings = self.found.named, self.found.own, self.settings
        self.names, self.device = Names(own, self.agreed), first_device(named.values())
        self.bind_groups()
        needs_each = self.grouped is not None or settings.max_norm.per_parameter
        self.pipeline = Pipeline(
            items=tuple(named.values()),
            of_parameters=True,
            p=settings.norm_type,
            backend=settings.backend,
            group=self.found.group,
            replicas=settings.replicas,
            counted=None if all(own.counted.values()) else bytes(own.counted.values()),
            names=self.names,
            labels=self.names.own,
            per_parameter=any(
                [needs_each, settings.per_parameter, settings.history, settings.statistics]
            ),
        )

    def bind_groups(self) -> None:
        self.grouped = bind_groups(
            self.settings.max_norm,
            self.found.parameter_groups,
            names=self.names.all,
            other_names=self.agreed.other_names,
            parameter_group_of=self.agreed.parameter_group_of,
        )


def _groups_of(found: Found, settings: Settings) -> tuple["dist.ProcessGroup", ...]:
    return topology_of(
        list(found.named.values()), found.group, settings.replicas, with_copies=True
    ).groups


def agreed_parameters(found: Found, settings: Settings) -> Parameters:
    """All ranks call it together."""
    parameters = list(found.named.values())
    topology = topology_of(parameters, found.group, settings.replicas, with_copies=True)
    agreed = agree(topology, found.own, first_device(parameters))
    if agreed.error:
        raise RuntimeError(f"cannot construct the Clipper: {agreed.error}")
    if not agreed.counted:
        raise ValueError("model has no parameters; if it is a generator, it was already used")
    # With `counted`, the user may have left the other replicas out.
    for replicas in found.replica_groups if found.group and settings.counted is None else ():
        if len(shared := _ranks(replicas) & _ranks(found.group)) > 1:  # type: ignore[arg-type]
            warnings.warn(
                f"`group` holds data-parallel replicas (ranks {sorted(shared)}), so each gradient "
                f"is counted {len(shared)} times in the norm. Leave `group` out, or pass those "
                "ranks as `replicas`",
                stacklevel=4,
            )
            break
    return Parameters(found, agreed, settings)


def read_again(source: Source, known: Parameters) -> Parameters:
    """`known` itself if nothing has changed.

    If the names have changed, the ranks must agree on them again. Those that have seen no change
    are on their way into the step's all-reduce, so that is where all first meet.
    """
    old, settings = known.found, known.settings
    new = find(source, settings, earlier=old)

    def layout(found: Found) -> Any:
        own = found.own._replace(settings="", other_names=())
        return own, list(own.counted), _groups_of(found, settings)

    if layout(new) != layout(old):
        known.pipeline.require_all_ranks(signature=-7)  # any number that no step sends
        return agreed_parameters(new, settings)
    if all(a is b for a, b in zip(new.named.values(), old.named.values())):
        return known
    return Parameters(new, known.agreed, settings)
