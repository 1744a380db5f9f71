"""Whether a set of models fits, and where: by the heuristic first, and by the solver when that fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from moorage.planning.layouts.layout import Layout, Placement
from moorage.planning.layouts.wishes import AT_RISK, FLOOR
from moorage.planning.packing.bounds import after_worst_losses, outweighs, overflows
from moorage.planning.packing.heuristic import TASTES, Arrangement, Need, Packer
from moorage.planning.packing.program import NoPlan
from moorage.planning.packing.solver import solve
from moorage.planning.packing.survey import Survey
from moorage.planning.problem import Counts, Survive

Steps = Mapping[str, int]
"""For each model, a step between the wish and the floor."""


@dataclass(frozen=True)
class Solution:
    arrangement: Arrangement
    steps: Steps


class Search(Survey):
    @cached_property
    def _decided(self) -> dict[tuple[tuple[Need, ...], Survive], Arrangement | NoPlan]:
        return {}

    def any(
        self, counts: Counts, survive: Survive, *, around: Solution | None = None, safely: bool = True
    ) -> Solution | NoPlan:
        """Whether the models fit at all. With `safely`, margins are given up only when they must be."""
        for name in counts if len(counts) > 1 else ():
            if not self.alone(name, AT_RISK) and isinstance(lone := self.any({name: 1}, None), NoPlan):
                return lone
        floor = {name: FLOOR if self.alone(name, FLOOR) else AT_RISK for name in counts}
        if found := self.quick(counts, floor, survive, around=around):
            return found
        at_risk = dict.fromkeys(counts, AT_RISK)
        risky = self.quick(counts, at_risk, survive) or self.exact(counts, at_risk, survive)
        if isinstance(risky, NoPlan) or not safely or floor == at_risk:
            return risky
        safe = self.exact(counts, floor, survive)
        return safe if isinstance(safe, Solution) else risky

    def quick(
        self, counts: Counts, steps: Steps, survive: Survive, *, around: Solution | None = None
    ) -> Solution | None:
        """By the heuristic. It tries other tastes when the user's leaves a replica out, or wider than it need be."""
        self.effort.left -= 2 * len(counts)
        alone = {name: layout for name in counts if (layout := self.alone(name, steps[name]))}
        devices = self.room.free_on_cards or self.room.free.values()
        if len(alone) < len(counts) or sum(alone[name].total_bytes * counts[name] for name in counts) > sum(devices):
            return None
        attempts = [(taste, tuple[Placement, ...]()) for taste in (self.config.placement, *TASTES)]
        if around:
            same = {name for name in counts if around.steps.get(name) == steps[name]}
            attempts.insert(
                0, (attempts[0][0], tuple(each for each in around.arrangement.placements if each.model in same))
            )

        def detour(arrangement: Arrangement) -> list[int]:
            """The nodes, stages and ranks beyond what each replica would take alone."""
            placed = arrangement.placements
            return [sum(each.layout.width[at] - alone[each.model].width[at] for each in placed) for at in range(3)]

        found: list[Arrangement] = []
        needs = self.needs(counts, steps)
        for taste, staying in dict.fromkeys(attempts):
            if found and (not self.effort or not any(detour(found[-1]))):
                break
            found += filter(None, [self.packer(taste).arrange(needs, self.room, survive, staying)])
        return Solution(min(found, key=detour), steps) if found else None

    def exact(self, counts: Counts, steps: Steps, survive: Survive) -> Solution | NoPlan:
        """By counting where that is enough, and else by the solver."""
        needs = tuple(self.needs(counts, steps))
        if (found := self._decided.get((needs, survive))) is None:
            found = self._decided[needs, survive] = self._decide(needs, survive)
        return Solution(found, steps) if isinstance(found, Arrangement) else found

    def _decide(self, needs: Sequence[Need], survive: Survive) -> Arrangement | NoPlan:
        rooms = [self.room, *after_worst_losses(self.room, survive)]
        if any(outweighs(needs, room) for room in rooms):
            return NoPlan.PROVED
        layouts = [self.options(need.menu) for need in needs if self.effort]
        if len(layouts) < len(needs):
            return NoPlan.UNDECIDED
        self.effort.left -= sum(map(len, layouts))
        found: Arrangement | NoPlan = NoPlan.PROVED
        if all(layouts) and not any(overflows(needs, layouts, room) for room in rooms):
            found = self._solve(needs, layouts, survive)
        is_complete = all(need.menu.is_complete for need in needs)
        return found if is_complete or isinstance(found, Arrangement) else NoPlan.UNDECIDED

    def _solve(self, needs: Sequence[Need], layouts: list[list[Layout]], survive: Survive) -> Arrangement | NoPlan:
        """The cheap tries come first: each model's best layouts, and then thin slices by the heuristic."""
        narrow = [[each for each in options if each.width == options[0].width] for options in layouts]
        found = solve(needs, narrow, self.room, survive, self.effort)
        if isinstance(found, Arrangement) or narrow == layouts:
            return found
        for share in (1 / 2, 1 / 4, 1 / 8):
            if sliced := Packer(TASTES["spread"], self.effort, share).arrange(needs, self.room, survive):
                return sliced
        return solve(needs, layouts, self.room, survive, self.effort)

    def needs(self, counts: Counts, steps: Steps) -> list[Need]:
        """Those with the least choice of card first, and then the largest."""

        def order(name: str) -> tuple[int, int, str]:
            alone, pools = self.alone(name, steps[name]), self.menu(name, steps[name]).pools
            choice = sum(len(cards) * alike for pool in pools for cards, alike in pool.alike_nodes.items())
            return choice, -alone.total_bytes if alone else 0, name

        return [Need(name, self.menu(name, steps[name]), counts[name]) for name in sorted(counts, key=order)]
