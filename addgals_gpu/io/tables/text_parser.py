"""A compiled parser for blocks of plain rows of numbers, as in large halo lists.

It declines anything unusual, and any number that it could not round correctly. So it only speeds
up the general parser in `text_rows`, and never changes a result.
"""

from typing import Any

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.io.tables.decimal_rounding import MAX_DIGITS, round_decimal, round_long_decimal
from cpu_fallback.caching import compile_cached

_NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _E = b"\n +-.0e"
_TAB, _RETURN, _HASH, _QUOTE = b'\t\r#"'
_TEN, _MIN_FULL_SIGNIFICAND = np.uint64(10), np.uint64(10 ** (MAX_DIGITS - 1))


@compile_cached(inline="always")
def _parse_digits(text: HostArray, offset: Any, value: Any) -> tuple[Any, Any]:
    """Return the offset after the digits at `offset`, and the uint64 `value` with them appended."""
    while np.uint8(text[np.uint64(offset)] - _ZERO) <= 9:
        value, offset = _TEN * value + np.uint64(text[np.uint64(offset)] - _ZERO), offset + 1
    return offset, value


@compile_cached()
def _parse_long_number(text: HostArray, offset: Any, digit_count: Any, exponent: Any) -> Any:
    """Return the number at `offset` from the leading significant ones of `digit_count` digits."""
    value = np.uint64(0)
    while digit_count and value < _MIN_FULL_SIGNIFICAND:
        if text[offset] != _POINT:
            value, digit_count = _TEN * value + np.uint64(text[offset] - _ZERO), digit_count - 1
        offset += 1
    return round_long_decimal(value, exponent + digit_count, digit_count > 0)


@compile_cached()
def _find_cells(text: HostArray, separator: int, offsets: HostArray) -> Any:
    """Store the offsets of cell starts and line ends in `offsets`, and return their count."""
    count, after_gap = np.uint64(0), True
    for offset in range(len(text)):
        byte = text[offset]
        gap = (byte <= _SPACE) | (byte == separator)
        offsets[count] = offset
        count += np.uint64((after_gap & ~gap) | (byte == _NEWLINE))
        after_gap = gap
    return np.int64(count)


@compile_cached()
def _parse_cells(
    text: HostArray,
    separator: int,
    width: int,
    positions: HostArray,
    is_integer: HostArray,
    offsets: HostArray,
    floats: HostArray,
) -> int:
    """Fill `floats` (column, row), and return the number of rows, or -1."""
    count, integers = _find_cells(text, separator, offsets), floats.view(np.int64)
    row_count = floats.shape[1]
    if count != row_count * (width + 1):
        return -1
    for row in range(row_count):
        first = row * (width + 1)
        if text[offsets[first + width]] != _NEWLINE:
            return -1
        for column in range(len(positions)):
            offset = np.int64(offsets[first + positions[column]])
            is_negative = text[offset] == _MINUS
            first_digit = offset + (is_negative | (text[offset] == _PLUS))
            offset, value = _parse_digits(text, first_digit, np.uint64(0))
            digit_count, exponent = offset - first_digit, 0
            if not is_integer[column]:
                if text[offset] == _POINT:
                    start = offset + 1
                    offset, value = _parse_digits(text, start, value)
                    digit_count, exponent = digit_count + offset - start, start - offset
                if text[offset] | 32 == _E:
                    is_negative_power = text[offset + 1] == _MINUS
                    start = offset + 1 + (is_negative_power | (text[offset + 1] == _PLUS))
                    offset, power = _parse_digits(text, start, np.uint64(0))
                    if not 0 < offset - start < 4:
                        return -1
                    exponent += -int(np.int64(power)) if is_negative_power else int(np.int64(power))
            byte = text[offset]
            if not ((byte <= _SPACE or byte == separator) and digit_count):
                return -1
            if is_integer[column]:
                if digit_count > MAX_DIGITS or np.int64(value) < 0:
                    return -1
                integers[column, row] = -np.int64(value) if is_negative else np.int64(value)
                continue
            if digit_count <= MAX_DIGITS:
                size = round_decimal(value, exponent)
            else:
                size = _parse_long_number(text, first_digit, digit_count, exponent)
            if np.isnan(size):
                return -1
            floats[column, row] = -size if is_negative else size
    return row_count


@compile_cached()
def _count_plain_rows(text: HostArray, separator: int, width: int) -> int:
    """Return the number of lines, or -1 for a comment, a quote, or an unexpected gap or control."""
    line_count = separator_count = np.int32(0)
    is_unusual, is_delimited = False, separator != _SPACE
    for offset in range(len(text) - 1):  # the last byte is a line break
        byte = text[offset]
        is_line_end = (byte == _NEWLINE) | ((byte == _RETURN) & (text[offset + 1] == _NEWLINE))
        is_separator = (byte == np.uint8(separator)) | ((byte == _TAB) & ~is_delimited)
        is_unusual |= (byte <= _SPACE) & ~is_line_end & ~is_separator
        is_unusual |= (byte == _HASH) | (byte == _QUOTE)
        line_count = np.int32(line_count + (byte == _NEWLINE))
        separator_count = np.int32(separator_count + is_separator)
    row_count = line_count + 1
    # With a delimiter, only their number shows an empty cell.
    has_empty_cell = is_delimited and separator_count != row_count * (width - 1)
    return -1 if is_unusual or has_empty_cell or row_count * width > len(text) else int(row_count)


def scan_rows(
    block: bytes, separator: str, width: int, positions: list[int], is_integer: list[bool]
) -> list[HostArray] | None:
    """Return the columns at `positions`, or None unless each line is `width` plain cells."""
    text = np.frombuffer(block, np.uint8)
    if not block.endswith(b"\n"):
        return None
    if (row_count := _count_plain_rows(text, ord(separator), width)) < 0:
        return None
    offsets, values = np.empty(len(text) + 1, np.uint32), np.empty((len(positions), row_count))
    flags = np.array(is_integer)
    if _parse_cells(text, ord(separator), width, np.array(positions), flags, offsets, values) < 0:
        return None
    return [row.view(np.int64) if flag else row for row, flag in zip(values, flags, strict=True)]
