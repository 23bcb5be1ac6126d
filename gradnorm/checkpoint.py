"""The envelope of every state_dict, and the checks that come before any of it is loaded."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

VERSION = 1


def stamped(owner: str, **fields: Any) -> dict[str, Any]:
    return {"format": f"gradnorm.{owner}", "version": VERSION, **fields}


def require_like(saved: Any, own: Mapping[str, Any]) -> None:
    """Raise unless `saved` has the format, keys, shapes and dtypes of `own`."""
    kind = own["format"]
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise ValueError(f"this is not the state of a {kind}: it has no 'format'")
    if saved["format"] != kind:
        raise ValueError(f"this is the state of {saved['format']!r}, not of a {kind}")
    version = saved.get("version")
    if version != VERSION:
        newer = isinstance(version, int) and version > VERSION
        raise ValueError(
            f"this {kind} state has format version {version!r}, and this release reads {VERSION}"
            + ("; upgrade gradnorm" if newer else "")
        )
    if problem := _difference(saved, own, "it"):
        raise ValueError(f"cannot load this {kind} state: {problem}")


def _difference(saved: Any, own: Any, path: str) -> str | None:
    if isinstance(own, Mapping):
        if not isinstance(saved, Mapping):
            return f"{path} is a {type(saved).__name__}, not a dict"
        for key, value in own.items():
            if key not in saved:
                return f"{path} lacks {key!r}"
            if problem := _difference(saved[key], value, repr(key)):
                return problem
        return next((f"{path} has an unknown {key!r}" for key in saved if key not in own), None)
    if isinstance(own, Tensor):
        if not isinstance(saved, Tensor):
            return f"{path} is a {type(saved).__name__}, not a tensor"
        have, want = (f"{t.dtype} {list(t.shape)}" for t in (saved, own))
        return None if have == want else f"{path} is {have}, not {want}"
    if isinstance(own, list) and isinstance(saved, list) and saved != own:
        found, wanted = next(
            pair for pair in zip([*saved, None], [*own, None]) if pair[0] != pair[1]
        )
        return f"{path} has {found!r} in place of {wanted!r}"
    return (
        None if type(saved) is type(own) and saved == own else f"{path} is {saved!r}, not {own!r}"
    )
