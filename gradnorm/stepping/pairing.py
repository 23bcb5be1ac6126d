"""Makes sure that what optimizers are about to apply is what the Clipper checks and clips.

A Pairing is worked out once for some optimizers, and holds for as long as they keep the same
parameters.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _C
from ..distributed.flat_shards import FlatPart
from ..master.grads import model_weights
from ..master.steps import check_masters
from ..model.followed import FollowedModel
from ..model.parameters import Parameters
from ..optim.base import ClippingOptimizer
from ..optim.lost_updates import lost_updates_warning
from ..stages.sharing import coverage
from ..tensors import stepped_parameters
from ..warn import OnceEach
from .wrappers import runs_users_code, unwrap

_MOST_PAIRINGS = 4  # one Clipper may serve several optimizers in turn


def listed_optimizers(optimizer: Any) -> list[Optimizer]:
    several = not hasattr(optimizer, "param_groups") and isinstance(optimizer, Iterable)
    optimizers = list(optimizer) if several else [optimizer]
    for item in optimizers or [None]:
        if not hasattr(item, "param_groups"):
            raise TypeError(f"expected an optimizer or a list of them, not {type(item).__name__}")
    return optimizers


def _containers_of(optimizers: Sequence[Optimizer]) -> list[Any]:
    """Return lists whose contents change whenever what these optimizers step does."""
    found: list[Any] = [optimizers]
    for optimizer in optimizers:
        found.append(groups := optimizer.param_groups)
        found += [group["params"] for group in groups]
    return found


def _labelled(optimizers: Sequence[Optimizer]) -> Iterable[tuple[str, Tensor]]:
    for index, optimizer in enumerate(optimizers):
        whose = f"optimizer {index}, " if len(optimizers) > 1 else ""
        for at, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                label = f"{whose}param_groups[{at}]['params'][{position}]"
                yield group["param_names"][position] if "param_names" in group else label, parameter


def _slots_by_id(known: Sequence[Any], stepped: Sequence[Tensor]) -> dict[int, int]:
    """Map the id of every tensor that an optimizer may hold for a known parameter to its slot."""
    slots = {id(parameter): slot for slot, parameter in enumerate(known)}
    # A master and its half-precision parameter have one gradient, and so one slot.
    halves = {id(half): slot for slot, half in enumerate(model_weights(known)) if half is not None}
    pairs = zip(stepped, model_weights(stepped))
    masters = {id(master): slots[id(half)] for master, half in pairs if id(half) in slots}
    # FSDP1's optimizers step flat parameters. Each has many slots, and any of them will do.
    flats = {id(part.flat): slot for slot, part in enumerate(known) if type(part) is FlatPart}
    return halves | masters | slots | flats


class Pairing:
    """How the parameters of some optimizers relate to the Clipper's.

    Attributes:
        gradients: returns the Clipper's present gradients, by slot.
        slot_of: the slot of each parameter that both have, by its id.
        unstepped: the slots that none of the optimizers holds.
        others: the optimizers' parameters that the Clipper was not given.
    """

    def __init__(self, optimizers: list[Any], parameters: Parameters, warnings: OnceEach) -> None:
        self.parameters, self.contents = parameters, _C.contents_of(_containers_of(optimizers))
        self.optimizers, self.unwrapped = optimizers, list(map(unwrap, optimizers))
        layers = [layer for each in self.unwrapped for layer in each.layers]
        if len(set(map(id, layers))) < len(layers):
            raise ValueError("an optimizer is listed twice, alone or in a wrapper; list it once")
        self.may_hold_scaler = any(each.places for each in self.unwrapped)
        named, settings = parameters.local.named, parameters.settings
        self._grad_of = settings.grad_of
        self._names, self._warnings = list(named), warnings
        self.has_many_factors, self.gradients = parameters.has_many_factors, parameters.gradients
        known, stepped = tuple(named.values()), stepped_parameters(optimizers)
        self.slot_of = _slots_by_id(known, stepped)

        unknown = {id(p): (at, p) for at, p in _labelled(optimizers) if id(p) not in self.slot_of}
        self._other_labels = [label for label, _ in unknown.values()]
        self.others = tuple(parameter for _, parameter in unknown.values())
        self.pipeline = parameters.pipeline
        if self.others:  # their gradients are read with the rest, and not counted
            self.pipeline = replace(
                self.pipeline,
                items=known + self.others,
                counted=(self.pipeline.counted or b"\1" * len(named)) + bytes(len(self.others)),
                labels=self._names + self._other_labels,
            )
        self._stepped = {self.slot_of[id(p)]: p for p in stepped if id(p) in self.slot_of}
        flats = {slot: p.flat for slot, p in enumerate(known) if type(p) is FlatPart}
        self._stepped |= {s: f for s, f in flats.items() if self.slot_of[id(f)] in self._stepped}
        self.unstepped = [slot for slot in range(len(named)) if slot not in self._stepped]
        flags = bytes(slot not in self._stepped for slot in range(len(named)))
        self._unstepped_bits = int.from_bytes(flags, "big")

        self._checkable = [layer for layer in layers if isinstance(layer, ClippingOptimizer)]
        # Folding saves one read on steps that clip, so only the plainest case is worth it.
        is_plain = len(layers) == len(self._checkable) == 1 and not (self.others or flats)
        self._can_fold = is_plain and not self._grad_of and settings.on_nonfinite != "poison"

        for each in self.unwrapped:
            if message := lost_updates_warning(each.layers[-1]):
                warnings.warn("lost updates", message)

    def _all_are_stepped(self, gradients: Sequence[Any]) -> bool:
        """Whether the optimizers step every gradient that there is. It reads none of them."""
        if not self.unstepped:
            return True
        held = gradients if type(gradients) is _C.TensorList else _C.TensorList(gradients)
        return not int.from_bytes(held.present(), "big") & self._unstepped_bits

    def plan_optimizers(self, gradients: Sequence[Any], *, may_fold: bool) -> Any:
        """Raise now what gradnorm's optimizers and masters would raise in the step.

        Returns the checked step of an optimizer that can apply the factors itself, or None. It
        cannot if a user's code would see the gradients first, or if it does not step them all.
        """
        for each in self.unwrapped:
            check_masters(each.layers[-1])
        may_fold = may_fold and self._can_fold and self._all_are_stepped(gradients)
        slot_of = self.slot_of if may_fold and self.has_many_factors else None
        planned = None
        for optimizer in self._checkable:
            if not runs_users_code(optimizer):  # which may yet put right what it would refuse
                planned = optimizer.plan_step(slot_of)
        return planned if may_fold else None

    def check(self, gradients: Sequence[Any], *, scaled: bool) -> Sequence[Any]:
        """Raise unless the step is safe. Returns the gradients of `others`, to be checked too."""
        for each in self.optimizers:
            accumulation = getattr(each, "__dict__", {}).get("gradient_state")
            if not getattr(accumulation, "sync_gradients", True):
                raise RuntimeError(
                    "accelerate is still accumulating, and would not step; call the Clipper only "
                    "`if accelerator.sync_gradients`"
                )
        if self._grad_of:
            self._require_no_second_gradient(gradients)
        if not self.others and not (scaled and not self._all_are_stepped(gradients)):
            return []

        others = _C.gradients_of(self.others)
        shares = coverage(others, by=gradients)
        unclipped = [at for at, share in enumerate(shares) if share is not None and share < 1]
        if scaled:
            self._require_same_gradients(gradients, others, unclipped=len(unclipped))
        # With grad_of, the optimizer may get its gradients only inside its step.
        is_idle = self._grad_of and not unclipped
        if self._names and not (self._stepped or any(shares) or is_idle):
            raise ValueError(
                "the optimizer holds none of the Clipper's parameters, so nothing that it steps "
                "would be clipped. Construct the Clipper from the model itself or from the "
                "optimizer's parameters. Under DeepSpeed, use integrations.deepspeed.attach"
            )
        if unclipped:
            self._warnings.warn(
                "subset",
                f"the optimizer steps {len(unclipped)} parameters that the Clipper was not given, "
                f"such as {self._other_labels[unclipped[0]]}. They are checked for NaN and inf, "
                "but not counted or clipped. To clip parts of a model apart, use policies.PerGroup",
            )
        return others

    def _require_same_gradients(
        self, own: Sequence[Any], others: Sequence[Any], *, unclipped: int
    ) -> None:
        """A loss scale has to come off every gradient exactly once, so both must hold the same."""
        left = [] if self._grad_of else [own[slot] for slot in self.unstepped]
        unstepped = sum(share is not None and share < 1 for share in coverage(left, by=others))
        if unclipped or unstepped:
            raise ValueError(
                f"with a scaler, the Clipper and the optimizer must hold the same gradients, but "
                f"{unclipped} are only the optimizer's and {unstepped} only the Clipper's. Pass "
                "all optimizers in a list, call scaler.unscale_() first, or give the Clipper "
                "everything and exempt some with policies.PerGroup"
            )

    def _require_no_second_gradient(self, buffers: Sequence[Any]) -> None:
        held = _C.gradients_of(tuple(self._stepped.values()))
        for slot, gradient in zip(self._stepped, held):
            if gradient is None or gradient is buffers[slot]:
                continue
            if coverage([gradient], by=[buffers[slot]])[0] not in (None, 1):
                raise ValueError(
                    f"the optimizer would step {self._names[slot]!r} with its .grad, which is not "
                    "the tensor that grad_of gives. Set .grad to that tensor or to None, or call "
                    "clip_() and step the optimizer yourself"
                )


class Pairings:
    """The pairings of the optimizers that a Clipper has met lately."""

    def __init__(self, model: FollowedModel) -> None:
        self._model, self.warnings = model, OnceEach()
        self._known: list[Pairing] = []

    def of(self, optimizer: Any) -> Pairing:
        """Follow the model, and return the pairing for one optimizer or several."""
        optimizers, model = listed_optimizers(optimizer), self._model
        containers = _containers_of(optimizers)
        model.follow()
        for pairing in self._known:
            if _C.has_contents(containers, pairing.contents):
                # Parameters that the model lacked may have joined it since, unseen.
                is_current = model.source.is_predictable or not pairing.others
                if pairing.parameters is model.parameters and is_current:
                    return pairing
                self._known.remove(pairing)
                break
        if any([model.source.follow(each) for each in optimizers]):
            self.warnings.warn(
                "max_norm",
                'the optimizer has a parameter group with a "max_norm", which this Clipper does '
                "not read. Construct it from optimizer.param_groups, or use PerGroup",
            )
        model.follow(force=True)
        current = [each for each in self._known if each.parameters is model.parameters]
        self._known = [Pairing(optimizers, model.parameters, self.warnings), *current]
        del self._known[_MOST_PAIRINGS:]
        return self._known[0]
