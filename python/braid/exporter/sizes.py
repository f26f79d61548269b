"""Sizes that depend on the micro-batch or on the tensor rank, as SymPy expressions."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any  # An int, or a SymPy expression of the symbols below.
Shape: TypeAlias = tuple[Size, ...]

SAMPLES = sympy.Symbol("samples", integer=True, positive=True)
POSITIONS = sympy.Symbol("positions", integer=True, positive=True)

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}
_BY_CLASS = {name: name for name in _OPERATIONS} | {"cleandiv": "floordiv", "pythonmod": "mod"}


class UnsupportedSizeError(ValueError):
    """The format has no way to write the expression."""


class Units(sympy.Symbol):  # type: ignore[misc]
    """How many of a split's units this tensor rank has. Its name is the split's index."""


def is_symbolic(value: object) -> bool:
    return isinstance(value, sympy.Basic)


def simplified(size: Size) -> Size:
    return int(size) if is_symbolic(size) and size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return simplified(math.prod(sizes))


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division is exact for any micro-batch."""
    if not is_symbolic(size) and not is_symbolic(divisor):
        return size // divisor if divisor and size % divisor == 0 else None
    numerator, denominator = sympy.fraction(sympy.cancel(sympy.sympify(size) / divisor))
    return simplified(numerator) if denominator == 1 else None


def depends_on(size: Size, symbol: Size) -> bool:
    return is_symbolic(size) and symbol in size.free_symbols


@functools.cache
def encoded(size: Size) -> Any:
    """The expression as graph.json has it."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if isinstance(size, Units):
        return ("units", int(size.name))
    if size in (SAMPLES, POSITIONS):
        return size.name
    name, terms = _BY_CLASS.get(type(size).__name__.lower()), size.args
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        name, terms = "mul", [size.base] * int(size.exp)
    if name is None:
        raise UnsupportedSizeError(str(size))
    return functools.reduce(lambda left, right: (name, left, right), map(encoded, terms))


def evaluate(size: Size, values: Mapping[Any, int]) -> int:
    """`values` has "samples", "positions", and ("units", index) for each split."""

    def value_of(term: Any) -> int:
        if isinstance(term, int):
            return term
        if isinstance(term, str) or term[0] == "units":
            return values[term]
        return _OPERATIONS[term[0]](value_of(term[1]), value_of(term[2]))

    return value_of(encoded(size))
