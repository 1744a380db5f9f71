"""Every layout that a model could take, in order of preference, each sized when it is first asked for."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from math import inf

from moorage.engines.protocol import Engine
from moorage.planning.layouts.layout import Layout, balanced, card_order, size_of
from moorage.planning.layouts.pools import Pool
from moorage.planning.layouts.splits import Split, mixtures, splits
from moorage.planning.layouts.wishes import WISH, Service, longest_length, service_at, settings_at
from moorage.sizing.settings import Settings, even_stages
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Card
from moorage.spec.config import ModelConfig
from moorage.spec.findings import Finding, errors_in


class Menu:
    """It has no name, so that models which are sized alike can share one."""

    def __init__(
        self, model: ModelConfig, shape: ModelShape, pools: tuple[Pool, ...], step: int, may_be_loose: bool
    ) -> None:
        self.model, self.shape, self.pools = model, shape, pools
        lengths = (longest_length(model, shape, pool.engine) for pool in pools)
        self.longest = model.max_model_len or min(lengths, default=shape.max_length)
        self.service, self.wish = (
            service_at(each, model, min(self.longest, shape.max_length)) for each in (step, WISH)
        )
        self.may_be_loose = may_be_loose
        self.is_complete = True
        self.stages_sized = 0
        self._tiers: list[list[Layout]] = []
        self._unsized = self._splits()

    def tiers(self) -> Iterator[list[Layout]]:
        """Groups of layouts that are equally good, the best first."""
        for position in count():
            while position == len(self._tiers):
                if (split := next(self._unsized, None)) is None:
                    return
                if tier := [balanced(each) for each in self._layouts(split) if _card_bytes(each) > self.weights_bytes]:
                    self._tiers.append(tier)
                    self.stages_sized += len(tier) * split.stages
            yield self._tiers[position]

    @cached_property
    def layouts(self) -> list[Layout]:
        return [layout for tier in self.tiers() for layout in tier]

    def largest(self, most: int) -> list[Layout]:
        """Those on the most memory, even if it is too little for the weights."""
        everything = (layout for split in self._splits() for layout in self._layouts(split))
        return [balanced(layout) for layout in sorted(everything, key=lambda each: -_card_bytes(each))[:most]]

    @cached_property
    def weights_bytes(self) -> int:
        """The least that a replica's weights take: splitting them only ever adds copies and padding."""
        unsplit = (
            pool.engine.estimate(self.shape, _split_as(settings, 1, (self.shape.layers,)), [card])[0].weights_bytes
            for (pool, card), settings in self.settings.items()
        )
        return min(unsplit, default=0)

    @cached_property
    def settings(self) -> dict[tuple[Pool, Card | None], Settings]:
        """On each kind of card, with the user's own parallel sizes or else on one rank."""
        return {
            (pool, card): settings_at(self.service, self.model, self.shape, pool.engine, card)
            for pool in self.pools
            for card in pool.kinds
        }

    def resized(self, layout: Layout, service: Service) -> Layout:
        """The same split of the same cards, for another service."""
        settings = settings_at(service, self.model, self.shape, layout.engine, _oldest(layout.cards))
        settings = _split_as(settings, layout.settings.tensor_parallel_size, layout.settings.layers_per_stage)
        return replace(layout, settings=settings, service=service)

    def errors(self, engine: Engine, settings: Settings, card: Card | None, name: str = "") -> list[Finding]:
        return errors_in(engine.check(name, self.shape, settings, card))

    def _splits(self) -> Iterator[Split]:
        sizes = self.model.tensor_parallel_size, self.model.pipeline_parallel_size
        return splits(self.pools, self.shape.layers, *sizes, self.may_be_loose)

    def _layouts(self, split: Split) -> Iterator[Layout]:
        pool, layers, share = (
            split.pool,
            even_stages(self.shape.layers, split.stages),
            self.model.gpu_memory_utilization,
        )
        settings = {card: _split_as(self.settings[pool, card], split.width, layers) for card in pool.kinds}
        usable = {card for card in pool.kinds if not self.errors(pool.engine, settings[card], card)}
        choices, is_all = mixtures(split, usable)
        self.is_complete &= is_all
        for parts in choices:
            cards = {card for part in parts for card in part}
            oldest = _oldest(cards)
            unlike = (card for card in cards if settings[card] != settings[oldest])
            if not any(self.errors(pool.engine, settings[oldest], card) for card in unlike):
                # An engine chooses the kernels of all a node's ranks for the first of its GPUs.
                ordered = tuple(tuple(sorted(part, key=_age)) for part in parts)
                yield Layout(self.shape, pool.engine, settings[oldest], self.service, ordered, pool.nodes, share)


def _split_as(settings: Settings, width: int, layers: tuple[int, ...]) -> Settings:
    return replace(settings, tensor_parallel_size=width, pipeline_parallel_size=len(layers), layers_per_stage=layers)


def _card_bytes(layout: Layout) -> float:
    return sum(map(size_of, layout.cards)) if layout.cards[0] else inf


def _oldest(cards: Iterable[Card | None]) -> Card | None:
    """All ranks get one set of flags, so the engine's defaults are taken for the least able card."""
    return min(cards, key=_age)


def _age(card: Card | None) -> tuple[float, tuple[int, str, float]]:
    return (card and card.compute_capability) or inf, card_order(card)
