"""Where a Clipper's parameters come from, and how it reads them again."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import arguments
from ..master.grads import model_weights, module_of
from ..policies import Policy
from ..policies.base import Fixed
from ..policies.groups import group_policy
from ..policies.tree import GroupThreshold
from ..tensors import stepped_parameters
from .owners import Numbered, Owners, is_stage, source_of_generator


class Stepped:
    """The parameters that a trainer's optimizer holds, under their names in the model."""

    stage: Any = None  # the pipeline stage that runs the model, if the trainer knows of one

    def __init__(self, model: nn.Module, optimizer: Optimizer, *, wrapper: nn.Module) -> None:
        self.model, self.optimizer, self.wrapper = model, optimizer, wrapper

    def named_parameters(self) -> Iterator[Any]:
        stepped = {id(parameter): parameter for parameter in stepped_parameters([self.optimizer])}
        masters = {id(half): key for key, half in zip(stepped, model_weights(stepped.values()))}
        for name, parameter in self.model.named_parameters():
            if (key := masters.get(id(parameter), id(parameter))) in stepped:
                yield name, stepped.pop(key)
        yield from stepped.values()


def _is_group(item: Any) -> bool:
    return isinstance(item, Mapping) and "params" in item


def _with_listed_parameters(group: Any) -> Any:
    """Read a group's "params" into a list. It stays in the group, for an optimizer to read too."""
    if isinstance(group["params"], list):
        return group
    source_of_generator(group["params"])
    group = group if isinstance(group, dict) else dict(group)
    group["params"] = list(arguments.listed(group["params"], "params"))
    return group


class Source:
    """A module or MasterGrads, or else a list of parameters or of their groups.

    Attributes:
        module: the one whose names the parameters have, if one was given.
        owners: the modules around the parameters that were not given, as they are found.
        stage: the pipeline stage that runs the model, if it was given or has been seen to.
        is_predictable: whether `containers` tell every change, so that it need not be read again.
    """

    def __init__(self, model: Any) -> None:
        self.stage = model if is_stage(model) else model.stage if type(model) is Stepped else None
        model = model.submod if is_stage(model) else model
        model = model if (module := source_of_generator(model)) is None else module
        self.model = model if hasattr(model, "named_parameters") else None
        self._items: Any = ()
        if self.model is None:
            items = model.items() if isinstance(model, Mapping) else model
            listed = arguments.listed(items, "model", warn=False)
            self._items = [_with_listed_parameters(x) if _is_group(x) else x for x in listed]
            if type(model) is list and any(map(_is_group, model)):
                model[:] = self._items
                self._items = model  # an optimizer's own list grows with add_param_group
        self._has_groups = any(map(_is_group, self._items))
        inner = model.model if isinstance(model, Stepped) else module_of(model)
        inner = model.module if isinstance(model, Numbered) else inner
        self.module = inner if isinstance(inner, nn.Module) else None
        self.owners = Owners()
        self.is_predictable = self.model is None or isinstance(model, nn.Module | Numbered)
        self._stepped: set[int] = set()  # the ids of what optimizers were seen to hold
        self._thresholds: dict[int, GroupThreshold] = {}  # by the id of the group's list

    def modules(self) -> list[nn.Module]:
        """Return the modules whose buffers and whose changes concern the Clipper."""
        return self.owners.modules if self.module is None else [self.module]

    def wrappers(self) -> list[nn.Module]:
        """Return the outermost modules that are known, which tell the layout."""
        given = self.model.wrapper if isinstance(self.model, Stepped) else self.module
        around = [] if self.stage is None else [self.stage.submod]
        return [*self.owners.modules, *around, *([] if given is None else [given])]

    def argument(self) -> Any:
        """Return a `model` argument that makes another Source like this one."""
        if self.model is not None:
            return self.model
        return self._items if self._has_groups else self.read()

    def _groups(self) -> list[Any]:
        return list(filter(_is_group, self._items)) if self._has_groups else []

    def _listed(self) -> dict[str, Tensor]:
        return arguments.named_tensors(self._items if self.model is None else self.model, "model")

    def read(self) -> dict[str, Tensor]:
        if self.model is not None:
            return self._listed()
        # A new parameter that an optimizer's groups lack may be meant for another optimizer.
        return self.owners.follow(self._listed(), self._stepped if self._has_groups else None)

    def containers(self) -> list[Any]:
        """Return what `_C.has_contents` compares, to tell that `read` would give the same."""
        found: list[Any] = [vars(each) for root in self.modules() for each in root.modules()]
        if self._has_groups:
            found += self._items, *(group["params"] for group in self._groups())
        return found

    def group_policies(self) -> list[Any] | None:
        """Return, for each group, its policy or else whether it has a threshold of its own."""
        if not self._has_groups:
            return None
        limits = [group.get("max_norm") for group in self._items if type(group) is dict]
        return [x if x is None or isinstance(x, Policy) else True for x in limits]

    def other_names(self, named: Mapping[str, Tensor]) -> tuple[str, ...]:
        if not isinstance(self.model, Stepped):
            return ()
        return tuple(name for name, _ in self.model.model.named_parameters() if name not in named)

    def parameter_groups(self) -> tuple[dict[str, Policy], dict[str, str]]:
        """Return the policy of each group with a "max_norm", by label, and each name's label."""
        policies: dict[str, Policy] = {}
        label_of: dict[str, str] = {}
        name_of = {id(p): name for name, p in self._listed().items()} if self._has_groups else {}
        for at, group in enumerate(self._items):
            if not _is_group(group) or group.get("max_norm") is None:
                continue
            label = str(group.get("name", f"parameter group {at}"))
            label = f"{label} {at}" if label in policies else label
            policies[label] = group_policy(group["max_norm"], label)
            if not isinstance(group["max_norm"], Policy):
                threshold = self._thresholds.setdefault(id(group["params"]), GroupThreshold(group))
                threshold.group, policies[label] = group, Fixed(threshold)
            for item in group["params"]:
                parameter = item[1] if isinstance(item, tuple) else item
                label_of.setdefault(name_of[id(parameter)], label)
        return policies, label_of

    def follow(self, optimizer: Optimizer) -> bool:
        """Take over the optimizer's groups if they are ours. Returns whether one is left unread.

        `load_state_dict` gives an optimizer new groups, in which only the parameter lists stay.
        """
        self._stepped |= {*map(id, stepped_parameters([optimizer]))}
        theirs = {id(group["params"]): group for group in optimizer.param_groups}
        ours = {id(group["params"]): group for group in self._groups()}
        for key in ours.keys() & theirs.keys():
            if "max_norm" in ours[key]:  # a checkpoint from before it was set lacks it
                theirs[key].setdefault("max_norm", ours[key]["max_norm"])
        if ours and list(ours) == list(theirs)[: len(ours)] and len(ours) == len(self._items):
            is_stale = any(theirs[key] is not group for key, group in ours.items())
            self._items = optimizer.param_groups if is_stale else self._items
        elif any(theirs.get(key, group) is not group for key, group in ours.items()):
            self._items = [
                theirs.get(id(x["params"]), x) if _is_group(x) else x for x in self._items
            ]
        read = {id(group["params"]) for group in self._groups()}
        unread = [group.get("max_norm") for key, group in theirs.items() if key not in read]
        return any(each is not None for each in unread) and "max_norm" not in optimizer.defaults
