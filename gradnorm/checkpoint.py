"""The envelope of every state_dict, and the checks that come before any of it is loaded."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def stamped(owner: str, *, version: int = 1, **fields: Any) -> dict[str, Any]:
    return {"format": f"gradnorm.{owner}", "version": version, **fields}


def require_format(saved: Any, kind: str, *, versions: tuple[int, ...]) -> None:
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise ValueError(f"this is not the state of a {kind}: it has no 'format'")
    if saved["format"] != kind:
        raise ValueError(f"this is the state of {saved['format']!r}, not of a {kind}")
    version = saved.get("version")
    if version not in versions:
        newer = isinstance(version, int) and version > max(versions)
        raise ValueError(
            f"this {kind} state has format version {version!r}, and this release reads "
            f"{' and '.join(map(str, versions))}" + ("; upgrade gradnorm" if newer else "")
        )


def require_like(saved: Any, own: Mapping[str, Any]) -> None:
    """Raise unless `saved` has the format, keys, shapes and dtypes of `own`."""
    require_format(saved, own["format"], versions=(own["version"],))
    if problem := difference(saved, own, "it"):
        raise ValueError(f"cannot load this {own['format']} state: {problem}")


def difference(saved: Any, own: Any, path: str) -> str | None:
    if isinstance(own, Mapping):
        if not isinstance(saved, Mapping):
            return f"{path} is a {type(saved).__name__}, not a dict"
        for key, value in own.items():
            if key not in saved:
                return f"{path} lacks {key!r}"
            if problem := difference(saved[key], value, repr(key)):
                return problem
        return next((f"{path} has an unknown {key!r}" for key in saved if key not in own), None)
    if isinstance(own, Tensor):
        if not isinstance(saved, Tensor):
            return f"{path} is a {type(saved).__name__}, not a tensor"
        if saved.is_meta or saved.layout is not own.layout:
            return f"{path} is a meta or a sparse tensor, without the values"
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
