"""The parameters that a Clipper knows, as all its ranks have agreed on them."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import backend_name, kernels_for
from ..distributed.failures import sharing_failure
from ..distributed.flat_shards import original_parameters
from ..distributed.layout import Holders, holders_of
from ..distributed.names import Description, Names, agree
from ..distributed.shards import topology_of
from ..distributed.topology import Topology
from ..naming import part_name
from ..pipeline import Pipeline, gradients_of
from ..policies import Policy
from ..policies.base import Fixed
from ..policies.grouped import Grouped
from ..policies.tree import bind_groups, describe, with_clipping_part
from ..tensors import FP64_DTYPES, dtensor_type, first_device, is_stacked
from .owners import weights_of
from .settings import Settings
from .sources import Source


class LocalParameters(NamedTuple):
    """What this rank reads from its model, before any collective."""

    named: dict[str, Tensor]
    own: Description
    holders: Holders
    parameter_groups: dict[str, Policy]
    answers: dict[str, bool]  # what the user's `counted` said of each name


def _holders(source: Source, parameters: Sequence[Tensor], given: Mapping[str, Any]) -> Holders:
    return holders_of(
        source.wrappers(),
        weights_of(parameters),
        group=given.get("group"),
        replicas=given.get("replicas"),
        has_counted=given.get("counted") is not None,
        stage=source.stage,
    )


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

    holders = _holders(source, list(named.values()), vars(settings))
    parameter_groups, label_of = source.parameter_groups()
    # A flat parameter of FSDP1 gives way to those inside it, which each take over what it has.
    parts = [
        (name, part, tensor, at)
        for at, (name, p) in enumerate(named.items())
        for part, tensor in (
            {name: p} if settings.grad_of else original_parameters(name, p, known)
        ).items()
    ]
    own = Description(
        {part: answers[name] and holders.counted[at] for name, part, _, at in parts},
        parameter_group_of={part: label_of[name] for name, part, *_ in parts if name in label_of},
        other_names=source.other_names(named),
        taken_as_own=tuple(part for _, part, _, at in parts if holders.taken_as_own[at]),
        homes=tuple(
            (part, home) for _, part, _, at in parts if (home := holders.homes[at]) is not None
        ),
        stacks=tuple(
            (name, len(p)) for name, p in named.items() if isinstance(p, DTensor) and is_stacked(p)
        ),
        has_fp64=any(parameter.dtype in FP64_DTYPES for parameter in named.values()),
        settings=f"{settings.shared_by_ranks()}, parameter groups {describe(parameter_groups)}",
    )
    return LocalParameters(
        {part: p for _, part, p, _ in parts}, own, holders, parameter_groups, answers
    )


def _with_part_names(own: Description, shared: Container[str]) -> Description:
    """Rename what has the name of another tensor on other ranks, as pipeline stages may."""
    new = {name: part_name(name, home) for name, home in own.homes if name in shared}
    return own._replace(
        counted={new.get(name, name): flag for name, flag in own.counted.items()},
        parameter_group_of={new.get(name, name): x for name, x in own.parameter_group_of.items()},
        taken_as_own=tuple(new.get(name, name) for name in own.taken_as_own),
        stacks=tuple((new.get(name, name), count) for name, count in own.stacks),
    )


def _shared_names(agreed: Description) -> set[str]:
    return {name for name, homes in Counter(name for name, _ in agreed.homes).items() if homes > 1}


def _agree_as_failed(source: Source | None, error: Exception, given: Mapping[str, Any]) -> None:
    """Tell the ranks that are constructing their Clippers that this one has failed."""
    parameters: list[Tensor] = []
    with suppress(TypeError, ValueError):  # reading them may be what has failed
        parameters += source.read().values() if source else ()
    holders = _holders(source or Source([]), parameters, given)
    own = Description({}, {}, error=f"{type(error).__name__}: {error}")
    agree(_topology(parameters, holders), own, first_device(parameters))


def _topology(parameters: Iterable[Tensor], holders: Holders) -> Topology:
    return topology_of(list(parameters), holders.group, holders.replicas, with_copies=True)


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
        named, holders, settings = self.local.named, self.local.holders, self.settings
        own = _with_part_names(self.local.own, _shared_names(self.agreed))
        self.names, self.device = Names(own, self.agreed), first_device(named.values())
        self.grouped = bind_groups(
            settings.max_norm,
            self.local.parameter_groups,
            names=self.names.all,
            other_names=self.agreed.other_names,
            parameter_group_of=self.agreed.parameter_group_of,
        )
        self.has_many_factors = self.grouped is not None or settings.max_norm.per_parameter
        slot_of = {name: slot for slot, name in enumerate(own.counted)}
        self.pipeline = Pipeline(
            items=tuple(named.values()),
            of_parameters=True,
            p=settings.norm_type,
            backend=settings.backend,
            group=holders.group,
            replicas=holders.replicas,
            counted=None if all(own.counted.values()) else bytes(own.counted.values()),
            taken_as_own={name: slot_of.get(name) for name in self.agreed.taken_as_own},
            names=self.names,
            labels=self.names.own,
            # The weights' norm, and each expert's. See record/samples.py.
            tail=1 + sum(count for _, count in self.agreed.stacks) if settings.history else 0,
            per_parameter=any(
                [
                    self.has_many_factors,
                    settings.per_parameter,
                    settings.history,
                    settings.statistics,
                ]
            ),
        )
        extras = holders.group, holders.replicas, settings.grad_of, self.pipeline.counted
        self.may_be_short = not settings.statistics and all(each is None for each in extras)

    @cached_property
    def without_replicas(self) -> "Parameters":
        """The same for a step in which DDP's ranks have gradients of their own, or have left."""
        holders = self.local.holders
        if holders.replicas is None:
            raise ValueError(
                "under DDP's no_sync or join, there is no one norm of a model with parameters that "
                "DDP ignores; pass replicas=False for each rank's own"
            )
        local = self.local._replace(holders=holders._replace(replicas=None))
        return Parameters(local, self.agreed, self.settings)

    def policy(self) -> Policy:
        """Return the user's policy, with the groups bound in."""
        policy = self.settings.max_norm
        return policy if self.grouped is None else with_clipping_part(policy, self.grouped)

    def gradients(self) -> Sequence[Any]:
        return gradients_of(self.local.named, self.settings.grad_of)

    def weights_in_model(self) -> dict[str, Tensor]:
        """Return the tensors that backward reaches: a master's weight, or the parameter itself."""
        return dict(zip(self.names.own, weights_of(self.pipeline.items)))

    def are_sharded(self) -> bool:
        """Whether ranks hold different parts of the gradients."""
        groups = topology_of(self.pipeline.items, self.local.holders.group).groups
        return any(group.size() > 1 for group in groups) and (
            self.local.holders.group is not None
            or any(
                each.is_shard()
                for p in self.pipeline.items
                for each in getattr(p, "placements", ())
            )
        )


def _agreed_parameters(local: LocalParameters, settings: Settings) -> Parameters:
    """Agree on the names and the settings. All ranks call it together."""
    topology, near = (
        _topology(local.named.values(), local.holders),
        first_device(local.named.values()),
    )
    agreed = agree(topology, local.own, near)
    if not agreed.error and (shared := _shared_names(agreed)):
        agreed = agree(topology, _with_part_names(local.own, shared), near)
    if agreed.error:
        raise RuntimeError(f"cannot construct the Clipper: {agreed.error}")
    if not agreed.counted:
        raise ValueError("model has no parameters; if it is an iterator, it was already used")
    return Parameters(local, agreed, settings)


def first_reading(model: Any, given: dict[str, Any]) -> tuple[Source, Parameters]:
    """Check a Clipper's arguments, read the model, and agree on its names with the ranks."""
    source = None
    with sharing_failure(lambda error: _agree_as_failed(source, error, given)):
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
        own, holders = local.own._replace(settings="", other_names=()), local.holders
        groups = _topology(local.named.values(), holders).groups
        return own, list(own.counted), list(local.parameter_groups), bool(holders.unplaced), groups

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
