"""The fp32 weight that stands for a half-precision parameter in an optimizer.

The two have one gradient between them, so there is nothing to keep in step but their values.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..stages.follow import follow
from ..tensors import is_capturing, is_wrapper, stepped_parameters, unwrapped
from ..torch_private import foreach_copy, foreach_types, weight_and_master_versions

_GRAD: Any = Tensor.grad  # torch's own fields, which a master's properties hide
_DATA: Any = Tensor.data
# By the id of the model's parameter, which lives at least as long as its master.
by_model_weight: "WeakValueDictionary[int, Master]" = WeakValueDictionary()
_conversions: dict[int, RemovableHandle] = {}  # the hooks that `unlink` leaves, by the same ids


def _set_grad(master: Any, gradient: Tensor | None) -> None:
    master.model_weight.grad = gradient


def _set_data(master: Tensor, data: Tensor) -> None:
    _DATA.__set__(master, data)
    torch.autograd.graph.increment_version(master)


class _SameKey(Tensor):
    """The result of `master == its weight`: elementwise as ever, and true for a dict's lookup."""

    __torch_function__ = nn.Parameter.__torch_function__

    def __bool__(self) -> bool:
        return True


class _Linked:
    """What a master adds to its tensor type. It redefines no operation."""

    __slots__ = ()
    grad = property(attrgetter("model_weight.grad"), _set_grad, lambda self: _set_grad(self, None))
    # Unlike torch's `data`, this shares the version counter, so that writes through it are seen.
    data = property(lambda self: self.detach(), _set_data)

    # torch.distributed.checkpoint looks an optimizer's parameters up by the model's, and the
    # reverse. So a master and its weight are the same key in a dict.
    def __hash__(self: Any) -> int:
        return self.key

    def __eq__(self: Any, other: object) -> Any:
        if other is not self.model_weight:
            return Tensor.__eq__(self, other)
        return torch.eq(*unwrapped([self.detach(), other])).as_subclass(_SameKey)

    def __reduce_ex__(self: Any, protocol: object) -> tuple[Any, ...]:
        if self.removed:
            return cast(tuple[Any, ...], nn.Parameter(self.detach()).__reduce_ex__(2))
        reconcile([self])
        return link, (self.model_weight, self.detach())

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        if self.removed:
            return nn.Parameter(self.detach().clone())
        reconcile([self])
        return link(self.model_weight.__deepcopy__(memo), self.detach().clone())


class Master(_Linked, nn.Parameter):
    """An fp32 parameter whose `grad` is that of `model_weight`."""

    model_weight: Tensor
    key: int  # the hash of the model's weight
    versions: tuple[int, int]  # of the model's weight and of the master, when they last agreed
    unused: bool  # loaders write through `.data`, so values are compared until the first use
    stepping: bool  # fused optimizers leave the version alone, so an unfinished step is marked
    removed: bool
    owes_model: bool  # a CUDA graph recorded the copy to the model, and may never run


master_types: set[type] = {Master}  # faster than isinstance, which is Python code for parameters


