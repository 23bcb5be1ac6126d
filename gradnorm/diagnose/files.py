"""A history on disk: a file of torch.save that holds tensors, strings and numbers alone."""

import io
import os
import uuid
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .history import History

FORMAT, VERSION = "gradnorm.History", 1
_BY_STEP = dict.fromkeys(("total_norm", "max_norm", "coefficient", "loss_scale"), torch.float32)
_BY_STEP |= {"steps": torch.int64, "skipped": torch.bool}


def name_for(step: int | str) -> str:
    """In a `history_dir`, of the trouble that began at this step."""
    return f"history-{step}.pt"


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Readers see the old file or the whole new one, and a failure leaves nothing behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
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


def _flaw(content: dict[str, Any]) -> str | None:
    for key in ("names", "backward_order"):
        names = content.get(key)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return f"{key!r} is not a list of names"
    if not isinstance(p := content.get("norm_type"), int | float) or not p > 0:
        return "'norm_type' is not a number above 0"
    length = steps.numel() if isinstance(steps := content.get("steps"), Tensor) else 0
    for key, dtype in (_BY_STEP | {"norms": torch.float32}).items():
        value = content.get(key)
        shape = (length, len(content["names"])) if key == "norms" else (length,)
        if not isinstance(value, Tensor) or (value.dtype, value.shape) != (dtype, shape):
            return f"{key!r} is not a {dtype} tensor of shape {list(shape)}"
    return None


def load(path: Path) -> History:
    """Raises a ValueError that says what is wrong with the file. It runs no code from it."""
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not a gradnorm history, or it was cut short")
    try:  # mapped, because a model's checkpoint may be given by mistake
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise ValueError(f"{path} is not a gradnorm history, or it is damaged") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a gradnorm history; Clipper.save_history() writes one")
    if (version := content.get("version")) != VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this release reads {VERSION}; "
            "upgrade gradnorm"
        )
    with zipfile.ZipFile(path) as archive:
        flaw = "its checksum is wrong" if archive.testzip() else _flaw(content)
    if flaw:
        raise ValueError(f"{path} is damaged: {flaw}")
    return History(**{each.name: content[each.name] for each in fields(History)})
