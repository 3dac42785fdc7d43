"""Values that are made for every row or token."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def row_value(cls: type[T]) -> type[T]:
    """A dataclass that only mypy keeps frozen. One that Python does is ten times slower to make."""
    return dataclass(slots=True, unsafe_hash=True)(cls)
