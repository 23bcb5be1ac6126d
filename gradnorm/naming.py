"""Parameter names without the parts that wrappers add."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import translate

# Those of torch.compile, FSDP1, activation checkpointing, Lightning and Fabric, and PEFT. The last
# is gradnorm's own, for a name that stands for another tensor on other ranks.
_ONLY_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module"
    r"|_original_module|base_model\.model|base_layer|_part\d+)\."
)
_DDP = re.compile(r"(?<![^.])module\.")  # which a model may also call a module of its own
_FLAT = "_flat_param"


def spellings(name: str) -> tuple[str, ...]:
    """A name as it is, and as it may have been before wrapping. The barest is last."""
    bare = _ONLY_WRAPPERS.sub("", name)
    return name, bare, bare.removeprefix("module."), _DDP.sub("", bare)


def plain_name(name: str) -> str:
    """A name without what wrappers have added. That of a later pipeline stage keeps its prefix."""
    part = re.match(r"_part\d+\.", name)
    return (part[0] if part else "") + spellings(name)[2]


class Patterns:
    """Matches names against `fnmatch` patterns, without trying each of a thousand on each name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = list(patterns)
        self._tests = [re.compile(translate(pattern)).match for pattern in self._patterns]
        self._by_start = defaultdict(list)  # by the text before the first wildcard
        for at, pattern in enumerate(self._patterns):
            self._by_start[re.split(r"[*?[]", pattern)[0]].append(at)
        self._start_lengths = set(map(len, self._by_start))

    def matching(self, name: str) -> list[str]:
        """Return the patterns that match any spelling of the name, in their order."""
        found = {
            at
            for spelling in set(spellings(name))
            for length in self._start_lengths
            for at in self._by_start.get(spelling[:length], ())
            if self._tests[at](spelling)
        }
        return [self._patterns[at] for at in sorted(found)]


def positions_in(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    """For each new name, the position of the old one that means the same parameter, or None."""
    best: list[int | None] = [None] * len(new)
    olds, news = list(map(spellings, old)), list(map(spellings, new))
    # Barest first, since a wrapper around a model that has a `module` makes exact names mislead.
    for level in (3, 1, 0):
        repeats = Counter(name[level] for name in olds) | Counter(name[level] for name in news)
        at = {name[level]: i for i, name in enumerate(olds) if repeats[name[level]] == 1}
        best = [at.get(name[level]) if found is None else found for name, found in zip(news, best)]
    return best


def part_name(name: str, home: int) -> str:
    return f"_part{home}.{name}"


def joint_holders(old: Sequence[str], new: Sequence[str]) -> list[int] | None:
    """For each new name, the position of the old one that stood for it and its namesakes."""
    joint = [re.sub(r"^_part\d+\.", "", name) for name in new]
    return [*map(list(old).index, joint)] if joint != new and set(joint) == set(old) else None


def flat_holders(old: Sequence[str], new: Sequence[str]) -> list[int] | None:
    """For each new name, the position of the same old one, or of the flat parameter that holds it.

    None unless FSDP1's flat parameters account for every difference between the two lists.
    """
    same = positions_in(old, new)
    kept = set(same)
    paths = {
        spellings(name)[-1].removesuffix(_FLAT): at
        for at, name in enumerate(old)
        if name.rpartition(".")[2] == _FLAT and at not in kept
    }
    holders = []
    for name, at in zip(new, same):
        around = [path for path in paths if spellings(name)[-1].startswith(path)]
        if at is None and not around:
            return None
        holders.append(paths[max(around, key=len)] if at is None else at)
    return holders if paths and len(set(holders)) == len(old) else None
