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
from ..stages.restore import Restorer, Saved
from ..tensors import is_capturing, is_freed, unwrapped
from ..torch_private import buffer_dict_of, unsaved_buffers_of, version_of
from .forwards import WeakHook

_TRIAL_STEPS = 4  # a buffer is saved until its values have stayed the same for so long
_LONGEST_STATISTIC = 1 << 16  # elements
# A lazy norm layer sets these and overwrites them in one pass, so they are never seen.
_FIRST_STATISTICS = {"running_mean": 0, "running_var": 1}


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
    was_lazy: bool = False  # whether it was seen before a lazy module gave it values
    trial: int = _TRIAL_STEPS
    fingerprint: int | None = None
    attributes: Any = None  # of its module, when it was last saved

    def has_changed(self) -> bool:
        """Look at it again. A write through `.data`, or by a kernel, does not show here."""
        held = buffer_dict_of(self.module)
        # A scripted module's stand-in for the dict has no `get`.
        tensor = held[self.key] if self.key in held else None  # noqa: SIM401
        if type(tensor) is not Tensor:
            self.was_lazy = isinstance(tensor, nn.UninitializedBuffer)
            (tensor,) = unwrapped([tensor])
        is_same = tensor is self.tensor
        if is_same and self.stamp and self.stamp == (version_of(tensor), tensor.data_ptr()):
            return False
        old, self.tensor = self.stamp, tensor
        self.stamp = (version_of(tensor), tensor.data_ptr()) if _has_values(tensor) else None
        self.is_replaced |= not is_same
        layout = self.stamp and (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        if not (old and layout == self.layout and old[1] == self.stamp[1]):
            self.memory = _memory_of(tensor) if self.stamp else None
        if layout != self.layout:  # a cache that has grown has no earlier values that would fit
            self.layout, self.earlier = layout, None
        # Running statistics are not worth a trial, and may be written only later or seldom.
        if self.stamp and self.is_persistent and tensor.ndim < 2:
            self.is_written |= len(self.memory) <= _LONGEST_STATISTIC * tensor.itemsize
        self.trial, self.fingerprint = _TRIAL_STEPS, None
        return bool(old or self.stamp)

    def as_saved(self, *, has_rule: bool) -> Saved:
        """`has_rule` says that NaN is no value to keep, and nor is inf in running statistics."""
        dtype = self.tensor.dtype if has_rule else None
        return Saved(self.memory, self.earlier, dtype, not self.key.startswith("running_"))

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


def remove_hooks(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


class Buffers:
    """The buffers of some modules.

    Attributes:
        all: one record for each.
        saved: those that forward may write.
    """

    def __init__(self) -> None:
        self.all: list[_Buffer] = []
        self.saved: list[_Buffer] = []
        self._caches: list[_Buffer] = []  # of those, the ones that are in no checkpoint
        self._restorers: list[Restorer] = []
        self._addresses: list[int] | None = None  # that the restorers were made for
        self._of_module: dict[int, list[_Buffer]] = {}
        self._in_graphs: list[Any] = []  # kept alive, since replays use them
        self._has_seen_forward = self._is_unpickled = False
        self._steps = 0
        self._probed: list[tuple[_Buffer, Any]] = []
        self._copy = DelayedCopy()
        self._hooks: list[Any] = []
        weakref.finalize(self, remove_hooks, self._hooks)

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
        remove_hooks(self._hooks)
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
        if self._has_seen_forward and not is_capturing():  # no captured pass is seen
            self._save(changed)
        else:
            self._note_written(changed)
        self._has_seen_forward = self._is_unpickled = False
        self._steps += 1
        # The module of a cache notes on the host what it was built for.
        self._save([each for each in self._caches if each.attributes != each.host_state()])
        if not is_capturing():
            self._probe()
        for each in [each for each in self.saved if each.is_replaced]:
            if buffer_dict_of(each.module)[each.key] is each.tensor:
                # The new tensor may be the user's too, as after `self.last_input = x`.
                with torch.inference_mode(False):
                    buffer_dict_of(each.module)[each.key] = each.tensor.detach().clone()
                each.has_changed()
        self._save_all(unless=skipped)

    def earlier_values(self) -> dict[str, Tensor]:
        """Return by name the bytes that a skip would leave, if its forward pass came next."""
        changed = self._changed(self.all)
        if is_within_step := self._has_seen_forward or self._is_unpickled:
            self._save(changed)
        return {
            each.name: (each.earlier if is_within_step else each.memory).clone()
            for each in self.saved
        }

    def go_back_to(self, values: dict[str, Tensor]) -> None:
        """Take what `earlier_values` gave in another process. A pass may have run since."""
        self._is_unpickled = True
        for each in self.all:
            if each.earlier is not None and each.name in values:
                known = values[each.name].view(torch.uint8)
                if known.shape == each.earlier.shape:
                    each.earlier.copy_(known)

    def start_from(self, other: "Buffers") -> None:
        """Take the earlier values from one that has seen this step's forward passes begin."""
        theirs = {(id(each.module), each.key): each for each in other.saved}
        for each in self.saved:
            if (old := theirs.get((id(each.module), each.key))) and old.layout == each.layout:
                each.earlier.copy_(old.earlier)
                each.is_written |= old.is_written
                each.is_replaced, each.attributes = old.is_replaced, old.attributes

    def _after_load(self, module: nn.Module) -> None:
        """Loaded values stay, also where the next forward pass cannot be seen to begin."""
        self._save(self._changed(self._of_module.get(id(module), ())), is_loaded=True)

    def _changed(self, buffers: Iterable[_Buffer]) -> list[_Buffer]:
        changed = [each for each in buffers if each.has_changed()]
        if any(each.earlier is None for each in changed):
            self._arrange()
        return changed

    def _note_written(self, buffers: list[_Buffer]) -> None:
        for each in buffers:
            each.is_written = True

    def _save(self, buffers: Sequence[_Buffer], *, is_loaded: bool = False) -> None:
        """Keep what was written outside forward. NaN comes from a pass all the same."""
        for each in buffers:
            if each.earlier is not None:
                each.as_saved(has_rule=not is_loaded).save_sound_values()
                each.is_replaced, each.attributes = False, each.is_persistent or each.host_state()

    def _save_all(self, unless: Tensor | None = None) -> None:
        """Save them, or restore them if `unless` is true."""
        addresses = [each.stamp[1] for each in self.saved]
        if addresses != self._addresses:
            by_device = defaultdict(list)
            for each in self.saved:
                by_device[each.memory.device].append(each.as_saved(has_rule=each.is_persistent))
            self._restorers = list(map(Restorer, by_device.values()))
            self._addresses = None if is_capturing() else addresses  # only a replay fills them
        if is_capturing():
            self._in_graphs.append(self._restorers)
        for restorer in self._restorers:
            restorer.run(unless)
        for each in self.saved:
            each.is_replaced = False
        for each in self._caches:
            each.attributes = each.host_state()

    def _arrange(self) -> None:
        """Give earlier values to the buffers that need them, and to no others."""
        if is_capturing():
            raise RuntimeError("the model's buffers have changed; take a step before capturing")
        for each in self.all:
            if not (each.stamp and (each.is_written or each.trial)):
                each.earlier = None
            elif each.earlier is None:
                with torch.inference_mode(False):
                    each.earlier = each.memory.clone()
                if each.was_lazy and each.key in _FIRST_STATISTICS:
                    each.earlier.view(each.tensor.dtype).fill_(_FIRST_STATISTICS[each.key])
                each.was_lazy = False
                each.is_replaced, each.attributes = False, each.is_persistent or each.host_state()
        self.saved = [each for each in self.all if each.earlier is not None]
        self._caches = [each for each in self.saved if not each.is_persistent]
        self._addresses, self._restorers = None, []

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
