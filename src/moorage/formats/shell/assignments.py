"""How a script's variables change."""

import re
from collections.abc import Sequence

from moorage.formats.files import from_environment
from moorage.formats.shell.expansion import MAX_ITEMS, Variables
from moorage.formats.shell.launchers import ASSIGNMENT
from moorage.formats.words import Word, unset

_STEP = re.compile(r"\s*(?:(?P<name>\w+)\s*(?P<sign>\+\+|--|[-+*]?=(?!=))(?P<rest>.*)|\+\+(?P<raised>\w+)\s*)")


def assign(into: Variables, words: Sequence[Word], items: Sequence[Word] | None, exported: bool) -> None:
    """`NAME=value`, `NAME+=value`, `NAME=(items)`, or a bare name that is being exported."""
    for word in words:
        plain = bool(ASSIGNMENT.match(word.text))
        target, sign, value = (word.text if plain else into.text(word)).partition("=")
        name = target.removesuffix("+")
        kept = into.values.get(name, []) if target.endswith("+") else []
        if sign and not value and items is not None:
            into.values[name] = [*kept, *items][:MAX_ITEMS]
        elif sign:
            text = into.text(word.saying(value)) if plain else value
            into.values[name] = [word.saying(kept[0].text + text if kept else text)]
        if exported:
            into.exported.add(name)


def evaluate(into: Variables, expression: Word) -> bool | None:
    """`((i++))`, `((i += 2))` and `((i < 4))`."""
    if not (step := _STEP.fullmatch(expression.text)):
        value = into.calculate(expression)
        return value != "0" if value.isdigit() else None
    name, sign = step["name"] or step["raised"], step["sign"] or "++"
    formula = {"++": f"{name} + 1", "--": f"{name} - 1", "=": step["rest"]}.get(
        sign, f"{name} {sign[0]} ({step['rest']})"
    )
    into.values[name] = [expression.saying(into.calculate(expression.saying(formula)))]
    return True


def after_either(before: Variables, outcomes: Sequence[Variables]) -> Variables:
    """When it is not known which branch is taken, neither is a variable that they disagree on."""
    after = Variables({}, before.exported.union(*(outcome.exported for outcome in outcomes)))
    for outcome in outcomes:
        for name, values in outcome.values.items():
            known = after.values.setdefault(name, values)
            if known and [word.text for word in known] != [word.text for word in values]:
                after.values[name] = [known[0].saying(from_environment(name) or unset(name))]
    return after if outcomes else before


def after_call(before: Variables, given: Variables, inside: Variables) -> Variables:
    """A function's arguments, and the variables set before its name, hold only for the call."""
    passing = {"@", *(name for name, value in given.values.items() if before.values.get(name) is not value)}
    kept = {name: value for name, value in inside.values.items() if name not in passing}
    return Variables(before.values | kept, before.exported | (inside.exported - passing))


def apply_builtin(variables: Variables, name: str, arguments: Sequence[Word]) -> bool:
    """Whether `name` is one of the commands that only change variables."""
    texts = [word.text for word in arguments]
    if name == "shift":
        count = int(texts[0]) if re.fullmatch("[0-9]", "".join(texts)) else 1
        variables.values["@"] = variables.values.get("@", [])[count:]
    elif name == "unset":
        variables.values = {each: value for each, value in variables.values.items() if each not in texts}
    elif name == "let" and arguments:
        evaluate(variables, arguments[0])
    return name in ("shift", "unset", "let")
