"""What each model could do with the cluster to itself, worked out once and remembered."""

from moorage.planning.layouts.layout import Layout
from moorage.planning.layouts.menu import Menu
from moorage.planning.layouts.pools import Pool, pools_for
from moorage.planning.layouts.splits import is_tight
from moorage.planning.layouts.wishes import FLOOR
from moorage.planning.packing.bounds import outweighs
from moorage.planning.packing.heuristic import TASTES, Effort, Need, Packer
from moorage.planning.problem import Problem
from moorage.planning.room import Room, empty_room
from moorage.sizing.shape import ModelShape
from moorage.spec.config import SIZING_KEYS
from moorage.spec.findings import errors_in

STEPS_TO_SIZE_A_STAGE = 10


class Survey:
    def __init__(self, problem: Problem, effort: Effort | None = None) -> None:
        self.problem, self.config = problem, problem.config
        self.effort = Effort() if effort is None else effort
        self.room: Room = empty_room(problem.config, problem.cluster)
        self._pools: dict[tuple[str, tuple[str, ...]], tuple[Pool, ...]] = {}
        self._menus: dict[tuple[ModelShape, str, tuple[Pool, ...], int, bool], Menu] = {}
        self._accepted: dict[str, tuple[Pool, ...]] = {}
        self._is_loose: dict[tuple[Menu, int], bool] = {}
        self._sizings = {
            name: model.model_dump_json(include=SIZING_KEYS) for name, model in self.config.placed_models.items()
        }
        self._packers = {name: Packer(taste, self.effort) for name, taste in TASTES.items()}
        self._alone: dict[Menu, Layout | None] = {}
        self._options: dict[Menu, list[Layout]] = {}

    def packer(self, taste: str = "spread") -> Packer:
        return self._packers[taste]

    def menu(self, name: str, step: int) -> Menu:
        model, shape = self.config.models[name], self.problem.shapes[name]
        # Tensor parallelism leaves a node's equal cards for the user's own sizes, and never for a wish of ours.
        has_sizes = bool(model.tensor_parallel_size or model.pipeline_parallel_size)
        may_be_loose = has_sizes and (step >= FLOOR or self._must_be_loose(name))
        pools = self._accepting(name)
        if (key := (shape, self._sizings[name], pools, step, may_be_loose)) not in self._menus:
            self._menus[key] = Menu(model, shape, pools, step, may_be_loose)
        return self._menus[key]

    def pools(self, name: str) -> tuple[Pool, ...]:
        """Those with the model's engine and GPUs, whether or not that engine accepts the model."""
        model = self.config.models[name]
        if (wants := (model.engine, model.gpu)) not in self._pools:
            self._pools[wants] = pools_for(*wants, self.problem.cluster, self.room)
        return self._pools[wants]

    def _accepting(self, name: str) -> tuple[Pool, ...]:
        if name not in self._accepted:
            pools = self.pools(name)
            self._accepted[name] = tuple(each for each in pools if not errors_in(self.problem.check(name, each.engine)))
        return self._accepted[name]

    def _must_be_loose(self, name: str) -> bool:
        need = Need(name, self.menu(name, FLOOR), max(self.problem.counts[name], 1))
        if (key := (need.menu, need.replicas)) not in self._is_loose:
            found = self.packer().arrange([need], self.room, None)
            layouts = [each.layout for each in found.placements] if found else []
            self._is_loose[key] = not all(is_tight(each.parts, each.settings.tensor_parallel_size) for each in layouts)
        return self._is_loose[key]

    def alone(self, name: str, step: int) -> Layout | None:
        """How one replica would be laid out with the whole cluster to itself."""
        if (menu := self.menu(name, step)) not in self._alone:
            placement = (
                None if outweighs([Need(name, menu, 1)], self.room) else self.packer().place(name, menu, self.room)
            )
            self.effort.left -= STEPS_TO_SIZE_A_STAGE * menu.stages_sized
            self._alone[menu] = placement.layout if placement else None
        return self._alone[menu]

    def options(self, menu: Menu) -> list[Layout]:
        """The layouts worth the solver's time: those within the cards, less any that takes more than another."""
        if menu not in self._options:
            kept: list[Layout] = []
            for layout in menu.layouts:
                on_cards = all(take <= card.total_bytes for card, take in layout.card_takes.items())
                if layout.is_within_budget and on_cards and not any(_beats(each, layout) for each in kept):
                    kept.append(layout)
            self.effort.left -= STEPS_TO_SIZE_A_STAGE * menu.stages_sized
            self._options[menu] = kept
        return self._options[menu]


def _beats(narrow: Layout, wide: Layout) -> bool:
    """Whether `narrow` fits on one of the nodes of `wide`, wherever that is, and takes no more of anything."""
    return (
        len(narrow.parts) == 1
        and narrow.nodes is wide.nodes
        and narrow.ram_take <= wide.ram_take
        and all(take <= wide.card_takes.get(card, 0) for card, take in narrow.card_takes.items())
        and any(all(narrow.cards.count(card) <= part.count(card) for card in narrow.cards) for part in wide.parts)
    )
