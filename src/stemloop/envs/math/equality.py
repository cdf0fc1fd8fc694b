"""Checks whether an answer equals a label. `MathProcess` runs this file as a program.

For each input line `[label, answers]` it prints true, false, or null if it can't parse the label.
It is run by its path, so it imports nothing from Stemloop.
"""

import json
import logging
import math
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

import sympy  # type: ignore[import-untyped]
from math_verify import parse, verify  # type: ignore[import-untyped]

MAX_MEMORY = 2**31
MAX_DIGITS = 10**5
SMALL = 1e-3  # decimals are compared to six places, and below this to six significant digits
_E_NOTATION = re.compile(r"(?<![\w.])(?:\d++\.?\d*+|\.\d++)[eE]([-+]?)\d{1,3}(?!\w|\.\d)")


def is_right(label: str, answers: list[str]) -> bool | None:
    """`answers` are the reply's boxes, or else the reply itself."""
    readings = [
        (_to_decimal(label, signed), tuple(_to_decimal(answer, signed) for answer in answers))
        for signed in (True, False)
    ]
    for text, stated in dict.fromkeys(readings):
        if not (gold := _parse(_box(text))):
            return None
        gold += _collapse_equal_values(gold[0])
        # Every box must be right, so that listing several values earns nothing.
        if all(_matches(gold, answer) for answer in stated):
            return True
        if len(stated) > 1 and isinstance(gold[0], sympy.FiniteSet | sympy.Tuple | sympy.Interval):
            values = [answer.removeprefix("\\boxed{").removesuffix("}") for answer in stated]
            if _matches(gold, _box(", ".join(values))):
                return True
    return False


def _box(text: str) -> str:
    return f"\\boxed{{{text}}}"


def _parse(text: str) -> list[Any]:
    """Returns the parsed expression, if there is one, followed by the text itself."""
    return list(parse(text, parsing_timeout=0))


def _to_decimal(text: str, signed: bool) -> str:
    """Write e-notation out. With a sign it is ambiguous: 2e-1 may mean 2 times e, minus 1."""
    return _E_NOTATION.sub(lambda m: m[0] if m[1] and not signed else f"{Decimal(m[0]):f}", text)


def _collapse_equal_values(gold: Any) -> list[Any]:
    """A solution may box one value in two forms, such as 1/2 and 0.5."""
    values = list(gold.args) if isinstance(gold, sympy.FiniteSet) else []
    return [values[0]] if values[1:] and all(_equal(values[0], v) for v in values[1:]) else []


def _matches(gold: list[Any], answer: str) -> bool:
    return any(_equal(one, guess) for guess in _parse(answer) for one in gold)


def _equal(gold: Any, guess: Any) -> bool:
    if isinstance(gold, str) or isinstance(guess, str):
        return bool(verify(gold, guess, timeout_seconds=None))
    if gold == guess:
        return True
    try:
        if _is_huge(guess) and not _is_huge(gold):
            return False
        smallest = min((x for e in (gold, guess) for x in _constants(e) if x), default=1)
        zeros = int(-sympy.log(smallest * 1.000001, 10)) if smallest < SMALL else 0
        same = partial(
            verify, float_rounding=6 + zeros, numeric_precision=15 + zeros, timeout_seconds=None
        )
        if same(gold, guess):
            return True
        # As binary fractions, 60.2 x 10^22 and 6.02 x 10^23 differ.
        has_decimals = gold.has(sympy.Float) or guess.has(sympy.Float)
        return bool(has_decimals and same(_to_rational(gold), _to_rational(guess)))
    except Exception:  # sympy raises errors of every kind on nonsense, and `verify` does the same
        return False


def _parts(expression: Any) -> list[Any]:
    if isinstance(expression, sympy.MatrixBase):
        return list(expression)
    # math-verify's sets remember the order in which they were written.
    return list(getattr(expression, "_unsorted_args", expression.args))


def _magnitude(expression: Any) -> Any:
    """The absolute value of a constant, or None for anything else."""
    if isinstance(expression, sympy.Expr) and expression.is_number:
        with suppress(TypeError, ValueError, AttributeError):
            if (size := abs(expression.evalf())).is_Float:
                return size
    return None


def _is_huge(expression: Any) -> bool:
    """Whether a power, factorial or binomial in it has too many digits to work out.

    This only saves time. What it misses runs into the limit on processor time.
    """
    if any(map(_is_huge, parts := _parts(expression))):
        return True
    if not isinstance(expression, sympy.Pow | sympy.exp | sympy.factorial | sympy.binomial):
        return False
    if (count := _magnitude(parts[-1])) is None:
        return False
    base = sympy.E if isinstance(expression, sympy.exp) else _magnitude(parts[0]) or 10
    return bool(count * abs(sympy.log(base).evalf()) > MAX_DIGITS * math.log(10))


def _constants(expression: Any) -> Iterator[Any]:
    """The absolute value of each number in it."""
    parts = _parts(expression)
    if (size := _magnitude(expression)) is not None:
        yield size
        return
    if isinstance(expression, sympy.Mul):  # in 2.5 * 10^-9 * x, the constant is the product
        yield math.prod(size for part in parts if (size := _magnitude(part)) is not None)
        parts = [part for part in parts if _magnitude(part) is None]
    for part in parts:
        yield from _constants(part)


def _to_rational(expression: Any) -> Any:
    """The expression with each decimal replaced by its exact fraction."""
    if isinstance(expression, sympy.Float):
        return sympy.Rational(str(expression))
    if not expression.has(sympy.Float):
        return expression
    if isinstance(expression, sympy.MatrixBase):
        return expression.applyfunc(_to_rational)
    parts = map(_to_rational, _parts(expression))
    if isinstance(expression, sympy.Rel):  # evaluated, 1.5 = 1.5 would become True
        return expression.func(*parts, evaluate=False)
    return expression.func(*parts)


def main(cpu_seconds: float) -> None:
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    with suppress(ValueError, OSError):  # the limit is already lower, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    # With no handler, the kernel ends this process when the timer runs out, even inside C code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        verdict = is_right(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
