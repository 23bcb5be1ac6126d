"""A history on disk: a file of torch.save that holds tensors, strings and numbers alone."""

import io
import os
import time
import uuid
import zipfile
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .history import History

FORMAT, VERSION = "gradnorm.History", 1  # a field that may be left out needs no new version
_BY_STEP = dict.fromkeys(("total_norm", "max_norm", "coefficient", "loss_scale"), torch.float32)
_BY_STEP |= {"steps": torch.int64, "skipped": torch.bool}
_PARTIAL = ".{}.partial"
_ABANDONED_AFTER = 3600  # seconds without a write, which no living writer takes


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed writers have left."""
    for path in folder.glob(_PARTIAL.format("[0-9a-f]" * 32)):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                path.unlink()


def write_atomically(path: Path, data: bytes | memoryview, source: Path | None = None) -> None:
    """Readers see the old file or the whole new one. Links and pipes are written through.

    The new file's mode is no wider than that of the old one, or of the `source` of its data.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    mode = 0o666
    for other in path, source:
        if other and other.exists():
            mode &= other.stat().st_mode
    partial = path.with_name(_PARTIAL.format(uuid.uuid4().hex))
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def save(history: History, path: Path) -> None:
    content: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    for name, value in vars(history).items():
        # A view would take all of its storage along.
        content[name] = value.clone() if isinstance(value, Tensor) else value
    buffer = io.BytesIO()  # torch.save would report a full disk as a RuntimeError of its own
    torch.save(content, buffer)
    write_atomically(path, buffer.getbuffer())


def _require_tensor(key: str, value: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor) or (value.dtype, value.shape) != (dtype, shape):
        raise ValueError(f"{key!r} is not a {dtype} tensor of shape {list(shape)}")


def _checked(content: dict[str, Any]) -> History:
    for key in ("names", "backward_order", "slice_names"):
        names = content.get(key, [] if key == "slice_names" else None)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{key!r} is not a list of names")
    if not isinstance(p := content.get("norm_type"), int | float) or not p > 0:
        raise ValueError("'norm_type' is not a number above 0")
    length = steps.numel() if isinstance(steps := content.get("steps"), Tensor) else 0
    _require_tensor("norms", content.get("norms"), torch.float32, (length, len(content["names"])))
    for key, dtype in _BY_STEP.items():
        _require_tensor(key, content.get(key), dtype, (length,))
    given = {each.name: each.type for each in fields(History) if each.name in content}
    for key, kind in given.items():
        if kind in (Tensor, bool, int, float) and not isinstance(content[key], kind):
            raise ValueError(f"{key!r} is a {type(content[key]).__name__}")
    history = History(**{key: content[key] for key in given})
    for key, (dtype, shape, _) in history.optional_fields().items():
        _require_tensor(key, getattr(history, key), dtype, shape)
    if not all(
        0 <= row < length for row in [*history.weight_rows.tolist(), *history.slice_rows.tolist()]
    ):
        raise ValueError("a sample has rows that the history lacks")
    labels = history.labels
    if not isinstance(labels, dict) or not all(isinstance(text, str) for text in labels.values()):
        raise ValueError("'labels' is not a dict of texts")
    return history


def _unpacked(file: Any) -> io.BytesIO | None:
    """Return a plain copy of the archive, or None if it is no history.

    Python's reader checks each record's checksum and undoes any compression. torch's does not.
    """
    with zipfile.ZipFile(file) as archive:
        names = [name for name in dict.fromkeys(archive.namelist()) if not name.endswith("/")]
        # A model's checkpoint may be given by mistake, and is too large to copy.
        if not any(FORMAT.encode() in archive.read(n) for n in names if n.endswith("/data.pkl")):
            return None
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as plain:
            for name in names:
                plain.writestr(name, archive.read(name))
    copy.seek(0)
    return copy


def load(path: Path) -> History:
    """Raises a ValueError that says what is wrong with the file. It runs no code from it."""
    with open(path, "rb") as file:
        try:
            archive = _unpacked(file)
            content = archive and torch.load(archive, map_location="cpu", weights_only=True)
        except Exception as error:  # both readers have many kinds
            if "CRC" in str(error):
                raise ValueError(f"{path} is damaged: its checksum is wrong") from error
            raise ValueError(
                f"{path} is not a gradnorm history, or damaged or cut short"
            ) from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a gradnorm history; Clipper.save_history() writes one")
    if (version := content.get("version")) != VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this release reads {VERSION}; "
            "upgrade gradnorm"
        )
    try:
        return _checked(content)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
