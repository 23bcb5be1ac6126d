"""What a policy is, and the two with a plain threshold."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import arguments
from ..arguments import Threshold
from ..tensors import move

__all__ = ["Decision", "Policy", "limit_like"]

State = dict[str, Tensor]


class Decision(NamedTuple):
    """What a policy makes of one step.

    Attributes:
        max_norm: the threshold, 0-d or with an entry for each parameter.
        state: the policy's state after this step.
        coefficient: a factor of 0 or more, to use in place of min(max_norm / (norm + 1e-6), 1).
        skip: a 0-d bool, which skips the step if it is true.
    """

    max_norm: Tensor
    state: State
    coefficient: Tensor | None = None
    skip: Tensor | None = None


class Field(NamedTuple):
    """Describes one tensor of a policy's state."""

    initial: Tensor
    owner: str  # the policy that keeps it, with its group if it has one
    nonnegative: bool = False
    name_dim: int | None = None  # the dimension that has an entry for each parameter
    group: str | None = None  # the label of the group whose parameters those are
    stack: str | None = None  # `decide` sees the fields that share this key as one stacked tensor


class Policy(ABC):
    """A rule for the threshold. It holds settings only, and the Clipper holds its state.

    Attributes:
        per_parameter: set it in a subclass whose `decide` needs each parameter's norm.
        threshold_settings: the names of the attributes that hold a threshold or another policy.
            A threshold may then be a tensor or a schedule, and `decide` finds this step's value
            in its place, to be read with `limit_like`.
        nonnegative_state: the keys of the state that are never negative or infinite, so that a
            checkpoint that says otherwise is refused. A subclass does not inherit it.
        elementwise_rule: whether `decide` also works on a vector of norms, with an entry for each
            in every tensor of the state. Groups that have such a policy are then decided in one
            call. A subclass does not inherit it.

    Example:
        >>> class TwiceTheLast(gradnorm.policies.Policy):
        ...     def initial_state(self, parameters):
        ...         return {"last": torch.tensor(torch.inf, dtype=torch.float64)}
        ...
        ...     def decide(self, state, norm, norms):
        ...         return gradnorm.policies.Decision(2 * state["last"], {"last": norm})
        >>> clipper = gradnorm.Clipper(torch.nn.Linear(2, 1), TwiceTheLast())
    """

    per_parameter = False
    threshold_settings: ClassVar[tuple[str, ...]] = ()
    nonnegative_state: ClassVar[tuple[str, ...]] = ()
    elementwise_rule: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The name that is stored with the state, so that another policy's state is refused."""
        return type(self).__name__

    def initial_state(self, parameters: int) -> State:
        """Return the state before the first step.

        Args:
            parameters: how many there are, on all ranks together.

        Returns:
            Tensors whose shapes and dtypes never change. The Clipper moves them to its device.
        """
        return {}

    @abstractmethod
    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        """Apply the rule to one step. It changes no argument, and reads no value on the host.

        Args:
            state: the state after the last step.
            norm: the float64 norm of all gradients, without the loss scale.
            norms: each parameter's norm with `per_parameter`, and otherwise None.

        Returns:
            The threshold and the next state. That state is dropped if `norm` is 0, NaN or inf.
        """

    def _state_fields(self, names: Sequence[str]) -> dict[str, Field]:
        """Describe the state. A dimension that grows with the parameters has an entry for each."""
        count, nonnegative = len(names), declared(self, "nonnegative_state") or ()
        larger, fields = self.initial_state(count + 1), {}
        for key, tensor in self.initial_state(count).items():
            sizes = list(zip(tensor.shape, larger[key].shape))
            name_dim = sizes.index((count, count + 1)) if (count, count + 1) in sizes else None
            fields[key] = Field(tensor.detach().cpu(), self.name, key in nonnegative, name_dim)
        return fields


def fields_of(policy: Policy, names: Sequence[str]) -> dict[str, Field]:
    """Describe each tensor of the state that the policy keeps for these parameters."""
    return policy._state_fields(names)


def declared(policy: Policy, name: str) -> Any:
    """Return what the policy's own class declares. A subclass may have changed the rule."""
    return vars(type(policy)).get(name)


class BuiltIn(Policy):
    """Refuses to set a setting where that would have no effect."""

    _read_once: ClassVar[tuple[str, ...]] = ()  # settings that shape the state

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        if kind.__module__.startswith(__package__):  # a user's subclass has its own rules
            if name == "max_norm" and name not in inspect.signature(kind).parameters:
                raise AttributeError(f"{kind.__name__} has no setting {name!r}")
            if name in self._read_once and hasattr(self, name):
                raise AttributeError(
                    f"{kind.__name__}.{name} is read once; construct a new policy and Clipper"
                )
        super().__setattr__(name, value)


def limit_like(norm: Tensor, max_norm: Any) -> Tensor:
    """Turn a policy's threshold into a tensor for its `decide`.

    Args:
        norm: the norm that `decide` was given.
        max_norm: one of the policy's `threshold_settings`, which by then is no schedule any more.

    Returns:
        A float64 tensor on the norm's device.
    """
    limit = arguments.threshold(max_norm, "max_norm")
    if isinstance(limit, Tensor):
        return move(limit, norm.device).double()
    return torch.full_like(norm, limit)


class Fixed(BuiltIn):
    """Clips all gradients together to one threshold. A Clipper makes this of a plain `max_norm`."""

    threshold_settings = ("max_norm",)

    def __init__(self, max_norm: Threshold) -> None:
        self.max_norm = arguments.live_threshold(max_norm, "max_norm")

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        return Decision(limit_like(norm, self.max_norm), state)


class PerTensor(BuiltIn):
    """Clips each gradient by its own norm, as Keras's `clipnorm` does.

    Args:
        max_norm: a number, a 0-d tensor that is read at every step, or a function of the step.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> gradnorm.Clipper(model, gradnorm.policies.PerTensor(2.5)).clip_().coefficient
        tensor([0.5000, 1.0000])
    """

    per_parameter = True
    threshold_settings = ("max_norm",)

    def __init__(self, max_norm: Threshold) -> None:
        self.max_norm = arguments.live_threshold(max_norm, "max_norm")

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        assert norms is not None
        return Decision(limit_like(norm, self.max_norm).expand_as(norms), state)


def as_policy(max_norm: Any) -> Policy:
    """Make a policy of whatever may stand in the place of a Clipper's threshold."""
    if isinstance(max_norm, type) and issubclass(max_norm, Policy):
        raise TypeError(f"max_norm must be a policy, not its class; write {max_norm.__name__}()")
    return max_norm if isinstance(max_norm, Policy) else Fixed(max_norm)


def zeros(*shape: int) -> Tensor:
    """Make float64 zeros on the CPU, for an initial state."""
    return torch.zeros(shape, dtype=torch.float64, device="cpu")
