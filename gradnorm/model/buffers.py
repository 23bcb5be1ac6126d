"""Gives a model's buffers their earlier values back after a skipped step, without a host sync.

The values are saved before a step's first forward pass. They are also saved as each step ends, for
passes that run no Python, such as a compiled function or a CUDA graph's replay.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..delayed import DelayedCopy
from ..stages.fingerprint import fingerprints
from ..tensors import is_capturing, is_freed, is_readable, move, unwrapped
from ..torch_private import buffer_dict_of, foreach_copy, unsaved_buffers_of, version_of
from .forwards import WeakHook

_TRIAL_STEPS = 4  # a buffer is saved until its values have stayed the same for so long
_LONGEST_STATISTIC = 1 << 16  # elements


def _memory_of(tensor: Tensor) -> Tensor:
    """Return the bytes from its first element to its last, without its version counter.

    Batch norm keeps its statistics for backward, which would refuse them after a counted write.
    """
    span = 1 + sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape))
    return tensor.data.as_strided((span,), (1,)).view(torch.uint8)


@dataclass(slots=True, eq=False)
class _Buffer:
    module: nn.Module
    key: str
    name: str
    is_persistent: bool
    tensor: Any = None  # as it was last seen
    stamp: Any = None  # its version and address then, or None if it has no values to save
    layout: Any = None
    memory: Any = None
    earlier: Any = None  # the bytes to go back to, or None
    is_written: bool = False  # whether forward passes are known to write it
    is_replaced: bool = False  # whether one has put another tensor in its place in this step
    trial: int = _TRIAL_STEPS
    fingerprint: int | None = None
    attributes: Any = None  # of its module, when it was last saved

    def has_changed(self) -> bool:
        """Look at it again. A write through `.data`, or by a kernel, does not show here."""
        held = buffer_dict_of(self.module)
        # A scripted module's stand-in for the dict has no `get`.
        tensor = held[self.key] if self.key in held else None  # noqa: SIM401
        if type(tensor) is not Tensor:
            (tensor,) = unwrapped([tensor])
        is_same = tensor is self.tensor
        if is_same and self.stamp and self.stamp == (version_of(tensor), tensor.data_ptr()):
            return False
        had_values, self.tensor, self.stamp, self.memory = bool(self.stamp), tensor, None, None
        if _has_values(tensor):
            self.stamp, self.memory = (version_of(tensor), tensor.data_ptr()), _memory_of(tensor)
        self.is_replaced |= not is_same
        layout = self.stamp and (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        if layout != self.layout:  # a cache that has grown has no earlier values that would fit
            self.layout, self.earlier = layout, None
        # Running statistics are not worth a trial, and may be written only later or seldom.
        if self.stamp and self.is_persistent and tensor.ndim < 2:
            self.is_written |= len(self.memory) <= _LONGEST_STATISTIC * tensor.itemsize
        self.trial, self.fingerprint = _TRIAL_STEPS, None
        return had_values or bool(self.stamp)

    def host_state(self) -> list[Any]:
        """Return what its module keeps on the host, which a skip on the device cannot undo."""
        shapes = [getattr(each, "shape", None) for _, each in buffer_dict_of(self.module).items()]
        values = (value for key, value in vars(self.module).items() if key != "training")
        own = [each for each in values if not isinstance(each, dict)]
        return shapes + [each if type(each) in (int, float) else id(each) for each in own]


def _has_values(tensor: Any) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_inference())
        and not (tensor.is_conj() or tensor.is_neg() or is_freed(tensor))
        and tensor.numel() > 0
    )


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


class Buffers:
    """The buffers of some modules.

    Attributes:
        all: one record for each.
        saved: by device, the bytes of all that forward may write, and whose they are.
    """

    def __init__(self) -> None:
        self.all: list[_Buffer] = []
        self.saved: list[tuple[Tensor, list[_Buffer]]] = []
        self._of_module: dict[int, list[_Buffer]] = {}
        self._in_graphs: list[Any] = []  # kept alive, since replays use them
        self._has_seen_forward = self._is_unpickled = False
        self._steps = 0
        self._probed: list[tuple[_Buffer, Any]] = []
        self._copy = DelayedCopy()
        self._hooks: list[Any] = []
        weakref.finalize(self, _remove, self._hooks)

    def read(self, roots: Iterable[nn.Module]) -> None:
        """List the buffers again, and save those that are new."""
        known = {(id(each.module), each.key): each for each in self.all}
        found = {
            (id(module), key): known.get((id(module), key))
            or _Buffer(
                module, key, f"{path}.{key}".lstrip("."), key not in unsaved_buffers_of(module)
            )
            for root in roots
            for path, module in root.named_modules()
            for key, _ in buffer_dict_of(module).items()
        }
        if found.keys() == known.keys():
            return
        self.all, self._of_module = list(found.values()), defaultdict(list)
        for each in self.all:
            self._of_module[id(each.module)].append(each)
        _remove(self._hooks)
        register, hook = nn.Module.register_load_state_dict_post_hook, WeakHook(self._after_load)
        self._hooks += [register(own[0].module, hook) for own in self._of_module.values()]
        self._changed([each for key, each in found.items() if key not in known])
        self._arrange()
        self._probe()

    def held_by(self, module: nn.Module) -> frozenset[int]:
        """Return the ids of the modules in this one that have any of the buffers."""
        return frozenset(self._of_module.keys() & map(id, module.modules()))

    def before_forward(self, inside: frozenset[int]) -> None:
        """Save all before a step's first pass, and later what was written `inside` from outside."""
        changed = self._changed(self.all)
        if self._has_seen_forward or self._is_unpickled:
            self._save([each for each in changed if id(each.module) in inside])
            self._note_written([each for each in changed if id(each.module) not in inside])
        else:
            self._save_all()
        self._has_seen_forward = True

    def after_forward(self) -> None:
        self._note_written(self._changed(self.all))

    def end_step(self, skipped: Tensor) -> None:
        """Undo what the step's forward passes wrote if `skipped` is true, and save the result."""
        changed = self._changed(self.all)
        if self._has_seen_forward:
            self._save(changed)
        else:
            self._note_written(changed)
        self._has_seen_forward = self._is_unpickled = False
        self._steps += 1
        # A cache is in no checkpoint, and its module notes on the host what it was built for.
        caches = [each for _, own in self.saved for each in own if not each.is_persistent]
        self._save([each for each in caches if each.attributes != each.host_state()])
        if is_capturing():
            self._in_graphs.append(self.saved)
        else:
            self._probe()
        if not is_readable(skipped) or skipped:
            for flat, own in self.saved:
                self._restore_if(skipped, flat, own)
        else:
            self._save_all()

    def _restore_if(self, skipped: Tensor, flat: Tensor, own: list[_Buffer]) -> None:
        for each in own:
            if each.is_replaced and buffer_dict_of(each.module)[each.key] is each.tensor:
                # The new tensor may be the user's too, as after `self.last_input = x`.
                with torch.inference_mode(False):
                    buffer_dict_of(each.module)[each.key] = each.tensor.detach().clone()
                each.has_changed()
            each.is_replaced = False
        memories = [each.memory for each in own]
        if not is_readable(skipped):
            torch.where(move(skipped, flat.device), flat, torch.cat(memories), out=flat)
        foreach_copy(memories, [each.earlier for each in own])

    def earlier_values(self) -> dict[str, Tensor]:
        """Return by name the bytes that a skip would leave, if its forward pass came next."""
        self._changed(self.all)
        return {
            each.name: (each.earlier if self._has_seen_forward else each.memory).clone()
            for _, own in self.saved
            for each in own
        }

    def go_back_to(self, values: dict[str, Tensor]) -> None:
        """Take what `earlier_values` gave in another process. A pass may have run since."""
        self._is_unpickled = True
        for each in self.all:
            if each.earlier is not None and each.name in values:
                known = values[each.name].view(torch.uint8)
                if known.shape == each.earlier.shape:
                    each.earlier.copy_(known)

    def _after_load(self, module: nn.Module) -> None:
        """Loaded values stay, also where the next forward pass cannot be seen to begin."""
        self._save(self._changed(self._of_module.get(id(module), ())))

    def _changed(self, buffers: Iterable[_Buffer]) -> list[_Buffer]:
        changed = [each for each in buffers if each.has_changed()]
        if any(each.earlier is None for each in changed):
            self._arrange()
        return changed

    def _note_written(self, buffers: list[_Buffer]) -> None:
        for each in buffers:
            each.is_written = True

    def _save(self, buffers: Sequence[_Buffer]) -> None:
        for each in buffers:
            if each.earlier is not None:
                each.earlier.copy_(each.memory)
                each.is_replaced, each.attributes = False, each.is_persistent or each.host_state()

    def _save_all(self) -> None:
        for flat, own in self.saved:
            torch.cat([each.memory for each in own], out=flat)
            for each in own:
                each.is_replaced, each.attributes = False, each.is_persistent or each.host_state()

    def _arrange(self) -> None:
        """Put the earlier values of each device side by side, where one copy reaches them all."""
        if is_capturing():
            raise RuntimeError("the model's buffers have changed; take a step before capturing")
        by_device, saved = defaultdict(list), []
        for each in self.all:
            if each.stamp and (each.is_written or each.trial):
                by_device[each.memory.device].append(each)
            else:
                each.earlier = None
        for own in by_device.values():
            new = [each for each in own if each.earlier is None]
            with torch.inference_mode(False):
                flat = torch.cat([b.memory if b.earlier is None else b.earlier for b in own])
                for each, part in zip(own, flat.split([len(each.memory) for each in own])):
                    each.earlier = part
            for each in new:
                each.is_replaced, each.attributes = False, each.is_persistent or each.host_state()
            saved.append((flat, own))
        self.saved = saved

    def _probe(self) -> None:
        """Tell constants from buffers that are written through `.data`, by their fingerprints.

        Constants are looked at again now and then, in case such writes begin late.
        """
        if self._probed or self._in_graphs:
            self._judge()
        is_due = self._steps % 1024 == 0 or not self._steps & (self._steps - 1)
        doubtful = [b for b in self.all if b.stamp and not b.is_written and (b.trial or is_due)]
        if doubtful and not (self._probed or self._in_graphs):
            self._probed = [(each, each.stamp) for each in doubtful]
            self._copy.start(fingerprints([each.memory for each in doubtful], "auto"))
            self._judge()

    def _judge(self) -> None:
        if self._in_graphs or self._copy.is_on_its_way() or not (copies := self._copy.take()):
            return
        probed, self._probed = self._probed, []
        for (each, stamp), found in zip(probed, copies[0].tolist()):
            if each.stamp is stamp:
                each.is_written = each.fingerprint not in (None, found)
                each.fingerprint, each.trial = found, max(each.trial - 1, 0)
        if any(bool(b.is_written or b.trial) == (b.earlier is None) for b, _ in probed):
            self._arrange()
