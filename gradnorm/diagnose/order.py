"""Learns the order of backward from one pass, with hooks that are gone after it."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..torch_private import renew_tensor_hooks


def _noting(name: str, seen: dict[str, None]) -> Callable[[Tensor], None]:
    def hook(gradient: Tensor) -> None:
        seen[name] = None

    return unserializable_hook(hook)  # so that saving the tensor drops it without a warning


def remove_hook(parameter: Tensor, handle: RemovableHandle) -> None:
    handle.remove()
    renew_tensor_hooks(parameter)


class BackwardOrder:
    """The hooks stay until `stop`, or until this is collected."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        self._seen: dict[str, None] = {}
        # A subclass may be lazy, or a shard that backward never sees.
        self._hooks = [
            (parameter, parameter.register_hook(_noting(name, self._seen)))
            for name, parameter in named.items()
            if type(parameter) is nn.Parameter and parameter.requires_grad
        ]

    @property
    def names(self) -> list[str]:
        return list(self._seen)

    def learn(self, names: list[str]) -> None:
        """Take the order from an earlier run, if that has one."""
        if names:
            self.stop()
            self._seen = dict.fromkeys(names)

    def stop(self) -> None:
        for parameter, handle in self._hooks:
            remove_hook(parameter, handle)
        self._hooks = []

    __del__ = stop
