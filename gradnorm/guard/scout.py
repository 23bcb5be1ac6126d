"""Finds the model of an optimizer, which has no link to it, from the forward passes."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..model.buffers import Buffers
from ..model.forwards import Listener
from ..model.owners import calling_module, calling_stage, weights_of
from ..naming import spellings
from ..tensors import stepped_parameters

_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel


class Roots(nn.Module):
    """The outermost modules around an optimizer's parameters, as one model without wrappers' names.

    `others` have no such parameters, and are there for their buffers.
    """

    def __init__(self, roots: Sequence[nn.Module], others: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.roots, self._others = tuple(roots), tuple(others)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[Any]:
        kinds = [type(_inside_wrappers(root)).__name__ for root in self.roots]
        for at, (root, kind) in enumerate(zip(self.roots, kinds)):
            prefix = f"{kind}{at if kinds.count(kind) > 1 else ''}." * (len(kinds) > 1)
            inner = "module." * any(isinstance(each, _PARALLEL) for each in _wrappers(root))
            named = dict(root.named_parameters())
            plain = [prefix + spellings(name)[1].removeprefix(inner) for name in named]
            counts = Counter(plain)
            for name, (full, parameter) in zip(plain, named.items()):
                yield name if counts[name] == 1 else prefix + full, parameter

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        for root in *self.roots, *self._others:
            yield from root.named_modules(*args, **kwargs)


def _wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module and, while it is a wrapper, what is inside it."""
    yield module
    for name, child in module.named_children():
        if not spellings(f"{name}.")[1] or (name == "module" and isinstance(module, _PARALLEL)):
            yield from _wrappers(child)


def _inside_wrappers(module: nn.Module) -> nn.Module:
    return [*_wrappers(module)][-1]


class Scout(Listener):
    """Listens from an optimizer's construction until its model has a Clipper.

    Attributes:
        waiting: the optimizers whose model is not known yet, in the order of their construction.
        buffers: by outermost module, its buffers as they were before its first pass.
        thread_of: each optimizer, and the thread that has constructed it.
        news: counts the modules that have been found.
    """

    def __init__(self, on_pass: Callable[[], None]) -> None:
        self.waiting: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.buffers: weakref.WeakKeyDictionary[nn.Module, Buffers] = weakref.WeakKeyDictionary()
        self.news, self._on_pass = 0, on_pass
        self._roots: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._running: Buffers | None = None
        self.thread_of: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._settled: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those that have a Clipper
        self.listen(True)  # for optimizers that were constructed before the guard was there

    def expect(self, optimizer: Optimizer) -> None:
        self.waiting[id(optimizer)] = optimizer
        self.thread_of.setdefault(optimizer, threading.get_ident())
        self._settled.clear()
        self.listen(True)

    def done_with(self, optimizer: Optimizer) -> None:
        self.waiting.pop(id(optimizer), None)
        if not self.waiting:
            self.stop()

    def settle(self, roots: Sequence[nn.Module]) -> None:
        """These need no more looking at, while others are waited for."""
        if len(self.waiting) == 1:
            self._settled.update(roots)

    def stop(self) -> None:
        self.buffers.clear()
        self.listen(False)

    def before_forward(self, module: nn.Module, *, is_eager: bool) -> bool:
        if module in self._settled:
            return is_eager  # so as not to hear of the modules inside it
        if not (module.training or torch.is_grad_enabled()):
            return False
        self._on_pass()
        root = calling_module(module) if is_eager and module not in self._roots else module
        if root not in self._roots:
            self._roots[root], self.news = None, self.news + 1
        # A stage first runs its module to learn the shapes, and only later to train.
        if is_eager and not self._roots[root] and (stage := calling_stage(root.parameters())):
            self._roots[root] = weakref.ref(stage)
        # Dynamo tells of every module that it traces, the outermost first.
        if root not in self.buffers and (is_eager or not self._is_inside_known(root)):
            self.buffers[root] = Buffers()
            self.buffers[root].read([root])
        if is_eager:
            self._running = buffers = self.buffers[root]
            buffers.before_forward(buffers.held_by(module))
        return is_eager

    def _is_inside_known(self, module: nn.Module) -> bool:
        return any(each is module for root in self.buffers for each in root.modules())

    def after_forward(self) -> None:
        running, self._running = self._running, None
        if running:
            running.after_forward()

    def roots_of(self, parameters: Sequence[Tensor]) -> Roots:
        """Return the fewest modules that hold these parameters, as far as any has run."""
        missing, roots = {*map(id, weights_of(parameters))}, []
        for root in sorted(self._roots, key=lambda each: -len([*each.modules()])):
            if held := missing.intersection(map(id, root.parameters())):
                roots.append(root)
                missing -= held
        inside = {id(each) for root in roots for each in root.modules()}
        alive = [each for each in self.thread_of if hasattr(each, "param_groups")]
        stepped = {id(p) for p in weights_of(stepped_parameters(alive))}
        # A frozen backbone, a teacher or a loss has no optimizer whose guard would restore it.
        others = [
            root
            for root, buffers in self.buffers.items()
            if buffers.all and root.training and id(root) not in inside
            if stepped.isdisjoint(map(id, root.parameters()))
        ]
        return Roots(sorted(roots, key=[*self._roots].index), others)  # in the order of forward

    def stage_of(self, roots: Roots) -> Any:
        """Return the pipeline stage that runs any of these, or None."""
        return next((stage() for root in roots.roots if (stage := self._roots[root])), None)
