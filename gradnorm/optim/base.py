"""What an optimizer declares so that a Clipper may leave the writing to it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.compiler import is_compiling
from torch.optim import Optimizer

from ..stages.update import PendingClip
from ..torch_private import is_profiling, step_hooks_of


class ClippingOptimizer(Optimizer):
    """An optimizer whose kernel applies a Clipper's factors, and its decision to skip.

    A subclass defines `plan_step`, and a `step` that obeys `pending_clip`.
    """

    pending_clip: PendingClip | None = None  # set by a Clipper, for the next step alone
    writes_model_weights = True  # so MasterGrads copies nothing after the step

    def plan_step(self, slot_of: dict[int, int] | None) -> Any:
        """Make every check of `step`, and write nothing.

        Args:
            slot_of: the index of each parameter's factor, by its id, or None if all share one.

        Returns:
            What `step` may use in place of the same checks, if nothing has run in between.
        """
        raise NotImplementedError

    def validate(self) -> None:
        """Raise for whatever `step` would refuse with the present gradients. Nothing is written."""
        self.plan_step(None)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Put torch's hooks around `step`, and keep a clip from outliving a hook that raises.

        Args:
            func: the `step` to wrap.

        Returns:
            The wrapped `step`.
        """
        hooked = Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: ClippingOptimizer, *args: Any, **kwargs: Any) -> Any:
            try:
                # torch's wrapper alone takes a tenth of a step of several hundred tensors.
                is_watched = is_compiling() or is_profiling() or step_hooks_of(self)
                return (hooked if is_watched else func)(self, *args, **kwargs)
            finally:
                vars(self).pop("pending_clip", None)

        return step
