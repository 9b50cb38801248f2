"""Returns of any size, and names of any length, as people can read them."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsFloat

# Outside this range, a number has too many zeros to count.
PLAIN = 1e-4, 1e7
# The characters that fit along one panel of a figure.
LABEL_WIDTH = 32


def writer(
    numbers: Iterable[float | None], *, decimals: int = 0, grouped: bool = False
) -> Callable[[float], str]:
    """One format for all ``numbers``, with three digits of the largest and at least so many ``decimals``."""
    largest = max((abs(each) for each in numbers if each and math.isfinite(each)), default=0)
    if largest and not PLAIN[0] <= largest < PLAIN[1]:
        form = "z.2e"
    else:
        needed = 2 - math.floor(math.log10(largest)) if largest and (not decimals or largest < 0.1) else 0
        form = f"z{',' * grouped}.{max(decimals, needed)}f"
    return lambda value: format(value, form)


def number(value: SupportsFloat) -> str:
    """Four digits, and all that stand before the point."""
    value = float(value)
    return f"{value:,.0f}" if 1e3 <= abs(value) < PLAIN[1] else f"{value:.4g}"


def with_minus(text: str) -> str:
    """Its hyphens as minus signs. Python reads an exponent only with a hyphen, so that stays."""
    return text.replace("-", "−").replace("e−", "e-")


def first_few(names: Sequence[object]) -> str:
    """Up to five, and dots for the rest."""
    return ", ".join([*map(str, names[:5]), *["..."] * (len(names) > 5)])


def label(name: str) -> str:
    """A parameter's name, in lines that fit along an axis."""
    return textwrap.fill(name, LABEL_WIDTH)
