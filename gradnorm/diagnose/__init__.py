"""Explains a bad step: the history of norms, what it points to, and where a NaN arose."""
