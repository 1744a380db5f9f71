"""How much each model gets: its wish if all fit, or else the floor and as much more as there is room for."""

from itertools import groupby

from moorage.planning.layouts.wishes import AT_RISK, FLOOR, WISH
from moorage.planning.packing.program import NoPlan
from moorage.planning.packing.search import Search, Solution
from moorage.planning.packing.tidy import tidy
from moorage.planning.problem import Counts, Survive


def settle(search: Search, counts: Counts, survive: Survive, start: Solution | None = None) -> Solution | NoPlan:
    """`start` is a solution to improve on, where one is known."""
    if (solution := search.quick(counts, dict.fromkeys(counts, WISH), survive)) is None:
        search.effort.renew()
        least = start or search.any(counts, survive)
        if isinstance(least, NoPlan):
            return least
        solution = _raised(search, least, counts, survive)
    search.effort.renew()
    needs, taste = search.needs(counts, solution.steps), search.config.placement
    return Solution(tidy(solution.arrangement, needs, search.room, survive, taste, search.effort), solution.steps)


def _raised(search: Search, solution: Solution, counts: Counts, survive: Survive) -> Solution:
    """Margins first. Then each priority as a group, so that equals are treated alike, and then model by model."""
    search.effort.renew()
    turns = [([name], FLOOR) for name in counts]
    for _, (*equals,) in groupby(counts, lambda name: search.config.models[name].priority):
        turns += [(equals, WISH), *(([name], WISH) for name in equals if len(equals) > 1)]
    best = {name: next((step for step in range(AT_RISK) if search.alone(name, step)), AT_RISK) for name in counts}
    for names, goal in turns:
        # A large group always has its turn, or a large plan could be left at the floor.
        tried, is_owed = [solution.steps], len(names) > len(counts) / 4
        for step in range(goal, AT_RISK):
            if not (is_owed or search.effort):
                break
            steps = {**solution.steps, **{name: min(solution.steps[name], max(step, best[name])) for name in names}}
            if steps not in tried and (better := search.quick(counts, steps, survive, around=solution)):
                solution = better
                break
            tried.append(steps)
    return solution
