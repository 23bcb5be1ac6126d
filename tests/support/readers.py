"""Runs a test with one of the two readers."""

from contextlib import contextmanager

import pytest

from gradnorm import reader

needs_linked = pytest.mark.skipif(
    reader.in_use() != reader.LINKED, reason="needs `gradnorm build-reader`"
)


@contextmanager
def using(name):
    before = reader.in_use()
    reader.use(name)
    try:
        yield
    finally:
        reader.use(before)
