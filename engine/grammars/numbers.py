"""Bounded JSON numbers as grammar rules, which compare digit by digit."""

import math
from collections.abc import Iterator
from fractions import Fraction

from engine.grammars.ebnf import Rules, literal, times
from engine.grammars.schemas import Shape, unsupported

MAX_MULTIPLES = 1024
PLACES = 9
"""The decimals of a bounded number, unless a bound has more."""

_LONGEST = 40  # digits. Beyond this, a bound such as 1e308 is kept to its order of magnitude.
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_WHOLE = '("0" | [1-9] [0-9]*)'
_FRACTION = '("." [0-9]+)?'
_EXPONENT = "([eE] [+-]? [0-9] [0-9]?)?"  # with a third digit it could be infinite


def number_rule(rules: Rules, shape: Shape, whole: bool) -> str:
    rule = rules.new()
    if shape.having("multipleOf"):
        _add_multiples(rules, rule, shape)
        return rule
    places = 0 if whole else _places(shape)
    low, high = _limits(shape, Fraction(1, 10**places))
    if low is None and high is None:
        rules.add(rule, '"-"?', _WHOLE, *(() if whole else (_FRACTION, _EXPONENT)))
        return rule
    if max(low or 0, -(high or 0)) >= 10 ** (_LONGEST + places) or places > _LONGEST:
        node, keyword = next((node, k) for k in _BOUNDS for node in shape.having(k))
        raise unsupported(node, keyword, f"these bounds need more than {_LONGEST} digits")
    for option in _magnitudes(max(low or 0, 0), high, places):
        rules.add(rule, option)
    nearest = 1 if high is None else max(-high, 1)
    for option in _magnitudes(nearest, None if low is None else -low, places):
        rules.add(rule, '"-"', option)
    return rule


def _places(shape: Shape) -> int:
    bounds = [abs(bound) for keyword in _BOUNDS for bound in shape.all(keyword) if bound]
    return max([PLACES, *(3 - math.floor(math.log10(bound)) for bound in bounds)])


def _limits(shape: Shape, step: Fraction) -> tuple[int | None, int | None]:
    """The least and the greatest value, in steps."""

    def least(sign: int, inclusive: str, exclusive: str) -> int | None:
        bounds = [math.ceil(above(sign * b, False) / step) for b in shape.all(inclusive)]
        bounds += [math.ceil(above(sign * b, True) / step) for b in shape.all(exclusive)]
        return max(bounds, default=None)

    def above(bound: float, strictly: bool) -> Fraction:
        """Readers round to a float, and that too must be within the bound."""
        if isinstance(bound, int) and step.denominator == 1:
            return Fraction(bound + strictly)
        if abs(bound) >= 2**53:
            return Fraction(math.nextafter(bound, math.inf))
        return Fraction(repr(math.nextafter(bound, math.inf) if strictly else bound))

    high = least(-1, "maximum", "exclusiveMaximum")
    return least(1, "minimum", "exclusiveMinimum"), None if high is None else -high


def _magnitudes(low: int, high: int | None, places: int) -> Iterator[str]:
    """Unsigned numbers from `low` to `high`, which count units of the last place."""
    if high is not None and high < low:
        return
    first = str(low).zfill(places + 1)
    last = None if high is None else str(high).zfill(places + 1)
    if last and len(last) == len(first):
        yield _between(first, last, places)
        return
    yield _between(first, "9" * len(first), places)
    least, most = len(first) - places, len(last) - places - 2 if last else None
    if most is None or least <= most:
        yield f"[1-9] [0-9]{times(least, most)} {_any_digits(places, places)}"
    if last and (len(last) - places <= _LONGEST or (most is not None and most < least)):
        yield _between("1".ljust(len(last), "0"), last, places)


def _between(low: str, high: str, places: int) -> str:
    """Digits from `low` to `high`, of one length. Decimals that are left out count as zeros."""
    if not low:
        return '""'
    rest = len(low) - 1
    zeros, nines = "0" * rest, "9" * rest
    first, last = int(low[0]), int(high[0])
    if first == last:
        options = [f'"{first}" {_between(low[1:], high[1:], places)}']
    else:
        options = []
        if low[1:] != zeros:
            options.append(f'"{first}" {_between(low[1:], nines, places)}')
            first += 1
        if high[1:] != nines:
            options.append(f'"{last}" {_between(zeros, high[1:], places)}')
            last -= 1
        if first <= last:
            options.append(f"[{first}-{last}] {_any_digits(rest, places)}")
    digits = f"({' | '.join(options)})"
    if len(low) == places:
        digits = f'("." {digits})'
    return digits + ("?" if len(low) <= places and not int(low) else "")


def _any_digits(count: int, places: int) -> str:
    if count < places:
        return f"[0-9]{times(0, count)}" if count else '""'
    decimals = f'("." [0-9]{times(1, places)})?' if places else '""'
    return "[0-9] " * (count - places) + decimals


def _add_multiples(rules: Rules, rule: str, shape: Shape) -> None:
    node = shape.having("multipleOf")[0]
    if any(factor % 1 for factor in shape.all("multipleOf")):
        raise unsupported(node, "multipleOf", "it must be a whole number")
    step = math.lcm(*map(int, shape.all("multipleOf")))
    low, high = _limits(shape, Fraction(step))
    if low is not None and high is not None and high - low < MAX_MULTIPLES:
        for count in range(low, high + 1):
            rules.add(rule, literal(str(count * step)))
        return
    if high is not None or low not in (None, 0, 1) or step > 100:
        why = f"it needs bounds that leave {MAX_MULTIPLES} values, or to be at most 100"
        raise unsupported(node, "multipleOf", f"{why} with no bound but a minimum of 0")

    remainders = [rules.new() for _ in range(step)]
    rules.add(remainders[0], '""')
    for remainder, state in enumerate(remainders):
        for digit in range(10):
            rules.add(state, f'"{digit}"', remainders[(remainder * 10 + digit) % step])
    for digit in range(1, 10):
        rules.add(rule, '"-"?' if low is None else '""', f'"{digit}"', remainders[digit % step])
    if low != 1:
        rules.add(rule, '"0"')
