"""Counts, lists and hardware in words."""

from collections import Counter
from collections.abc import Iterable

from moorage.planning.problem import Problem
from moorage.planning.room import empty_room
from moorage.spec.cluster import Card

MOST_LISTED = 8
INSTALL_ADVICE = {
    "vllm": "install vLLM, or set engines.vllm.command to one in another environment",
    "builtin": 'install the built-in engine: pip install ".[builtin]" in Moorage\'s checkout',
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str]) -> str:
    *most, last = names = list(names)
    if len(names) > MOST_LISTED:
        most, last = names[: MOST_LISTED - 1], f"{len(names) - MOST_LISTED + 1} more"
    return f"{', '.join(most)} and {last}" if most else last


def cards_in_words(cards: Iterable[Card | None]) -> str:
    return listed(f"{count:,} x {name}" for name, count in Counter(card.name for card in cards if card).items())


def hardware(problem: Problem) -> str:
    """What may be used, such as `8 x H100 and 2 x L4`."""
    room = empty_room(problem.config, problem.cluster)
    cards = [card for kinds in room.cards.values() for card in kinds for _ in kinds[card]]
    if cards:
        return cards_in_words(cards)
    return f"the RAM of {listed(room.cards)}" if room.cards and not problem.cluster.has_gpus else "no usable card"


def requests_in_words(count: int, length: int) -> str:
    return f"{counted(count, 'request')} of {length:,} tokens"
