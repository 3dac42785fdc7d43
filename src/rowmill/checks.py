"""Refuses a number that is of the wrong type or out of range."""

import math

from rowmill.errors import RefusedError


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RefusedError(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_number(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise RefusedError(f"{name} must be a number from {low} to {high}, not {value!r}.")
