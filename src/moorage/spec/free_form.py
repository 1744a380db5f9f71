"""The types of the values under `defaults`, `hf_overrides` and `engine_args`, for which Moorage has no schema."""

import json
import math
import re
from collections.abc import Sequence

from moorage.spec.document import Document, KeyPath, map_values, plain_path
from moorage.spec.findings import Code, warning
from moorage.spec.scalars import as_text, as_value, has_leading_zeros

_NUMBER_FIELD = re.compile(r"temperature|top_[pk]|min_p|n|seed|dimensions|(max|min)_\w*tokens|\w+_penalty")
_TEXT_KEY = re.compile(
    r"stop|user|prompt|suffix|instructions|content|prompt_cache_key|safety_identifier|cache_salt|request_id|bad_words"
    r"|(guided_)?(choice|regex)|(.*[_.])?(revision|name)"
)
_SWITCH_KEY = re.compile(r"echo|store|thinking|(add|enable|ignore|include|is|return|skip|tie|use)_.*")
_SWITCH_WORDS = {"true": True, "false": False}
_OLDER_SWITCH_WORDS = _SWITCH_WORDS | {"yes": True, "on": True, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d{1,30}\.\d*|\.\d+|0|[1-9]\d{0,30})(e[-+]?\d{1,3})?", re.ASCII)


def with_types(document: Document) -> Document:
    """A variable gives the number or switch that it spells, and a key that takes text keeps its spelling."""
    origin, problems = document.origin, list(document.problems)

    def typed(value: object, path: KeyPath) -> object:
        match plain_path(path):
            case ("models", _, "defaults" | "hf_overrides" | "engine_args" as section, str(), *_) as plain:
                keys = [key for key in plain[3:] if isinstance(key, str)]
            case _:
                return value
        result = _typed(value, str(section), keys, from_variable=path in origin.variables)
        if has_leading_zeros(value) and not isinstance(result, str):
            message = f"{keys[-1]}: this is read as a number, so its leading zeros are lost"
            advice = "put it in quotes if it is text, or remove the zeros"
            problems.append(warning(Code.INVALID_INPUT, message, advice, location=origin.locate(*path)))
        if isinstance(result, str) and _takes_number(str(section), keys):
            message = f"{keys[-1]}: this is not a number, so requests would carry it as text"
            problems.append(warning(Code.INVALID_INPUT, message, "write it as 2 or 0.7", location=origin.locate(*path)))
        if section == "hf_overrides" and _is_quoted_value(result, keys):
            message = f"{keys[-1]}: this is in quotes, so the model's config would hold it as text"
            problems.append(warning(Code.INVALID_INPUT, message, "remove the quotes", location=origin.locate(*path)))
        return result

    return Document(map_values(document.data, typed), origin, tuple(problems))


def _typed(value: object, section: str, keys: Sequence[str], *, from_variable: bool) -> object:
    """`keys` lead from the section to the value."""
    if _TEXT_KEY.fullmatch(keys[-1]) or (section, keys[0]) == ("defaults", "metadata"):
        return as_text(value)
    if not isinstance(value, str):
        return as_value(value)
    word = value.strip().lower()
    found = _SWITCH_WORDS.get(word, _number(word)) if from_variable or _takes_number(section, keys) else None
    if section == "engine_args" and len(keys) == 1 and "." not in keys[0]:
        # It ends as a word of a command, so its spelling must not change. The engine knows which options are switches.
        return found if found is not None and json.dumps(found) == word else value
    if _SWITCH_KEY.fullmatch(keys[-1]) and word in _OLDER_SWITCH_WORDS:
        return _OLDER_SWITCH_WORDS[word]
    return value if found is None else found


def _takes_number(section: str, keys: Sequence[str]) -> bool:
    return section == "defaults" and bool(_NUMBER_FIELD.fullmatch(keys[0]))


def _is_quoted_value(value: object, keys: Sequence[str]) -> bool:
    """A model's config has numbers as text only in its names, labels and versions."""
    if not isinstance(value, str) or _TEXT_KEY.fullmatch(keys[-1]) or re.search("label|version", " ".join(keys)):
        return False
    return value.lower() in _SWITCH_WORDS or _number(value.lower()) is not None


def _number(word: str) -> float | None:
    if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
        return None
    return int(word) if word.lstrip("+-").isdecimal() else float(word)
