"""Frozen dataclasses that are made by the hundred thousand, as the matrices of a large mixture are."""

from typing import Any, TypeVar

Record = TypeVar("Record")


def changed(record: Record, **changes: Any) -> Record:
    """`dataclasses.replace` in a fifth of the time, for a class without `__post_init__` or cached properties."""
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **changes)
    return copy
