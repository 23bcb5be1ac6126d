"""One module for each trainer, named after it. None is imported until it is used."""

from importlib import import_module
from types import ModuleType

__all__ = ["apex", "deepspeed", "lightning", "megatron", "nanotron", "torchtitan", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"gradnorm has no integration {name!r}, only {', '.join(__all__)}")
    return import_module(f"{__name__}.{name}")
