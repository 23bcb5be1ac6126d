"""Chooses how tensors are read: through DLPack, or by a faster library that is linked to torch."""

import ctypes
import os

import torch

from .. import _C, arguments
from . import build

LINKED, DLPACK = READERS = "linked", "dlpack"
_linked: ctypes.PyDLL | None = None


def use(name: str) -> None:
    """Make every later call use this reader. Raises an OSError if the linked one does not load."""
    global _linked
    address, library = 0, None
    if name == LINKED:
        library = ctypes.PyDLL(str(build.HERE / build.file_name()))
        address = ctypes.addressof(ctypes.c_char.in_dll(library, "gradnorm_reader"))
    _C.use_reader(address)
    _linked = library


def watch_operators(begins: bool) -> bool:
    """Begin or end a watch. Returns whether the last one is sure that no gradient was written."""
    return _linked is not None and bool(_linked.gradnorm_watch_operators(begins))


def in_use() -> str:
    return LINKED if _C.has_linked_reader() else DLPACK


def describe() -> str:
    """Say which reader runs, and how to get the faster one."""
    if in_use() == LINKED:
        return (
            f"Tensors are read by the linked reader, which was built for torch {torch.__version__}"
        )
    if _wanted() == DLPACK:
        return "Tensors are read through DLPack, as GRADNORM_READER asks"
    return (
        "Tensors are read through DLPack. On lists of small tensors the linked reader is faster; "
        f"`gradnorm build-reader` compiles it for torch {torch.__version__}"
    )


def _wanted() -> str:
    setting = os.environ.get("GRADNORM_READER", "").strip() or "auto"
    return arguments.choice(setting, "GRADNORM_READER", ("auto", *READERS))


def choose() -> None:
    """Use the linked reader if there is one for exactly this torch."""
    wanted = _wanted()
    try:
        use(DLPACK if wanted == DLPACK else LINKED)
    except OSError as error:
        if wanted == LINKED:
            raise ImportError(
                f"GRADNORM_READER asks for the linked reader, which does not load ({error}). Run "
                "`gradnorm build-reader` without that setting"
            ) from None
