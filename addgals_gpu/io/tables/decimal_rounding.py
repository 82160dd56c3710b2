"""Compiled conversion of a decimal significand and exponent to the nearest float64.

Short numbers take one floating-point operation (Clinger 1990). The 17 to 19 digits that Python,
pandas and `numpy.savetxt` write take a product with 128 bits of the power of ten (Lemire 2021).
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from cpu_fallback.caching import compile_cached

MAX_DIGITS = 19
"""The number of decimal digits that always fit an unsigned 64-bit significand."""

_EXACT_POWERS = np.array([float(10**exponent) for exponent in range(23)])
_MAX_EXPONENT = 80
_ONE, _HALF_BITS, _HALF_MASK = np.uint64(1), np.uint64(32), np.uint64(2**32 - 1)


def _split_power(exponent: int) -> tuple[int, int, float]:
    """Return 10^`exponent` as the two words of its leading 128 bits, and the high word's unit."""
    binary_exponent = math.floor(exponent * math.log2(10)) - 63
    bits = int(Fraction(10) ** exponent / Fraction(2) ** (binary_exponent - 64))
    return *divmod(bits, 2**64), 2.0**binary_exponent


_high, _low, _units = zip(*map(_split_power, range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)), strict=True)
_HIGH_WORDS, _LOW_WORDS, _UNITS = np.array(_high, "u8"), np.array(_low, "u8"), np.array(_units)


@compile_cached(inline="always")
def _multiply_high(a: Any, b: Any) -> Any:
    """Return the high word of the 128-bit product of `a` and `b`."""
    a_high, a_low, b_high, b_low = a >> _HALF_BITS, a & _HALF_MASK, b >> _HALF_BITS, b & _HALF_MASK
    first = a_high * b_low + (a_low * b_low >> _HALF_BITS)
    second = a_low * b_high + (first & _HALF_MASK)
    return a_high * b_high + (first >> _HALF_BITS) + (second >> _HALF_BITS)


@compile_cached()
def round_long_decimal(significand: Any, exponent: Any, is_truncated: bool) -> Any:
    """Return the uint64 `significand` times 10^`exponent`, or NaN if its rounding is uncertain.

    `is_truncated` says that further digits followed the `MAX_DIGITS` of `significand`.
    """
    if not significand:
        return 0.0
    if abs(exponent) > _MAX_EXPONENT:
        return np.nan
    shift: Any = leading_zeros(significand)  # type: ignore[call-arg]
    index, normalized = exponent + _MAX_EXPONENT, significand << shift
    carry = _multiply_high(normalized, _LOW_WORDS[index])
    low = normalized * _HIGH_WORDS[index] + carry
    high = _multiply_high(normalized, _HIGH_WORDS[index]) + np.uint64(low < carry)
    # The exact product is from these two words up to 2 more in `low`, plus the truncated digits.
    max_high = high + np.uint64(low >= ~_ONE) + np.uint64(is_truncated) * (_ONE << shift)
    # An odd last bit stands for a nonzero remainder, so that it is not rounded as a tie.
    result = np.float64(high | np.uint64(low != 0))
    if result != np.float64(max_high | _ONE):
        return np.nan
    return result * _UNITS[index] * 2.0**64 / np.float64(_ONE << shift)


@compile_cached(inline="always")
def round_decimal(significand: Any, exponent: Any) -> Any:
    """Return `round_long_decimal` of a complete `significand`, faster if it is short."""
    if significand > np.uint64(2**53) or abs(exponent) > 22:
        return round_long_decimal(significand, exponent, False)
    value = np.float64(np.int64(significand))
    return value / _EXACT_POWERS[-exponent] if exponent < 0 else value * _EXACT_POWERS[exponent]
