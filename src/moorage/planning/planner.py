"""The planner: a config, a cluster and the models' shapes in; a verified plan, or a refusal with fixes, out."""

from dataclasses import replace
from itertools import groupby

from moorage.planning.advice.fixes import with_fixes
from moorage.planning.advice.refusals import diagnose, why_not_alone
from moorage.planning.advice.remarks import unknown_nodes
from moorage.planning.advice.wording import word
from moorage.planning.assembly import assemble, without_replicas
from moorage.planning.layouts.wishes import AT_RISK, FLOOR
from moorage.planning.packing.heuristic import Arrangement
from moorage.planning.packing.search import Search, Solution
from moorage.planning.packing.settling import settle
from moorage.planning.problem import Counts, Problem
from moorage.spec.findings import Code, Finding, Severity
from moorage.spec.plan import Plan


def make_plan(problem: Problem, *, allow_partial: bool = False, must_survive: bool = True) -> Plan:
    """Without `must_survive`, a plan that cannot meet `survive` is given anyway, with a warning."""
    search, counts, survive = Search(problem), problem.counts, problem.config.survive
    findings = list(unknown_nodes(problem))
    found = settle(search, counts, survive)

    if not isinstance(found, Solution) and (allow_partial or (survive and not must_survive)):
        fallback = settle(search, counts, None) if survive else found
        if allow_partial and not isinstance(fallback, Solution) and (part := _what_fits(search))[0]:
            counts, fallback = part[0], settle(search, part[0], None, start=part[1])
            findings += _left_out(search, counts)
            found = settle(search, counts, survive) if survive else fallback
        if isinstance(fallback, Solution) and not isinstance(found, Solution) and not must_survive:
            worded = (each for refusal in diagnose(search, counts, survive, found) for each in word(refusal, problem))
            findings += [replace(each, severity=Severity.WARNING) for each in worded]
            found, survive = fallback, None

    if isinstance(found, Solution):
        plan = assemble(search, found, counts, survive)
        return replace(plan, findings=(*findings, *plan.findings))
    errors = with_fixes(diagnose(search, counts, survive, found), problem)
    return without_replicas(problem, search.room, [*errors, *findings])


def _what_fits(search: Search) -> tuple[Counts, Solution]:
    """By priority. Among equals, every model gets one replica before any gets a second."""
    wanted, kept = search.problem.counts, dict[str, int]()
    solution = Solution(Arrangement(()), {})
    search.effort.renew()
    for _, equals in groupby(wanted, lambda name: search.config.models[name].priority):
        growing = sorted(equals, key=lambda name: wanted[name] == 0)
        while growing := [name for name in growing if kept.get(name) != wanted[name]]:
            for name in tuple(growing):
                more = {**kept, name: min(kept.get(name, 0) + 1, wanted[name])}
                if search.effort:
                    found: object = search.any(more, None, around=solution)
                else:
                    step = solution.steps.get(name, FLOOR if search.alone(name, FLOOR) else AT_RISK)
                    found = search.quick(more, {**solution.steps, name: step}, None, around=solution, repack=False)
                if isinstance(found, Solution):
                    kept, solution = more, found
                else:
                    growing.remove(name)
    return kept, solution


def _left_out(search: Search, kept: Counts) -> list[Finding]:
    findings = []
    for name, wanted in sorted(search.problem.counts.items()):
        if kept.get(name) != wanted:
            message = f"{name} gets {kept[name]} of its {wanted} replicas" if name in kept else f"{name} is left out"
            refusal = why_not_alone(search, name)
            why = word(refusal, search.problem)[0].message if refusal else _NO_ROOM
            location = search.config.locate("models", name)
            findings.append(Finding(Code.MODEL_LEFT_OUT, Severity.WARNING, f"{message}\n{why}", name, location))
    return findings


_NO_ROOM = "There is no more room beside the replicas that come first, by priority and then by name."
