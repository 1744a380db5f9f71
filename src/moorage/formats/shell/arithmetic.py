"""The shell's whole numbers, and its tests."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from moorage.formats.words import COMPUTED, gaps_in, without_variables

MAX_EXPRESSION = 200
_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def calculate(expression: str) -> str:
    if len(expression) > MAX_EXPRESSION or not re.fullmatch(r"[\d\s()+*/%<>=!-]+", expression, re.A):
        return COMPUTED
    try:
        return str(_value(ast.parse(expression.strip(), mode="eval").body))
    except (SyntaxError, KeyError, ZeroDivisionError):
        return COMPUTED


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            return int(_OPERATIONS[type(operation)](_value(left), _value(right)))
    raise KeyError(type(node))


def holds(test: Sequence[str]) -> bool | None:
    """The outcome of `[ ... ]`. None when it depends on the machine."""
    words = [without_variables(word) for word in test]
    for joins, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if cut := next((position for position, word in enumerate(words[:MAX_EXPRESSION]) if word in joins), 0):
            outcomes = {_simple(words[:cut]) if not decisive else holds(words[:cut]), holds(words[cut + 1 : 32])}
            return decisive if decisive in outcomes else None if None in outcomes else not decisive
    return _simple(words)


def _simple(words: Sequence[str]) -> bool | None:
    if words and words[0] == "!":
        outcome = _simple(words[1:4])
        return None if outcome is None else not outcome
    if any(map(gaps_in, words)):
        return None
    match words:
        case ["-z" | "-n" as kind, text]:
            return bool(text) == (kind == "-n")
        case [left, "=" | "==" | "!=" as sign, right]:
            return fnmatchcase(left, right) == (sign != "!=")
        case [left, sign, right] if sign in _COMPARISONS:
            return {"1": True, "0": False}.get(calculate(f"{left} {_COMPARISONS[sign]} {right}"))
        case [text]:
            return bool(text)
    return None
