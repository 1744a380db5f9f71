"""Every layout that one model could take, in order of preference, each sized when it is first asked for."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from math import inf
from typing import NamedTuple

from moorage.planning.layouts.layout import Layout, Part, balanced, card_order
from moorage.planning.layouts.pools import Pool, selections
from moorage.planning.layouts.wishes import Service, settings_at
from moorage.planning.rules import judge_settings
from moorage.sizing.memory import footprint
from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings, even_stages
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Card
from moorage.spec.config import MAX_RANKS, ModelConfig
from moorage.spec.findings import Finding, Severity

MAX_STAGES = 32
"""Unless the user asks for more."""
MAX_MIXTURES = 72
"""Mixtures of unequal cards tried for one split, largest cards first. Past it, a refusal is no longer a proof."""


class Split(NamedTuple):
    pool: Pool
    loose: bool
    """Its tensor-parallel groups cross nodes or hold unequal cards, which only the user's own sizes can call for."""
    nodes: int
    stages: int
    ranks_per_stage: int


class Menu:
    def __init__(self, name: str, model: ModelConfig, shape: ModelShape, pools: tuple[Pool, ...], service: Service):
        self.name, self.model, self.shape, self.pools, self.service = name, model, shape, pools, service
        self.is_cut_short = False
        self._tiers: list[list[Layout]] = []
        self._unsized = self._splits()
        self._settings: dict[tuple[Pool, Card | None], Settings] = {}

    def tiers(self) -> Iterator[list[Layout]]:
        """Groups of layouts that are equally good, the best first."""
        for position in range(2**31):
            while position == len(self._tiers):
                if (split := next(self._unsized, None)) is None:
                    return
                self._tiers += [layouts] if (layouts := self._layouts(split)) else []
            yield self._tiers[position]

    @cached_property
    def layouts(self) -> list[Layout]:
        return [layout for tier in self.tiers() for layout in tier]

    @cached_property
    def weights_bytes(self) -> int:
        """The least that a replica's weights take: splitting them only ever adds copies and padding."""
        whole = partial(
            replace, tensor_parallel_size=1, pipeline_parallel_size=1, layers_per_stage=(self.shape.layers,)
        )
        unsplit = (
            footprint(self.shape, pool.profile, whole(self.settings_on(pool, card)), [card])[0].weights_bytes
            for pool in self.pools
            for card in pool.kinds
        )
        return min(unsplit, default=0)

    def settings_on(self, pool: Pool, card: Card | None) -> Settings:
        """With the user's own sizes, or else on one rank."""
        if (pool, card) not in self._settings:
            self._settings[pool, card] = settings_at(self.service, self.model, self.shape, pool.profile, card)
        return self._settings[pool, card]

    def resized(self, layout: Layout, service: Service) -> Layout:
        """The same split of the same cards, for another service."""
        settings = replace(
            settings_at(service, self.model, self.shape, layout.profile, _oldest(layout.cards)),
            tensor_parallel_size=layout.settings.tensor_parallel_size,
            pipeline_parallel_size=layout.settings.pipeline_parallel_size,
            layers_per_stage=layout.settings.layers_per_stage,
        )
        return replace(layout, settings=settings, service=service)

    def errors_on(self, profile: Profile, card: Card | None, settings: Settings) -> list[Finding]:
        findings = judge_settings(self.name, self.shape, profile, settings, card)
        return [finding for finding in findings if finding.severity is Severity.ERROR]

    def _splits(self) -> Iterator[Split]:
        """Fewest nodes, then fewest stages, then fewest ranks. Every node of a replica has as many ranks."""
        tensor, pipeline = self.model.tensor_parallel_size, self.model.pipeline_parallel_size
        depths = [pipeline] if pipeline else range(1, min(MAX_STAGES, self.shape.layers) + 1)
        for loose in (False, True) if tensor or pipeline else (False,):
            for pool in self.pools:
                in_ram = pool.kinds == [None]
                widths = (
                    [tensor] if tensor else range(1, (MAX_RANKS if loose else 1 if in_ram else pool.most_on_a_node) + 1)
                )
                most_nodes = 1 if pool.profile.engine == "builtin" else len(pool.nodes)
                for nodes in range(1, min(most_nodes, max(depths) * (max(widths) if loose else 1)) + 1):
                    # More stages in the same RAM would only take more of it.
                    for stages in [nodes] if in_ram and not pipeline and not loose else depths:
                        for width in widths:
                            per_node, uneven = divmod(stages * width, nodes)
                            if not uneven and per_node <= pool.most_on_a_node and (loose or stages % nodes == 0):
                                yield Split(pool, loose, nodes, stages, width)

    def _layouts(self, split: Split) -> list[Layout]:
        pool, width = split.pool, split.ranks_per_stage
        if split.stages > self.shape.layers or (
            split.loose and len(pool.kinds) == 1 and split.stages % split.nodes == 0
        ):
            return []
        sizes = even_stages(self.shape.layers, split.stages)
        settings = {
            card: replace(
                self.settings_on(pool, card),
                tensor_parallel_size=width,
                pipeline_parallel_size=split.stages,
                layers_per_stage=sizes,
            )
            for card in pool.kinds
        }
        usable = {card for card in pool.kinds if not self.errors_on(pool.profile, card, settings[card])}
        layouts = []
        for parts in self._mixtures(split, usable):
            cards = {card for part in parts for card in part}
            oldest = _oldest(cards)
            if split.loose != _is_tight(parts, width) and not any(
                self.errors_on(pool.profile, card, settings[oldest]) for card in cards - {oldest}
            ):
                share = self.model.gpu_memory_utilization
                layout = Layout(self.shape, pool.profile, settings[oldest], self.service, parts, pool.nodes, share)
                layouts.append(balanced(layout))
        return layouts

    def _mixtures(self, split: Split, usable: set[Card | None]) -> list[tuple[Part, ...]]:
        """The kinds of card that the split could take on each of its nodes."""
        per_node = split.stages * split.ranks_per_stage // split.nodes
        group = 1 if split.loose else split.ranks_per_stage
        hosts: Counter[Part] = Counter()
        for cards, alike in split.pool.alike_nodes.items():
            groups = [((card,) * group, count // group) for card, count in Counter(cards).items() if card in usable]
            equal = [(each,) * (per_node // group) for each, count in groups if count >= per_node // group]
            for chosen in {*equal, *self._few(selections(groups, per_node // group))}:
                hosts[sum(chosen, ())] += alike
        parts = sorted(hosts.items(), key=lambda host: [card_order(card) for card in host[0]])
        equal = [(part,) * split.nodes for part, count in reversed(parts) if count >= split.nodes]
        return list(dict.fromkeys([*equal, *self._few(selections(parts, split.nodes))]))

    def _few(self, mixtures: Iterator[tuple[Part, ...]]) -> list[tuple[Part, ...]]:
        few = list(islice(mixtures, MAX_MIXTURES))
        self.is_cut_short |= next(mixtures, None) is not None
        return few


def _oldest(cards: Iterable[Card | None]) -> Card | None:
    """All ranks get one set of flags, so the engine's defaults are taken for the least able card."""
    return min(cards, key=lambda card: ((card and card.compute_capability) or inf, card_order(card)))


def _is_tight(parts: tuple[Part, ...], width: int) -> bool:
    """Whether each tensor-parallel group is inside one node, on equal cards."""
    return all(
        len(set(part[at : at + width])) == 1 and at + width <= len(part)
        for part in parts
        for at in range(0, len(part), width)
    )
