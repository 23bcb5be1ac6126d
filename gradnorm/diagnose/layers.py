"""Groups parameters into layers by their names."""


def layer_of(name: str) -> str:
    """Up to the first number, as in "blocks.3", or else the module that holds the parameter."""
    parts = name.split(".")
    end = next((at + 1 for at, part in enumerate(parts) if part.isdigit()), len(parts) - 1)
    return ".".join(parts[:end]) or name
