"""Signed sums over a passage's numbers.

The terms decide only a sum's absolute value, so that a model need not know which of two numbers is
the larger. The sign is chosen separately.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from metalearn.tasks.numbers import asked_unit, find_numbers, plain

CONSTANTS = (Decimal(1), Decimal(100))
MOST_TERMS = 3
FORMS = ((1,), (1, 1), (1, -1), (1, 1, 1), (1, 1, -1))
"""Every pattern of signs, ignoring their order and a flip of all of them."""
Sum = tuple[int, ...]
"""The index of its form, and then of each operand."""


def operands(question: str, passage: str, language: str | None) -> tuple[Decimal, ...]:
    """The constants, then the passage's numbers in the unit that the question asks for."""
    unit = asked_unit(question, language)
    return (*CONSTANTS, *(number.in_unit(unit) for number in find_numbers(passage, language)))


def sums_of_size(size: Decimal, values: tuple[Decimal, ...]) -> list[Sum]:
    """Return every sum of `values` that equals `size` or its negative, each once."""
    totals, differences = _pairs(values)
    found: list[Sum] = [(2, *pair) for pair in differences.get(abs(size), ())]
    for total in {size, -size}:
        found += [(1, *pair) for pair in totals.get(total, ())]
        for last, value in enumerate(values):
            if value == total:
                found.append((0, last))
            found += [(3, *pair, last) for pair in totals.get(total - value, ()) if pair[1] < last]
            found += [
                (4, *pair, last) for pair in totals.get(total + value, ()) if last not in pair
            ]
    return sorted(found)


def work_out(terms: Sequence[int], negative: bool, values: tuple[Decimal, ...]) -> tuple[str, str]:
    """Return a `Sum`'s result, and the calculation as text, like `7 - 3 = 4`."""
    form, *chosen = terms
    parts = [sign * values[index] for index, sign in sorted(zip(chosen, FORMS[form], strict=True))]
    if (sum(parts) < 0) != negative:
        parts = [-part for part in parts]
    first, *rest = sorted(parts, key=lambda part: part < 0)
    total = plain(first + sum(rest))
    steps = "".join(f" {'-' if part < 0 else '+'} {plain(abs(part))}" for part in rest)
    return total, f"{plain(first)}{steps} = {total}" if rest else f"the number {total}"


@functools.lru_cache(maxsize=4)  # a passage's questions come together
def _pairs(values: tuple[Decimal, ...]) -> tuple[dict[Decimal, list[Sum]], ...]:
    """The pairs of operands by their total, and by their difference."""
    totals = defaultdict[Decimal, list[Sum]](list)
    differences = defaultdict[Decimal, list[Sum]](list)
    for (first, a), (second, b) in itertools.combinations(enumerate(values), 2):
        totals[a + b].append((first, second))
        differences[abs(a - b)].append((first, second))
    return totals, differences
