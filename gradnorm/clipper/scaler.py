"""Keeps a GradScaler informed. This is the only file that touches its private state."""

from collections.abc import Sequence

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from ..tensors import move


class Scaling:
    """What an enabled GradScaler has done to these optimizers' gradients in this step."""

    def __init__(self, scaler: GradScaler, optimizers: Sequence[Optimizer]) -> None:
        if scaler._scale is None:
            raise RuntimeError("the scaler has scaled no loss; call scaler.scale(loss).backward()")
        self._device = scaler._scale.device
        self._states = scaler._per_optimizer_states
        self._keys = [id(optimizer) for optimizer in optimizers]
        known = [self._states[key] for key in self._keys if key in self._states]
        if any(state["stage"] is OptState.STEPPED for state in known):
            raise RuntimeError(
                "this optimizer has already stepped; call scaler.update() in between"
            )
        unscaled = [state for state in known if state["stage"] is OptState.UNSCALED]
        if 0 < len(unscaled) < len(optimizers):
            raise RuntimeError("scaler.unscale_() was called for only some of these optimizers")
        self.scale = None if unscaled else scaler._scale  # what is still on the gradients
        # A clamp after unscale_() can hide an overflow that the scaler saw.
        self.overflows = [t for state in unscaled for t in state["found_inf_per_device"].values()]

    def finish(self, nonfinite: Tensor, stepped: bool) -> None:
        """Leave what scaler.step() would have, or else what scaler.unscale_() would."""
        stage = OptState.STEPPED if stepped else OptState.UNSCALED
        for key in self._keys:
            found = {self._device: move(nonfinite.float(), self._device)}
            self._states[key].update(stage=stage, found_inf_per_device=found)
