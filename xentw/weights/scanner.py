"""Read lines of numbers without making a Python object of each. Importing this module imports Numba."""

import numpy as np

from xentw.kernels.cpu.compiling import compiled

_LINE_FEED, _PLUS, _MINUS, _ZERO, _NINE, _SMALL_E, _CAPITAL_E = b"\n+-09eE"
_LARGEST_MANTISSA = 10**17  # one more digit still fits in an int64, and is past what a float64 resolves
_POWERS_OF_TEN = np.array([float(10**power) for power in range(309)])
_IS_SEPARATOR = np.isin(np.arange(256), list(b' \t;"\n'))  # a spreadsheet adds the quotes and semicolons


@compiled
def scan_lines(text: np.ndarray, mark: int, most: float, values: np.ndarray, counts: np.ndarray) -> tuple[int, int]:
    """Put the numbers of `text`, which ends in a line feed, in `values` while they fit, and count each line's.

    Returns the number of lines read, and the offset of the first field that is not a number in [0, most], or -1.
    """
    position = lines = stored = 0
    while position < len(text):
        byte = text[position]
        if _IS_SEPARATOR[byte]:
            position += 1
            lines += byte == _LINE_FEED
            continue

        # The final line feed ends every loop below, so none of them can run off the end.
        start = position
        negative = byte == _MINUS
        position += negative or byte == _PLUS
        mantissa = digits = exponent = 0
        in_fraction = False
        while True:
            byte = text[position]
            if _ZERO <= byte <= _NINE:
                digits += 1
                if mantissa < _LARGEST_MANTISSA:
                    mantissa = 10 * mantissa + (int(byte) - _ZERO)
                    exponent -= in_fraction
                else:
                    exponent += not in_fraction
            elif byte == mark and not in_fraction:
                in_fraction = True
            else:
                break
            position += 1
        if digits and byte in (_SMALL_E, _CAPITAL_E):
            position += 1
            sign = -1 if text[position] == _MINUS else 1
            position += text[position] in (_PLUS, _MINUS)
            power = digits = 0
            while _ZERO <= text[position] <= _NINE:
                power = min(10 * power + (int(text[position]) - _ZERO), 10**9)
                digits += 1
                position += 1
            exponent += sign * power

        # Correctly rounded up to 15 digits, since both operands are then exact; a few ulp off at worst beyond that.
        scale = _POWERS_OF_TEN[min(abs(exponent), len(_POWERS_OF_TEN) - 1)]
        value = mantissa * scale if exponent > 0 else mantissa / scale
        if not digits or not _IS_SEPARATOR[text[position]] or value > most or (negative and value > 0):
            return lines, start
        if stored < len(values):
            values[stored] = value
            stored += 1
        counts[lines] += 1
    return lines, -1
