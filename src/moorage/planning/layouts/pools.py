"""The hardware that a model may use: nodes that have its engine at one version, and the cards that it accepts."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from moorage.planning.layouts.layout import Part, card_order
from moorage.planning.room import Room
from moorage.sizing.profiles import Engine, Profile, profile_for
from moorage.spec.catalogue import matches
from moorage.spec.cluster import Card, Cluster, Node
from moorage.spec.config import MAX_RANKS

_BY_PREFERENCE: tuple[Engine, ...] = ("vllm", "builtin")


@dataclass(frozen=True, eq=False)
class Pool:
    profile: Profile
    stock: Mapping[str, Part]
    """Each node's cards, smallest first. RAM has room for any number of ranks."""

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        return tuple(self.stock)

    @cached_property
    def alike_nodes(self) -> Counter[Part]:
        return Counter(self.stock.values())

    @cached_property
    def kinds(self) -> list[Card | None]:
        return sorted({card for cards in self.alike_nodes for card in cards}, key=card_order)

    @cached_property
    def most_on_a_node(self) -> int:
        return max(map(len, self.alike_nodes))


def engine_on(node: Node, wanted: str) -> tuple[Engine, str] | None:
    installed = node.engines or {}
    return next(
        ((name, installed[name]) for name in _BY_PREFERENCE if name in installed and wanted in ("auto", name)), None
    )


def pools_for(engine: str, gpu: tuple[str, ...], cluster: Cluster, room: Room) -> tuple[Pool, ...]:
    """One for each release of each engine, vLLM first."""
    kinds = {card for cards in room.cards.values() for card in cards}
    accepted = {card for card in kinds if not gpu or any(matches(card, wanted) for wanted in gpu)}
    engines = {node.name: engine_on(node, engine) for node in cluster.nodes}
    stocks: dict[tuple[Engine, str], dict[str, Part]] = {}
    for node, cards in room.cards.items():
        stock: Part = tuple(card for card in sorted(cards.keys() & accepted, key=card_order) for _ in cards[card])
        if not cluster.has_gpus and not gpu:
            stock = (None,) * MAX_RANKS
        if stock and (release := engines[node]):
            stocks.setdefault(release, {})[node] = stock
    releases = sorted(stocks, key=lambda release: _BY_PREFERENCE.index(release[0]))
    return tuple(Pool(profile_for(*release), stocks[release]) for release in releases)