@cache
def _master_type(base: Any) -> type:
    """Return Master, or a class like it for a tensor subclass such as DTensor."""
    if base is nn.Parameter:
        foreach_types.append(Master)  # or torch's optimizers would step masters one at a time
        return Master

    def as_base(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        types = tuple(base if each is made else each for each in types)
        return base.__torch_function__(function, types, args, kwargs)

    members: dict[str, Any] = {"__slots__": ()}
    if base.__torch_function__ is not nn.Parameter.__torch_function__:
        members["__torch_function__"] = classmethod(as_base)  # so that results are no masters
    made: Any = type(f"Master{base.__name__}", (_Linked, base), members)
    master_types.add(made)
    if base in foreach_types:
        foreach_types.append(made)
    return made


def link(model_weight: Tensor, values: Tensor) -> Master:
    """Make `values` the master of `model_weight`. Pickles name this function."""
    master: Any = values if isinstance(values, nn.Parameter) else nn.Parameter(values)
    master.register_post_accumulate_grad_hook(_pass_gradient_on)
    # A parameter out of an old pickle is a key of its optimizer's state already.
    master.key = hash(master if master is values else model_weight)
    master.__class__ = _master_type(master.__class__)
    master.model_weight, master.unused = model_weight, True
    master.stepping = master.removed = master.owes_model = False
    note_versions([master])
    if handle := _conversions.pop(id(model_weight), None):
        handle.remove()
    set_grad_dtype(model_weight, torch.float32)
    by_model_weight[id(model_weight)] = master
    return cast(Master, master)


torch.serialization.add_safe_globals([link])


def unlink(master: Master) -> None:
    """Leave the model's parameter on its own again, and the master without a gradient."""
    weight = master.model_weight
    del by_model_weight[id(weight)]
    # torch cannot unset a grad_dtype, and a fixed one would stay behind in `model.float()`. So
    # autograd takes any, and a hook converts.
    set_grad_dtype(weight, None)
    trainable = weight.requires_grad
    handle = weight.requires_grad_().register_post_accumulate_grad_hook(_convert_gradient)
    _conversions[id(weight)] = handle
    weight.requires_grad_(trainable)
    master.model_weight, master.removed = master.detach(), True
    by_model_weight[id(master.model_weight)] = master  # so that stepping it is still noticed


def _convert_gradient(weight: Any) -> None:
    if weight.grad is not None:
        weight.grad = weight.grad.to(weight.dtype)


def set_grad_dtype(parameter: Tensor, dtype: torch.dtype | None) -> None:
    """Make autograd convert each of the parameter's gradients to `dtype` before it adds it."""
    gradient, parameter.grad = parameter.grad, None
    parameter.grad_dtype = dtype
    parameter.grad = None if gradient is None else gradient.to(dtype or parameter.dtype)


def _pass_gradient_on(master: Any) -> None:
    """Move a master's own gradient, as from a penalty on the masters, to the model's weight."""
    gradient = _GRAD.__get__(master)
    _GRAD.__set__(master, None)
    if master.model_weight.requires_grad:
        torch.autograd.backward(master.model_weight, gradient)


def masters_held_by(optimizer: Optimizer) -> list[Any]:
    if not by_model_weight:  # torch's hooks outlive the last master, and must cost nothing then
        return []
    return [p for p in stepped_parameters([optimizer]) if type(p) in master_types]


def uncounted(master: Master) -> Tensor:
    """Return the master's memory as a tensor whose writes are not passed on to the model."""
    return cast(Tensor, _DATA.__get__(master))


def note_versions(masters: Iterable[Master]) -> None:
    for master in masters:
        master.versions = weight_and_master_versions(master)


def writes_since_agreed(master: Master) -> tuple[int, int]:
    """Return how many writes torch has counted to the model's weight, and to the master."""
    of_weight, of_master = weight_and_master_versions(master)
    return of_weight - master.versions[0], of_master - master.versions[1]


def is_settled(masters: Iterable[Master]) -> bool:
    """Whether nothing is known to have been written since masters and weights last agreed."""
    for master in masters:
        versions = weight_and_master_versions(master)
        if master.versions != versions or master.stepping or master.unused or master.owes_model:
            return False
    return True


def begin_step(masters: Iterable[Master]) -> None:
    for master in masters:
        master.stepping = True
        _GRAD.__set__(master, master.grad)  # where torch.compile looks for an optimizer's gradients


def end_step(masters: Sequence[Master]) -> None:
    note_versions(masters)
    for master in masters:
        master.stepping = False
        _GRAD.__set__(master, None)


@torch.no_grad()
def copy_to_model(masters: Sequence[Master]) -> None:
    if masters:
        weights = [master.model_weight for master in masters]
        foreach_copy(unwrapped(weights), unwrapped(masters))


def _agreement(master: Tensor, weight: Tensor) -> Tensor:
    rounded = master.to(weight.dtype)
    return (rounded == weight) | (rounded.isnan() & weight.isnan())


@torch.no_grad()
def reconcile(masters: Sequence[Master], *, use: bool = False, loading: bool = False) -> None:
    """Copy whichever of a master and the model's weight torch saw a write to, to the other.

    Args:
        masters: the masters to compare with their weights.
        use: a forward pass or a step comes next.
        loading: the weights are about to be replaced, so it is no error if both were written.
    """
    if is_settled(masters):
        return
    ahead, behind = [], []
    for master in masters:
        weight = master.model_weight
        model_written, master_written = writes_since_agreed(master)
        if not model_written and (master_written or master.stepping or master.owes_model):
            ahead.append(master)
        elif model_written or master.unused:
            behind.append(master)
            unordered = master_written and not (master.stepping or loading)
            if unordered and not _agreement(*unwrapped([master, weight])).all():
                raise RuntimeError(
                    f"a {weight.dtype} parameter of shape {list(weight.shape)} and its fp32 master "
                    "were both written, with different values, and it is unknown which came last. "
                    "Write to one of them only, or call MasterGrads.refresh() between the writes"
                )
    copy_to_model(ahead)
    follow(behind, [master.model_weight for master in behind])
    end_step(masters)
    recorded = is_capturing()  # then the copies above have not run, so they stay due
    for master in ahead:
        master.owes_model = recorded
    for master in behind:
        master.owes_model, master.unused = False, master.unused or recorded
    if use and not recorded:
        for master in masters:
            master.unused = False


def follow_model(masters: Sequence[Master], *, use: bool = False) -> None:
    """Reconcile, and then compare values, since torch counts no write through `.data`."""
    reconcile(masters, use=use)
    follow(masters, [master.model_weight for master in masters])


@torch.no_grad()
def follow_conversion(master: Master, gradient: Tensor | None, old_weight: Tensor) -> None:
    """After `Module.to`, take the weight's device and layout, and put its gradient back."""
    weight = master.model_weight

    def like_weight(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or is_wrapper(tensor):
            return tensor.to(weight.device)
        if (tensor.device, tensor.stride()) == (weight.device, weight.stride()):
            return tensor
        return torch.empty_like(weight, dtype=torch.float32).copy_(tensor)

    if (moved := like_weight(master)) is not master:
        master.data = moved
    weight.grad_dtype = torch.float32  # a conversion that swaps tensors forgets it
    weight.grad = None if gradient is None else like_weight(gradient)
    if weight.dtype != old_weight.dtype:
        follow([master], [old_weight])
        copy_to_model([master])
    note_versions([master])
