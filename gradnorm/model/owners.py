"""Finds the modules that own a list of parameters, and follows what they do with them.

A parameter has no link to its module. So the modules are taken from their forward calls, or from
the generator that `model.parameters()` returns.
"""

import inspect
import sys
from collections.abc import Container, Iterable, Iterator
from itertools import compress
from typing import Any

from torch import Tensor, nn

from .. import _C
from ..arguments import module_read_by
from ..master.grads import model_weights
from ..tensors import presence
from .forwards import compiled_modules


class Numbered:
    """A module whose parameters are named by position, as those of a list are."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._numbers: dict[str, int] = {}  # by the module's own name, so that none ever shifts

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.module.named_parameters():
            yield str(self._numbers.setdefault(name, len(self._numbers))), parameter


def source_of_generator(given: Any) -> Any:
    """Return the module that a fresh `parameters()` or `named_parameters()` would read, or None."""
    if inspect.isgenerator(given) and inspect.getgeneratorstate(given) != inspect.GEN_CREATED:
        raise ValueError(
            "this generator of parameters was already used, so it lacks some or all of them; "
            "call model.parameters() again, or pass a list"
        )
    if (module := module_read_by(given, nn.Module.parameters)) is not None:
        return Numbered(module)
    return module_read_by(given, nn.Module.named_parameters)


def weights_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the tensors that a module holds: a master's weight, or the parameter itself."""
    listed = list(parameters)
    return [own if half is None else half for own, half in zip(listed, model_weights(listed))]


def _is_under(name: str, path: str) -> bool:
    return not path or name.startswith(f"{path}.")


def is_stage(item: Any) -> bool:
    """Whether it is a stage of torch.distributed.pipelining, which is not imported for this."""
    return (
        not isinstance(item, nn.Module) and hasattr(item, "submod") and hasattr(item, "group_rank")
    )


def calling_stage(parameters: Iterable[Tensor]) -> Any:
    """Return the pipeline stage that is running a module with any of these, or None."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "forward_maybe_with_nosync":
        frame = frame.f_back
    if not is_stage(stage := frame and frame.f_locals.get("self")):
        return None
    held = {*map(id, stage.submod.parameters())}
    return None if held.isdisjoint(map(id, weights_of(parameters))) else stage


def calling_module(module: nn.Module) -> nn.Module:
    """Return the outermost module around this one whose method runs, as in `model.loss(x)`."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module) and any(each is module for each in caller.modules()):
                module = caller
    return module


class Owners:
    """The outermost modules that have been seen to run with any of the wanted parameters.

    Attributes:
        missing: by id, the trainable parameters whose module is still looked for.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.missing: dict[int, Tensor] = {}
        self._first: list[dict[str, tuple[Tensor, bool]]] = []  # by module: name, tensor, trained
        self._settled: set[int] = set()  # the ids of parameters that have an owner, or need none

    def look_for(self, parameters: Iterable[Tensor]) -> None:
        wanted = (p for p in weights_of(parameters) if p.requires_grad)
        self.missing = {id(p): p for p in wanted if id(p) not in self._settled}
        for module in sorted(compiled_modules, key=lambda each: -len([*each.modules()])):
            self.claim(module)

    def claim(self, module: nn.Module) -> bool:
        """Take a module as an owner, if it holds a parameter that has none yet."""
        held = dict(module.named_parameters()) if self.missing else {}
        if self.missing.keys().isdisjoint(ids := {*map(id, held.values())}):
            return False
        self.modules.append(module)
        self._first.append({name: (p, p.requires_grad) for name, p in held.items()})
        self._settled |= ids
        self.missing = {key: p for key, p in self.missing.items() if key not in ids}
        return True

    def give_up_on_used(self) -> None:
        """A parameter that got a gradient from passes that were all seen is in no module."""
        has_gradient = presence(_C.gradients_of(tuple(self.missing.values())))
        self._settled.update(compress(self.missing, has_gradient))
        self.missing = {key: p for key, p in self.missing.items() if key not in self._settled}

    def follow(
        self, listed: dict[str, Tensor], may_add: Container[int] | None
    ) -> dict[str, Tensor]:
        """Return the list as it would be written today.

        A parameter that was replaced gives way to its successor. A new one joins if the list had
        all that was trained in the nearest module around it, and `may_add` is None or has its id.
        """
        result = dict(listed)
        name_of = dict(zip(map(id, weights_of(listed.values())), listed))
        for module, first in zip(self.modules, self._first):
            now = dict(module.named_parameters())
            present = {*map(id, now.values())}
            trained = {path: id(p) for path, (p, is_trained) in first.items() if is_trained}
            taken = {*map(id, weights_of(result.values())), *trained.values()}
            for path, (old, _) in first.items():
                if id(old) not in present and (name := name_of.get(id(old))) in result:
                    if path in now and id(now[path]) not in taken:
                        result[name] = now[path]
                        taken.add(id(now[path]))
                    else:
                        del result[name]
            for path, new in now.items():
                is_successor = path in trained and trained[path] not in present
                is_new = new.requires_grad and id(new) not in taken and not is_successor
                is_wanted = is_new and (may_add is None or id(new) in may_add)
                if is_wanted and all(key in name_of for key in _neighbours(path, trained)):
                    result[f"{path} (new)" if path in result else path] = new
        self._refuse_replaced_early(result)
        return result

    def _refuse_replaced_early(self, listed: dict[str, Tensor]) -> None:
        """A part that was replaced before the first pass leaves listed parameters in no module."""
        missing = tuple(self.missing.values())
        lost = [p for p, has in zip(missing, presence(_C.gradients_of(missing))) if not has]
        known = {*map(id, weights_of(listed.values()))}
        for module in self.modules if lost else ():
            new = {n: p for n, p in module.named_parameters() if id(p) not in known}
            new = {name: p for name, p in new.items() if p.grad is not None}
            if [p.ndim for p in new.values()] == [p.ndim for p in lost]:
                raise ValueError(
                    f"{next(iter(new))!r} has taken the place of a parameter in the Clipper's "
                    "list; construct the Clipper from the module, or after the change"
                )


def _neighbours(name: str, trained: dict[str, int]) -> list[int]:
    """Return the ids of what was trained in the nearest module around a name that had any."""
    found: list[int] = []
    while name and not found:
        name = name.rpartition(".")[0]
        found = [key for other, key in trained.items() if _is_under(other, name)]
    return found
